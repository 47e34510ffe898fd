"""Layouts, as a tuple of mesh axes for each dim of an array, and how to impose one on any kind of mesh."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from te_cgemm._src.compat import vmaps
from te_cgemm._src.core.mesh import AnyMesh, Axes, as_axes, size_of

Layout = tuple[Axes, ...]


def to_spec(layout: Layout, reduced: frozenset[str] = frozenset()) -> PartitionSpec:
    entries = (axes[0] if len(axes) == 1 else axes or None for axes in without(layout, reduced))
    return PartitionSpec(*entries, reduced=reduced)


def from_spec(spec: Iterable[Any], ndim: int) -> Layout:
    layout = tuple(as_axes(entry) for entry in getattr(spec, "partitions", spec))
    return layout + ((),) * (ndim - len(layout))


def typed_layout(array: Any) -> Layout:
    """The layout in the array's type, which shows Explicit axes only."""
    return from_spec(jax.typeof(array).sharding.spec, array.ndim)


def reduced_axes(array: Any) -> frozenset[str]:
    """Those over which the user will sum the array's gradient, so that we must not."""
    return frozenset(jax.typeof(array).sharding.spec.reduced)


def applied_axes(mesh: AnyMesh) -> frozenset[str]:
    """Those that an enclosing `shard_map` or `vmap` has taken, and that no layout inside it may name."""
    return vmaps.mapped_axes().union(mesh.manual_axes)


def known_layout(array: Any, named: Layout | None) -> Layout | None:
    """The layout that logical axes name, or else the one in the array's type, if it shows any."""
    return named or (typed if any(typed := typed_layout(array)) else None)


def axes_in(layout: Layout) -> Axes:
    return tuple(axis for axes in layout for axis in axes)


def without(layout: Layout, dropped: Iterable[str]) -> Layout:
    gone = set(dropped)
    return tuple(tuple(axis for axis in axes if axis not in gone) for axes in layout)


def only(layout: Layout, kept: Iterable[str]) -> Layout:
    return without(layout, set(axes_in(layout)) - set(kept))


def dividing(layout: Layout, shape: Sequence[int], mesh: AnyMesh) -> Layout:
    """`layout` less each axis that would cut a dim into unequal parts."""
    result = []
    for axes, length in zip(layout, shape, strict=True):
        kept: Axes = ()
        for axis in axes:
            if length % size_of((*kept, axis), mesh) == 0:
                kept += (axis,)
        result.append(kept)
    return tuple(result)


def sharding_for(layout: Layout, mesh: AnyMesh, reduced: frozenset[str] = frozenset()) -> NamedSharding:
    return NamedSharding(mesh, to_spec(without(layout, applied_axes(mesh)), reduced))


def retype(array: jax.Array, layout: Layout, mesh: AnyMesh) -> jax.Array:
    """Reshard over the mesh's Explicit axes, and leave its Auto axes to the compiler."""
    if not mesh.explicit_axes:
        return array
    return jax.reshard(array, sharding_for(only(layout, mesh.explicit_axes), mesh, reduced_axes(array)))


def along_features(features: jax.Array, array: jax.Array) -> jax.Array:
    """`features`, made fit to be combined with the last dims of `array` entry by entry."""
    expanded = jnp.expand_dims(features, range(array.ndim - features.ndim))
    if not reduced_axes(features):
        return expanded
    return jax.reshard(jnp.broadcast_to(expanded, array.shape), jax.typeof(array).sharding)


def impose(array: jax.Array, layout: Layout, mesh: AnyMesh) -> jax.Array:
    """As much of `layout` as the shape allows."""
    layout = dividing(without(layout, applied_axes(mesh)), array.shape, mesh)
    array = retype(array, layout, mesh)
    if not mesh.auto_axes:
        return array
    return jax.lax.with_sharding_constraint(array, sharding_for(only(layout, mesh.auto_axes), mesh))


def constrain(array: jax.Array, layout: Layout | None, mesh: AnyMesh | None) -> jax.Array:
    """Like `impose`, except that a layout with no Auto axis left in it does not force replication over them."""
    if layout is None or mesh is None:
        return array
    fitted = dividing(without(layout, applied_axes(mesh)), array.shape, mesh)
    return impose(array, fitted, mesh) if axes_in(only(fitted, mesh.auto_axes)) else retype(array, fitted, mesh)
