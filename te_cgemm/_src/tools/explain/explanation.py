"""What `explain` returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.tools.explain import layers, pictures, table
from te_cgemm._src.tools.explain.timeline import IN_KERNEL, Timeline, Transfer

_MOST_FLOPS = 1.03  # Of the plain step's. A padded sequence may add half of the excess.


def gate(report: Mapping[str, Any], max_exposed: float, allowed: Collection[str], option: str) -> str:
    """Why an explanation's JSON does not show that at most `max_exposed` of the step waits, or nothing."""
    if report["repeats_work"]:
        return "The step repeats work that plain XLA shares out."
    if not report["exposed_fraction"] <= max_exposed:
        return f"{report['exposed_fraction']:.1%} of the step is exposed, over {max_exposed:.1%}."
    if unknown := sorted({each.partition(" (")[0] for each in report["unpriced"]} - set(allowed)):
        return f"The model has no price for {', '.join(unknown)}. Name in {option} each that holds no transfer."
    return ""


@dataclass(frozen=True)
class Explanation:
    """A compiled step's collectives and what hides them. All times are modelled, in seconds.

    `str` gives the verdict and a row for each layer. `plain` explains the same step with the collectives left to XLA,
    or is None if it has no collective layer.
    """

    timeline: Timeline
    hardware: Hardware
    memory: Mapping[str, int] = field(default_factory=dict)
    decisions: Sequence[Mapping[str, Any]] = ()
    device_bytes: int | None = None
    plain: "Explanation | None" = None
    added_options: Mapping[str, Any] = field(default_factory=dict)  # The flags with which a plain step was fastest.
    unknown_device: str = ""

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
        h, kinds = self.hardware, {each.kind for each in self.collectives}
        own_gemm = f"A GEMM that makes its own transfer reaches {h.own_gemm_efficiency:.0%} of a plain one's rate."
        held = f"NCCL holds {h.link_sms} of {h.sms} SMs for an all-gather, and {h.network_sms} between hosts."
        network = f"A host has {h.gpus_per_host} GPUs, and each sends {h.network_bandwidth / 1e9:g} GB/s to others."
        grouped = f"Routing is even, and a grouped GEMM reaches {h.grouped_gemm_efficiency:.0%} of a plain one's rate."
        applies = {
            f"{grouped} That has not been measured.": self.timeline.has_grouped_gemms,
            f"{own_gemm} That has not been measured.": IN_KERNEL in kinds,
            f"{held} That has not been measured.": self.timeline.contention_seconds > 0,
            network: any(each.crosses_hosts for each in self.collectives),
            f"{self.unknown_device} has an H100's figures, because its own are unknown.": bool(self.unknown_device),
        }
        return [text for text, holds in applies.items() if holds]

    @property
    def collectives(self) -> list[Transfer]:
        """In the order of the schedule."""
        return self.timeline.transfers

    @property
    def seconds(self) -> float:
        """The time of the whole step."""
        return self.timeline.seconds

    @property
    def exposed_fraction(self) -> float:
        """The share of the step in which the compute lane waits for the link."""
        return self.timeline.exposed_seconds / self.seconds if self.seconds else 0.0

    @property
    def flops(self) -> int:
        """Those of one device's GEMMs and fused attention."""
        return self.timeline.flops.total()

    @property
    def speedup(self) -> float | None:
        """Over the plain step."""
        return self.plain.seconds / self.seconds if self.plain and self.seconds else None

    @property
    def repeats_work(self) -> bool:
        """Whether a device does over 3% more arithmetic than in the plain step."""
        return self.plain is not None and self.flops > _MOST_FLOPS * self.plain.flops

    def details(self) -> str:
        """A table of every collective, and why each layer has its backend."""
        return self._text(table.show_details)

    def assert_overlapped(
        self, max_exposed: float | None = None, *, min_hidden: float | None = None, allow_unpriced: Collection[str] = ()
    ) -> None:
        """Raise an ``AssertionError`` unless GEMMs hide the transfers that the layers have cut them for.

        Those are the ring's, the fused kernels', and the pipeline's between its first gather and its last scatter.
        A step that repeats work always fails.

        Args:
            max_exposed: The largest share of the step that may wait for the link. Without it, a step that has no such
                transfer fails.
            min_hidden: The least share of each transfer that must be hidden. It is a half by default. With
                `max_exposed`, the default asks only that a GEMM runs beside each.
            allow_unpriced: With `max_exposed`, an instruction without a price fails the step, because it may hold a
                transfer. Name here those that you know to hold none, such as "sort".
        """
        if self.repeats_work:
            raise AssertionError(f"The step repeats work that plain XLA shares out.\n{self}")
        meant = [each for each in self.collectives if each.is_meant_to_hide]
        least = min_hidden if min_hidden is not None else 0.5 if max_exposed is None else 0.0
        if bare := [each.name for each in meant if not each.hidden_behind]:
            raise AssertionError(f"No GEMM runs beside {', '.join(bare)}.\n{self}")
        if short := [f"{each.hidden_fraction:.0%} of {each.name}" for each in meant if each.hidden_fraction < least]:
            remedy = "If the layer's GEMMs are shorter than its transfers, pass a lower one"
            raise AssertionError(f"GEMMs hide only {', '.join(short)}, and min_hidden is {least:g}. {remedy}.\n{self}")
        if max_exposed is None and not meant:
            raise AssertionError(f"The step has no pipeline, no ring and no in-kernel transfer.\n{self}")
        if max_exposed is not None and (fault := gate(self.to_json(), max_exposed, allow_unpriced, "allow_unpriced")):
            raise AssertionError(f"{fault}\n{self}")

    def to_json(self) -> dict[str, Any]:
        """All that is known, as `te-cgemm explain --json` prints it."""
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
            "contention_seconds": timeline.contention_seconds,
            "added_options": dict(self.added_options),
            "exposed_seconds": timeline.exposed_seconds,
            "exposed_fraction": self.exposed_fraction,
            "exposed_seconds_by_axes": by_axes,
            "flops": self.flops,
            "link_bytes": timeline.link_bytes,
            "repeats_work": self.repeats_work,
            "memory": dict(self.memory),
            "by_layer": layers.rows_of(timeline, self.plain.timeline if self.plain else None),
            "layers": list(self.decisions),
            "collectives": [
                asdict(each) | {"note": each.note, "hidden_fraction": each.hidden_fraction} for each in self.collectives
            ],
            "unpriced": dict(timeline.unpriced),
            "spans": [asdict(span) for span in timeline.spans],
        } | ({"plain": self.plain.to_json(), "speedup": self.speedup} if self.plain else {})

    def save_timeline(self, path: str | Path) -> None:
        """Write an SVG picture of the schedule to `path`, above that of the plain step."""
        Path(path).write_text(pictures.to_svg(self._spans()), encoding="utf-8")

    def save_trace(self, path: str | Path) -> None:
        """Write a trace for Perfetto to `path`, with that of the plain step."""
        Path(path).write_text(pictures.to_trace(self._spans()), encoding="utf-8")

    def _spans(self) -> dict[str, pictures.Spans]:
        return pictures.panels(self.to_json(), self.plain.to_json() if self.plain else None)
