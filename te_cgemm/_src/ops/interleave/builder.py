"""Building the graph of a program whose arrays exist both whole and in halves. Only the forms that are read run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax.extend import source_info_util

from te_cgemm._src.core.halves import HALVES, BatchDim, cut, join
from te_cgemm._src.core.layout import from_spec
from te_cgemm._src.core.mesh import size_of
from te_cgemm._src.ops.interleave.graph import Node, Region, Value, Work

Run = Callable[..., Sequence[jax.Array]]
BOTH = frozenset(HALVES)


@dataclass(eq=False)
class Array:
    """A variable of the original program."""

    aval: Any
    whole: Value
    batch: BatchDim | None = None  # If it has one, what reads it is split along that dim where it can be.
    is_cut: bool = False  # It is made in halves, and `whole` joins them.
    cuts: dict[BatchDim, Sequence[Value]] = field(default_factory=dict)


class Builder:
    """It adds nodes to `region`, under the names and the traceback of `source`."""

    def __init__(self) -> None:
        self.region: Region | None = None
        self.source = source_info_util.new_source_info()

    def add(
        self,
        run: Run,
        operands: Sequence[Value],
        avals: Sequence[Any],
        half: int | None = None,
        work: Work | None = None,
    ) -> list[Value]:
        """Add a node, and return its results. `avals` are their types, but for the shapes."""
        halves = _halves_of(operands) if half is None else frozenset({half})
        node = Node(run, operands, self.region, self.source, halves, work or Work())
        for aval in avals:
            spec = self.region.stacking_spec(aval) if self.region else None
            node.results.append(Value(halves, node, spec=spec, is_stacked=bool(self.region)))
        return node.results

    def from_whole(self, aval: Any, whole: Value, batch: BatchDim | None) -> Array:
        return Array(aval, whole, batch if batch and fits(aval, batch) else None)

    def from_halves(self, aval: Any, halves: Sequence[Value], batch: BatchDim) -> Array:
        (whole,) = self.add(lambda first, second: [join(first, second, batch)], halves, [aval])
        return Array(aval, whole, batch, True, {batch: halves})

    def halves(self, array: Array, batch: BatchDim) -> Sequence[Value]:
        if batch not in array.cuts:
            array.cuts[batch] = [
                self.add(partial(_cut, batch, half), [array.whole], [array.aval], half)[0] for half in HALVES
            ]
        return array.cuts[batch]

    def entering(self, array: Array, region: Region, spec: jax.P, aval: Any) -> Array:
        """Return a global array as the region sees it."""

        def inside(value: Value) -> Value:
            return Value(value.halves, spec=spec, outside=value)

        entered = Array(aval, inside(array.whole))
        if array.batch and (batch := array.batch.scattered(_devices_along(spec, array, region))):
            entered.batch = batch
            entered.is_cut = array.is_cut
            entered.cuts[batch] = list(map(inside, self.halves(array, array.batch)))
        return entered

    def leaving(self, array: Array, spec: jax.P, aval: Any) -> Array:
        """Return the global array that the shards of the current region make up."""

        def outside(value: Value) -> Value:
            (result,) = self.add(lambda shard: [shard], [value], [array.aval])
            result.spec = spec
            result.is_stacked = False
            return result

        left = Array(aval, outside(array.whole))
        if array.batch and self.region:
            left.batch = array.batch.gathered(_devices_along(spec, array, self.region))
            left.is_cut = array.is_cut
            left.cuts[left.batch] = list(map(outside, self.halves(array, array.batch)))
        return left


def fits(aval: Any, batch: BatchDim) -> bool:
    """Return whether the axes that split that dim in the array's type leave each device whole sequences."""
    sharding = aval.sharding
    return bool(batch.scattered(size_of(from_spec(sharding.spec, aval.ndim)[batch.dim], sharding.mesh)))


def _halves_of(operands: Sequence[Value]) -> frozenset[int]:
    """What reads one half stays that half's work, even if it also reads a value of both, such as an FP8 scale."""
    own = [value.halves for value in operands if len(value.halves) == 1]
    return frozenset().union(*(own or [value.halves for value in operands]))


def _cut(batch: BatchDim, half: int, array: jax.Array) -> list[jax.Array]:
    return [cut(array, batch, half)]


def _devices_along(spec: jax.P, array: Array, region: Region) -> int:
    assert array.batch
    return size_of(from_spec(spec, array.aval.ndim)[array.batch.dim], region.mesh)
