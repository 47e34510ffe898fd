"""Checks on what users pass. Each error names the argument, its value and the remedy."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.layout import Layout
from te_cgemm._src.core.logical import LogicalAxes, resolve

Dims = tuple[int, ...]


def floating(argument: str, value: Any) -> jax.Array:
    """Return `value` as an array, which must have a floating dtype of at least 16 bits."""
    if not hasattr(value, "dtype"):
        raise TypeError(f"{argument} is a {type(value).__name__}: pass an array.")
    if not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize < 2:
        raise TypeError(f"{argument} has dtype {value.dtype}: cast it to bfloat16, float16 or float32.")
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def python_numbers(**values: Any) -> None:
    """Refuse any of the named `values` that is not a real number, such as an array."""
    for argument, value in values.items():
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{argument}={value!r}: pass a Python number.")


def cast(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Return `array` in `dtype`. With no cast to make it is the same object, by which `share_gather` knows it."""
    return array if array.dtype == dtype else array.astype(dtype)


def optional_shaped(argument: str, value: Any, shape: Sequence[int], meaning: str) -> jax.Array | None:
    return None if value is None else shaped(argument, value, shape, meaning)


def shaped(argument: str, value: Any, shape: Sequence[int], meaning: str) -> jax.Array:
    """Return `value` as an array of `shape`. It may differ by leading dims of size 1, which TE broadcasts."""
    array = floating(argument, value)
    ndim = max(array.ndim, len(shape))
    given = (1,) * (ndim - array.ndim) + array.shape
    expected = (1,) * (ndim - len(shape)) + tuple(shape)
    if given != expected:
        raise ValueError(f"{argument} has shape {array.shape}: pass one of shape {tuple(shape)}, {meaning}.")
    return array.reshape(shape)


def contraction(contracting_dims: Any, x: tuple[str, Dims], kernel: tuple[str, Dims]) -> tuple[Dims, Dims]:
    """Return the non-negative contracting dims of two operands, each given as its argument's name and its shape."""
    source = f"contracting_dims={contracting_dims!r}"
    try:
        x_dims, kernel_dims = ((side,) if isinstance(side, int) else tuple(map(int, side)) for side in contracting_dims)
    except (TypeError, ValueError):
        raise TypeError(f"{source}: pass a pair of sequences of dims, such as ((2,), (0,)).") from None
    x_name, x_shape = x
    kernel_name, kernel_shape = kernel
    x_dims = _non_negative_dims(source, x_dims, x_name, x_shape)
    kernel_dims = _non_negative_dims(source, kernel_dims, kernel_name, kernel_shape)
    x_sizes = tuple(x_shape[dim] for dim in x_dims)
    kernel_sizes = tuple(kernel_shape[dim] for dim in kernel_dims)
    if x_sizes != kernel_sizes:
        raise ValueError(
            f"{source} pairs sizes {x_sizes} of {x_name} {x_shape} "
            f"with sizes {kernel_sizes} of {kernel_name} {kernel_shape}. "
            f"Pair dims of equal size; a usual layer takes contracting_dims=(({len(x_shape) - 1},), (0,))."
        )
    return x_dims, kernel_dims


def _non_negative_dims(source: str, dims: Dims, name: str, shape: Dims) -> Dims:
    ndim = len(shape)
    in_range = all(-ndim <= dim < ndim for dim in dims)
    if not dims or not in_range or len({dim % ndim for dim in dims}) < len(dims):
        raise ValueError(f"{source} does not fit {name} of shape {shape}. List one or more of its dims, each once.")
    return tuple(dim % ndim for dim in dims)


def layout_of(argument: str, names: LogicalAxes, ndim: int, *ops: CollectiveOp) -> Layout | None:
    """Return the layout that logical `names` ask for. An unknown name is refused if any of `ops` is collective."""
    is_collective = not all(op.is_none for op in ops)
    return resolve(argument, names, ndim, ambient_mesh(), strict=is_collective)
