"""One plain collective and one GEMM for each product. XLA is free to reuse the forward gather in the backward pass."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.core.choice import PLAIN
from te_cgemm._src.core.cost.work import Step
from te_cgemm._src.core.fences import after
from te_cgemm._src.core.workload.footprint import GATHERS, SCATTERS, Footprint
from te_cgemm._src.ops.linear.backends.base import ModelledBackend, Parts, Wgrad
from te_cgemm._src.ops.linear.backends.context import Context
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.sizes import GemmSizes


@dataclass(frozen=True)
class Xla(ModelledBackend):
    name = PLAIN

    def steps(self, sizes: GemmSizes, backward: bool, reuses_gather: bool) -> list[Step]:
        gather = Step([], sizes.collective(gathered=True))
        scatter = Step([], sizes.collective(gathered=False))
        transpose = transpose_step(sizes)
        if not backward:
            return [gather if sizes.gathers else scatter, transpose, Step([sizes.output(sizes.tokens)])]
        dgrad = Step([sizes.dgrad(sizes.tokens)])
        wgrad = Step([sizes.wgrad(sizes.tokens)])
        if not sizes.gathers:
            return [gather, transpose, dgrad, wgrad, sizes.wgrad_ready]
        regather = [] if reuses_gather else [gather, transpose]
        return [dgrad, wgrad._replace(send=scatter.send), transpose, *regather, sizes.wgrad_ready]

    def footprint(self, plan: Plan, gathers: bool, backward: bool) -> Footprint:
        if gathers and backward:
            return {GATHERS: 1, SCATTERS: 1}
        return {GATHERS if gathers or backward else SCATTERS: 1}

    def gather_gemm(self, ctx: Context, x: jax.Array, weights: jax.Array, in_order: bool) -> Parts:
        order = CollectiveOrder.of(ctx.plan)
        gathered = ctx.collectives.all_gather(x, order.dim)
        return (order.restored(ctx.gemms.output(gathered, weights, ctx.plan.dtype)),)

    def gemm_scatter(self, ctx: Context, x: Parts, weights: jax.Array) -> jax.Array:
        order = CollectiveOrder.of(ctx.plan)
        partial_sums = ctx.gemms.output(order.arranged(x[0]), weights, ctx.partial_dtype)
        return ctx.collectives.reduce_scatter(partial_sums, order.dim).astype(ctx.plan.dtype)

    def gather_gemm_grads(self, ctx: Context, x: jax.Array, weights: jax.Array, dy: Parts) -> tuple[jax.Array, Wgrad]:
        order = CollectiveOrder.of(ctx.plan)
        return grads_beside_collectives(ctx, x, weights, order.arranged(dy[0]), order.dim)

    def gemm_scatter_grads(self, ctx: Context, x: Parts, weights: jax.Array, dy: jax.Array) -> tuple[Parts, Wgrad]:
        order = CollectiveOrder.of(ctx.plan)
        dy = after(ctx.collectives.all_gather(dy, order.dim), ctx.wgrad_done)
        dgrad = order.restored(ctx.gemms.dgrad(dy, weights, ctx.plan.dtype))
        return (dgrad,), ctx.gemms.wgrad(order.arranged(x[0]), dy, ctx.partial_dtype)


class CollectiveOrder(NamedTuple):
    """The dim along which whole collectives run, and the order that this gives the tokens.

    A collective along dim 1 transposes the seq-sharded value. Along dim 0 we transpose the feature-sharded one instead.
    """

    dim: int
    ranks: int

    @staticmethod
    def of(plan: Plan) -> "CollectiveOrder":
        """Return the order that transposes the smaller value."""
        hidden, features = plan.local_widths(plan.products[0])
        return CollectiveOrder(int(hidden < features), plan.group.size)

    def arranged(self, value: jax.Array) -> jax.Array:
        return value if self.dim else by_rank(value, self.ranks)

    def restored(self, value: jax.Array) -> jax.Array:
        return value if self.dim else in_token_order(value, self.ranks)


def by_rank(value: jax.Array, ranks: int) -> jax.Array:
    """Return a feature-sharded value as [t * outer, rows, features], the order of a collective along dim 0."""
    outer, _, features = value.shape
    return value.reshape(outer, ranks, -1, features).swapaxes(0, 1).reshape(ranks * outer, -1, features)


def in_token_order(value: jax.Array, ranks: int) -> jax.Array:
    """Undo `by_rank`."""
    _, rows, features = value.shape
    return value.reshape(ranks, -1, rows, features).swapaxes(0, 1).reshape(-1, ranks * rows, features)


def transpose_step(sizes: GemmSizes) -> Step:
    """Return the copy that `CollectiveOrder` costs. That of a feature-sharded value lies at the layer's edge."""
    copies = [sizes.copy(sizes.ranks * min(sizes.hidden, sizes.features))] if sizes.has_outer_dim else []
    return Step(copies, fuses=sizes.features <= sizes.hidden)


def steps_beside_collectives(sizes: GemmSizes) -> list[Step]:
    """Return what `grads_beside_collectives` does, after the copy that orders its operands by rank."""
    dgrad = Step([sizes.dgrad(sizes.tokens)], sizes.collective(gathered=True))
    wgrad = Step([sizes.wgrad(sizes.tokens)], sizes.collective(gathered=False))
    return [transpose_step(sizes), dgrad, wgrad, sizes.wgrad_ready]


def grads_beside_collectives(
    ctx: Context, x: jax.Array, weights: jax.Array, dy: jax.Array, dim: int
) -> tuple[jax.Array, jax.Array]:
    """Return an all-gather GEMM's gradients. Neither GEMM needs the collective that the fences put beside it."""
    gathered = ctx.collectives.all_gather(x, dim)
    partial_sums = ctx.gemms.dgrad(dy, weights, ctx.partial_dtype)
    gathered, partial_sums, dy = fence((gathered, partial_sums, dy))
    dgrad = ctx.collectives.reduce_scatter(partial_sums, dim)
    dgrad, wgrad = fence((dgrad, ctx.gemms.wgrad(gathered, dy, ctx.partial_dtype)))
    return dgrad.astype(ctx.plan.dtype), wgrad
