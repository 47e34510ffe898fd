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
    op: CollectiveOp  # The layer's collective.
    sequence_first: bool

    def added_to(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """Add the low-rank term to `y`, the layer's result for `x`. Only the thin inner value crosses the link."""
        mesh = ambient_mesh()
        stacked_ndim = self.up.ndim - 2
        token_ndim = y.ndim - stacked_ndim - 1
        # The einsums' letters. "y" is the rank, and "z" is the last dim of the features.
        summed = string.ascii_uppercase[: x.ndim - token_ndim]
        stacked = string.ascii_lowercase[:stacked_ndim]
        x_layout = typed_layout(x)
        y_layout = typed_layout(y)

        def product(subscripts: str, lhs: jax.Array, rhs: jax.Array, rhs_layout: Layout, layout: Layout) -> jax.Array:
            rhs = rhs.astype(x.dtype)
            if not (mesh and mesh.explicit_axes):
                return jnp.einsum(subscripts, lhs, rhs)
            return jnp.einsum(subscripts, lhs, retype(rhs, rhs_layout, mesh), out_sharding=sharding_for(layout, mesh))

        down_layout = x_layout[token_ndim:] + ((),) * (stacked_ndim + 1)
        subscripts = f"...{summed},{summed}{stacked}y->...{stacked}y"
        thin = product(subscripts, x, self.down, down_layout, x_layout[:token_ndim])
        if mesh:
            sequence_dim = 1 if token_ndim > 1 and not self.sequence_first else 0
            thin = retype(self._exchanged(thin, sequence_dim, mesh), (*y_layout[:-1], ()), mesh)
        up_layout = (*y_layout[token_ndim:-1], (), y_layout[-1])
        term = product(f"...{stacked}y,{stacked}yz->...{stacked}z", thin, self.up, up_layout, y_layout)
        scale = 1 if self.alpha is None else self.alpha / self.down.shape[-1]
        return y + term * scale

    def _exchanged(self, thin: jax.Array, sequence_dim: int, mesh: AnyMesh) -> jax.Array:
        """Pin the layouts on both sides of the collective. On Auto axes, XLA might reshard a full-width activation."""
        roles = roles_of(mesh)
        whole = roles.cp
        split = roles.cp + roles.tpsp
        if self.op.is_none or not set(split) <= set(mesh.auto_axes) or thin.shape[sequence_dim] % size_of(split, mesh):
            return thin
        before_and_after = (split, whole) if self.op.is_all_gather else (whole, split)
        for axes in before_and_after:
            spec = ((axes or None) if dim == sequence_dim else jax.P.UNCONSTRAINED for dim in range(thin.ndim))
            thin = jax.lax.with_sharding_constraint(thin, jax.NamedSharding(mesh, jax.P(*spec)))
        return thin
