"""Each collective as t - 1 point-to-point transfers, each beside a GEMM on one device's share of the tokens.

Chunk i of a device is the tokens that belong to the rank i places after it. A gather passes chunks from neighbour to
neighbour. A scatter sends each partial sum straight to its owner, which adds them in float32, so that the rounding
error does not grow with the size of the ring.

Left alone, XLA merges the chunk GEMMs or folds the adds into them, and nothing overlaps. So every step passes all that
it reads and writes through `optimization_barrier`, which leaves the scheduler one transfer and one GEMM to pair.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as fence

from te_cgemm._src.backends.base import LEFT_OUT, PASSES, PERMUTES, Backend, Footprint, Tuning, Wide
from te_cgemm._src.backends.work import Sizes, Step, Work
from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.partition.mesh import AnyMesh


@dataclass(frozen=True)
class Ring(Backend):
    name = "ring"
    cuts_wide_into = "chunks"
    exchange_pieces = (4, 2, 8)
    modelled_passes = PASSES
    alone = LEFT_OUT

    @classmethod
    def steps(cls, sizes: Sizes, tuning: Tuning, backward: bool, reuses_gather: bool) -> list[Step]:
        reorder = [sizes.copy(sizes.features)] * sizes.in_order
        total = Work((sizes.ranks + 1) * sizes.chunk_bytes(gathered=False))
        if not backward:
            ring = sizes.ring([sizes.output(sizes.rows), *reorder], sizes.gathers)
            return ring if sizes.gathers else [*ring, Step([total])]
        accumulator = 4 * sizes.hidden * sizes.features
        gemm, rounding = sizes.dgrad(sizes.rows), Work(1.5 * accumulator)
        term = sizes.wgrad(sizes.rows)._replace(accumulator_traffic=2 * accumulator)
        if sizes.gathers:
            rings = [*sizes.ring([gemm, *reorder], True), *sizes.ring([term], False)]
            return [*rings, Step([total, rounding]), sizes.weights_grad]
        return [*sizes.ring([gemm, *reorder, *reorder, term], True), Step([rounding]), sizes.weights_grad]

    @classmethod
    def footprint(cls, mesh: AnyMesh, size: int, tuning: Tuning, gathers: bool, backward: bool) -> Footprint:
        return {PERMUTES: size - 1}

    def gather_gemm(self, x: jax.Array, weights: jax.Array, in_order: bool) -> Wide:
        y: Wide = ()
        for i in range(self.size):
            arriving = self.pass_on(x, i)
            y = self.write(y, i, self.gemms.output(x, weights, self.plan.dtype), in_order)
            x, y = fence_latest(arriving, y)
        return y

    def gemm_scatter(self, x: Wide, weights: jax.Array) -> jax.Array:
        arrived: list[jax.Array] = []
        partial = self.gemms.output(self.read(x, 1), weights, self.partial_dtype)
        for i in range(1, self.size):
            partial, weights, arrived = fence((partial, weights, arrived))
            arrived.append(self.links.send(partial, i))
            partial = self.gemms.output(self.read(x, i + 1), weights, self.partial_dtype)
        return self._total([*arrived, partial])

    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]:
        """Two rings take turns: x comes round again behind the input gradient, which leaves behind the weights'."""
        # Tied to dy, this gather of x cannot be merged with the forward one, whose result would stay in memory.
        x, dy = fence_latest(x, dy)
        arrived: list[jax.Array] = []
        d_weights = None
        chunk = own = self.read(dy, 0)
        for i in range(1, self.size):
            arriving, following = self.pass_on(x, i - 1), self.read(dy, i)
            partial = self.gemms.input_grad(following, weights, self.partial_dtype)
            arriving, partial, x, chunk = fence((arriving, partial, x, chunk))
            arrived.append(self.links.send(partial, i))
            d_weights = self._accumulate(d_weights, x, chunk)
            x, weights, d_weights, arrived = fence((arriving, weights, d_weights, arrived))
            chunk = following
        d_weights = self._accumulate(d_weights, x, chunk)
        return self._total([*arrived, self.gemms.input_grad(own, weights, self.partial_dtype)]), d_weights

    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, jax.Array]:
        """One gather of dy feeds both gradients."""
        dx: Wide = ()
        d_weights = None
        for i in range(self.size):
            arriving = self.pass_on(dy, i)
            dx = self.write(dx, i, self.gemms.input_grad(dy, weights, self.plan.dtype), in_order=len(x) == 1)
            d_weights = self._accumulate(d_weights, self.read(x, i), dy)
            if arriving is not None:
                (dy, d_weights), dx = fence_latest((arriving, d_weights), dx)
        assert d_weights is not None
        return dx, d_weights

    @property
    def size(self) -> int:
        return self.plan.group.size

    def pass_on(self, chunk: jax.Array, i: int) -> jax.Array | None:
        """Chunk i + 1, if there is one."""
        return self.links.send(chunk, -1) if i + 1 < self.size else None

    def owner(self, i: int) -> jax.Array:
        """`i` is fenced, or XLA would build it into each chunk's copy, and compile a kernel for each chunk."""
        return jax.lax.rem(self.links.rank().astype(jnp.uint32) + fence(jnp.uint32(i)), jnp.uint32(self.size))

    def read(self, wide: Wide, i: int) -> jax.Array:
        if len(wide) == self.size:
            return wide[i % self.size]
        rows = wide[0].shape[1] // self.size
        return jax.lax.dynamic_slice_in_dim(wide[0], self.owner(i) * rows, rows, axis=1)

    def write(self, wide: Wide, i: int, chunk: jax.Array, in_order: bool) -> Wide:
        if not in_order:
            return (*wide, chunk)
        outer, rows, features = chunk.shape
        if not wide:
            blank = jax.lax.empty((outer, self.size * rows, features), chunk.dtype)
            wide = (vary_over(blank, varying_axes(chunk)),)
        return (jax.lax.dynamic_update_slice_in_dim(wide[0], chunk, self.owner(i) * rows, axis=1),)

    def _accumulate(self, total: jax.Array | None, x: jax.Array, dy: jax.Array) -> jax.Array:
        term = self.gemms.weights_grad(x, dy, self.sum_dtype)
        return term if total is None else total + term

    def _total(self, partials: list[jax.Array]) -> jax.Array:
        first, *rest = (partial.astype(self.sum_dtype) for partial in fence(partials))
        return sum(rest, first).astype(self.plan.dtype)


def fence_latest(others: Any, wide: Wide) -> tuple[Any, Wide]:
    """Fence `others` with the last entry of `wide` alone, so that earlier chunks can be used and freed."""
    others, latest = fence((others, wide[-1]))
    return others, (*wide[:-1], latest)
