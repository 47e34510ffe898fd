"""The collectives that an op makes within a group of devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import reduce_scatter
from te_cgemm._src.core.fences import after
from te_cgemm._src.core.plan import Group


@dataclass(frozen=True)
class Collectives:
    group: Group

    def rank(self) -> jax.Array:
        return jax.lax.axis_index(self.group.axes)

    def permute(self, chunk: jax.Array, distance: int) -> jax.Array:
        """Send to the rank `distance` places on, while receiving from the one as many places back."""
        # JAX versions disagree on how ppermute numbers several axes, unless they are in the mesh's order.
        index, size = self.group.mesh_order_index, self.group.size
        pairs = [(index[rank], index[(rank + distance) % size]) for rank in range(size)]
        return jax.lax.ppermute(chunk, self.group.axes_in_mesh_order, pairs)

    def all_gather(self, chunk: jax.Array, dim: int) -> jax.Array:
        return jax.lax.all_gather(chunk, self.group.axes, axis=dim, tiled=True)

    def reduce_scatter(self, partial: jax.Array, dim: int) -> jax.Array:
        return reduce_scatter(partial, self.group.axes, dim)

    def all_to_all(self, parts: jax.Array, groups: Sequence[Sequence[int]] | None = None) -> jax.Array:
        """Split the first dim among the ranks, or among those of each group, and return what they have sent here."""
        return jax.lax.all_to_all(parts, self.group.axes, 0, 0, axis_index_groups=groups, tiled=True)


@dataclass(frozen=True)
class NoCollectives(Collectives):
    """The collectives of a device that has no peers."""

    group: Group = field(default_factory=lambda: Group((), 1, (), (0,)))

    def rank(self) -> jax.Array:
        return jnp.int32(0)

    def all_gather(self, chunk: jax.Array, dim: int) -> jax.Array:
        return chunk

    def reduce_scatter(self, partial: jax.Array, dim: int) -> jax.Array:
        return partial

    def all_to_all(self, parts: jax.Array, groups: Sequence[Sequence[int]] | None = None) -> jax.Array:
        return parts


@dataclass(frozen=True)
class MockCollectives(Collectives):
    """The collectives of a rank that is timed alone. A transfer takes no time, and brings an existing array."""

    own_rank: jax.Array
    array_of: Callable[[tuple[int, ...]], jax.Array]  # It returns an array of the given shape.
    bandwidth: float  # A backend that makes its own transfers throttles them to this.

    def rank(self) -> jax.Array:
        return self.own_rank

    def permute(self, chunk: jax.Array, distance: int) -> jax.Array:
        return chunk

    def all_gather(self, chunk: jax.Array, dim: int) -> jax.Array:
        return self._arrival(chunk, dim, chunk.shape[dim] * self.group.size)

    def reduce_scatter(self, partial: jax.Array, dim: int) -> jax.Array:
        return self._arrival(partial, dim, partial.shape[dim] // self.group.size)

    def _arrival(self, sent: jax.Array, dim: int, length: int) -> jax.Array:
        """Return an array that waits for what was sent, so that XLA must still compute that."""
        return after(self.array_of((*sent.shape[:dim], length, *sent.shape[dim + 1 :])), sent)
