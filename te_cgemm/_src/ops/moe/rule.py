"""The experts on one device, for tokens that have been routed, and the derivative rule.

The pieces have room for routing that is nearly even. What is left of any queue then goes in rounds, one after another,
which keep nothing for the backward pass. So no token is dropped, and memory does not depend on the routing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from te_cgemm._src.compat.variance import reduce_scatter
from te_cgemm._src.core.annotations import OVERFLOW, Scope
from te_cgemm._src.core.collectives import Collectives, NoCollectives
from te_cgemm._src.core.fences import after
from te_cgemm._src.core.mesh import Axes
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.ops.grouped_gemm.gemms import GroupedGemms, Load
from te_cgemm._src.ops.grouped_gemm.operands import Operand, of_rows, of_weights
from te_cgemm._src.ops.linear.activation import Activation
from te_cgemm._src.ops.moe import ALL_TO_ALL
from te_cgemm._src.ops.moe.pipeline import Kept, Operands, Pipeline
from te_cgemm._src.ops.moe.plan import Buffers, ExpertPlan
from te_cgemm._src.ops.moe.queues import Queues


class Names(NamedTuple):
    """By which the policies of `jax.checkpoint` know each value."""

    x: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    output: tuple[str, ...] = ()


@dataclass(frozen=True)
class Experts:
    plan: ExpertPlan
    backend: str
    buffers: Buffers
    products: GroupedGemms
    activation: Activation
    quantizers: tuple[QuantizerSet, QuantizerSet]  # Those of current scaling, which hold no state.
    names: Names

    @property
    def collectives(self) -> Collectives:
        return Collectives(self.plan.group) if self.plan.group.size > 1 else NoCollectives()

    def scope(self, direction: str) -> Any:
        return jax.named_scope(str(Scope(self.backend, ALL_TO_ALL, direction)))

    def fsdp_dims(self, which: int) -> list[tuple[int, Axes]]:
        return self.plan.fsdp_dims(self.plan.weights[which])


def load_of(plan: ExpertPlan, pieces: int) -> Load:
    """A cut between pieces goes through about two experts of the sorted queues. Only the last piece ends in a tile."""
    groups = min(plan.local_experts, (plan.local_experts + 2 * (pieces - 1)) / pieces)
    return Load(plan.visits / pieces, groups, groups - 1 + 0.5 / pieces)


def named(value: Any, names: tuple[str, ...]) -> Any:
    for name in names:
        value = checkpoint_name(value, name)
    return value


def _pipeline(experts: Experts, queues: Queues, operands: Operands, x: Operand) -> Pipeline:
    matrices = []
    for which, weights in enumerate((operands.wi, operands.wo)):
        for dim, axes in experts.fsdp_dims(which):
            weights = jax.lax.all_gather(weights, axes, axis=dim, tiled=True)
        matrices.append(of_weights(experts.quantizers[which].kernel, weights))
    pieces, rows, _ = experts.buffers
    windows = queues.in_pieces(pieces, rows, experts.plan.row_unit(rows))
    settings = experts.collectives, experts.products, experts.activation, experts.quantizers, experts.plan.dtype
    load, (wi, wo) = load_of(experts.plan, pieces), matrices
    return Pipeline(*settings, load, x, operands.visit_weights, wi, wo, operands.bias, windows)


def _with_rounds(experts: Experts, queues: Queues, main: Pipeline, total: Any, work: Callable[[Pipeline], Any]) -> Any:
    """`total`, plus the `work` of each round."""
    pieces, piece_rows, rows = experts.buffers
    if not rows:
        return total
    # Also between EP groups, because all devices of a program must make the same collectives.
    others = tuple(axis for axis in experts.plan.summed_axes if axis not in experts.plan.group.axes)
    longest = jax.lax.pmax(queues.lengths.max(), others) if others else queues.lengths.max()

    def one_round(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        first, total = state
        window = queues.window(jnp.full(len(queues.kept), first), jnp.full(len(queues.kept), rows), rows)
        return first + rows, jax.tree.map(jnp.add, total, work(replace(main, windows=[window])))

    start = jnp.int32(pieces * piece_rows), total
    with jax.named_scope(OVERFLOW):
        return jax.lax.while_loop(lambda state: state[0] < longest, one_round, start)[1]


def _forward(experts: Experts, queues: Queues, operands: Operands) -> tuple[jax.Array, Any]:
    with experts.scope("forward"):
        x = of_rows(experts.quantizers[0].x, operands.x, travels=True)
        main = _pipeline(experts, queues, operands, x)
        names = experts.names.x, experts.names.hidden, experts.names.x
        kept = [Kept._make(map(named, each, names)) for each in main.up()]
        y = _with_rounds(experts, queues, main, main.down(kept), lambda each: each.down(each.up()))
        return y.astype(operands.x.dtype), (queues, operands._replace(x=x), kept)


def _backward(experts: Experts, saved: Any, cotangent: jax.Array) -> tuple[None, Operands]:
    queues, operands, kept = saved
    with experts.scope("backward"):
        if experts.fsdp_dims(0) or experts.fsdp_dims(1):  # Otherwise XLA would keep the forward pass's gathers.
            operands = operands._replace(wi=after(operands.wi, cotangent), wo=after(operands.wo, cotangent))
        main = _pipeline(experts, queues, operands, operands.x)
        dy = of_rows(experts.quantizers[1].dgrad, cotangent, travels=True)
        found = _with_rounds(experts, queues, main, main.gradients(kept, dy), lambda one: one.gradients(one.up(), dy))
        matrices = []
        for which, gradient in enumerate((found.wi, found.wo)):
            for dim, axes in experts.fsdp_dims(which):
                gradient = reduce_scatter(gradient, axes, dim)
            matrices.append(gradient)
        d_wi, d_wo = matrices
        return None, found._replace(x=found.x.astype(cotangent.dtype), wi=d_wi, wo=d_wo)


run_experts = jax.custom_vjp(lambda experts, queues, operands: _forward(experts, queues, operands)[0], (0,))
run_experts.defvjp(_forward, _backward)
