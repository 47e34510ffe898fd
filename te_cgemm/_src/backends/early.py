"""Plain collectives, with a backward pass that finishes the weights' gradient first.

Under data parallelism that gradient still has to be summed over devices, which often takes longer than all of the
layer's own transfers. XLA leaves it to the end, where nothing hides it. Here the input's gradient does.
"""

from dataclasses import dataclass
from typing import Any

import jax

from te_cgemm._src.backends.base import Tuning, Wide
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.backends.xla import Xla


@dataclass(frozen=True)
class Early(Xla):
    name = "xla-early"
    modelled_passes = ("backward",)
    fences_sums = True

    @classmethod
    def steps(cls, sizes: Sizes, tuning: Tuning, backward: bool, reuses_gather: bool) -> list[Step]:
        gather, scatter = (Step([], sizes.collective(gathered)) for gathered in (True, False))
        transpose, tokens = cls.transpose(sizes), sizes.tokens
        gemms = [Step([sizes.wgrad(tokens)]), sizes.weights_grad, Step([sizes.dgrad(tokens)], hides_sum=True)]
        if not sizes.gathers:
            return [gather, transpose, *gemms]
        regather = [] if reuses_gather else [gather, transpose]
        return [*regather, *gemms, scatter, transpose]

    def sums_itself(self, gathers: bool) -> bool:
        return True

    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, Any]:
        stacked = self._arranged(dy[0])
        d_weights = self.gemms.weights_grad(self.links.gather(x, self._dim), stacked, self.partial_dtype)
        partial, sums = self.beside_sum(d_weights, stacked, weights, self.partial_dtype)
        return self.links.scatter(partial, self._dim).astype(self.plan.dtype), sums

    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, Any]:
        dy = self.links.gather(dy, self._dim)
        d_weights = self.gemms.weights_grad(self._arranged(x[0]), dy, self.partial_dtype)
        dx, sums = self.beside_sum(d_weights, dy, weights, self.plan.dtype)
        return (self._restored(dx),), sums
