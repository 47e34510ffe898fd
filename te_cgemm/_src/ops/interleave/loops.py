"""A scan whose body runs in halves.

Nothing in a trip can hide that trip's first transfer. So it is made at the end of the trip before, and carried over.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.ops.interleave.graph import Value, needed_for
from te_cgemm._src.ops.interleave.program import Program


@dataclass(frozen=True)
class Scan:
    """The body takes constants, the carry and slices, and returns the carry and slices."""

    body: Program
    constants: int
    carried: int
    length: int
    reverse: bool
    unroll: int

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        constants, carry, stacks = self._parts(arguments)
        first, body = self._rotated

        def slices_at(index: Any) -> Any:
            return jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, index, keepdims=False), stacks)

        def trip(state: Any, given: Any) -> Any:
            carry, ahead = state
            slices, index = given
            # The last trip's transfer is never read, so any slices will do for it.
            following = slices_at(jnp.clip(index + (-1 if self.reverse else 1), 0, self.length - 1))
            *results, ahead = body([*constants, *carry, *slices, following, ahead])
            return (results[: self.carried], ahead), results[self.carried :]

        ahead = first([*constants, *carry, *slices_at(self.length - 1 if self.reverse else 0)])
        scanned = stacks, jnp.arange(self.length)
        (carry, _), results = jax.lax.scan(trip, (carry, ahead), scanned, reverse=self.reverse, unroll=self.unroll)
        return [*carry, *results]

    def _parts(self, entries: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.constants + self.carried
        return list(entries[: self.constants]), list(entries[self.constants : end]), list(entries[end:])

    @functools.cached_property
    def _rotated(self) -> tuple[Program, Program]:
        """Return the program for the first trip's first transfer, and a body that ends with the next trip's."""
        body = self.body
        opening = body.steps[0] if body.steps and self.length > 1 else []
        if not all(node.is_transfer for node in opening):
            opening = []
        ahead = [value for node in opening for value in node.results]
        if any(1 in value.halves for node in needed_for(ahead) for value in node.operands):
            ahead = []  # It would wait for both halves, and so stay exposed.
        _, carry, slices = self._parts(body.inputs)
        following = jax.tree.map(replace, slices)
        later = zip(
            jax.tree.leaves((carry, slices)), jax.tree.leaves((body.outputs[: self.carried], following)), strict=True
        )
        given = [replace(value, node=None) for value in ahead]
        outputs, tree = jax.tree.flatten([*body.outputs, _copied(ahead, dict(later))])
        rotated = dict(zip(outputs, _copied(outputs, dict(zip(ahead, given, strict=True))), strict=True))
        awaited = [rotated[value] for value in body.awaited]
        return (
            Program(body.inputs, ahead, ()),
            Program([*body.inputs, following, given], jax.tree.unflatten(tree, map(rotated.get, outputs)), awaited),
        )


def _copied(values: Sequence[Value], replaced: Mapping[Value, Value]) -> list[Value]:
    """Return `values` as computed by new nodes, in which some operands are replaced."""
    copies = dict(replaced)
    copy_of_region = functools.cache(replace)

    def copy_of(value: Value) -> Value:
        return replace(value, outside=copy_of(value.outside)) if value.outside else copies.get(value, value)

    for node in needed_for(values):
        copy = node.again(list(map(copy_of, node.operands)), node.region and copy_of_region(node.region))
        copies.update((old, new) for old, new in zip(node.results, copy.results, strict=True) if old not in replaced)
    return list(map(copy_of, values))
