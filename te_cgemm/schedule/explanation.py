"""What `explain` returns."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console

from te_cgemm.hardware import Hardware
from te_cgemm.schedule import pictures, table
from te_cgemm.schedule.timeline import IN_KERNEL, Timeline, Transfer


@dataclass(frozen=True)
class Explanation:
    """A compiled step's collectives and what hides them. All times are modelled, in seconds. `str` gives a table."""

    timeline: Timeline
    hardware: Hardware
    memory: Mapping[str, int] = field(default_factory=dict)
    decisions: Sequence[Mapping[str, Any]] = ()
    device_bytes: int | None = None

    @property
    def warnings(self) -> list[str]:
        peak = self.memory.get("peak_bytes", 0)
        if not self.device_bytes or peak <= self.device_bytes:
            return []
        return [
            f"The step needs {peak / 2**30:.1f} GiB of a device's {self.device_bytes / 2**30:.1f}. It cannot run, and "
            "XLA gives up overlap to save memory. Use more devices, fewer layers or a smaller batch."
        ]

    @property
    def assumptions(self) -> list[str]:
        share = f"{self.hardware.own_gemm_efficiency:.0%}"
        text = f"A GEMM that makes its own transfer reaches {share} of a plain one's rate. That has not been measured."
        return [text] * any(each.kind == IN_KERNEL for each in self.collectives)

    @property
    def collectives(self) -> list[Transfer]:
        return self.timeline.transfers

    @property
    def seconds(self) -> float:
        return self.timeline.seconds

    @property
    def exposed_fraction(self) -> float:
        """The share of the step in which the compute lane waits for the link."""
        return self.timeline.exposed_seconds / self.seconds if self.seconds else 0.0

    def assert_overlapped(self, max_exposed: float | None = None) -> None:
        """Fail unless a GEMM runs beside every ring or in-kernel transfer, and the step waits `max_exposed` at most."""
        ring = [each for each in self.collectives if each.backend and each.kind in ("collective-permute", IN_KERNEL)]
        if bare := [each.name for each in ring if not each.hidden_behind]:
            raise AssertionError(f"No GEMM runs beside {', '.join(bare)}.\n{self}")
        if max_exposed is None and not ring:
            raise AssertionError(f"The step has no ring or in-kernel transfer.\n{self}")
        if max_exposed is not None and self.exposed_fraction > max_exposed:
            raise AssertionError(f"{self.exposed_fraction:.1%} of the step is exposed, over {max_exposed:.1%}.\n{self}")

    def to_json(self) -> dict[str, Any]:
        timeline, by_axes = self.timeline, dict.fromkeys(("+".join(each.axes) for each in self.collectives), 0.0)
        for each in self.collectives:
            by_axes["+".join(each.axes)] += each.exposed_seconds * each.repeats
        return {
            "modelled": True,
            "warnings": self.warnings,
            "assumptions": self.assumptions,
            "hardware": asdict(self.hardware),
            "seconds": self.seconds,
            **{f"{lane}_seconds": seconds for lane, seconds in timeline.busy.items()},
            "exposed_seconds": timeline.exposed_seconds,
            "exposed_fraction": self.exposed_fraction,
            "exposed_seconds_by_axes": by_axes,
            "memory": dict(self.memory),
            "layers": list(self.decisions),
            "collectives": [asdict(each) | {"note": each.note} for each in self.collectives],
            "unpriced": dict(timeline.unpriced),
            "spans": [asdict(span) for span in timeline.spans],
        }

    def save_timeline(self, path: str | Path, plain: "Explanation | None" = None) -> None:
        """An SVG picture, above that of `plain` if given."""
        Path(path).write_text(pictures.to_svg(self._spans(plain)), encoding="utf-8")

    def save_trace(self, path: str | Path, plain: "Explanation | None" = None) -> None:
        """A JSON trace that Perfetto opens."""
        Path(path).write_text(pictures.to_trace(self._spans(plain)), encoding="utf-8")

    def _spans(self, plain: "Explanation | None") -> dict[str, pictures.Spans]:
        return {title: each.to_json()["spans"] for title, each in (("te_cgemm", self), ("plain XLA", plain)) if each}

    def __str__(self) -> str:
        text = io.StringIO()
        table.show(self.to_json(), Console(file=text, width=160))
        return text.getvalue()
