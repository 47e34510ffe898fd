"""Timing one workload's candidates on its mesh, and naming the winner."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax

from te_cgemm._src.core.choice import AUTO, OFF, Choice, choice_from_json, choice_to_json, everywhere
from te_cgemm._src.core.workload.base import Workload
from te_cgemm._src.tools.tune.attempts import Row
from te_cgemm._src.tools.tune.candidates import Builder, Candidate, at_best_settings
from te_cgemm._src.tools.tune.timing import Deadline, Timing, time_interleaved

PLAIN_ROW = "plain"
GEMM_ROW = "gemm alone"
_COLLECTIVE_ROW = "collective alone"
OUT_OF_TIME = "is left out, because the time ran out"


@dataclass(frozen=True)
class Contest:
    """What to time on a workload, and for how long."""

    backends: Sequence[str]
    rounds: int
    automatic: Choice | None = None  # What the candidate "auto" runs on, if not on what `auto` takes for the workload.
    must_run: bool = False
    with_variants: bool = True
    with_parts: bool = False
    symmetric_memory: bool = False
    on_round: Callable[[], None] = lambda: None
    deadline: Deadline = Deadline()


def time_workload(workload: Workload, contest: Contest) -> Row:
    """Return the report's case. A candidate whose results differ from the plain step's is reported, and not timed."""
    parts = workload.parts_to_time() if contest.with_parts else {}
    candidates = {name: Candidate(run) for name, run in parts.items()}
    deadline = contest.deadline
    with jax.set_mesh(workload.mesh):
        build = Builder(workload, contest.must_run)
        candidates[PLAIN_ROW] = build.plain
        for index, name in enumerate(contest.backends):
            if not deadline.leaves():
                candidates[name] = Candidate(row={"skipped": OUT_OF_TIME})
            elif name == AUTO:
                candidates[name] = build(name, contest.automatic)
            else:
                # Half of what is left, so that the settings of one backend cannot crowd out all others.
                own_deadline = deadline.share(min(2, len(contest.backends) - index))
                candidates[name] = at_best_settings(workload, name, partial(build, name), own_deadline)
        choices = {name: candidates[name].choice for name in contest.backends if candidates[name].run}
        for variant in workload.variants_to_time(choices if contest.with_variants else {}, contest.symmetric_memory):
            if deadline.leaves():
                candidates[variant.name] = build.variant(variant)
    case = timed_case(workload, candidates, contest.rounds, contest.on_round, deadline)
    return case | {"call": json.loads(workload.call.key)}


def winner(case: Row, memory_budget: int | None = None, variant: str = "") -> tuple[Choice, Row] | None:
    """Return the fastest choice within the budget of temporary bytes, and its row.

    A layer cannot set compiler options, so of the candidates that need any, only the one named `variant` takes part.
    """
    fitting = [
        row
        for row in case["candidates"]
        if "seconds" in row
        and (row["name"] == PLAIN_ROW or "backends" in row)
        and ("compiler_options" not in row or row["name"] == variant)
        and row["temporary_bytes"] <= (memory_budget or math.inf)
    ]
    if not fitting:
        return None
    best = min(fitting, key=lambda row: row["seconds"])
    return choice_from_json(best) if "backends" in best else everywhere(OFF, len(case["call"]["products"])), best


def timed_case(
    workload: Workload,
    candidates: Mapping[str, Candidate],
    rounds: int,
    on_round: Callable[[], None],
    deadline: Deadline = Deadline(),
) -> Row:
    runs = {name: candidate.run for name, candidate in candidates.items() if candidate.run}
    timings = time_interleaved(runs, rounds, on_round, deadline)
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
    seconds = timings[name].median
    row = {"seconds": seconds, "spread": timings[name].spread}
    if name != _COLLECTIVE_ROW:
        row["tflops_per_device"] = workload.flops / workload.mesh.size / seconds / 1e12
    if PLAIN_ROW in timings and name not in (GEMM_ROW, _COLLECTIVE_ROW):
        plain = timings[PLAIN_ROW].median
        row["speedup"] = plain / seconds
        if GEMM_ROW in timings and plain > timings[GEMM_ROW].median:
            gemm = timings[GEMM_ROW].median
            row["overlap_efficiency"] = 1 - (seconds - gemm) / (plain - gemm)
    return row
