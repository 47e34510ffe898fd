"""Finding objects among a function's arguments, and putting others in their place."""

import sys
from collections.abc import Mapping
from typing import Any

import jax


def is_nnx_object(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def leaves_of(arguments: Any) -> list[Any]:
    """Return the leaves. A module counts as one, so that its weights are not taken for the batch."""
    return jax.tree.leaves(arguments, _is_module)


def with_replaced(argument: Any, new_by_id: Mapping[int, Any]) -> Any:
    """Return the argument with some leaves replaced. If it has none of them, it stays the very same object."""
    if not any(id(leaf) in new_by_id for leaf in leaves_of(argument)):
        return argument
    return jax.tree.map(lambda leaf: new_by_id.get(id(leaf), leaf), argument, is_leaf=_is_module)


def _is_module(value: Any) -> bool:
    return is_nnx_object(value) or callable(value)
