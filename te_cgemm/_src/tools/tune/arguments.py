"""Calling a user's step again and again, on arguments that must stay as they were."""

import numbers
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered


def jitted(step: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Return the step as something that can be lowered. One that is jitted keeps its shardings and donations."""
    if hasattr(step, "lower"):
        return step
    if not callable(step):
        raise TypeError(f"The step is a {type(step).__name__}. Pass a function, and then its arguments.")
    return (sys.modules["flax.nnx"] if _has_nnx_objects(args) else jax).jit(step)


def of_jax(stage: Any) -> Any:
    """Return JAX's own lowered or compiled program, which NNX wraps."""
    if isinstance(stage, Lowered | Compiled):
        return stage
    return stage.lowered if hasattr(stage, "lowered") else stage.compiled


def require_concrete(args: Sequence[Any]) -> None:
    for path, leaf in jax.tree.leaves_with_path(args):
        where = f"args{jax.tree_util.keystr(path)}"
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise TypeError(f"tune runs the step, and {where} holds no values. Pass arrays, or use te_cgemm.explain.")
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref) and leaf.is_deleted():
            raise ValueError(f"{where} was donated to an earlier call. Pass the state that this call returned.")


class Arguments:
    """The arguments of one lowered step."""

    def __init__(self, args: Sequence[Any], lowered: Lowered) -> None:
        infos, _ = lowered.args_info
        self._args = _without_static(args, len(infos))
        self._donated = {
            id(leaf)
            for arg, info in zip(self._args, infos, strict=True)
            if any(leaf.donated for leaf in jax.tree.leaves(info))
            for leaf in jax.tree.leaves(arg)
        }

    def fresh(self) -> tuple[Any, ...]:
        """Return arguments that one call may donate or change in place. They share all other arrays with the user's."""
        if not _has_nnx_objects(self._args):
            return jax.block_until_ready(jax.tree.map(self._expendable, self._args))
        nnx = sys.modules["flax.nnx"]
        graph, state = nnx.split(self._args)  # Unlike a tree's map, this keeps tied variables tied.
        return nnx.merge(graph, jax.block_until_ready(jax.tree.map(self._expendable, state)))

    def _expendable(self, leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        if isinstance(leaf, jax.Array) and id(leaf) in self._donated:
            return _copy_of(leaf)
        return leaf


def changed_in_place(args: Sequence[Any]) -> list[Any]:
    """Return the state among a call's arguments that is part of its results."""
    state = [leaf[...] for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Ref)]
    return [*state, *(arg for arg in args if _has_nnx_objects(arg))]


def under_mesh_of(array: jax.Array) -> AbstractContextManager[Any]:
    """Return a block in which a jitted function can take the array, whichever mesh the step itself needs."""
    return jax.set_mesh(getattr(array.sharding, "mesh", None))


def _copy_of(array: jax.Array) -> jax.Array:
    """Return a copy in the same place. `device_put` may alias a PRNG key even when it is told not to."""
    place = getattr(array, "format", array.sharding) if array.committed else None
    with under_mesh_of(array):
        return jax.jit(jnp.copy, out_shardings=place)(array)


def _has_nnx_objects(tree: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")

    def is_nnx(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable) and not isinstance(node, nnx.State)

    return any(map(is_nnx, jax.tree.leaves(tree, is_leaf=is_nnx)))


def _without_static(args: Sequence[Any], dynamic: int) -> tuple[Any, ...]:
    """Return the arguments that the compiled step takes. JAX says only how many there are."""

    def holds(arg: Any, kinds: Any) -> list[bool]:
        return [isinstance(leaf, kinds) for leaf in jax.tree.leaves(arg)]

    arrays = jax.Array | jax.Ref | np.ndarray
    may_be_static = [not any(holds(arg, arrays)) for arg in args]
    must_be_static = [not all(holds(arg, arrays | np.generic | numbers.Number)) for arg in args]
    for is_static in ([False] * len(args), may_be_static, must_be_static):
        if is_static.count(False) == dynamic:
            return tuple(arg for arg, static in zip(args, is_static, strict=True) if not static)
    raise TypeError("tune cannot tell which of the step's arguments are static. Pass all the others as arrays.")
