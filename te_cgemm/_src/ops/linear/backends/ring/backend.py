"""Each collective as t - 1 point-to-point transfers, each beside a GEMM on one device's share of the tokens.

A gather passes chunks from neighbour to neighbour. A scatter sends each partial sum straight to its owner, which adds
them in float32, so that the rounding error does not grow with the size of the ring.

Left alone, XLA merges the chunk GEMMs or folds the adds into them, and nothing overlaps. So every step passes all that
it reads and writes through `optimization_barrier`, which leaves the scheduler one transfer and one GEMM to pair.
"""

from dataclasses import dataclass

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.core.cost.work import KernelCost, Step
from te_cgemm._src.core.workload.footprint import PERMUTES, Footprint
from te_cgemm._src.ops.linear.backends import RING
from te_cgemm._src.ops.linear.backends.base import ModelledBackend, Parts, Wgrad
from te_cgemm._src.ops.linear.backends.context import Context
from te_cgemm._src.ops.linear.backends.ring.chunks import Chunks, fence_latest
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.sizes import GemmSizes


@dataclass(frozen=True)
class Ring(ModelledBackend):
    name = RING
    cuts_into = "chunks"

    def steps(self, sizes: GemmSizes, backward: bool, reuses_gather: bool) -> list[Step]:
        reorder = [sizes.copy(sizes.features)] if sizes.in_order else []
        total = KernelCost((sizes.ranks + 1) * sizes.chunk_bytes(gathered=False))
        if not backward:
            ring = sizes.ring([sizes.output(sizes.rows), *reorder], sizes.gathers)
            return ring if sizes.gathers else [*ring, Step([total])]
        accumulator = 4 * sizes.hidden * sizes.features
        rounding = KernelCost(1.5 * accumulator)
        dgrad = sizes.dgrad(sizes.rows)
        wgrad = sizes.wgrad(sizes.rows)._replace(accumulator_traffic=2 * accumulator)
        if sizes.gathers:
            rings = [*sizes.ring([dgrad, *reorder], True), *sizes.ring([wgrad], False)]
            return [*rings, Step([total, rounding]), sizes.wgrad_ready]
        return [*sizes.ring([dgrad, *reorder, *reorder, wgrad], True), Step([rounding]), sizes.wgrad_ready]

    def footprint(self, plan: Plan, gathers: bool, backward: bool) -> Footprint:
        return {PERMUTES: plan.group.size - 1}

    def gather_gemm(self, ctx: Context, x: jax.Array, weights: jax.Array, in_order: bool) -> Parts:
        chunks = Chunks(ctx.collectives)
        y: Parts = ()
        for i in range(ctx.ranks):
            arriving = chunks.pass_on(x, i)
            y = chunks.write(y, i, ctx.gemms.output(x, weights, ctx.plan.dtype), in_order)
            x, y = fence_latest(arriving, y)
        return y

    def gemm_scatter(self, ctx: Context, x: Parts, weights: jax.Array) -> jax.Array:
        chunks = Chunks(ctx.collectives)
        arrived: list[jax.Array] = []
        partial_sums = ctx.gemms.output(chunks.read(x, 1), weights, ctx.partial_dtype)
        for i in range(1, ctx.ranks):
            partial_sums, weights, arrived = fence((partial_sums, weights, arrived))
            arrived.append(ctx.collectives.permute(partial_sums, i))
            partial_sums = ctx.gemms.output(chunks.read(x, i + 1), weights, ctx.partial_dtype)
        return _total(ctx, [*arrived, partial_sums])

    def gather_gemm_grads(self, ctx: Context, x: jax.Array, weights: jax.Array, dy: Parts) -> tuple[jax.Array, Wgrad]:
        """Two rings take turns: x comes round again behind the dgrad, which leaves behind the wgrad."""
        chunks = Chunks(ctx.collectives)
        # Tied to dy, this gather of x cannot be merged with the forward one, whose result would stay in memory.
        x, dy = fence_latest(x, dy)
        arrived: list[jax.Array] = []
        wgrad = None
        chunk = own = chunks.read(dy, 0)
        for i in range(1, ctx.ranks):
            arriving = chunks.pass_on(x, i - 1)
            following = chunks.read(dy, i)
            partial_sums = ctx.gemms.dgrad(following, weights, ctx.partial_dtype)
            arriving, partial_sums, x, chunk = fence((arriving, partial_sums, x, chunk))
            arrived.append(ctx.collectives.permute(partial_sums, i))
            wgrad = _accumulate_wgrad(ctx, wgrad, x, chunk)
            x, weights, wgrad, arrived = fence((arriving, weights, wgrad, arrived))
            chunk = following
        wgrad = _accumulate_wgrad(ctx, wgrad, x, chunk)
        return _total(ctx, [*arrived, ctx.gemms.dgrad(own, weights, ctx.partial_dtype)]), wgrad

    def gemm_scatter_grads(self, ctx: Context, x: Parts, weights: jax.Array, dy: jax.Array) -> tuple[Parts, Wgrad]:
        """One gather of dy feeds both gradients."""
        chunks = Chunks(ctx.collectives)
        dx: Parts = ()
        wgrad = None
        for i in range(ctx.ranks):
            arriving = chunks.pass_on(dy, i)
            dx = chunks.write(dx, i, ctx.gemms.dgrad(dy, weights, ctx.plan.dtype), in_order=len(x) == 1)
            wgrad = _accumulate_wgrad(ctx, wgrad, chunks.read(x, i), dy)
            if arriving is not None:
                (dy, wgrad), dx = fence_latest((arriving, wgrad), dx)
        assert wgrad is not None
        return dx, wgrad


def _accumulate_wgrad(ctx: Context, total: jax.Array | None, x: jax.Array, dy: jax.Array) -> jax.Array:
    term = ctx.gemms.wgrad(x, dy, ctx.accumulator_dtype)
    return term if total is None else total + term


def _total(ctx: Context, terms: list[jax.Array]) -> jax.Array:
    first, *rest = (term.astype(ctx.accumulator_dtype) for term in fence(terms))
    return sum(rest, first).astype(ctx.plan.dtype)
