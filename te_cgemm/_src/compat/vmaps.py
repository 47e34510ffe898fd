"""The `jax.vmap`s around a call. Their dims are hidden from it, and so is how those are sharded."""

from collections.abc import Iterator
from typing import Any

from te_cgemm._src.compat.private import private


def mapped_axes() -> frozenset[str]:
    """The mesh axes that split those dims, as far as JAX knows: by `spmd_axis_name`, or because they are Explicit."""
    axes = private("core:get_axis_env")()
    return frozenset(axes.spmd_axis_names | axes.explicit_mesh_axis_names)


def is_vmapped() -> bool:
    return any(_vmaps())


def hides_a_layout() -> bool:
    """Whether the dim of some `vmap` may be split over an Auto axis that nothing names."""
    return any(not (each.spmd_name or each.explicit_mesh_axis) for each in _vmaps())


def _vmaps() -> Iterator[Any]:
    trace = private("core:trace_ctx").trace
    while trace is not None:
        if hasattr(trace, "axis_data"):
            yield trace.axis_data
        trace = getattr(trace, "parent_trace", None)
