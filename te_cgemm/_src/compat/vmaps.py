"""The `jax.vmap`s around a call. Their dims are hidden from it, and so is how those are sharded."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import find_top_trace


def mapped_axes() -> frozenset[str]:
    """Return the mesh axes that split vmapped dims, as far as JAX knows: by `spmd_axis_name`, or as Explicit axes."""
    return frozenset(axis for vmap in _vmaps() for axis in _axes_of(vmap))


def is_vmapped() -> bool:
    return any(_vmaps())


def hides_a_layout() -> bool:
    """Return whether the dim of some `vmap` may be split over an Auto axis that nothing names."""
    return any(not _axes_of(vmap) for vmap in _vmaps())


def _vmaps() -> Iterator[Any]:
    """Yield JAX's record of each enclosing vmap. If JAX renames it, none is seen, and a layer plans as if outside."""
    trace = find_top_trace(())
    while trace is not None:
        if axis_data := getattr(trace, "axis_data", None):
            yield axis_data
        trace = getattr(trace, "parent_trace", None)


def _axes_of(vmap: Any) -> tuple[str, ...]:
    axes = getattr(vmap, "spmd_name", None) or getattr(vmap, "explicit_mesh_axis", None) or ()
    return axes if isinstance(axes, tuple) else (axes,)
