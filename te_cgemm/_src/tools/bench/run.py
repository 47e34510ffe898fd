"""One rank's part of `te-cgemm bench`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from te_cgemm._src.core import winners
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.tools import outputs
from te_cgemm._src.tools.bench import layers, step
from te_cgemm._src.tools.bench.flags import BenchFlags
from te_cgemm._src.tools.request import SpeedRequest
from te_cgemm._src.tools.workloads import arrange, backends_of, make_workload, recipe_of

Report = dict[str, Any]
_CPU_WARNING = "These are CPU timings. They show nothing about overlap, or about speed on GPUs."


def run_bench(
    request: SpeedRequest, flags: BenchFlags, begin: Callable[[str], None], progress: Callable[[int, int], None]
) -> Report:
    mock_devices = None
    if flags.single_gpu:  # The one device stands in every place of the mesh.
        mock_devices = [jax.local_devices()[0]] * flags.devices(1, request.group_size)
    mesh, shapes, about = arrange(request, mock_devices)
    passes = [] if request.model else list(itertools.product(request.kinds, (False, True)))
    done = itertools.count(1)

    def on_round() -> None:
        if jax.process_index() == 0:
            progress(next(done), flags.rounds * max(1, len(passes)))

    warnings = [_CPU_WARNING] if about["platform"] == "cpu" else []
    report: Report = about | {"transfers_left_out": flags.single_gpu, "cases": [], "warnings": warnings}
    profiling = _profiling(flags.profile, report) if flags.profile else contextlib.nullcontext()
    with profiling, recipe_of(request):
        if request.model:
            begin(f"timing {request.model}")
            report |= step.bench_step(request, flags, shapes, mesh, on_round)
        for kind, backward in passes:
            begin(f"timing {kind}, {'forward and backward' if backward else 'forward'}")
            workload_mesh = mesh.abstract_mesh if flags.single_gpu else mesh
            workload = make_workload(kind, shapes, request.dtype, workload_mesh, backward=backward)
            asked = backends_of(kind, flags.backend or [], warnings)
            if flags.single_gpu:
                link_bandwidth = flags.link_gbps * 1e9 if flags.link_gbps else Hardware.link_bandwidth
                case = layers.bench_one_rank(workload, asked, link_bandwidth, flags.rounds, on_round)
            else:
                case = layers.bench_on_mesh(workload, asked, flags.symmetric_memory, flags.rounds, on_round)
            report["cases"].append(case)
    report["failures"] = _failures(report["cases"], flags.min_utilization)
    if flags.save:
        budget_bytes = flags.memory_budget << 20 if flags.memory_budget else None
        _save(flags.save, budget_bytes, report)
    return {"ok": not report["failures"], **report}


def _failures(cases: list[Report], min_utilization: float | None) -> list[str]:
    failures = [
        f"{case['name']}: {text}" for case in cases for row in case["candidates"] for text in row.get("wrong", ())
    ]
    if min_utilization is not None:
        utilization = cases[0]["candidates"][0]["utilization"]  # The training step's, with collectives on.
        if utilization < min_utilization:
            failures.append(f"The utilization is {utilization:.3f}, below --min-utilization {min_utilization}.")
    return failures


@contextlib.contextmanager
def _profiling(folder: Path, report: Report) -> Iterator[None]:
    jax.profiler.start_trace(folder)
    yield
    with outputs.writing(folder, report):
        jax.profiler.stop_trace()


def _save(path: Path, memory_budget: int | None, report: Report) -> None:
    """Save each layer's winner. Training decides, so it is that of the forward and backward passes together."""
    entries = {
        case["name"]: layers.winner(case, memory_budget) for case in report["cases"] if case["pass"] != "forward"
    }
    for name, entry in entries.items():
        if entry is None:
            warning = f"No winner is saved for {name}: every candidate needs more than --memory-budget."
            report["warnings"].append(warning)
    if report["failures"]:
        report["warnings"].append(f"Nothing is saved to {path}, because a result was wrong.")
    elif jax.process_index() == 0:
        with outputs.writing(path, report):
            winners.save(path, filter(None, entries.values()))
            report["saved"] = str(path)
