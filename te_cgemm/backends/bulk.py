"""The ring's forward pass, with a backward pass whose kernel gradient is one GEMM over all tokens.

The plain ring adds a float32 term to that gradient for each chunk. With short chunks and a large kernel, reading and
writing the accumulator costs more than the transfers that the chunks hide.
"""

from dataclasses import dataclass

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm.backends.base import GATHERS, SCATTERS, Footprint, Wide
from te_cgemm.backends.estimates import Estimate
from te_cgemm.backends.ring import Ring, fence_latest
from te_cgemm.backends.xla import by_rank, grads_beside_collectives
from te_cgemm.mesh import AnyMesh


@dataclass(frozen=True)
class Bulk(Ring):
    name = "ring-bulk"
    modelled_passes = ("backward",)

    @classmethod
    def seconds(cls, sizes: Estimate, backward: bool, reuses_gather: bool) -> float:
        rearranging = sizes.copy(sizes.ring_size * sizes.features)
        if sizes.gathers:
            return 2 * max(sizes.whole_gemm, sizes.collective) + rearranging * (sizes.has_outer_dim and sizes.in_order)
        step = sizes.chunk_gemm + sizes.reorder + sizes.copy(sizes.hidden)
        return sizes.ring(step) + sizes.whole_gemm + rearranging * (not sizes.in_order)

    @classmethod
    def footprint(cls, mesh: AnyMesh, size: int, gathers: bool, backward: bool) -> Footprint:
        return {GATHERS: 1, SCATTERS: 1} if gathers and backward else super().footprint(mesh, size, gathers, backward)

    def gather_gemm_grads(self, x: jax.Array, kernel: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]:
        # Tied to dy, this gather of x cannot be merged with the forward one, whose result would stay in memory.
        x, stacked = fence((x, by_rank(self._in_order(dy), self.size)))
        return grads_beside_collectives(self, x, kernel, stacked, 0)

    def gemm_scatter_grads(self, x: Wide, kernel: jax.Array, dy: jax.Array) -> tuple[Wide, jax.Array]:
        """The ring feeds the input gradient, and keeps each chunk of dy for the kernel's."""
        dx: Wide = ()
        gathered: Wide = ()
        for i in range(self.size):
            arriving = self.pass_on(dy, i)
            dx = self.write(dx, i, self.gemms.input_grad(dy, kernel, self.plan.dtype), in_order=len(x) == 1)
            gathered = self.write(gathered, i, dy, in_order=True)
            (dy, gathered), dx = fence_latest((arriving, gathered), dx)
        grads = dx, self.gemms.kernel_grad(self._in_order(x), gathered[0], self.partial_dtype)
        # Unfenced, XLA puts this GEMM off until a later transfer needs cover, and the gathered dy stays in memory.
        return grads if self.plan.defers_kernel_grad else fence(grads)

    def _in_order(self, wide: Wide) -> jax.Array:
        if len(wide) == 1:
            return wide[0]
        whole: Wide = ()
        for i, chunk in enumerate(wide):
            whole = self.write(whole, i, chunk, in_order=True)
        return whole[0]
