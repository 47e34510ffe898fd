"""One plain collective and one GEMM for each product. XLA is free to reuse the forward gather in the backward pass."""

from dataclasses import dataclass

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.backends.base import GATHERS, PASSES, SCATTERS, Backend, Footprint, Tuning, Wide
from te_cgemm._src.backends.fences import after
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.partition.mesh import AnyMesh


@dataclass(frozen=True)
class Xla(Backend):
    name = "xla"
    exchange_pieces = (1,)
    keeps_gather = True
    modelled_passes = PASSES

    @classmethod
    def steps(cls, sizes: Sizes, tuning: Tuning, backward: bool, reuses_gather: bool) -> list[Step]:
        gather, scatter = (Step([], sizes.collective(gathered)) for gathered in (True, False))
        transpose, tokens = cls.transpose(sizes), sizes.tokens
        if not backward:
            return [gather if sizes.gathers else scatter, transpose, Step([sizes.output(tokens)])]
        dgrad, wgrad = Step([sizes.dgrad(tokens)]), Step([sizes.wgrad(tokens)])
        if not sizes.gathers:
            return [gather, transpose, dgrad, wgrad, sizes.weights_grad]
        regather = [] if reuses_gather else [gather, transpose]
        return [dgrad, wgrad._replace(send=scatter.send), transpose, *regather, sizes.weights_grad]

    @staticmethod
    def transpose(sizes: Sizes) -> Step:
        """It puts the sequence outermost for a collective. That of the wide value lies at the layer's edge."""
        copies = [sizes.copy(sizes.ranks * min(sizes.hidden, sizes.features))] if sizes.has_outer_dim else []
        return Step(copies, fuses=sizes.features <= sizes.hidden)

    @classmethod
    def footprint(cls, mesh: AnyMesh, size: int, tuning: Tuning, gathers: bool, backward: bool) -> Footprint:
        return {GATHERS: 1, SCATTERS: 1} if gathers and backward else {GATHERS if gathers != backward else SCATTERS: 1}

    def gather_gemm(self, x: jax.Array, weights: jax.Array, in_order: bool) -> Wide:
        return (self._restored(self.gemms.output(self.links.gather(x, self._dim), weights, self.plan.dtype)),)

    def gemm_scatter(self, x: Wide, weights: jax.Array) -> jax.Array:
        partial = self.gemms.output(self._arranged(x[0]), weights, self.partial_dtype)
        return self.links.scatter(partial, self._dim).astype(self.plan.dtype)

    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]:
        return grads_beside_collectives(self, x, weights, self._arranged(dy[0]), self._dim)

    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, jax.Array]:
        dy = after(self.links.gather(dy, self._dim), self.cover)
        dx = self._restored(self.gemms.input_grad(dy, weights, self.plan.dtype))
        return (dx,), self.gemms.weights_grad(self._arranged(x[0]), dy, self.partial_dtype)

    @property
    def _dim(self) -> int:
        """A collective along dim 1 transposes the narrow activation. Along dim 0 we transpose the wide one instead."""
        first = self.plan.weights[0].op
        hidden, features = self.plan.local_widths([weight for weight in self.plan.weights if weight.op == first])
        return int(hidden < features)

    def _arranged(self, wide: jax.Array) -> jax.Array:
        return wide if self._dim else by_rank(wide, self.plan.group.size)

    def _restored(self, wide: jax.Array) -> jax.Array:
        return wide if self._dim else in_token_order(wide, self.plan.group.size)


def by_rank(wide: jax.Array, size: int) -> jax.Array:
    """[t * outer, rows, features], the order of a collective along dim 0."""
    outer, _, features = wide.shape
    return wide.reshape(outer, size, -1, features).swapaxes(0, 1).reshape(size * outer, -1, features)


def in_token_order(wide: jax.Array, size: int) -> jax.Array:
    """The inverse of `by_rank`."""
    _, rows, features = wide.shape
    return wide.reshape(size, -1, rows, features).swapaxes(0, 1).reshape(-1, size * rows, features)


def steps_beside_collectives(sizes: Sizes) -> list[Step]:
    """What `grads_beside_collectives` does, after the copy that orders its operands by rank."""
    dgrad = Step([sizes.dgrad(sizes.tokens)], sizes.collective(gathered=True))
    wgrad = Step([sizes.wgrad(sizes.tokens)], sizes.collective(gathered=False))
    return [Xla.transpose(sizes), dgrad, wgrad, sizes.weights_grad]


def grads_beside_collectives(
    backend: Backend, x: jax.Array, weights: jax.Array, dy: jax.Array, dim: int
) -> tuple[jax.Array, jax.Array]:
    """An all-gather GEMM's gradients. Neither GEMM needs the collective that the fences put beside it."""
    gemms, links = backend.gemms, backend.links
    gathered, partial, dy = fence((links.gather(x, dim), gemms.input_grad(dy, weights, backend.partial_dtype), dy))
    dx, d_weights = fence((links.scatter(partial, dim), gemms.weights_grad(gathered, dy, backend.partial_dtype)))
    return dx.astype(backend.plan.dtype), d_weights
