"""A device's chunks in a ring. Chunk i holds the tokens that belong to the rank i places after this one."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as fence

from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.ops.linear.backends.base import Parts


@dataclass(frozen=True)
class Chunks:
    collectives: Collectives

    @property
    def count(self) -> int:
        return self.collectives.group.size

    def pass_on(self, chunk: jax.Array, i: int) -> jax.Array | None:
        """Send chunk i to the neighbour, and return chunk i + 1 if there is one."""
        return self.collectives.permute(chunk, -1) if i + 1 < self.count else None

    def owner(self, i: int) -> jax.Array:
        # Unfenced, XLA would build `i` into each chunk's copy, and compile a kernel for each chunk.
        return jax.lax.rem(self.collectives.rank().astype(jnp.uint32) + fence(jnp.uint32(i)), jnp.uint32(self.count))

    def read(self, parts: Parts, i: int) -> jax.Array:
        if len(parts) == self.count:
            return parts[i % self.count]
        rows = parts[0].shape[1] // self.count
        return jax.lax.dynamic_slice_in_dim(parts[0], self.owner(i) * rows, rows, axis=1)

    def write(self, parts: Parts, i: int, chunk: jax.Array, in_order: bool) -> Parts:
        if not in_order:
            return (*parts, chunk)
        outer, rows, features = chunk.shape
        if not parts:
            blank = jax.lax.empty((outer, self.count * rows, features), chunk.dtype)
            parts = (vary_over(blank, varying_axes(chunk)),)
        return (jax.lax.dynamic_update_slice_in_dim(parts[0], chunk, self.owner(i) * rows, axis=1),)

    def joined(self, parts: Parts) -> jax.Array:
        """Return a feature-sharded value with its tokens in order."""
        if len(parts) == 1:
            return parts[0]
        whole: Parts = ()
        for i, chunk in enumerate(parts):
            whole = self.write(whole, i, chunk, in_order=True)
        return whole[0]


def fence_latest(others: Any, parts: Parts) -> tuple[Any, Parts]:
    """Fence `others` with the last of the parts alone, so that earlier chunks can be used and freed."""
    others, latest = fence((others, parts[-1]))
    return others, (*parts[:-1], latest)
