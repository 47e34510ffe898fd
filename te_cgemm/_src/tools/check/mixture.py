"""Checking `moe`, with two routers, under even and lopsided routing. Every rank runs the whole oracle."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_cgemm._src.backends import AUTO, PLAIN, PORTABLE, named
from te_cgemm._src.backends.base import PASSES
from te_cgemm._src.backends.marks import OVERFLOW, Scope
from te_cgemm._src.config import contexts
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.moe.rule import OP
from te_cgemm._src.partition.mesh import DP_AXIS, EP_AXIS, TPSP_AXIS
from te_cgemm._src.selection.picks import everywhere
from te_cgemm._src.tools import hlo
from te_cgemm._src.tools.check import mixture_oracle
from te_cgemm._src.tools.check.compare import FP8_ORACLE_LIMIT, LIMITS, Comparison
from te_cgemm._src.tools.check.report import Report, case_report
from te_cgemm._src.tools.check.shards import compare_everywhere
from te_cgemm._src.tools.layers import Arrays
from te_cgemm._src.tools.mixture import MixtureLayer
from te_cgemm._src.tools.models.shapes import Router

_MARGIN = 1e-4  # A hundred times the rounding of float32 scores.
_AUX_LOSS_PER_TOKEN = 4.0  # Far more than is usual, so that an error in its gradient shows.
_FAVOUR = 4.0  # What lopsided routing adds to a logit. Their deviation is 1.
_COUNTS = "total_recv_tokens"


def check_mixture(layer: MixtureLayer, backends: Sequence[str]) -> Iterator[Report]:
    names = dict.fromkeys(each for name in backends for each in ((PLAIN, PORTABLE) if name == AUTO else (name,)))
    limit = FP8_ORACLE_LIMIT if current_recipe() else LIMITS[layer.dtype]
    for router in (layer.shapes.router, _with_groups(layer.shapes.router)):
        routed = replace(layer, shapes=replace(layer.shapes, router=router))
        cases = {"even": Case(routed, lopsided=False), "lopsided": Case(routed, lopsided=True)}
        for name in names:
            step = cases["even"].compiled(name)
            problems = _backend_problems(step.as_text(), name) if layer.mesh.shape[EP_AXIS] > 1 else []
            for routing, case in cases.items():
                title = f"moe-{router.score_function}-{routing}-{layer.dtype}"
                yield case_report(title, everywhere(name, 1), limit, case.compare(step, name, limit), problems)


@dataclass(frozen=True)
class Case:
    layer: MixtureLayer
    lopsided: bool  # Nearly all tokens want the first experts, and none the last.

    def compiled(self, backend: str) -> Any:
        def step(operands: Arrays, cotangent: jax.Array) -> Arrays:
            def forward(operands: Arrays) -> Any:
                y, aux_loss, received = self.layer.block(operands, aux_loss_coeff=self._aux_loss_coeff)
                return (y, aux_loss), received

            (y, aux_loss), pull_back, received = jax.vjp(forward, operands, has_aux=True)
            (gradients,) = pull_back((cotangent, jnp.ones_like(aux_loss)))
            return {"output": y, "aux_loss": aux_loss, _COUNTS: received} | {f"d_{n}": d for n, d in gradients.items()}

        with contexts.backend(backend):
            return jax.jit(step).lower(*self._placed).compile()

    def compare(self, step: Any, subject: str, limit: float) -> list[Comparison]:
        def pair(name: str, shard: jax.Shard) -> tuple[np.ndarray, np.ndarray]:
            return np.asarray(shard.data), np.asarray(self._expected[name])[shard.index]

        results = step(*self._placed)
        counts = compare_everywhere({_COUNTS: results.pop(_COUNTS)}, pair, subject, "oracle", 0.0)
        return compare_everywhere(results, pair, subject, "oracle", limit) + counts

    @property
    def _aux_loss_coeff(self) -> float:
        return _AUX_LOSS_PER_TOKEN * self.layer.shapes.batch * self.layer.shapes.sequence

    @cached_property
    def _operands(self) -> dict[str, np.ndarray]:
        """A token whose routing is a near-tie is drawn again, so that rounding cannot change any choice."""
        fields, s = self.layer.fields, self.layer.shapes
        o = {name: field.take() for name, field in fields.items()}
        favour = np.zeros(s.router.num_experts, np.float32)
        if self.lopsided:
            favour[-1], favour[: s.router.num_experts_per_tok] = -3, 1
        if s.router.score_function == "softmax":
            o["gate_kernel"][0] += (favour * _FAVOUR).astype(o["x"].dtype)
        else:
            o["expert_bias"] = favour + np.random.default_rng(self.layer.seed).normal(0, 0.02, len(favour)).astype("f4")
        tokens = o["x"].reshape(-1, s.hidden)
        for attempt in itertools.count():
            if self.lopsided:
                tokens[:, 0] = 1
            is_close = mixture_oracle.route(tokens, o["gate_kernel"], o.get("expert_bias"), s.router).margins < _MARGIN
            if not is_close.any():
                break
            if attempt == 100:
                raise UsageError("At these sizes the router's scores are always tied. Raise --hidden-in.")
            tokens[is_close] = replace(fields["x"], name=f"x{attempt}", shape=tokens.shape).take([is_close])
        return o

    @cached_property
    def _placed(self) -> tuple[Arrays, jax.Array]:
        def placed(name: str, whole: np.ndarray) -> jax.Array:
            spec = self.layer.fields[name].spec if name in self.layer.fields else ()
            return jax.make_array_from_callback(whole.shape, jax.NamedSharding(mesh, jax.P(*spec)), whole.__getitem__)

        mesh = self.layer.mesh
        return {name: placed(name, each) for name, each in self._operands.items()}, self.layer.cotangent.placed_on(mesh)

    @cached_property
    def _expected(self) -> dict[str, np.ndarray]:
        s, dy, sizes = self.layer.shapes, self.layer.cotangent.take(), self.layer.mesh.shape
        expected = mixture_oracle.mixture(self._operands, s.router, dy, self._aux_loss_coeff)
        o, (dp, ep, tpsp) = self._operands, (sizes[axis] for axis in (DP_AXIS, EP_AXIS, TPSP_AXIS))
        is_chosen = mixture_oracle.route(
            o["x"].reshape(-1, s.hidden), o["gate_kernel"], o.get("expert_bias"), s.router
        )[1]
        by_group = is_chosen.reshape(dp, s.batch // dp, tpsp, s.sequence // tpsp, ep, -1).sum((1, 3, 5))
        return expected | {_COUNTS: by_group.transpose(0, 2, 1).reshape(-1, 1)}


def _with_groups(router: Router) -> Router:
    """DeepSeek-V3's kind, with half of the groups kept if the numbers allow it."""
    experts, count = router.num_experts, router.num_experts_per_tok
    groups = next((each for each in (4, 2) if experts % each == 0 and each // 2 <= count <= experts // 2), None)
    return Router(experts, count, "sigmoid", groups, groups and groups // 2, 2.5)


def _backend_problems(text: str, backend: str) -> list[str]:
    exchanges = [each for each in hlo.parse(text.splitlines()).instructions() if each.collective == "all-to-all"]
    scopes = [Scope.read(each.op_name) for each in exchanges if OVERFLOW not in each.op_name]
    least = 2 * min(named(backend).exchange_pieces)
    return [
        f"the backend {backend} did not run: the compiled {name} pass has {found} all-to-alls in place of {least}"
        for name in PASSES
        if (found := scopes.count(Scope(backend, OP, name))) < least
    ]
