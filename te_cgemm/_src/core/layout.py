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
    return PartitionSpec(*map(spec_entry, without(layout, reduced)), reduced=reduced)


def spec_entry(axes: Axes) -> str | Axes | None:
    """Return the axes of one dim as a `PartitionSpec` writes them."""
    if len(axes) == 1:
        return axes[0]
    return axes or None


def from_spec(spec: Iterable[Any], ndim: int) -> Layout:
    layout = tuple(as_axes(entry) for entry in getattr(spec, "partitions", spec))
    return layout + ((),) * (ndim - len(layout))


def typed_layout(array: jax.Array) -> Layout:
    """Return the layout in the array's type, which shows Explicit axes only."""
    return from_spec(jax.typeof(array).sharding.spec, array.ndim)


def reduced_axes(array: jax.Array) -> frozenset[str]:
    """Return the axes over which the user will sum the array's gradient, so that the layer must not."""
    return frozenset(jax.typeof(array).sharding.spec.reduced)


def applied_axes(mesh: AnyMesh) -> frozenset[str]:
    """Return the axes that an enclosing `shard_map` or `vmap` has taken, and that no layout inside it may name."""
    return vmaps.mapped_axes().union(mesh.manual_axes)


def known_layout(array: jax.Array, named: Layout | None) -> Layout | None:
    """Return the layout that logical axes name, or else the one in the array's type, if it shows any."""
    if named:
        return named
    typed = typed_layout(array)
    return typed if any(typed) else None


def axes_in(layout: Layout) -> Axes:
    return tuple(axis for axes in layout for axis in axes)


def without(layout: Layout, dropped: Iterable[str]) -> Layout:
    gone = set(dropped)
    return tuple(tuple(axis for axis in axes if axis not in gone) for axes in layout)


def only(layout: Layout, kept: Iterable[str]) -> Layout:
    return without(layout, set(axes_in(layout)) - set(kept))


def dividing(layout: Layout, shape: Sequence[int], mesh: AnyMesh) -> Layout:
    """Return `layout` without each axis that would cut a dim into unequal parts."""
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
    """Return `features` in a form that broadcasts against the last dims of `array`."""
    expanded = jnp.expand_dims(features, range(array.ndim - features.ndim))
    if not reduced_axes(features):
        return expanded
    return jax.reshard(jnp.broadcast_to(expanded, array.shape), jax.typeof(array).sharding)


def impose(array: jax.Array, layout: Layout, mesh: AnyMesh) -> jax.Array:
    """Give the array as much of `layout` as its shape allows."""
    layout = dividing(without(layout, applied_axes(mesh)), array.shape, mesh)
    array = retype(array, layout, mesh)
    if not mesh.auto_axes:
        return array
    return jax.lax.with_sharding_constraint(array, sharding_for(only(layout, mesh.auto_axes), mesh))


def constrain(array: jax.Array, layout: Layout | None, mesh: AnyMesh | None) -> jax.Array:
    """Impose `layout`, but do not force replication over the Auto axes if none of them is left in it."""
    if layout is None or mesh is None:
        return array
    fitted = dividing(without(layout, applied_axes(mesh)), array.shape, mesh)
    if axes_in(only(fitted, mesh.auto_axes)):
        return impose(array, fitted, mesh)
    return retype(array, fitted, mesh)
