"""Random arrays whose every entry is a function of its index, so that any rank can make any part without the whole."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_cgemm._src.core.mesh import AnyMesh

Selection = Sequence[slice | np.ndarray]
_BLOCK = 1 << 18  # About this many entries are generated at a time.


@dataclass(frozen=True)
class Field:
    """A random array whose entries are uniform, with the given mean and standard deviation, and rounded to `dtype`."""

    name: str
    shape: tuple[int, ...]
    spec: tuple[Any, ...]
    dtype: DTypeLike
    seed: int
    deviation: float = 1.0
    mean: float = 0.0
    grain: float = 0.0

    @property
    def is_floating(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    def on_grid(self, grain: float) -> "Field":
        """Return this field with entries that are multiples of `grain`, unless that is 0."""
        return replace(self, grain=grain)

    def take(self, selection: Selection = ()) -> np.ndarray:
        """Return the entries at the outer product of one slice or index array for each leading dim."""
        parts = [*selection, *[slice(None)] * (len(self.shape) - len(selection))]
        *leading, columns = (
            np.arange(length, dtype=np.uint32)[part] for length, part in zip(self.shape, parts, strict=True)
        )
        rows = np.array([zlib.crc32(f"{self.name}/{self.seed}".encode())], np.uint32)
        for indices in leading:
            rows = _mix(rows[:, None] + _mix(indices)).reshape(-1)
        values = np.empty((len(rows), len(columns)), self.dtype)
        step = max(1, _BLOCK // len(columns))
        mixed_columns = _mix(columns)
        for start in range(0, len(rows), step):
            bits = _mix(rows[start : start + step, None] + mixed_columns).view(np.int32)
            block = bits.astype(np.float32) * (self.deviation * math.sqrt(3) / 2**31) + self.mean
            if self.grain:
                block = np.round(block / self.grain) * self.grain
            values[start : start + step] = block
        return values.reshape(*map(len, leading), len(columns))

    def type_on(self, mesh: AnyMesh) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=jax.NamedSharding(mesh, jax.P(*self.spec)))

    def placed_on(self, mesh: AnyMesh, only_at: np.ndarray | None = None) -> jax.Array:
        """Return the array on the mesh. If `only_at` is given, it is zero at all other positions of the sequence."""

        def make_shard(index: Any) -> np.ndarray:
            values = self.take(index)
            if only_at is not None:
                positions = np.arange(self.shape[1])[index[1]]
                values[:, ~np.isin(positions, only_at)] = 0
            return values

        return jax.make_array_from_callback(self.shape, self.type_on(mesh).sharding, make_shard)


def _mix(bits: np.ndarray) -> np.ndarray:
    """Apply a bijection of uint32 in which every input bit affects every output bit."""
    for multiplier in (0x9E3779B1, 0x85EBCA77):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return bits ^ (bits >> 15)
