"""Comparing sharded arrays where they lie, so that only a few numbers for each shard leave a rank."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.core.workload.base import Pairing
from te_cgemm._src.hardware.exchange import all_gather
from te_cgemm._src.tools.check.compare import Comparison, ShardStats, judge, measure


def same_shard_of(expected: Mapping[str, jax.Array]) -> Pairing:
    """Return the pairing of each shard with the expected array's shard on the same device."""

    def pair(name: str, shard: jax.Shard) -> tuple[jax.Array, jax.Array]:
        twin = next(other for other in expected[name].addressable_shards if other.device == shard.device)
        return shard.data, twin.data

    return pair


def measure_on_device(actual: jax.Array, expected: jax.Array, rank: int, device: int, where: str) -> ShardStats:
    """Do what `measure` does in float32, with no copy to the host, which for a large layer takes seconds."""
    with jax.set_mesh(None):
        return ShardStats(rank, device, where, actual.size, *_sums_and_peaks(actual, expected).tolist())


@jax.jit
def _sums_and_peaks(actual: jax.Array, expected: jax.Array) -> jax.Array:
    wanted = expected.astype(jnp.float32)
    both = actual.astype(jnp.float32) - wanted, wanted
    return jnp.stack([*(jnp.square(values).sum() for values in both), *(jnp.abs(values).max() for values in both)])


def compare_everywhere(
    results: Mapping[str, jax.Array],
    pairing: Pairing,
    subject: str,
    against: str,
    limit: float,
    measure: Callable[..., ShardStats] = measure,
) -> list[Comparison]:
    """Return a comparison for each result. Every rank that holds a shard must call this, and gets the same answer."""

    def stats_of(name: str, shard: jax.Shard) -> tuple[Any, ...]:
        actual, expected = pairing(name, shard)
        stats = measure(actual, expected, jax.process_index(), shard.device.id, _where(shard, results[name]))
        return dataclasses.astuple(stats)

    own = {name: [stats_of(name, shard) for shard in array.addressable_shards] for name, array in results.items()}
    ranks = [own] if all(array.is_fully_addressable for array in results.values()) else all_gather("check", own)
    return [
        judge(name, subject, against, limit, [ShardStats(*stats) for rank in ranks for stats in rank[name]])
        for name in results
    ]


def _where(shard: jax.Shard, array: jax.Array) -> str:
    bounds = (part.indices(length) for part, length in zip(shard.index, array.shape, strict=True))
    return f"[{', '.join(f'{start}:{stop}' for start, stop, _ in bounds)}]"
