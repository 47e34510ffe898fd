"""One rank's part of `te-cgemm check`. Every rank ends up with the same report."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from te_cgemm._src.backends import AUTO, PLAIN, named
from te_cgemm._src.cluster.exchange import all_gather
from te_cgemm._src.config import contexts
from te_cgemm._src.fp8.precision import exact_float32
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.partition.mesh import TPSP_AXIS
from te_cgemm._src.selection import picks
from te_cgemm._src.selection.choice import recording_decisions
from te_cgemm._src.selection.fastest import covering_choices
from te_cgemm._src.selection.picks import Choice
from te_cgemm._src.tools.check import evidence, sample
from te_cgemm._src.tools.check.compare import FP8_LIMIT, FP8_ORACLE_LIMIT, LIMITS, Comparison
from te_cgemm._src.tools.check.loss import REDUCTIONS, LossCase
from te_cgemm._src.tools.check.shards import compare_everywhere, same_shard_of
from te_cgemm._src.tools.layers import Layer, arrange, recipe_of
from te_cgemm._src.tools.request import LOSS, CheckRequest

Report = dict[str, Any]


def run_check(request: CheckRequest, begin: Callable[[str], None] = lambda step: None) -> Report:
    (mesh, shapes, about), cases = arrange(request), list[Report]()
    positions = sample.choose_positions(shapes, mesh.shape[TPSP_AXIS], request.seed)
    with jax.set_mesh(mesh), exact_float32(), recipe_of(request):
        for dtype, kind in itertools.product(request.dtype or ["bfloat16"], request.kinds):
            layer = Layer("dense-all_gather" if kind == LOSS else kind, shapes, dtype, mesh, True, True, request.seed)
            begin(f"checking {f'{kind}-{dtype}' if kind == LOSS else _name(layer)}")
            if kind == LOSS:
                cases += _check_loss(layer, positions)
            else:
                cases += _check(layer, _choices(layer, request.backend or [AUTO]), positions)
    caveats = [named(name).peers_on(mesh) for name in dict.fromkeys(name for case in cases for name in case["peers"])]
    alone = ["The TPSP size is 1, so no all-gather or reduce-scatter was checked."] * (mesh.shape[TPSP_AXIS] == 1)
    return {
        "ok": all(case["ok"] for case in cases),
        **about,
        "quantize_recipe": request.quantize_recipe,
        "sizes": shapes.to_json(),
        "oracle_tokens": shapes.batch * len(positions),
        "cases": cases,
        "warnings": [each[1] for each in caveats if each and each[1]] + alone,
    }


def _name(layer: Layer) -> str:
    return "-".join((layer.kind.partition("-")[0], *(op.value for op in layer.ops), layer.dtype))


def _choices(layer: Layer, names: Sequence[str]) -> list[Choice]:
    """`auto` stands for all that it may choose at other sizes or on other devices, and for what it chooses here."""
    choices = []
    for name in names:
        if name != AUTO:
            choices.append(picks.everywhere(name, len(layer.ops)))
            continue
        with contexts.backend(AUTO), recording_decisions() as decisions:
            jax.eval_shape(lambda operands: layer.apply(operands, True), layer.operand_types)
        choices += [*covering_choices(len(layer.ops)), tuple(each.picks for each in decisions)]
    return list(dict.fromkeys(choices))


def _check(layer: Layer, choices: Sequence[Choice], positions: np.ndarray) -> Iterator[Report]:
    limit, reference_limit = (FP8_ORACLE_LIMIT, FP8_LIMIT) if current_recipe() else (LIMITS[layer.dtype],) * 2
    operands, cotangent = layer.operands(), layer.cotangent.placed_on(layer.mesh)
    in_full = len(positions) == layer.shapes.sequence
    sampled = cotangent if in_full else layer.cotangent.placed_on(layer.mesh, only_at=positions)
    oracle, reference = sample.run_oracle(layer, positions).pair, layer.step(collective=False)
    trust = compare_everywhere(reference(operands, sampled)[0], oracle, "the reference", "oracle", limit)
    expected = same_shard_of(reference(operands, cotangent)[0])
    for choice in choices:
        with contexts.backend(choice):
            ours, label = layer.step(collective=True).lower(operands, cotangent).compile(), picks.label(choice)
        problems = evidence.backend_problems(ours.as_text(), choice, layer.ops, layer.mesh)
        problems = list(dict.fromkeys(problem for rank in all_gather("check", problems) for problem in rank))
        results = ours(operands, cotangent)[0]
        comparisons = compare_everywhere(results, expected, label, "reference", reference_limit)
        results = results if in_full else ours(operands, sampled)[0]
        comparisons += compare_everywhere(results, oracle, label, "oracle", limit)
        yield _report(layer, choice, limit, comparisons + trust, problems)


def _check_loss(layer: Layer, positions: np.ndarray) -> Iterator[Report]:
    """It has plain collectives on every backend."""
    for reduction in REDUCTIONS:
        comparisons = LossCase(layer, reduction).compare(positions)
        report = _report(layer, picks.everywhere(PLAIN, 1), LIMITS[layer.dtype], comparisons, [])
        yield report | {"name": f"{LOSS}-{reduction}-{layer.dtype}"}


def _report(layer: Layer, choice: Choice, limit: float, comparisons: list[Comparison], problems: list[str]) -> Report:
    failures = problems + [each.describe() for each in comparisons if not each.ok]
    stand_ins = {each.name: each.peers_on(layer.mesh) for each in picks.backends_in(choice)}
    by_tensor = {name: [each for each in comparisons if each.tensor == name] for name in layer.results}
    by_tensor = {name: group for name, group in by_tensor.items() if group}
    return {
        "name": _name(layer),
        "backend": picks.label(choice),
        **picks.to_json(choice),
        "peers": {name: peers[0] for name, peers in stand_ins.items() if peers and layer.mesh.shape[TPSP_AXIS] > 1},
        "ok": not failures,
        "limit": limit,
        "errors": {name: _number(max(each.error for each in group)) for name, group in by_tensor.items()},
        "failures": failures,
        "comparisons": [_as_json(each) for group in by_tensor.values() for each in group],
    }


def _as_json(comparison: Comparison) -> Report:
    return {
        "tensor": comparison.tensor,
        "subject": comparison.subject.removeprefix("the "),
        "against": comparison.against,
        "ok": comparison.ok,
        "limit": comparison.limit,
        "error": _number(comparison.error),
        "overall_error": _number(comparison.overall),
        "worst_rank": comparison.worst_shard.rank,
        "worst_shard": comparison.worst_shard.where,
        "wrong_ranks": list(comparison.wrong_ranks),
    }


def _number(error: float) -> float | None:
    """JSON has no infinity."""
    return float(f"{error:.3g}") if math.isfinite(error) else None
