"""The ring's forward pass, with a backward pass whose weights' gradient is one GEMM over all tokens.

The plain ring adds a float32 term to that gradient for each chunk. With short chunks and large weights, reading and
writing the accumulator costs more than the transfers that the chunks hide.
"""

from dataclasses import dataclass

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.backends.base import GATHERS, SCATTERS, Footprint, Tuning, Wide
from te_cgemm._src.backends.ring.backend import Ring, fence_latest
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.backends.xla import by_rank, grads_beside_collectives, steps_beside_collectives
from te_cgemm._src.partition.mesh import AnyMesh


@dataclass(frozen=True)
class Bulk(Ring):
    name = "ring-bulk"
    modelled_passes = ("backward",)

    @classmethod
    def steps(cls, sizes: Sizes, tuning: Tuning, backward: bool, reuses_gather: bool) -> list[Step]:
        if sizes.gathers:
            return steps_beside_collectives(sizes)
        wgrad, rearranging = sizes.wgrad(sizes.tokens), [Step([sizes.copy(sizes.ranks * sizes.features)])]
        chunk = [sizes.dgrad(sizes.rows), *[sizes.copy(sizes.features)] * sizes.in_order, sizes.copy(sizes.hidden)]
        return [*sizes.ring(chunk, True), *rearranging * (not sizes.in_order), Step([wgrad]), sizes.weights_grad]

    @classmethod
    def footprint(cls, mesh: AnyMesh, size: int, tuning: Tuning, gathers: bool, backward: bool) -> Footprint:
        if gathers and backward:
            return {GATHERS: 1, SCATTERS: 1}
        return super().footprint(mesh, size, tuning, gathers, backward)

    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]:
        # Tied to dy, this gather of x cannot be merged with the forward one, whose result would stay in memory.
        x, stacked = fence((x, by_rank(self._in_order(dy), self.size)))
        return grads_beside_collectives(self, x, weights, stacked, 0)

    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, jax.Array]:
        """The ring feeds the input gradient, and keeps each chunk of dy for the weights'."""
        dx: Wide = ()
        gathered: Wide = ()
        for i in range(self.size):
            arriving = self.pass_on(dy, i)
            dx = self.write(dx, i, self.gemms.input_grad(dy, weights, self.plan.dtype), in_order=len(x) == 1)
            gathered = self.write(gathered, i, dy, in_order=True)
            (dy, gathered), dx = fence_latest((arriving, gathered), dx)
        return self.pinned((dx, self.gemms.weights_grad(self._in_order(x), gathered[0], self.partial_dtype)))

    def _in_order(self, wide: Wide) -> jax.Array:
        if len(wide) == 1:
            return wide[0]
        whole: Wide = ()
        for i, chunk in enumerate(wide):
            whole = self.write(whole, i, chunk, in_order=True)
        return whole[0]
