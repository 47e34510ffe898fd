"""Low-rank adaptation: a thin pair of matrices beside a layer's weights, as in Transformer Engine."""

import string
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.layout import Layout, retype, sharding_for, typed_layout
from te_cgemm._src.core.mesh import AnyMesh, roles_of, size_of


@dataclass(frozen=True)
class LowRank:
    down: jax.Array  # [*contracted, *all features but the last, rank]
    up: jax.Array  # [*all features but the last, rank, the last features]
    alpha: float | None
    op: CollectiveOp  # The layer's.
    sequence_first: bool

    def added_to(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """`y` is the layer's result for `x`. Only the thin value between the two matrices crosses the link."""
        stacked, mesh = self.up.ndim - 2, ambient_mesh()
        tokens = y.ndim - stacked - 1
        summed, outer = string.ascii_uppercase[: x.ndim - tokens], string.ascii_lowercase[:stacked]
        of_x, of_y = typed_layout(x), typed_layout(y)

        def product(subscripts: str, a: jax.Array, b: jax.Array, of_b: Layout, of_result: Layout) -> jax.Array:
            if not (mesh and mesh.explicit_axes):
                return jnp.einsum(subscripts, a, b.astype(x.dtype))
            b = retype(b.astype(x.dtype), of_b, mesh)
            return jnp.einsum(subscripts, a, b, out_sharding=sharding_for(of_result, mesh))

        of_down = of_x[tokens:] + ((),) * (stacked + 1)
        thin = product(f"...{summed},{summed}{outer}y->...{outer}y", x, self.down, of_down, of_x[:tokens])
        if mesh:
            sequence_dim = int(tokens > 1 and not self.sequence_first)
            thin = retype(self._exchanged(thin, sequence_dim, mesh), (*of_y[:-1], ()), mesh)
        term = product(f"...{outer}y,{outer}yz->...{outer}z", thin, self.up, (*of_y[tokens:-1], (), of_y[-1]), of_y)
        return y + term * (1 if self.alpha is None else self.alpha / self.down.shape[-1])

    def _exchanged(self, thin: jax.Array, dim: int, mesh: AnyMesh) -> jax.Array:
        """On Auto axes, XLA would as soon reshard a wide activation, so the layouts on both sides are pinned."""
        roles = roles_of(mesh)
        whole, split = roles.cp, roles.cp + roles.tpsp
        if self.op.is_none or not set(split) <= set(mesh.auto_axes) or thin.shape[dim] % size_of(split, mesh):
            return thin
        for axes in (split, whole) if self.op.is_all_gather else (whole, split):
            spec = (axes or None if each == dim else jax.P.UNCONSTRAINED for each in range(thin.ndim))
            thin = jax.lax.with_sharding_constraint(thin, jax.NamedSharding(mesh, jax.P(*spec)))
        return thin
