"""A global array as this process's shards, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from te_cgemm._src.core.layout import from_spec
from te_cgemm._src.core.mesh import size_of

Index = tuple[slice, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PaddedArray:
    """An array that the mesh does not divide. `padded` has zeros at the end of each such dim."""

    padded: jax.Array
    shape: tuple[int, ...] = field(metadata={"static": True})


@dataclass(frozen=True)
class LocalShard:
    """One device's part of a global array.

    `data` is `index` of an array with `global_shape` and `sharding`. Copies of it differ in `replica_id`.
    """

    data: jax.Array | np.ndarray
    index: Index
    replica_id: int
    device: jax.Device
    global_shape: tuple[int, ...]
    sharding: Sharding


def local_shards(array: jax.Array | PaddedArray) -> list[LocalShard]:
    """Return this process's shards of `array`, without padding, in the order of the devices' ids."""
    whole = array.padded if isinstance(array, PaddedArray) else array
    shards = []
    for shard in sorted(whole.addressable_shards, key=lambda shard: shard.device.id):
        index = _clipped(shard.index, array.shape)
        data = shard.data
        if _shape_of(index) != data.shape:
            data = np.asarray(data)[tuple(map(slice, _shape_of(index)))]
        shards.append(LocalShard(data, index, shard.replica_id, shard.device, array.shape, whole.sharding))
    return shards


def from_local_shards(
    shards: Sequence[Any], shape: Sequence[int] | None = None, sharding: Any = None
) -> jax.Array | PaddedArray:
    """Return the global array that has these shards on this process. Call it on every process.

    Args:
        shards: What `local_shards` gives, or one array for each local device of `sharding`, in the order of their ids.
        shape, sharding: The global array's shape and sharding. A `LocalShard` knows them.

    Returns:
        A `PaddedArray` if the mesh does not divide `shape`, else a `jax.Array`.

    Raises:
        ValueError: The number of shards, or the shape or dtype of one, does not fit the sharding.
    """
    if shards and isinstance(shards[0], LocalShard):
        shards = sorted(shards, key=lambda shard: shard.device.id)
        if shape is None:
            shape = shards[0].global_shape
        sharding = sharding or shards[0].sharding
    if shape is None or sharding is None:
        raise TypeError("from_local_shards got plain arrays, so it needs shape= and sharding=.")
    shape = tuple(shape)
    padded = _padded_shape(shape, sharding)
    indices = sorted(sharding.addressable_devices_indices_map(padded).items(), key=lambda item: item[0].id)
    if len(shards) != len(indices):
        raise ValueError(
            f"shards has {len(shards)} entries. Give one for each of this process's {len(indices)} devices."
        )
    blocks = [shard.data if isinstance(shard, LocalShard) else shard for shard in shards]
    blocks = [block if isinstance(block, jax.Array) else np.asarray(block) for block in blocks]
    shard_shape = sharding.shard_shape(padded)
    placed = []
    for number, (block, (device, index)) in enumerate(zip(blocks, indices, strict=True)):
        wanted = _shape_of(_clipped(index, shape))
        if block.shape != wanted:
            raise ValueError(
                f"shards[{number}] has shape {block.shape}. For {device} of an array {shape}, give {wanted}."
            )
        if block.dtype != blocks[0].dtype:
            raise ValueError(
                f"shards[{number}] has dtype {block.dtype} and shards[0] has {blocks[0].dtype}. Cast them alike."
            )
        padding = [(0, full - given) for full, given in zip(shard_shape, wanted, strict=True)]
        placed.append(jax.device_put(block if wanted == shard_shape else np.pad(block, padding), device))
    array = jax.make_array_from_single_device_arrays(padded, sharding, placed)
    return array if padded == shape else PaddedArray(array, shape)


def _padded_shape(shape: tuple[int, ...], sharding: Sharding) -> tuple[int, ...]:
    if not isinstance(sharding, NamedSharding):
        return shape
    if len(sharding.spec) > len(shape):
        raise ValueError(f"sharding has the spec {sharding.spec}, with more entries than shape={shape}. Shorten it.")
    parts = [size_of(axes, sharding.mesh) for axes in from_spec(sharding.spec, len(shape))]
    return tuple(math.ceil(length / count) * count for length, count in zip(shape, parts, strict=True))


def _clipped(index: Index, shape: tuple[int, ...]) -> Index:
    return tuple(slice(*part.indices(length)[:2]) for part, length in zip(index, shape, strict=True))


def _shape_of(index: Index) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)
