"""One rank's part of `te-cgemm check`. Every rank ends up with the same report."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from te_cgemm._src.backends import AUTO, PLAIN, named
from te_cgemm._src.cluster.exchange import all_gather
from te_cgemm._src.config import contexts
from te_cgemm._src.fp8.precision import exact_float32
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.partition.mesh import EP_AXIS, TPSP_AXIS
from te_cgemm._src.selection import picks
from te_cgemm._src.selection.choice import recording_decisions
from te_cgemm._src.selection.fastest import covering_choices
from te_cgemm._src.selection.picks import Choice
from te_cgemm._src.tools.check import evidence, sample
from te_cgemm._src.tools.check.compare import FP8_LIMIT, FP8_ORACLE_LIMIT, LIMITS
from te_cgemm._src.tools.check.loss import REDUCTIONS, LossCase
from te_cgemm._src.tools.check.mixture import check_mixture
from te_cgemm._src.tools.check.report import Report, case_report
from te_cgemm._src.tools.check.shards import compare_everywhere, same_shard_of
from te_cgemm._src.tools.layers import Layer, arrange, recipe_of
from te_cgemm._src.tools.mixture import MixtureLayer
from te_cgemm._src.tools.request import LOSS, MOE, CheckRequest


def run_check(request: CheckRequest, begin: Callable[[str], None] = lambda step: None) -> Report:
    (mesh, shapes, about), cases = arrange(request), list[Report]()
    positions = sample.choose_positions(shapes, mesh.shape[TPSP_AXIS], request.seed)
    with jax.set_mesh(mesh), exact_float32(), recipe_of(request):
        for dtype, kind in itertools.product(request.dtype or ["bfloat16"], request.kinds):
            settings, backends = (shapes, dtype, mesh, True, True, request.seed), request.backend or [AUTO]
            begin(f"checking {f'{kind}-{dtype}' if kind in (LOSS, MOE) else _name(Layer(kind, *settings))}")
            if kind == MOE:
                cases += check_mixture(MixtureLayer(kind, *settings), backends)
            elif kind == LOSS:
                cases += _check_loss(Layer("dense-all_gather", *settings), positions)
            else:
                cases += _check(layer := Layer(kind, *settings), _choices(layer, backends), positions)
    caveats = [named(name).peers_on(mesh) for name in dict.fromkeys(name for case in cases for name in case["peers"])]
    axis, role, transfers = (
        (EP_AXIS, "EP", "all-to-all") if request.is_mixture else (TPSP_AXIS, "TPSP", "all-gather or reduce-scatter")
    )
    alone = [f"The {role} size is 1, so no {transfers} was checked."] * (mesh.shape[axis] == 1)
    return {
        "ok": all(case["ok"] for case in cases),
        **about,
        "quantize_recipe": request.quantize_recipe,
        "sizes": shapes.to_json(),
        "oracle_tokens": shapes.batch * (shapes.sequence if request.is_mixture else len(positions)),
        "cases": cases,
        "warnings": [each[1] for each in caveats if each and each[1]] + alone,
    }


def _name(layer: Layer) -> str:
    return "-".join((layer.kind.partition("-")[0], *(op.value for op in layer.ops), layer.dtype))


def _choices(layer: Layer, names: Sequence[str]) -> list[Choice]:
    """`auto` stands for all that it may choose at other sizes or on other devices, and for what it chooses here."""
    asked: list[Choice | str] = []
    for name in names:
        asked += [*covering_choices(len(layer.ops)), AUTO] if name == AUTO else [picks.everywhere(name, len(layer.ops))]
    return list(dict.fromkeys(_with_settings(layer, choice) for choice in asked))


def _with_settings(layer: Layer, asked: Choice | str) -> Choice:
    with contexts.backend(asked), recording_decisions() as decisions:
        jax.eval_shape(lambda operands: layer.apply(operands, True), layer.operand_types)
    return tuple(decision.picks for decision in decisions)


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
        stand_ins = {each.name: each.peers_on(layer.mesh) for each in picks.backends_in(choice)}
        peers = {name: found[0] for name, found in stand_ins.items() if found and layer.mesh.shape[TPSP_AXIS] > 1}
        yield case_report(_name(layer), choice, limit, comparisons + trust, problems) | {"peers": peers}


def _check_loss(layer: Layer, positions: np.ndarray) -> Iterator[Report]:
    """It has plain collectives on every backend."""
    for reduction in REDUCTIONS:
        comparisons = LossCase(layer, reduction).compare(positions)
        name = f"{LOSS}-{reduction}-{layer.dtype}"
        yield case_report(name, picks.everywhere(PLAIN, 1), LIMITS[layer.dtype], comparisons, [])
