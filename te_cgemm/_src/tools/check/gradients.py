"""`check_gradients`: the check, for a user's own layer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_cgemm._src.fp8.precision import exact_float32
from te_cgemm._src.tools.check.compare import LIMITS
from te_cgemm._src.tools.check.shards import compare_everywhere, same_shard_of


def check_gradients(
    fn: Callable[..., Any], reference: Callable[..., Any], *args: Any, limit: float | None = None, seed: int = 0
) -> dict[str, float]:
    """Compare `fn(*args)` with `reference(*args)`, and their gradients for a random cotangent, shard by shard.

    Arguments and results may be pytrees. Every floating-point array in `args` gets a gradient. In a job of several
    processes, call this on all of them.

    Args:
        fn, reference: The function to check, and one that you trust.
        args: Their arguments, sharded as in training.
        limit: The largest relative error that passes. By default it follows the coarsest dtype among the arguments
            and results, so pass 2e-2 for a layer that is bfloat16 only inside.
        seed: Chooses the cotangent.

    Returns:
        Each tensor's error, under "output", or under "d_x" for the argument `x`.

    Raises:
        AssertionError: On all ranks, naming each wrong tensor with its worst rank and shard.
    """
    leaves, tree = jax.tree.flatten(args)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    varied = {index: array for index, array in arrays.items() if _is_floating(array)}
    fixed = {index: array for index, array in arrays.items() if index not in varied}
    if not varied:
        raise ValueError("check_gradients got no floating-point array in args, so there is no gradient to check.")
    names = _leaf_names(fn, args)

    def step_of(function: Callable[..., Any]) -> Callable[..., dict[str, jax.Array]]:
        def step(varied: dict[int, jax.Array], fixed: dict[int, jax.Array]) -> dict[str, jax.Array]:
            def call(varied: dict[int, jax.Array]) -> dict[str, jax.Array]:
                traced = varied | fixed
                arguments = jax.tree.unflatten(tree, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
                output = function(*arguments)
                return {f"output{jax.tree_util.keystr(path)}": y for path, y in jax.tree.leaves_with_path(output)}

            outputs, pull_back = jax.vjp(call, varied)
            keys = jax.random.split(jax.random.key(seed), len(outputs))
            cotangents = {name: _random_like(key, y) for key, (name, y) in zip(keys, outputs.items(), strict=True)}
            (grads,) = pull_back(cotangents)
            return outputs | {f"d_{names[index]}": grad for index, grad in grads.items()}

        return step

    with exact_float32():
        actual = jax.jit(step_of(fn))(varied, fixed)
        expected = jax.jit(step_of(reference))(varied, fixed)
    actual_shapes = {name: y.shape for name, y in actual.items()}
    expected_shapes = {name: y.shape for name, y in expected.items()}
    if actual_shapes != expected_shapes:
        raise AssertionError(f"fn gives the tensors {actual_shapes}, but the reference gives {expected_shapes}.")
    expected = {name: _placed_like(y, actual[name]) for name, y in expected.items()}
    if limit is None:
        limit = max(LIMITS.get(y.dtype.name, LIMITS["bfloat16"]) for y in actual.values() if _is_floating(y))
    comparisons = compare_everywhere(actual, same_shard_of(expected), "fn", "reference", limit)
    if wrong := [comparison.describe() for comparison in comparisons if not comparison.ok]:
        raise AssertionError("\n".join(wrong))
    return {comparison.tensor: comparison.error for comparison in comparisons}


def _is_floating(array: jax.Array | np.ndarray) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def _random_like(key: jax.Array, y: jax.Array) -> jax.Array | np.ndarray:
    if not _is_floating(y):
        return np.zeros(y.shape, jax.dtypes.float0)
    sharding = jax.typeof(y).sharding
    out_sharding = sharding if sharding.mesh.explicit_axes else None
    return jax.random.normal(key, y.shape, out_sharding=out_sharding).astype(y.dtype)


def _placed_like(array: jax.Array, other: jax.Array) -> jax.Array:
    if array.sharding.is_equivalent_to(other.sharding, array.ndim):
        return array
    return jax.device_put(array, other.sharding)


def _leaf_names(fn: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """Return a name for each leaf of `args`: that of its parameter in `fn`, followed by its path."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    declared = [parameter.name for parameter in parameters if parameter.kind in positional]
    names = []
    for position, arg in enumerate(args):
        name = declared[position] if position < len(declared) else f"arg{position}"
        names += [name + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(arg)]
    return names
