"""`te-cgemm bench` on single layers."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from te_cgemm import backends, context
from te_cgemm.backends import AUTO, PLAIN
from te_cgemm.backends.base import LOOPED_BACK
from te_cgemm.benchmarks.parts import Share
from te_cgemm.benchmarks.timing import Timing, time_interleaved
from te_cgemm.benchmarks.tuning import tune
from te_cgemm.benchmarks.workloads import Arrays, LayerWorkload
from te_cgemm.checking.compare import FP8_LIMIT, LIMITS
from te_cgemm.checking.shards import compare_everywhere, same_shard_of
from te_cgemm.errors import UsageError
from te_cgemm.exchange import all_gather
from te_cgemm.schedule.explain import memory_of
from te_cgemm.selection import picks
from te_cgemm.selection.choice import Decision, forcing, recording_decisions
from te_cgemm.selection.picks import Choice

Row = dict[str, Any]
_WINDOWED = {"xla_gpu_threshold_for_windowed_einsum_mib": 0, "xla_gpu_multi_streamed_windowed_einsum": True}


@dataclass
class _Candidate:
    call: Any = None
    row: Row = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)

    @property
    def choice(self) -> Choice:
        return tuple(each.picks for each in self.decisions)


Build = Callable[[Choice | str], _Candidate]


def bench_layer(workload: LayerWorkload, asked: tuple[str, ...], rounds: int, on_round: Callable[[], None]) -> Row:
    share, candidates = Share.of(workload), {}
    if context.current_recipe() is None:  # These two stand for the layer only in its own dtype.
        candidates = {
            "gemm alone": _Candidate(share.whole_gemms()),
            "collective alone": _Candidate(share.collectives()),
        }
    with jax.set_mesh(workload.mesh):
        operands = workload.random_operands()
        build = partial(_compile, workload, operands)
        candidates["plain"] = plain = build(None)
        others = _candidates(workload, asked, _present(backends.LISTED), build)
        if workload.backward and not asked:
            others |= _forward_only(others, build)
        if jax.default_backend() != "cpu":
            others = {"windowed einsum": _compile_windowed(workload, operands)} | others
    assert plain.call
    expected = same_shard_of(plain.call())
    limit = LIMITS[workload.dtype] if context.current_recipe() is None else FP8_LIMIT
    for name, candidate in others.items():
        if candidate.call:
            comparisons = compare_everywhere(candidate.call(), expected, name, "plain result", limit)
            if wrong := [each.describe() for each in comparisons if not each.ok]:
                candidate.call, candidate.row = None, {"wrong": wrong}
    candidates |= others
    timings = time_interleaved({name: each.call for name, each in candidates.items() if each.call}, rounds, on_round)
    rows = [{"name": name} | each.row | _figures(name, timings, workload) for name, each in candidates.items()]
    for row, candidate in zip(rows, candidates.values(), strict=True):
        if candidate.decisions:
            row |= picks.to_json(candidate.choice)
    call = next(json.loads(each.decisions[0].call) for each in others.values() if each.decisions)
    return _case(workload, rows) | {"call": call}


def bench_alone(
    workload: LayerWorkload, asked: tuple[str, ...], link_bandwidth: float, rounds: int, on_round: Callable[[], None]
) -> Row:
    """One rank's work with no other rank, over whole GEMMs of the same arithmetic."""
    share, able = Share.of(workload), [each for each in backends.every() if each.alone]
    if unable := set(asked) - {AUTO, *(each.name for each in able)}:
        names = ", ".join(each.name for each in able)
        raise UsageError(f"--single-gpu cannot run the backend {unable.pop()}. Give one of {names}.")

    def build(choice: Choice | str) -> _Candidate:
        with forcing(choice), recording_decisions() as decisions:
            return _Candidate(share.alone(link_bandwidth), {}, decisions)

    usual = _present(each.name for each in able if workload.backward or each.modelled_passes != ("backward",))
    candidates = _candidates(workload, asked, usual, build, with_auto=workload.backward)
    calls = {"gemm alone": share.whole_gemms()} | {name: each.call for name, each in candidates.items() if each.call}
    timings, link = time_interleaved(calls, rounds, on_round), share.link_bytes / link_bandwidth
    gemm, rows = timings["gemm alone"].median, []
    for name, candidate in ({"gemm alone": _Candidate()} | candidates).items():
        row: Row = {"name": name} | candidate.row | _figures(name, timings, workload)
        if name in timings:
            row["cost"] = row["seconds"] / gemm
        if candidate.call:
            row |= picks.to_json(candidate.choice)
            if all(each.alone == LOOPED_BACK for each in picks.backends_in(candidate.choice)):
                row |= {"link_seconds": link, "over_limit": row["seconds"] / max(gemm, link)}
        rows.append(row)
    return _case(workload, rows)


