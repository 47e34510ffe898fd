"""Where the batch lies in an array, and cutting each device's sequences into two halves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from te_cgemm._src.core.layout import Layout, reduced_axes, to_spec, typed_layout

HALVES = (0, 1)


def sequences_in_halves(sequences: int) -> tuple[int, int]:
    return sequences - sequences // 2, sequences // 2


class BatchDim(NamedTuple):
    """The dim `dim` of an array is a flattened [outer, sequences, inner], and one device has `sequences` of the batch.

    In a global array `outer` counts the devices that split the batch, so cutting `sequences` sends nothing.
    """

    dim: int
    outer: int
    sequences: int
    inner: int = 1

    def half_length(self, half: int) -> int:
        return self.outer * sequences_in_halves(self.sequences)[half] * self.inner

    def half_shape(self, shape: Sequence[int], half: int) -> tuple[int, ...]:
        return (*shape[: self.dim], self.half_length(half), *shape[self.dim + 1 :])

    def at(self, dim: int) -> "BatchDim":
        return self._replace(dim=dim)

    def gathered(self, devices: int) -> "BatchDim":
        return self._replace(outer=self.outer * devices)

    def scattered(self, devices: int) -> "BatchDim | None":
        """Return the batch of one shard, or None if the shards would cut through a device's sequences."""
        return None if self.outer % devices else self._replace(outer=self.outer // devices)

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "BatchDim | None":
        """Return the batch after a reshape, or None if that spreads the sequences over several dims."""
        before = math.prod(old[: self.dim]) * self.outer
        for dim, length in enumerate(new):
            outer, rest = divmod(before, math.prod(new[:dim]))
            if outer and not rest and length % (outer * self.sequences) == 0:
                return BatchDim(dim, outer, self.sequences, length // (outer * self.sequences))
        return None


def cut(array: jax.Array, batch: BatchDim, half: int) -> jax.Array:
    first, second = (count * batch.inner for count in sequences_in_halves(batch.sequences))
    start, end = (first, first + second) if half else (0, first)
    if batch.outer == 1:
        return jax.lax.slice_in_dim(array, start, end, axis=batch.dim)
    return _folded(jax.lax.slice_in_dim(_unfolded(array, batch), start, end, axis=batch.dim + 1), batch)


def join(first: jax.Array, second: jax.Array, batch: BatchDim) -> jax.Array:
    if batch.outer == 1:
        return jax.lax.concatenate([first, second], batch.dim)
    return _folded(jax.lax.concatenate([_unfolded(first, batch), _unfolded(second, batch)], batch.dim + 1), batch)


def _unfolded(array: jax.Array, batch: BatchDim) -> jax.Array:
    """Give `outer` a dim of its own."""
    dim = batch.dim
    layout = typed_layout(array)
    shape = (*array.shape[:dim], batch.outer, array.shape[dim] // batch.outer, *array.shape[dim + 1 :])
    return _reshaped(array, shape, (*layout[: dim + 1], (), *layout[dim + 1 :]))


def _folded(array: jax.Array, batch: BatchDim) -> jax.Array:
    dim = batch.dim
    layout = typed_layout(array)
    shape = (*array.shape[:dim], array.shape[dim] * array.shape[dim + 1], *array.shape[dim + 2 :])
    return _reshaped(array, shape, (*layout[: dim + 1], *layout[dim + 2 :]))


def _reshaped(array: jax.Array, shape: tuple[int, ...], layout: Layout) -> jax.Array:
    return jax.lax.reshape(array, shape, out_sharding=to_spec(layout, reduced_axes(array)) if any(layout) else None)
