"""`shard_batches`."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from te_cgemm._src.cluster.exchange import all_gather
from te_cgemm._src.data.prefetch import read_ahead
from te_cgemm._src.partition.mesh import as_axes, roles_of, size_of


def shard_batches(
    batches: Iterable[Any],
    mesh: Mesh | None = None,
    specs: Any = None,
    *,
    per_process: bool = False,
    last: str = "error",
    batch_size: int | None = None,
    prefetch: int = 2,
) -> Iterator[Any]:
    """Turn pytrees of host arrays into pytrees of global arrays. Iterate on every process.

    Args:
        batches: The pytrees. The first dim of a leaf counts its rows.
        mesh: By default that of `jax.set_mesh`.
        specs: A `PartitionSpec`, or a pytree of them that is a prefix of a batch. By default the first dim is split
            over DP and FSDP. A leaf whose spec leaves its first dim whole is the same for all rows.
        per_process: Each process gives only its own rows, and processes that share them give the same ones.
        last: For a short batch, or one that only some processes have: "error", "drop", or "pad" with zeros.
            With "pad", every item is a pair of the batch and a mask of its real rows.
        batch_size: The rows of a full batch, as given on this process. By default those of the first.
        prefetch: How many batches a thread reads ahead.

    Raises:
        ValueError: There is no mesh, or a batch breaks the rule that `last` sets.
        RuntimeError: The batches of another rank raised.
    """
    if last not in ("error", "drop", "pad") or prefetch < 0:
        raise ValueError(f'last={last!r}, prefetch={prefetch}: pass "error", "drop" or "pad", and 0 or more.')
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if mesh.empty:
        raise ValueError("shard_batches needs a mesh. Pass one, or call it under jax.set_mesh.")
    placer = _Placer(mesh, jax.P(roles_of(mesh).batch) if specs is None else specs, specs is None, per_process)
    return _iterate(read_ahead(batches, prefetch), placer, last, batch_size)


def _iterate(source: Any, placer: "_Placer", last: str, size: int | None) -> Iterator[Any]:
    latest = None
    with contextlib.closing(source):
        while True:
            batch, counts = _next_on_all_ranks(source, placer)
            ended = [rank for rank, count in enumerate(counts) if count is None]
            if len(ended) == len(counts):
                return
            rows = [count or 0 for count in counts]
            if ended and not (last == "pad" and placer.per_process and latest is not None):
                if last != "drop":
                    raise ValueError(
                        f'The ranks {ended} ran out of batches before the others. Pass last="drop" to stop there.'
                    )
                warnings.warn(
                    f"The ranks {ended} ran out of batches, so the others' remaining ones are dropped.", stacklevel=2
                )
                return
            if not placer.per_process and len(set(rows)) > 1:
                raise ValueError(
                    f"The ranks gave batches of {rows} rows. Give all the global batch, or pass per_process=True."
                )
            latest = latest if batch is None else batch
            size = size or math.ceil(max(rows) / placer.local_parts(latest)) * placer.local_parts(latest)
            if max(rows) > size or (min(rows) < size and last == "error"):
                raise ValueError(
                    f"A batch has {min(rows) if min(rows) < size else max(rows)} rows, where a full one has {size}. "
                    'For a short one pass last="pad" or last="drop"; for a long one, batch_size=.'
                )
            if last == "pad":
                yield placer.place_with_mask(latest, rows[jax.process_index()], size)
            elif min(rows) == size:
                yield placer.place(batch, size, size)


def _next_on_all_ranks(source: Iterator[Any], placer: "_Placer") -> tuple[Any, list[int | None]]:
    """The batch, and each rank's rows or None at its end. An error on one rank is raised on all."""
    try:
        batch = next(source, None)
        rows = None if batch is None else placer.rows(batch)
    except Exception as error:
        all_gather("batches", f"{type(error).__name__}: {error}")
        raise
    counts = all_gather("batches", rows)
    for rank, count in enumerate(counts):
        if isinstance(count, str):
            raise RuntimeError(f"The batches of rank {rank} raised {count}")
    return batch, counts


@dataclass(frozen=True)
class _Placer:
    mesh: Mesh
    specs: Any
    default_specs: bool
    per_process: bool

    def rows(self, batch: Any) -> int:
        lengths = {len(leaf) for leaf, spec in self._leaves(batch) if self._has_rows(leaf, spec)}
        if not lengths:
            remedy = "Give it an array" if self.default_specs else "Start an array's spec with a mesh axis"
            raise ValueError(f"No leaf of the batch is split by row. {remedy}.")
        if len(lengths) > 1:
            raise ValueError(f"The leaves that are split by row have {sorted(lengths)} rows. Give them all one number.")
        return lengths.pop()

    def local_parts(self, batch: Any) -> int:
        """Into how many parts the mesh cuts the rows that this process is given."""
        return self._parts(self._row_spec(batch))[self.per_process]

    def place(self, batch: Any, rows: int, size: int) -> Any:
        arrays = [self._place(leaf, spec, rows, size) for leaf, spec in self._leaves(batch)]
        return jax.tree.unflatten(jax.tree.structure(batch), arrays)

    def place_with_mask(self, batch: Any, rows: int, size: int) -> tuple[Any, jax.Array]:
        return self.place(batch, rows, size), self._place(np.ones(rows, bool), self._row_spec(batch), rows, size)

    def _leaves(self, batch: Any) -> list[tuple[np.ndarray, Any]]:
        specs = jax.tree.leaves(jax.tree.broadcast(self.specs, batch))
        return [(np.asarray(leaf), spec) for leaf, spec in zip(jax.tree.leaves(batch), specs, strict=True)]

    def _has_rows(self, leaf: np.ndarray, spec: Any) -> bool:
        return leaf.ndim > 0 and (self.default_specs or bool(len(spec) and spec[0]))

    def _row_spec(self, batch: Any) -> Any:
        return next(jax.P(spec[0]) for leaf, spec in self._leaves(batch) if self._has_rows(leaf, spec))

    def _parts(self, spec: Any) -> tuple[int, int]:
        """Of the rows: in all, and on this process."""
        total = size_of(as_axes(spec[0]), self.mesh)
        indices = NamedSharding(self.mesh, jax.P(spec[0])).addressable_devices_indices_map((total,))
        return total, len({index[0].start for index in indices.values() if index})

    def _place(self, leaf: np.ndarray, spec: Any, rows: int, size: int) -> jax.Array:
        shape = leaf.shape
        if self._has_rows(leaf, spec):
            if rows < size:
                leaf = np.pad(leaf[:rows], [(0, size - rows), *[(0, 0)] * (leaf.ndim - 1)])
            total, own = self._parts(spec)
            shape = (size * total // own if self.per_process else size, *shape[1:])
        return jax.make_array_from_process_local_data(
            NamedSharding(self.mesh, spec if leaf.ndim else jax.P()), leaf, shape
        )
