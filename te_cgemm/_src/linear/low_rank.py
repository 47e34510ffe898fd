"""Low-rank adaptation: a thin pair of matrices beside a layer's weights, as in Transformer Engine."""

import string
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.partition.layout import Layout, retype, sharding_for, typed_layout


class LowRank(NamedTuple):
    down: jax.Array  # [*contracted, *all features but the last, rank]
    up: jax.Array  # [*all features but the last, rank, the last features]
    alpha: float | None

    def added_to(self, y: jax.Array, x: jax.Array) -> jax.Array:
        """`y` is the layer's result for `x`. Only the thin value between the two matrices changes its layout."""
        stacked = self.up.ndim - 2
        contracting = self.down.ndim - stacked - 1
        tokens, mesh = x.ndim - contracting, ambient_mesh()
        summed, outer = string.ascii_uppercase[:contracting], string.ascii_lowercase[:stacked]

        def product(subscripts: str, a: jax.Array, b: jax.Array, layout: Layout) -> jax.Array:
            sharding = sharding_for(layout, mesh) if mesh and mesh.explicit_axes else None
            return jnp.einsum(subscripts, a, b.astype(x.dtype), out_sharding=sharding)

        up, of_y = self.up, typed_layout(y)
        thin = product(f"...{summed},{summed}{outer}y->...{outer}y", x, self.down, typed_layout(x)[:tokens])
        if mesh:
            thin, up = retype(thin, (*of_y[:-1], ()), mesh), retype(up, (*of_y[tokens:-1], (), of_y[-1]), mesh)
        scale = 1 if self.alpha is None else self.alpha / self.down.shape[-1]
        return y + product(f"...{outer}y,{outer}yz->...{outer}z", thin, up, of_y) * scale
