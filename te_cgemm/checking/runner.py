"""One rank's part of `te-cgemm check`. Every rank ends up with the same report."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from te_cgemm import context
from te_cgemm.backends import AUTO, named
from te_cgemm.checking import evidence, sample
from te_cgemm.checking.cases import Case, make_cases
from te_cgemm.checking.compare import FP8_LIMIT, FP8_ORACLE_LIMIT, LIMITS, Comparison
from te_cgemm.checking.data import Field
from te_cgemm.checking.settings import Settings, Sizes
from te_cgemm.checking.shards import compare_everywhere, same_shard_of
from te_cgemm.exchange import all_gather
from te_cgemm.mesh import make_mesh
from te_cgemm.recipe import RECIPES
from te_cgemm.selection import picks
from te_cgemm.selection.choice import forcing, recording_decisions, use_backend
from te_cgemm.selection.model import covering_choices
from te_cgemm.selection.picks import Choice

Report = dict[str, Any]
Results = dict[str, jax.Array]


def run_check(settings: Settings, on_case: Callable[[str], None] = lambda name: None) -> Report:
    platform = "cpu" if jax.default_backend() == "cpu" else "gpu"
    sizes = settings.sizes(jax.device_count(), platform)
    mesh, cases = make_mesh(dp=sizes.dp, tpsp=sizes.tpsp), []
    positions = sample.choose_positions(sizes, settings.seed)
    recipe = RECIPES[settings.quantize_recipe]() if settings.quantize_recipe else None
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"), context.autocast(bool(recipe), recipe):
        for case in make_cases(settings, sizes):
            on_case(case.name)
            cases += _CaseRun(case, mesh, sizes, positions).check(_choices(case, settings.backends))
    caveats = [named(name).peers_on(mesh) for name in dict.fromkeys(name for case in cases for name in case["peers"])]
    return {
        "ok": all(case["ok"] for case in cases),
        "platform": platform,
        "device": jax.local_devices()[0].device_kind,
        "jax": jax.__version__,
        "quantize_recipe": settings.quantize_recipe,
        "processes": jax.process_count(),
        "mesh": dict(mesh.shape),
        "sizes": {name: size for name, size in asdict(sizes).items() if name not in ("dp", "tpsp")},
        "oracle_tokens": sizes.batch * len(positions),
        "cases": cases,
        "warnings": [each[1] for each in caveats if each and each[1]],
    }


def _choices(case: Case, names: tuple[str, ...]) -> list[Choice]:
    """`auto` stands for all that it may choose at other sizes or on other devices, and for what it chooses here."""
    choices = []
    for name in names:
        if name != AUTO:
            choices.append(picks.everywhere(name, len(case.ops)))
            continue
        operands = {name: jax.ShapeDtypeStruct(field.shape, field.dtype) for name, field in case.operands.items()}
        with use_backend(AUTO), recording_decisions() as decisions:
            jax.eval_shape(lambda each: case.apply(each, True), operands)
        choices += [*covering_choices(len(case.ops)), tuple(each.picks for each in decisions)]
    return list(dict.fromkeys(choices))


@dataclass
class _CaseRun:
    case: Case
    mesh: Mesh
    sizes: Sizes
    positions: np.ndarray

    def check(self, choices: list[Choice]) -> list[Report]:
        case = self.case
        limit = reference_limit = LIMITS[case.cotangent.dtype.name]
        if context.current_recipe():
            limit, reference_limit = FP8_ORACLE_LIMIT, FP8_LIMIT
        operands = {name: self._place(field) for name, field in case.operands.items()}
        cotangent = self._place(case.cotangent)
        in_full = len(self.positions) == self.sizes.sequence
        sampled_cotangent = cotangent if in_full else self._place(case.cotangent, self.positions)
        own_blocks = {
            block for (_, block), device in np.ndenumerate(self.mesh.devices) if device in jax.local_devices()
        }
        oracle = sample.run_oracle(case, self.positions, self.sizes.tpsp, own_blocks).pair

        reference = self._compile(operands, cotangent, collective=False)
        trust = compare_everywhere(reference(operands, sampled_cotangent), oracle, "the reference", "oracle", limit)
        expected, reports = same_shard_of(reference(operands, cotangent)), []
        for choice in choices:
            with forcing(choice):
                ours, label = self._compile(operands, cotangent, collective=True), picks.label(choice)
            problems = evidence.backend_problems(ours.as_text() or "", choice, case.ops, self.mesh)
            problems = list(dict.fromkeys(problem for rank in all_gather("check", problems) for problem in rank))
            results = ours(operands, cotangent)
            comparisons = compare_everywhere(results, expected, label, "reference", reference_limit)
            results = results if in_full else ours(operands, sampled_cotangent)
            comparisons += compare_everywhere(results, oracle, label, "oracle", limit)
            reports.append(self._report(choice, limit, comparisons + trust, problems))
        return reports

    def _sharding(self, field: Field) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P(*field.spec))

    def _place(self, field: Field, only_at: np.ndarray | None = None) -> jax.Array:
        def make_shard(index: Any) -> np.ndarray:
            values = field.take(index)
            if only_at is not None:
                values[:, ~np.isin(np.arange(field.shape[1])[index[1]], only_at)] = 0
            return values

        return jax.make_array_from_callback(field.shape, self._sharding(field), make_shard)

    def _compile(self, operands: Results, cotangent: jax.Array, collective: bool) -> jax.stages.Compiled:
        def step(operands: Results, cotangent: jax.Array) -> Results:
            output, pull_back = jax.vjp(lambda each: self.case.apply(each, collective), operands)
            return {"output": output} | {f"d_{name}": grad for name, grad in pull_back(cotangent)[0].items()}

        shardings = {name: self._sharding(field) for name, field in self._tensors.items()}
        return jax.jit(step, out_shardings=shardings).lower(operands, cotangent).compile()

    @property
    def _tensors(self) -> Mapping[str, Field]:
        return {"output": self.case.cotangent} | {f"d_{name}": field for name, field in self.case.operands.items()}

    def _report(self, choice: Choice, limit: float, comparisons: list[Comparison], problems: list[str]) -> Report:
        failures = problems + [each.describe() for each in comparisons if not each.ok]
        stand_ins = {each.name: each.peers_on(self.mesh) for each in picks.backends_in(choice)}
        by_tensor = {name: [each for each in comparisons if each.tensor == name] for name in self._tensors}
        return {
            "name": self.case.name,
            "backend": picks.label(choice),
            **picks.to_json(choice),
            "peers": {name: peers[0] for name, peers in stand_ins.items() if peers and self.sizes.tpsp > 1},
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
