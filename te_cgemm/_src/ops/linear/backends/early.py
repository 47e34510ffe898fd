"""Plain collectives, with a backward pass that finishes the wgrad first.

Under data parallelism the wgrad still has to be all-reduced, which often takes longer than all of the layer's own
transfers. XLA leaves that to the end, where nothing hides it. Here the dgrad does.
"""

from dataclasses import dataclass

import jax

from te_cgemm._src.core.cost.work import Step
from te_cgemm._src.ops.linear.backends.base import AllReduced, Parts, Wgrad
from te_cgemm._src.ops.linear.backends.context import Context
from te_cgemm._src.ops.linear.backends.xla import CollectiveOrder, Xla, transpose_step
from te_cgemm._src.ops.linear.sizes import GemmSizes


@dataclass(frozen=True)
class Early(Xla):
    name = "xla-early"
    modelled_passes = ("backward",)
    fences_all_reduce = True

    def steps(self, sizes: GemmSizes, backward: bool, reuses_gather: bool) -> list[Step]:
        gather = Step([], sizes.collective(gathered=True))
        scatter = Step([], sizes.collective(gathered=False))
        transpose = transpose_step(sizes)
        dgrad = Step([sizes.dgrad(sizes.tokens)], hides_all_reduce=True)
        gemms = [Step([sizes.wgrad(sizes.tokens)]), sizes.wgrad_ready, dgrad]
        if not sizes.gathers:
            return [gather, transpose, *gemms]
        regather = [] if reuses_gather else [gather, transpose]
        return [*regather, *gemms, scatter, transpose]

    def gather_gemm_grads(self, ctx: Context, x: jax.Array, weights: jax.Array, dy: Parts) -> tuple[jax.Array, Wgrad]:
        order = CollectiveOrder.of(ctx.plan)
        arranged = order.arranged(dy[0])
        wgrad = ctx.gemms.wgrad(ctx.collectives.all_gather(x, order.dim), arranged, ctx.partial_dtype)
        partial_sums, reduced = ctx.dgrad_beside_all_reduce(wgrad, arranged, weights, ctx.partial_dtype)
        return ctx.collectives.reduce_scatter(partial_sums, order.dim).astype(ctx.plan.dtype), AllReduced(reduced)

    def gemm_scatter_grads(self, ctx: Context, x: Parts, weights: jax.Array, dy: jax.Array) -> tuple[Parts, Wgrad]:
        order = CollectiveOrder.of(ctx.plan)
        dy = ctx.collectives.all_gather(dy, order.dim)
        wgrad = ctx.gemms.wgrad(order.arranged(x[0]), dy, ctx.partial_dtype)
        dgrad, reduced = ctx.dgrad_beside_all_reduce(wgrad, dy, weights, ctx.plan.dtype)
        return (order.restored(dgrad),), AllReduced(reduced)
