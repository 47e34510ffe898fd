"""Checks on what users pass. Each error names the argument, its value and the remedy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.layout import Layout
from te_cgemm._src.core.logical import LogicalAxes, resolve

Dims = tuple[int, ...]


def floating(argument: str, value: Any) -> jax.Array:
    if not hasattr(value, "dtype"):
        raise TypeError(f"{argument} is a {type(value).__name__}: pass an array.")
    if not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize < 2:
        raise TypeError(f"{argument} has dtype {value.dtype}: cast it to bfloat16, float16 or float32.")
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def cast(array: jax.Array, dtype: Any) -> jax.Array:
    """The very same object if it has that dtype, which is how `share_gather` knows its input."""
    return array if array.dtype == dtype else array.astype(dtype)


def optional_shaped(argument: str, value: Any, shape: Sequence[int], meaning: str) -> jax.Array | None:
    return None if value is None else shaped(argument, value, shape, meaning)


def shaped(argument: str, value: Any, shape: Sequence[int], meaning: str) -> jax.Array:
    """`value` as an array of `shape`. It may differ by leading dims of size 1, which Transformer Engine broadcasts."""
    array = floating(argument, value)
    longest = max(array.ndim, len(shape))
    if (1,) * (longest - array.ndim) + array.shape != (1,) * (longest - len(shape)) + tuple(shape):
        raise ValueError(f"{argument} has shape {array.shape}: pass one of shape {tuple(shape)}, {meaning}.")
    return array.reshape(shape)


def contraction(contracting_dims: Any, x: tuple[str, Dims], kernel: tuple[str, Dims]) -> tuple[Dims, Dims]:
    """The non-negative contracting dims of two operands, each given as its argument name and shape."""
    said = f"contracting_dims={contracting_dims!r}"
    try:
        x_dims, kernel_dims = ((side,) if isinstance(side, int) else tuple(map(int, side)) for side in contracting_dims)
    except (TypeError, ValueError):
        raise TypeError(f"{said}: pass a pair of sequences of dims, such as ((2,), (0,)).") from None
    sides = []
    for dims, (name, shape) in ((x_dims, x), (kernel_dims, kernel)):
        in_range = all(-len(shape) <= dim < len(shape) for dim in dims)
        if not dims or not in_range or len({dim % len(shape) for dim in dims}) < len(dims):
            raise ValueError(f"{said} does not fit {name} of shape {shape}. List one or more of its dims, each once.")
        sides.append(tuple(dim % len(shape) for dim in dims))
    x_sizes, kernel_sizes = (tuple(op[1][dim] for dim in dims) for dims, op in zip(sides, (x, kernel), strict=True))
    if x_sizes != kernel_sizes:
        raise ValueError(
            f"{said} pairs sizes {x_sizes} of {x[0]} {x[1]} with sizes {kernel_sizes} of {kernel[0]} {kernel[1]}. "
            f"Pair dims of equal size; a usual layer takes contracting_dims=(({len(x[1]) - 1},), (0,))."
        )
    return sides[0], sides[1]


def layout_of(argument: str, names: LogicalAxes, ndim: int, *ops: CollectiveOp) -> Layout | None:
    """A name that means nothing is refused if any of the layer's `ops` is collective."""
    return resolve(argument, names, ndim, ambient_mesh(), strict=not all(op.is_none for op in ops))
