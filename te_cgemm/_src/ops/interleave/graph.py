"""A program as a graph whose nodes may run in any order that respects their operands."""

import enum
import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.extend.source_info_util import SourceInfo

from te_cgemm._src.core.mesh import AnyMesh


@dataclass(frozen=True, eq=False)
class Region:
    """One `shard_map` of the program. Its nodes run on shards."""

    mesh: AnyMesh
    axes: frozenset[str]
    check_vma: bool

    def stacking_spec(self, aval: Any) -> jax.P:
        """Return the spec that stacks the devices' shards of such a value along a new first dim."""
        axis_type = aval.manual_axis_type
        varying = axis_type.varying if self.check_vma else self.axes
        axes = tuple(axis for axis in self.mesh.axis_names if axis in varying)
        explicit = aval.sharding.spec.partitions
        return jax.P(axes or None, *explicit, reduced=axis_type.reduced, unreduced=axis_type.unreduced)


@dataclass(eq=False)
class Value:
    """An array. Between nodes it is always kept as a global one."""

    halves: frozenset[int] = frozenset()  # The halves of the batch on which it depends.
    node: "Node | None" = None  # None for the program's inputs and constants.
    constant: Any = None
    spec: jax.P | None = None  # If it belongs to a region, how the shards make up the global array.
    is_stacked: bool = False  # The global array has one more dim than a shard.
    outside: "Value | None" = None  # For an operand of a region, the global array itself.

    @property
    def stored(self) -> "Value":
        return self.outside or self


class Kind(enum.Enum):
    TRANSFER = enum.auto()
    COMPUTE = enum.auto()  # It is long enough to hide a transfer.
    LIGHT = enum.auto()


class Work(NamedTuple):
    kind: Kind = Kind.LIGHT
    seconds: float = 0


@dataclass(eq=False)
class Node:
    run: Callable[..., Sequence[jax.Array]]
    operands: Sequence[Value]
    region: Region | None
    source: SourceInfo
    halves: frozenset[int]
    work: Work
    results: list[Value] = field(default_factory=list)
    index: int = field(default_factory=itertools.count().__next__, init=False)  # It is above those of its ancestors.

    def again(self, operands: Sequence[Value], region: Region | None) -> "Node":
        """Return a node that does the same to other operands."""
        node = replace(self, operands=operands, region=region, results=[])
        node.results += [replace(value, node=node) for value in self.results]
        return node

    @property
    def is_transfer(self) -> bool:
        return self.work.kind is Kind.TRANSFER

    @property
    def half(self) -> int | None:
        """The one half on which it works, if there is only one."""
        return min(self.halves) if len(self.halves) == 1 else None


def needed_for(values: Iterable[Value], known: Container[Node] = ()) -> list[Node]:
    """Return the nodes that compute `values`, in their original order. The search stops at those that are `known`."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().stored.node
        if node and node not in found and node not in known:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.index)
