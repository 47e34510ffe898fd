"""`te-cgemm bench` on single layers."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from te_cgemm._src import backends
from te_cgemm._src.backends import AUTO, PLAIN, RING
from te_cgemm._src.backends.base import LOOPED_BACK, PERMUTES
from te_cgemm._src.cluster.exchange import all_gather
from te_cgemm._src.config import contexts
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.config.xla import CONNECTED
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.selection import picks
from te_cgemm._src.selection.choice import Decision, recording_decisions
from te_cgemm._src.selection.picks import Choice
from te_cgemm._src.tools.bench.parts import Share
from te_cgemm._src.tools.bench.ring_options import RingOptions, ring_options
from te_cgemm._src.tools.bench.timing import Timing, time_interleaved
from te_cgemm._src.tools.bench.tuning import tune
from te_cgemm._src.tools.check.compare import FP8_LIMIT, LIMITS
from te_cgemm._src.tools.check.shards import compare_everywhere, same_shard_of
from te_cgemm._src.tools.explain.function import memory_of
from te_cgemm._src.tools.layers import Arrays, Layer

Row = dict[str, Any]
_WINDOWED = {"xla_gpu_threshold_for_windowed_einsum_mib": 0, "xla_gpu_multi_streamed_windowed_einsum": True}


@dataclass
class Candidate:
    call: Any = None
    row: Row = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)

    @property
    def choice(self) -> Choice:
        return tuple(each.picks for each in self.decisions)


Build = Callable[[Choice | str], Candidate]


def bench_layer(
    layer: Layer, asked: Sequence[str], rounds: int, on_round: Callable[[], None], symmetric_memory: bool = False
) -> Row:
    share, in_fp8 = Share.of(layer), current_recipe() is not None
    # These two stand for the layer only in its own dtype.
    parts = {} if in_fp8 else {"gemm alone": share.whole_gemms(), "collective alone": share.collectives()}
    candidates = {name: Candidate(call) for name, call in parts.items()}
    with jax.set_mesh(layer.mesh):
        operands = layer.operands()
        build = partial(compile_candidate, layer, operands)
        candidates["plain"] = build(None)
        others = _candidates(layer, asked, _present(backends.LISTED), build)
        if layer.backward and not asked:
            others |= _forward_only(others, build)
        if jax.default_backend() != "cpu":
            others = {"windowed einsum": _compile_with(layer, operands, None, _WINDOWED)} | others
            for variant in () if asked else ring_options(layer.mesh, symmetric_memory):
                others[variant.name] = ring_under(variant, layer, operands, others[AUTO].choice)
    return time_if_right(layer, candidates, others, rounds, on_round)


def time_if_right(
    layer: Layer,
    baselines: dict[str, Candidate],
    others: dict[str, Candidate],
    rounds: int,
    on_round: Callable[[], None],
) -> Row:
    """One of `others` whose results differ from the plain baseline's is reported, and not timed."""
    expected, limit = (
        same_shard_of(baselines["plain"].call()[0]),
        FP8_LIMIT if current_recipe() else LIMITS[layer.dtype],
    )
    for name, candidate in others.items():
        if candidate.call:
            comparisons = compare_everywhere(candidate.call()[0], expected, name, "plain result", limit)
            if wrong := [each.describe() for each in comparisons if not each.ok]:
                candidate.call, candidate.row = None, {"wrong": wrong}
    call = next(json.loads(each.decisions[0].call) for each in others.values() if each.decisions)
    return time_candidates(layer, baselines | others, rounds, on_round) | {"call": call}


def bench_alone(
    layer: Layer, asked: Sequence[str], link_bandwidth: float, rounds: int, on_round: Callable[[], None]
) -> Row:
    """One rank's work with no other rank, over whole GEMMs of the same arithmetic."""
    share, able = Share.of(layer), [each for each in backends.every() if each.alone]
    if unable := set(asked) - {AUTO, *(each.name for each in able)}:
        names = ", ".join(each.name for each in able)
        raise UsageError(f"--single-gpu cannot run the backend {unable.pop()}. Give one of {names}.")

    def build(choice: Choice | str) -> Candidate:
        with contexts.backend(choice), recording_decisions() as decisions:
            return Candidate(share.alone(link_bandwidth), {}, decisions)

    usual = _present(each.name for each in able if layer.backward or each.modelled_passes != ("backward",))
    candidates = _candidates(layer, asked, usual, build, with_auto=layer.backward)
    case = time_candidates(layer, {"gemm alone": Candidate(share.whole_gemms())} | candidates, rounds, on_round)
    gemm, link = case["candidates"][0]["seconds"], share.link_bytes / link_bandwidth
    for row in (row for row in case["candidates"] if "seconds" in row):
        row["cost"] = row["seconds"] / gemm
        if {backends.named(name).alone for pair in row.get("backends", ()) for name in pair} == {LOOPED_BACK}:
            row |= {"link_seconds": link, "over_limit": row["seconds"] / max(gemm, link)}
    return case


