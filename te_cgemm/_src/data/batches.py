"""`shard_batches`: the ranks agree on each batch, and then place it."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from te_cgemm._src.core.mesh import Axes, roles_of, size_of
from te_cgemm._src.data.placer import Placer
from te_cgemm._src.data.reader import END, Reader
from te_cgemm._src.hardware.exchange import all_gather

RowCounts = list[int | None]  # The rows of each rank's batch, or None for a rank that has run out.

_TOPIC = "batches"


def shard_batches(
    batches: Iterable[Any],
    mesh: Mesh | None = None,
    specs: Any = None,
    *,
    per_process: bool = False,
    last: str = "error",
    batch_size: int | None = None,
    prefetch: int = 0,
) -> Iterator[Any]:
    """Turn pytrees of host arrays into pytrees of global arrays. Iterate on every process.

    Each row arrives once, with the values that it had when the loader yielded it. You may leave the loop, and go on
    later with the same loader.

    Args:
        batches: The pytrees. The first dim of a leaf counts its rows.
        mesh: By default that of `jax.set_mesh`.
        specs: A `PartitionSpec`, or a pytree of them that is a prefix of a batch. By default the first dim is split
            over DP, FSDP and EP. A leaf whose spec leaves its first dim whole is the same for all rows.
        per_process: Each process gives only its own rows, and processes that share them give the same ones.
        last: For a short last batch, or one that only some processes have: "error", "drop", or "pad" with zeros.
            With "pad" any batch may be short, and every item is a pair of the batch and a mask of its real rows.
        batch_size: The rows of a full batch, as given on this process. By default those of the first.
        prefetch: How many batches a thread reads ahead. If you leave the loop, those wait for the next call that is
            given the same iterator. The loader's own position is then ahead of the step's.

    Raises:
        ValueError: There is no mesh, the mesh does not divide a batch, a batch breaks the rule that `last` sets, or
            processes that share rows give different ones.
        RuntimeError: The batches of another rank raised.
    """
    if last not in ("error", "drop", "pad") or prefetch < 0:
        raise ValueError(f'last={last!r}, prefetch={prefetch}: pass "error", "drop" or "pad", and 0 or more.')
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size={batch_size}: pass 1 or more.")
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if mesh.empty:
        raise ValueError("shard_batches needs a mesh. Pass one, or call it under jax.set_mesh.")
    roles = roles_of(mesh)
    placer = Placer(mesh, specs, roles.split_batch, per_process)
    return _iterate(batches, prefetch, placer, roles.batch, last, batch_size)


def _iterate(
    batches: Iterable[Any], prefetch: int, placer: Placer, without_ep: Axes, last: str, size: int | None
) -> Iterator[Any]:
    with contextlib.closing(Reader(batches, prefetch)) as reader:
        batch, counts = _peek_on_all_ranks(reader, placer)
        if all(count is None for count in counts):
            return
        if None in counts:
            raise ValueError(f"The ranks {_ended(counts)} have no batch at all. Give every rank at least one.")
        size = size or max(_most_rows(counts), 1)
        if not placer.per_process and size % size_of(placer.default_axes, placer.mesh):
            placer = dataclasses.replace(placer, default_axes=without_ep)  # The layers then split the sequence over EP.
        size = _full_size(size, placer.row_multiple(batch), last)

        previous = batch
        while any(count is not None for count in counts):
            if _most_rows(counts) > size:
                raise ValueError(
                    f"A batch has {_most_rows(counts)} rows, where a full one has {size}. Pass the "
                    'largest number as batch_size, with last="pad".'
                )
            if None in counts and last == "pad" and placer.per_process:
                placed = _with_empty_batches_where_ended(placer, batch, previous, size)
            elif last == "pad" and None not in counts:
                placed = placer.place(batch, size), placer.mask(batch, size)
            elif all(count == size for count in counts):
                placed = placer.place(batch, size)
            else:
                _drop_the_last(reader, placer, counts, last, size)
                return
            if batch is not END:
                reader.take()
                previous = batch
            yield placed
            batch, counts = _peek_on_all_ranks(reader, placer)


def _full_size(rows: int, multiple: int, last: str) -> int:
    if rows % multiple and last != "pad":
        raise ValueError(
            f"A full batch has {rows} rows, which the mesh cannot split into {multiple} equal parts. Use a multiple of "
            f'{multiple}, or pass last="pad".'
        )
    return math.ceil(rows / multiple) * multiple


def _drop_the_last(reader: Reader, placer: Placer, counts: RowCounts, last: str, size: int) -> None:
    """End at a batch that is short or that some ranks lack, or raise if that is not what `last` asks for."""
    if None in counts:
        ran_out = f"The ranks {_ended(counts)} ran out of batches before the others"
        if not placer.per_process:
            raise ValueError(f"{ran_out}. Give all the same batches, or pass per_process=True.")
        if last != "drop":
            raise ValueError(f'{ran_out}. Pass last="pad" to go on, or last="drop" to stop there.')
        warnings.warn(f"{ran_out}, whose remaining ones are dropped.", stacklevel=3)
        return
    fewest_rows = min(count or 0 for count in counts)
    short = f"A batch has {fewest_rows} rows, where a full one has {size}"
    if last != "drop":
        raise ValueError(f'{short}. Pass last="pad", or last="drop" if it is the last.')
    reader.take()
    following = _peek_on_all_ranks(reader, placer)[1]
    if None not in following:
        raise ValueError(f'{short}, and it is not the last. Pass last="pad", or call shard_batches for each epoch.')
    if any(count is not None for count in following):
        _drop_the_last(reader, placer, following, last, size)


def _with_empty_batches_where_ended(placer: Placer, batch: Any, previous: Any, size: int) -> tuple[Any, jax.Array]:
    """Return the padded batch and its mask, when some ranks have run out.

    Such a rank gives no rows, and takes the leaves that have none from a rank that goes on.
    """
    own = None if batch is END else [leaf.values.tolist() for leaf in placer.leaves(batch) if not leaf.has_rows]
    leaves_without_rows = iter(next(values for values in all_gather(_TOPIC, own) if values is not None))
    if batch is END:
        leaves = [
            leaf.values[:0] if leaf.has_rows else np.array(next(leaves_without_rows), leaf.values.dtype)
            for leaf in placer.leaves(previous)
        ]
        batch = jax.tree.unflatten(jax.tree.structure(previous), leaves)
    return placer.place(batch, size), placer.mask(batch, size)


def _peek_on_all_ranks(reader: Reader, placer: Placer) -> tuple[Any, RowCounts]:
    """Return the batch, and each rank's rows or None at its end. An error on one rank is raised on all."""
    try:
        batch = reader.peek()
        report: dict[str, Any] = {"rows": None if batch is END else placer.rows(batch), "checksums": {}}
        if batch is not END and jax.process_count() > 1:
            report["checksums"] = placer.checksums(batch)
    except Exception as error:
        all_gather(_TOPIC, {"error": f"{type(error).__name__}: {error}"})
        raise
    reports = all_gather(_TOPIC, report)
    for rank, report in enumerate(reports):
        if "error" in report:
            raise RuntimeError(f"The batches of rank {rank} raised {report['error']}")
    _require_agreement(reports, placer.per_process)
    return batch, [report["rows"] for report in reports]


def _require_agreement(reports: list[dict[str, Any]], per_process: bool) -> None:
    """Raise if the copies of a shard differ. JAX takes their equality on trust, and each device would use its own."""
    first: dict[str, tuple[int, str]] = {}
    for rank, report in enumerate(reports):
        for key, checksum in report["checksums"].items():
            other, expected = first.setdefault(key, (rank, checksum))
            if checksum != expected:
                remedy = (
                    "Give the ranks of a TPSP group the same rows, and all ranks the same leaves without rows"
                    if per_process
                    else "Give all the same global batch, with one seed for shuffling, or pass per_process=True"
                )
                leaf = key.rpartition(" (")[0]
                raise ValueError(f"The ranks {other} and {rank} share {leaf}, but gave different values. {remedy}.")


def _most_rows(counts: RowCounts) -> int:
    return max(count or 0 for count in counts)


def _ended(counts: RowCounts) -> list[int]:
    return [rank for rank, count in enumerate(counts) if count is None]
