"""One rank's part of `te-cgemm bench`."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from te_cgemm._src.core import winners
from te_cgemm._src.core.choice import AUTO
from te_cgemm._src.core.workload.base import Workload
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.tools import outputs
from te_cgemm._src.tools.bench.flags import BenchFlags
from te_cgemm._src.tools.bench.one_rank import bench_one_rank
from te_cgemm._src.tools.bench.step import bench_step, training_step
from te_cgemm._src.tools.models.hooked import hooked_step
from te_cgemm._src.tools.request import SpeedRequest
from te_cgemm._src.tools.tune.attempts import CandidateError
from te_cgemm._src.tools.tune.function import search_with
from te_cgemm._src.tools.tune.layers import Contest, time_workload, winner
from te_cgemm._src.tools.tune.report import CPU_WARNING
from te_cgemm._src.tools.tune.result import TuneResult
from te_cgemm._src.tools.tune.search import Settings
from te_cgemm._src.tools.tune.timing import FEWEST_ROUNDS
from te_cgemm._src.tools.workloads import arrange, backends_of, make_workload, recipe_of

Report = dict[str, Any]
_SHARE_OF_TIMEOUT = 0.8  # For `tune`, which finishes the candidate that it has begun.


def run_bench(
    request: SpeedRequest,
    flags: BenchFlags,
    timeout: float,
    begin: Callable[[str], None],
    progress: Callable[[int, int], None],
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

    warnings = [CPU_WARNING] if about["platform"] == "cpu" else []
    report: Report = about | {"transfers_left_out": flags.single_gpu, "cases": [], "warnings": warnings}
    profiling = _profiling(flags.profile, report) if flags.profile else contextlib.nullcontext()
    tuned = None
    with recipe_of(request):
        if flags.save and (request.model or request.names_a_whole_block):
            begin(f"tuning {request.model or 'a hooked block'}")
            with jax.set_mesh(mesh):
                step = (
                    training_step(request, shapes, mesh) if request.model else hooked_step(shapes, request.dtype, mesh)
                )
                tuned = _tune(step, flags, timeout)
            del step
            report["tuned"] = tuned.to_json()
        with profiling:
            if request.model:
                begin(f"timing {request.model}")
                report |= bench_step(request, flags, shapes, mesh, tuned, on_round)
            for kind, backward in passes:
                begin(f"timing {kind}, {'forward and backward' if backward else 'forward'}")
                workload_mesh = mesh.abstract_mesh if flags.single_gpu else mesh
                workload = make_workload(kind, shapes, request.dtype, workload_mesh, backward=backward)
                asked = backends_of(kind, flags.backend or [], warnings)
                report["cases"].append(_case_of(workload, asked, flags, on_round))
    report["failures"] = _failures(report, flags.min_utilization)
    if flags.save:
        _save(flags.save, flags.memory_bytes, tuned, report)
    return {"ok": not report["failures"], **report}


def _tune(step_and_args: Sequence[Any], flags: BenchFlags, timeout: float) -> TuneResult:
    backends = flags.backend and [name for name in flags.backend if name != AUTO]
    settings = Settings(
        _SHARE_OF_TIMEOUT * timeout,
        max(FEWEST_ROUNDS, flags.rounds),
        backends,
        option_sets={},  # The built-in steps have `compiler_options()`, and a file of winners cannot set others.
        progress=True,
        layer_bytes=flags.memory_bytes,
    )
    return search_with(settings, step_and_args[0], step_and_args[1:])


def _case_of(workload: Workload, asked: Sequence[str], flags: BenchFlags, on_round: Callable[[], None]) -> Report:
    if flags.single_gpu:
        link_bandwidth = flags.link_gbps * 1e9 if flags.link_gbps else Hardware.link_bandwidth
        return bench_one_rank(workload, asked, link_bandwidth, flags.rounds, on_round)
    contest = Contest(
        asked or [*workload.backends_to_time(), AUTO],
        flags.rounds,
        must_run=bool(asked),
        with_variants=not asked,
        with_parts=True,
        symmetric_memory=flags.symmetric_memory,
        on_round=on_round,
    )
    try:
        return time_workload(workload, contest)
    except CandidateError as error:
        raise error.__cause__ or error from None


def _failures(report: Report, min_utilization: float | None) -> list[str]:
    cases = report["cases"]
    failures = [
        f"{case['name']}: {text}" for case in cases for row in case["candidates"] for text in row.get("wrong", ())
    ]
    failures += report.get("tuned", {}).get("failures", [])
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


def _save(path: Path, memory_bytes: int | None, tuned: TuneResult | None, report: Report) -> None:
    """Save each layer's winner for both passes together, and then those of a whole step, which count for more."""
    entries = []
    for case in report["cases"]:
        if case["pass"] != "forward+backward":
            continue
        if found := winner(case, memory_bytes):
            choice, row = found
            entries.append(winners.entry_for(json.dumps(case["call"]), choice, seconds=row["seconds"]))
        else:
            warning = f"No winner is saved for {case['name']}: every candidate needs more than --memory-budget."
            report["warnings"].append(warning)
    if report["failures"]:
        report["warnings"].append(f"Nothing is saved to {path}, because a result was wrong.")
    elif jax.process_index() == 0:
        with outputs.writing(path, report):
            winners.save(path, entries)
            if tuned:
                tuned.save(path)
            report["saved"] = str(path)
