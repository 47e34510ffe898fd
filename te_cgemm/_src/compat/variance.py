"""Values inside `shard_map`: over which axes they differ between devices, and summing them."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh


def varying_axes(array: Any) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def vary_over(array: jax.Array, axes: Iterable[str]) -> jax.Array:
    """Mark `array` as varying over `axes`. Its gradient is then summed over those that it was constant on."""
    missing = tuple(sorted(set(axes) - varying_axes(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def without_needless_variance(result: jax.Array, operands: Any) -> jax.Array:
    """Mark `result` as the same over each axis of size 1 that splits no operand, so that no spec must name it."""
    added = varying_axes(result).difference(*map(varying_axes, jax.tree.leaves(operands)))
    needless = tuple(sorted(axis for axis in added if jax.lax.axis_size(axis) == 1))
    return jax.lax.psum(result, needless) if needless else result


def vary_if_reduced(array: jax.Array) -> jax.Array:
    reduced = tuple(sorted(jax.typeof(array).manual_axis_type.reduced))
    return jax.lax.pcast(array, reduced, to="varying") if reduced else array


def tracks_variance(mesh: Mesh | AbstractMesh) -> bool:
    """Return whether JAX tracks varying axes here. It does not inside `shard_map(check_vma=False)`."""
    return not mesh.manual_axes or bool(varying_axes(jax.lax.axis_index(mesh.manual_axes[0])))


def constant_axes(arrays: Any, mesh: Mesh | AbstractMesh) -> frozenset[str]:
    """Return the axes of an enclosing `shard_map` over which all of the arrays are known to be the same."""
    if not tracks_variance(mesh):
        return frozenset()
    return frozenset(mesh.manual_axes).difference(*map(varying_axes, jax.tree.leaves(arrays)))


def reduce_scatter(partial: jax.Array, axes: tuple[str, ...], dim: int) -> jax.Array:
    """Return the tiled `psum_scatter` of `partial` along `dim`.

    Between CPU processes, JAX before 0.12 now and then gets it wrong for large chunks, so there it is an all-to-all.
    """
    if jax.__version_info__ >= (0, 12) or not jax.distributed.is_initialized() or jax.default_backend() != "cpu":
        return jax.lax.psum_scatter(partial, axes, scatter_dimension=dim, tiled=True)
    parts = partial.reshape(*partial.shape[:dim], jax.lax.axis_size(axes), -1, *partial.shape[dim + 1 :])
    return jax.lax.all_to_all(parts, axes, dim, dim).sum(dim)
