"""The ring's forward pass, with a backward pass whose wgrad is one GEMM over all tokens.

The plain ring adds a float32 term to the wgrad for each chunk. With short chunks and large weights, reading and
writing the accumulator costs more than the transfers that the chunks hide.
"""

from dataclasses import dataclass

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.core.cost.work import Step
from te_cgemm._src.core.workload.footprint import GATHERS, SCATTERS, Footprint
from te_cgemm._src.ops.linear.backends.base import Parts, Wgrad
from te_cgemm._src.ops.linear.backends.context import Context
from te_cgemm._src.ops.linear.backends.ring.backend import Ring
from te_cgemm._src.ops.linear.backends.ring.chunks import Chunks, fence_latest
from te_cgemm._src.ops.linear.backends.xla import by_rank, grads_beside_collectives, steps_beside_collectives
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.sizes import GemmSizes


@dataclass(frozen=True)
class Bulk(Ring):
    name = "ring-bulk"
    modelled_passes = ("backward",)

    def steps(self, sizes: GemmSizes, backward: bool, reuses_gather: bool) -> list[Step]:
        if sizes.gathers:
            return steps_beside_collectives(sizes)
        reorder_dgrad = [sizes.copy(sizes.features)] if sizes.in_order else []
        reorder_x = [] if sizes.in_order else [Step([sizes.copy(sizes.ranks * sizes.features)])]
        ring = sizes.ring([sizes.dgrad(sizes.rows), *reorder_dgrad, sizes.copy(sizes.hidden)], gathered=True)
        return [*ring, *reorder_x, Step([sizes.wgrad(sizes.tokens)]), sizes.wgrad_ready]

    def footprint(self, plan: Plan, gathers: bool, backward: bool) -> Footprint:
        if gathers and backward:
            return {GATHERS: 1, SCATTERS: 1}
        return super().footprint(plan, gathers, backward)

    def gather_gemm_grads(self, ctx: Context, x: jax.Array, weights: jax.Array, dy: Parts) -> tuple[jax.Array, Wgrad]:
        # Tied to dy, this gather of x cannot be merged with the forward one, whose result would stay in memory.
        x, arranged = fence((x, by_rank(Chunks(ctx.collectives).joined(dy), ctx.ranks)))
        return grads_beside_collectives(ctx, x, weights, arranged, 0)

    def gemm_scatter_grads(self, ctx: Context, x: Parts, weights: jax.Array, dy: jax.Array) -> tuple[Parts, Wgrad]:
        """The ring feeds the dgrad, and keeps each chunk of dy for the wgrad."""
        chunks = Chunks(ctx.collectives)
        dx: Parts = ()
        gathered: Parts = ()
        for i in range(ctx.ranks):
            arriving = chunks.pass_on(dy, i)
            dx = chunks.write(dx, i, ctx.gemms.dgrad(dy, weights, ctx.plan.dtype), in_order=len(x) == 1)
            gathered = chunks.write(gathered, i, dy, in_order=True)
            (dy, gathered), dx = fence_latest((arriving, gathered), dx)
        return ctx.pinned((dx, ctx.gemms.wgrad(chunks.joined(x), gathered[0], ctx.partial_dtype)))
