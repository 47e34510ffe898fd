"""One rank's part of `te-cgemm bench`."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from te_cgemm import context, winners
from te_cgemm.backends import AUTO
from te_cgemm.benchmarks import layers, step
from te_cgemm.benchmarks.parts import imagined_mesh
from te_cgemm.benchmarks.request import Request
from te_cgemm.benchmarks.workloads import LayerWorkload
from te_cgemm.errors import UsageError
from te_cgemm.hardware import Hardware
from te_cgemm.mesh import make_mesh
from te_cgemm.recipe import RECIPES
from te_cgemm.selection.choice import use_backend

Report = dict[str, Any]
_CPU_WARNING = "These are CPU timings. They show nothing about overlap, or about speed on GPUs."


@dataclass(frozen=True)
class Bench:
    request: Request
    backends: tuple[str, ...]  # Empty for all that can run, or with a model for auto.
    rounds: int
    imagined_tpsp: int | None = None
    save: Path | None = None
    memory_budget: int | None = None
    profile: Path | None = None
    dump_hlo: Path | None = None
    peak_tflops: float | None = None
    min_utilization: float | None = None
    link_bandwidth: float = Hardware.link_bandwidth

    def run(self, begin: Callable[[str], None], progress: Callable[[int, int], None]) -> Report:
        platform, devices = "cpu" if jax.default_backend() == "cpu" else "gpu", self.imagined_tpsp or jax.device_count()
        (dp, fsdp, tpsp), shapes = self.request.mesh(devices), self.request.shapes(devices, platform)
        mesh = (
            imagined_mesh(tpsp)
            if self.imagined_tpsp
            else make_mesh(dp, tpsp, fsdp=fsdp if self.request.model else None)
        )
        passes = list(itertools.product(self.request.kinds, (False, True)))
        total, done = self.rounds * (1 if self.request.model else len(passes)), itertools.count(1)

        def on_round() -> None:
            if jax.process_index() == 0:
                progress(next(done), total)

        report: Report = {"cases": [], "failures": [], "warnings": [_CPU_WARNING] * (platform == "cpu")}
        recipe = RECIPES[self.request.quantize_recipe]() if self.request.quantize_recipe else None
        with (
            jax.profiler.trace(self.profile) if self.profile else contextlib.nullcontext(),
            context.autocast(bool(recipe), recipe),
        ):
            if self.request.model:
                begin(f"timing {self.request.model}")
                with use_backend(self.backends[0] if self.backends else AUTO):
                    report |= step.bench_step(
                        self.request, shapes, mesh, self.rounds, on_round, self._peak(), self.dump_hlo
                    )
            for kind, backward in () if self.request.model else passes:
                workload = LayerWorkload(kind, shapes, self.request.dtype, mesh, backward)
                begin(f"timing {workload.name}, {'forward and backward' if backward else 'forward'}")
                if self.imagined_tpsp:
                    case = layers.bench_alone(workload, self.backends, self.link_bandwidth, self.rounds, on_round)
                else:
                    case = layers.bench_layer(workload, self.backends, self.rounds, on_round)
                report["cases"].append(case)
        self._apply_gates(report)
        if self.save:
            self._save(self.save, report)
        job = {"platform": platform, "device": jax.local_devices()[0].device_kind, "jax": jax.__version__}
        job |= {
            "processes": jax.process_count(),
            "mesh": dict(mesh.shape),
            "transfers_left_out": bool(self.imagined_tpsp),
        }
        return {"ok": not report["failures"], **job, **report}

    def _peak(self) -> float | None:
        peak = self.peak_tflops or step.known_peak_tflops()
        if self.min_utilization is not None and peak is None:
            raise UsageError(
                f"--min-utilization: the peak of {jax.local_devices()[0].device_kind} is unknown. Pass --peak-tflops."
            )
        return peak

    def _apply_gates(self, report: Report) -> None:
        for case in report["cases"]:
            report["failures"] += [
                f"{case['name']}: {text}" for row in case["candidates"] for text in row.get("wrong", ())
            ]
        if (
            self.min_utilization is not None
            and (got := report["cases"][0]["candidates"][0]["utilization"]) < self.min_utilization
        ):
            report["failures"].append(f"The utilization is {got:.3f}, below --min-utilization {self.min_utilization}.")

    def _save(self, path: Path, report: Report) -> None:
        """Training decides: the winner is that of the forward and backward passes together."""
        cases = [case for case in report["cases"] if case["pass"] != "forward"]
        entries = [layers.winner(case, self.memory_budget) for case in cases]
        for case in (case for case, entry in zip(cases, entries, strict=True) if entry is None):
            report["warnings"].append(
                f"No winner is saved for {case['name']}: every candidate needs more than --memory-budget."
            )
        if report["failures"]:
            report["warnings"].append(f"Nothing is saved to {path}, because a result was wrong.")
        elif jax.process_index() == 0:
            winners.save(path, filter(None, entries))
            report["saved"] = str(path)