def winner(case: Row, memory_budget: int | None) -> Row | None:
    """The entry to save. Plain XLA's win is recorded as the plain backend, which compiles to the same collectives."""
    usable = [
        row
        for row in case["candidates"]
        if "seconds" in row
        and (row["name"] == "plain" or "backends" in row)
        and row["temporary_bytes"] <= (memory_budget or float("inf"))
    ]
    if not usable:
        return None
    best = min(usable, key=lambda row: row["seconds"])
    plain = picks.to_json(picks.everywhere(PLAIN, len(case["call"]["products"])))
    return (
        {"call": case["call"]} | plain | {key: best[key] for key in ("backends", "tunings", "seconds") if key in best}
    )


def _present(names: Iterable[str]) -> list[str]:
    """Those that any rank has, the plain one first."""
    found = [name for name in names if any(all_gather("timing", backends.named(name).is_present()))]
    return sorted(found, key=lambda name: name != PLAIN)


def _candidates(
    workload: LayerWorkload, asked: Sequence[str], usual: Sequence[str], build: Build, with_auto: bool = True
) -> dict[str, _Candidate]:
    """Each backend at its best tuning. One that refuses is an error only if it was asked for."""
    candidates = {}
    for name in asked or [*usual, *[AUTO] * with_auto]:
        try:
            candidates[name] = build(name if name == AUTO else tune(name, workload, lambda choice: build(choice).call))
        except NotImplementedError as refusal:
            if asked:
                raise
            candidates[name] = _Candidate(row={"skipped": f"is left out. {refusal}"})
    return candidates


def _forward_only(candidates: dict[str, _Candidate], build: Build) -> dict[str, _Candidate]:
    """A backend that `auto` has no model of may win one pass and lose the other."""
    mixed: dict[str, _Candidate] = {}
    automatic = candidates[AUTO].choice
    for name, each in candidates.items():
        if each.call and name != AUTO and not backends.named(name).modelled_passes:
            choice = tuple((own[0], usual[1]) for own, usual in zip(each.choice, automatic, strict=True))
            mixed |= {} if choice in (each.choice, automatic) else {f"{name} forward": build(choice)}
    return mixed


def _compile(workload: LayerWorkload, operands: Arrays, choice: Choice | str | None, options: Any = None) -> _Candidate:
    with forcing(choice or PLAIN), recording_decisions() as decisions:
        compiled = workload.step(collective=choice is not None).lower(operands).compile(options)  # type: ignore[attr-defined]
    return _Candidate(partial(compiled, operands), dict(memory_of(compiled)), decisions)


def _compile_windowed(workload: LayerWorkload, operands: Arrays) -> _Candidate:
    try:
        candidate, problem = _compile(workload, operands, None, _WINDOWED), ""
    except jax.errors.JaxRuntimeError as error:
        candidate, problem = _Candidate(), str(error).partition("\n")[0][:200]
    problem = max(all_gather("timing", problem))
    return _Candidate(row={"skipped": f"does not compile: {problem}"}) if problem else candidate


def _figures(name: str, timings: dict[str, Timing], workload: LayerWorkload) -> Row:
    if name not in timings:
        return {}
    seconds, row = timings[name].median, {"seconds": timings[name].median, "spread": timings[name].spread}
    if name != "collective alone":
        row["tflops_per_device"] = workload.flops / workload.mesh.size / seconds / 1e12
    if "plain" in timings and not name.endswith("alone"):
        plain = timings["plain"].median
        row["speedup"] = plain / seconds
        if "gemm alone" in timings and plain > (gemm := timings["gemm alone"].median):
            row["overlap_efficiency"] = 1 - (seconds - gemm) / (plain - gemm)
    return row


def _case(workload: LayerWorkload, rows: list[Row]) -> Row:
    s = workload.shapes
    return {
        "name": f"{workload.name}-{workload.dtype}",
        "pass": "forward+backward" if workload.backward else "forward",
        "sizes": {"batch": s.batch, "sequence": s.sequence, "hidden_in": s.hidden, "hidden_out": s.ffn},
        "ok": not any("wrong" in row for row in rows),
        "candidates": rows,
    }