def winner(case: Row, memory_budget: int | None) -> Row | None:
    """The entry to save. Plain XLA's win is recorded as the plain backend, which compiles to the same collectives."""
    plain = {"call": case["call"]} | picks.to_json(picks.everywhere(PLAIN, len(case["call"]["products"])))
    ours = [row for row in case["candidates"] if "seconds" in row and (row["name"] == "plain" or "backends" in row)]
    ours = [row for row in ours if "compiler_options" not in row]  # A layer cannot set those.
    fitting = [row for row in ours if row["temporary_bytes"] <= (memory_budget or math.inf)]
    best = min(fitting, key=lambda row: row["seconds"], default=None)
    return best and plain | {key: best[key] for key in ("backends", "tunings", "seconds") if key in best}


def _present(names: Iterable[str]) -> list[str]:
    """Those that any rank has, the plain one first."""
    found = [name for name in names if any(all_gather("timing", backends.named(name).is_present()))]
    return sorted(found, key=lambda name: name != PLAIN)


def _candidates(
    layer: Layer, asked: Sequence[str], usual: Sequence[str], build: Build, with_auto: bool = True
) -> dict[str, Candidate]:
    """Each backend at its best tuning. One that refuses is an error only if it was asked for."""
    candidates = {}
    for name in asked or [*usual, *[AUTO] * with_auto]:
        try:
            candidates[name] = build(name if name == AUTO else tune(name, layer, lambda choice: build(choice).call))
        except NotImplementedError as refusal:
            if asked:
                raise
            candidates[name] = Candidate(row={"skipped": f"is left out. {refusal}"})
    return candidates


def _forward_only(candidates: dict[str, Candidate], build: Build) -> dict[str, Candidate]:
    """A backend that `auto` has no model of may win one pass and lose the other."""
    mixed: dict[str, Candidate] = {}
    automatic = candidates[AUTO].choice
    for name, each in candidates.items():
        if each.call and name != AUTO and not backends.named(name).modelled_passes:
            choice = tuple((own[0], usual[1]) for own, usual in zip(each.choice, automatic, strict=True))
            mixed |= {} if choice in (each.choice, automatic) else {f"{name} forward": build(choice)}
    return mixed


def compile_candidate(layer: Layer, operands: Arrays, choice: Choice | str | None, options: Any = None) -> Candidate:
    """A saved ring must also win in a step that has no options, so by default its communicator is the whole job."""
    with contexts.backend(choice or PLAIN), recording_decisions() as decisions:
        compiled = (
            layer.step(collective=choice is not None).lower(operands).compile({CONNECTED: False} | (options or {}))
        )
    return Candidate(partial(compiled, operands), dict(memory_of(compiled)), decisions)


def ring_under(variant: RingOptions, layer: Layer, operands: Arrays, automatic: Choice) -> Candidate:
    """`auto`'s choice if that has a ring, and otherwise the ring."""
    if variant.obstacle:
        return Candidate(row={"skipped": f"is left out, because {variant.obstacle}"})
    footprints = (backend.footprint(layer.mesh, 2, (), False, False) for backend in picks.backends_in(automatic))
    has_ring = any(PERMUTES in footprint for footprint in footprints)
    candidate = _compile_with(layer, operands, automatic if has_ring else RING, variant.options)
    candidate.row |= {"compiler_options": variant.options}
    return candidate


def _compile_with(layer: Layer, operands: Arrays, choice: Choice | str | None, options: Any) -> Candidate:
    """Under options that this XLA or NCCL may refuse, when it compiles or when it first runs."""
    candidate = Candidate()

    def compile_it() -> None:
        nonlocal candidate
        candidate = compile_candidate(layer, operands, choice, options)

    if problem := _failure_on_any_rank(compile_it):
        return Candidate(row={"skipped": f"does not compile: {problem}"})
    if problem := _failure_on_any_rank(lambda: jax.block_until_ready(candidate.call())):
        return Candidate(row={"skipped": f"does not run: {problem}"})
    return candidate


def _failure_on_any_rank(action: Callable[[], Any]) -> str:
    try:
        action()
        problem = ""
    except jax.errors.JaxRuntimeError as error:
        problem = str(error).partition("\n")[0][:200]
    return max(all_gather("timing", problem))


def _figures(name: str, timings: dict[str, Timing], layer: Layer) -> Row:
    if name not in timings:
        return {}
    seconds, row = timings[name].median, {"seconds": timings[name].median, "spread": timings[name].spread}
    if name != "collective alone":
        row["tflops_per_device"] = layer.flops / layer.mesh.size / seconds / 1e12
    if "plain" in timings and not name.endswith("alone"):
        plain = timings["plain"].median
        row["speedup"] = plain / seconds
        if "gemm alone" in timings and plain > (gemm := timings["gemm alone"].median):
            row["overlap_efficiency"] = 1 - (seconds - gemm) / (plain - gemm)
    return row


def time_candidates(layer: Layer, candidates: dict[str, Candidate], rounds: int, on_round: Callable[[], None]) -> Row:
    timings = time_interleaved({name: each.call for name, each in candidates.items() if each.call}, rounds, on_round)
    rows = [
        {"name": name} | each.row | _figures(name, timings, layer) | (picks.to_json(each.choice) if each.choice else {})
        for name, each in candidates.items()
    ]
    return {
        "name": f"{layer.kind}-{layer.dtype}",
        "pass": "forward+backward" if layer.backward else "forward",
        "sizes": layer.shapes.to_json(),
        "ok": not any("wrong" in row for row in rows),
        "candidates": rows,
    }
