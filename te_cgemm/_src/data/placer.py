"""Where the rows of a host batch go on the mesh."""

import functools
import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from te_cgemm._src.core.mesh import Axes, as_axes, size_of


class Leaf(NamedTuple):
    name: str
    values: np.ndarray
    spec: PartitionSpec
    has_rows: bool

    @property
    def row_axes(self) -> Axes:
        return as_axes(self.spec[0]) if self.has_rows else ()


@dataclass(frozen=True)
class Placer:
    """The rules that place a host batch on the mesh. A block is the run of rows that one device holds."""

    mesh: Mesh
    specs: Any  # The user's, or None.
    default_axes: Axes
    per_process: bool

    def leaves(self, batch: Any) -> list[Leaf]:
        leaves = jax.tree.leaves_with_path(batch)
        if self.specs is None:
            specs = [jax.P(self.default_axes) if values.ndim else jax.P() for _, values in leaves]
        else:
            specs = jax.tree.leaves(jax.tree.broadcast(self.specs, batch))
        found = []
        for (path, values), spec in zip(leaves, specs, strict=True):
            has_rows = values.ndim > 0 and (self.specs is None or bool(len(spec) and spec[0]))
            name = f"batch{jax.tree_util.keystr(path)}"
            found.append(Leaf(name, values, spec if values.ndim else jax.P(), has_rows))
        return found

    def rows(self, batch: Any) -> int:
        """Return the number of rows of a batch, or raise if it cannot be placed as it is."""
        leaves = self.leaves(batch)
        lengths = {len(leaf.values) for leaf in leaves if leaf.has_rows}
        if not lengths:
            remedy = "Give it an array" if self.specs is None else "Start an array's spec with a mesh axis"
            raise ValueError(f"No leaf of the batch is split by row. {remedy}.")
        if len(lengths) > 1:
            raise ValueError(f"The leaves that are split by row have {sorted(lengths)} rows. Give them all one number.")
        for leaf in leaves:
            _require_integers_to_fit(leaf)
        return lengths.pop()

    def row_multiple(self, batch: Any) -> int:
        """Return the number that must divide the rows which this process is given."""
        return int(np.lcm.reduce([len(self._own_blocks(leaf)) for leaf in self.leaves(batch)]))

    def checksums(self, batch: Any) -> dict[str, str]:
        """Return a checksum of each leaf, under a key that is the same on the processes that must agree on it."""
        found = {}
        for leaf in self.leaves(batch):
            checksum = zlib.crc32(leaf.values.reshape(-1).view(np.uint8))
            found[f"{leaf.name} {self._own_blocks(leaf)}"] = f"{leaf.values.dtype}{leaf.values.shape} {checksum}"
        return found

    def place(self, batch: Any, size: int) -> Any:
        """Return the batch as global arrays, with this process's rows padded to `size`."""
        return jax.tree.unflatten(jax.tree.structure(batch), [self._place(leaf, size) for leaf in self.leaves(batch)])

    def mask(self, batch: Any, size: int) -> jax.Array:
        """Return a global array that is True for the real rows, and False for the padding."""
        first = next(leaf for leaf in self.leaves(batch) if leaf.has_rows)
        real_rows = first._replace(values=np.ones(len(first.values), bool), spec=jax.P(first.spec[0]))
        return self._place(real_rows, size)

    def _own_blocks(self, leaf: Leaf) -> tuple[int, ...]:
        """Return the blocks of a leaf that this process is given."""
        if self.per_process:
            return _blocks_of_this_process(self.mesh, leaf.row_axes)
        return tuple(range(size_of(leaf.row_axes, self.mesh)))

    def _place(self, leaf: Leaf, size: int) -> jax.Array:
        values = leaf.values
        shape = values.shape
        if leaf.has_rows:
            if len(values) < size:
                other_dims = [(0, 0)] * (values.ndim - 1)
                values = np.pad(values, [(0, size - len(values)), *other_dims])
            rows_per_block = size // len(self._own_blocks(leaf))
            shape = (rows_per_block * size_of(leaf.row_axes, self.mesh), *shape[1:])
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, leaf.spec), values, shape)


@functools.lru_cache(maxsize=64)
def _blocks_of_this_process(mesh: Mesh, axes: Axes) -> tuple[int, ...]:
    by_process = defaultdict(set)
    for device, index in NamedSharding(mesh, jax.P(axes)).devices_indices_map((size_of(axes, mesh),)).items():
        by_process[device.process_index].add(index[0].start or 0)  # type: ignore[attr-defined]
    distinct = set(map(frozenset, by_process.values()))
    if len(set(map(len, distinct))) > 1 or sum(map(len, distinct)) > size_of(axes, mesh):
        raise ValueError(
            f"The axes {axes} do not share the rows evenly among the processes. Give every process the global batch, "
            "with per_process=False."
        )
    return tuple(sorted(by_process[jax.process_index()]))


def _require_integers_to_fit(leaf: Leaf) -> None:
    """Raise for integers that JAX would wrap around without its 64-bit mode."""
    dtype = jax.dtypes.canonicalize_dtype(leaf.values.dtype)
    if dtype != leaf.values.dtype and dtype.kind in "iu" and not np.array_equal(leaf.values.astype(dtype), leaf.values):
        raise ValueError(
            f"{leaf.name} has integers that do not fit {dtype}, to which JAX casts them. Leave that leaf out, or set "
            "JAX_ENABLE_X64=1."
        )
