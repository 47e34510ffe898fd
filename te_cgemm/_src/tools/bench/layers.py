"""`te-cgemm bench` on one workload: on the whole mesh, or on one rank's share."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.choice import AUTO, PLAIN, Choice, choice_to_json, everywhere
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.core.workload.base import Workload
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.tools.bench.candidates import (
    Candidate,
    Row,
    backend_candidates,
    choice_of,
    compile_step,
    compile_variant,
)
from te_cgemm._src.tools.bench.timing import Timing, time_interleaved
from te_cgemm._src.tools.check.compare import FP8_LIMIT, LIMITS
from te_cgemm._src.tools.check.shards import compare_everywhere, same_shard_of
from te_cgemm._src.tools.workloads import running_on

_PLAIN_ROW = "plain"
_GEMM_ROW = "gemm alone"
_COLLECTIVE_ROW = "collective alone"


def bench_on_mesh(
    workload: Workload, asked: Sequence[str], symmetric_memory: bool, rounds: int, on_round: Callable[[], None]
) -> Row:
    """Time the candidates on the mesh. One whose results differ from the plain step's is reported, and not timed."""
    baselines = {name: Candidate(run) for name, run in workload.parts_to_time().items()}
    with jax.set_mesh(workload.mesh):
        operands = workload.operands()
        build = partial(compile_step, workload, operands)
        plain = build(None, collective=False)
        baselines[_PLAIN_ROW] = plain
        names = asked or [*workload.backends_to_time(), AUTO]
        candidates = backend_candidates(workload, names, build, must_run=bool(asked))
        choices = {name: candidate.choice for name, candidate in candidates.items() if candidate.run and not asked}
        for variant in workload.variants_to_time(choices, symmetric_memory):
            candidates[variant.name] = compile_variant(workload, operands, variant)
    assert plain.run
    expected = same_shard_of(plain.run()[0])
    limit = FP8_LIMIT if current_recipe() else LIMITS[workload.dtype]
    for name, candidate in candidates.items():
        if candidate.run:
            comparisons = compare_everywhere(candidate.run()[0], expected, name, "plain result", limit)
            if wrong := [comparison.describe() for comparison in comparisons if not comparison.ok]:
                candidates[name] = Candidate(None, {"wrong": wrong}, candidate.choice)
    return _timed(workload, baselines | candidates, rounds, on_round) | {"call": json.loads(workload.call.key)}


def bench_one_rank(
    workload: Workload, asked: Sequence[str], link_bandwidth: float, rounds: int, on_round: Callable[[], None]
) -> Row:
    """Time one rank's work with no other rank, over whole GEMMs of the same arithmetic."""
    share = workload.one_rank()
    if unable := set(asked) - {AUTO, *share.backends}:
        raise UsageError(
            f"--single-gpu cannot run the backend {unable.pop()}. Give one of {', '.join((*share.backends, AUTO))}."
        )

    def build(choice: Choice | None) -> Candidate:
        with running_on(workload, choice), recording_decisions() as decisions:
            return Candidate(share.compile(link_bandwidth), {}, choice_of(workload, decisions))

    candidates = {_GEMM_ROW: Candidate(share.whole_gemms())}
    usual = [name for name in workload.backends_to_time() if name in share.backends]
    candidates |= backend_candidates(workload, asked or usual, build, must_run=bool(asked))
    if share.unforced_name and not asked:
        candidates[share.unforced_name] = build(None)
    case = _timed(workload, candidates, rounds, on_round)
    gemm_seconds = case["candidates"][0]["seconds"]
    for row, candidate in zip(case["candidates"], candidates.values(), strict=True):
        if candidate.run:
            row["cost"] = row["seconds"] / gemm_seconds
        link_seconds = share.looped_back_bytes(candidate.choice) / link_bandwidth if candidate.choice else 0
        if link_seconds:
            row |= {"link_seconds": link_seconds, "over_limit": row["seconds"] / max(gemm_seconds, link_seconds)}
    return case


def winner(case: Row, memory_budget: int | None) -> Row | None:
    """Return the entry to save. Plain XLA's win is recorded as the plain backend, which has the same collectives."""
    plain = {"call": case["call"]} | choice_to_json(everywhere(PLAIN, len(case["call"]["products"])))
    fitting = [
        row
        for row in case["candidates"]
        if "seconds" in row
        and (row["name"] == _PLAIN_ROW or "backends" in row)
        and "compiler_options" not in row  # A layer cannot set those.
        and row["temporary_bytes"] <= (memory_budget or math.inf)
    ]
    best = min(fitting, key=lambda row: row["seconds"], default=None)
    return best and plain | {key: best[key] for key in ("backends", "tunings", "seconds") if key in best}


def _timed(workload: Workload, candidates: Mapping[str, Candidate], rounds: int, on_round: Callable[[], None]) -> Row:
    runs = {name: candidate.run for name, candidate in candidates.items() if candidate.run}
    timings = time_interleaved(runs, rounds, on_round)
    rows = []
    for name, candidate in candidates.items():
        row = {"name": name} | candidate.row
        if name in timings:
            row |= _figures(name, timings, workload)
        if candidate.choice:
            row |= choice_to_json(candidate.choice)
        rows.append(row)
    return {
        "name": f"{workload.kind}-{workload.dtype}",
        "pass": "forward+backward" if workload.backward else "forward",
        "sizes": workload.shapes.to_json(),
        "ok": not any("wrong" in row for row in rows),
        "candidates": rows,
    }


def _figures(name: str, timings: Mapping[str, Timing], workload: Workload) -> Row:
    seconds, spread = timings[name]
    row = {"seconds": seconds, "spread": spread}
    if name != _COLLECTIVE_ROW:
        row["tflops_per_device"] = workload.flops / workload.mesh.size / seconds / 1e12
    if _PLAIN_ROW in timings and name not in (_GEMM_ROW, _COLLECTIVE_ROW):
        plain = timings[_PLAIN_ROW].median
        row["speedup"] = plain / seconds
        if _GEMM_ROW in timings and plain > timings[_GEMM_ROW].median:
            gemm = timings[_GEMM_ROW].median
            row["overlap_efficiency"] = 1 - (seconds - gemm) / (plain - gemm)
    return row
