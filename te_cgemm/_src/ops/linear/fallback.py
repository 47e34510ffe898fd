"""Whether a plan would make a device do work that plain JAX shares out.

A plan runs on each device's shards, so it repeats itself over every mesh axis that it does not split. XLA may not:
the axis may split an operand where no type shows it, and XLA also puts an idle axis to use by itself.
"""

from te_cgemm._src.compat import vmaps
from te_cgemm._src.core.call import FallbackReason
from te_cgemm._src.core.layout import applied_axes, axes_in, spec_entry
from te_cgemm._src.core.mesh import Axes
from te_cgemm._src.ops.linear.plan import Plan

_MOST_PADDING = 1 / 64  # As a share of the sequence. Overlap wins back far more than this.


def fallback_reason(plan: Plan) -> FallbackReason | None:
    """Return why the call is better left to XLA, if it is."""
    mesh = plan.mesh
    length = plan.tokens.shape[plan.tokens.sequence_dim]
    split = {*axes_in(plan.seq_sharded_layout), *applied_axes(mesh)}
    idle = tuple(axis for axis in mesh.axis_names if axis not in split and mesh.shape[axis] > 1)
    unplaced = tuple(axis for axis in idle if axis not in plan.tokens.undivided)
    if unplaced:
        cause = f"its GEMMs would be repeated over the mesh {_named(unplaced)}"
        return FallbackReason(cause, _remedy_for_unplaced(plan, unplaced))
    if idle:
        return FallbackReason(f"its tokens {plan.tokens.shape} do not divide over the mesh {_named(idle)}")
    batch = tuple(axis for axis in axes_in(plan.tokens.layout) if axis in mesh.auto_axes and mesh.shape[axis] > 1)
    if batch and len(plan.tokens.shape) == 1 and plan.tokens.is_assumed and vmaps.hides_a_layout():
        remedy = f"Call the layer on the whole batch, or pass spmd_axis_name={spec_entry(batch)!r} to the vmap."
        return FallbackReason(f"a vmap hides its batch, which would be resharded over the mesh {_named(batch)}", remedy)
    if plan.padding > _MOST_PADDING * length:
        return FallbackReason(f"its sequence of {length} would be padded to {length + plan.padding}")
    return None


def vmap_obstacle(plan: Plan) -> FallbackReason | None:
    """Return why the plan cannot run at all under a vmap whose dim is split over the mesh, if it cannot."""
    axes = tuple(sorted(plan.vmapped_axes))
    remedy = "Map that axis with shard_map"
    if set(axes) & set(plan.mesh.explicit_axes):
        # JAX keeps such an axis out of our shard_map, and XLA then gathers over it beside each of our gathers.
        cause = f"a vmap's dim is split over the Explicit {_named(axes)}"
        return FallbackReason(cause, f"{remedy}, or make it Auto and pass it as the vmap's spmd_axis_name.")
    in_fp8 = any(weight.recipe for weight in plan.weights)
    if axes and (in_fp8 or plan.mesh.manual_axes):
        cause = f"under a vmap over the {_named(axes)} it has no FP8, and cannot be in a shard_map"
        return FallbackReason(cause, f"{remedy}.")
    return None


def _named(axes: Axes) -> str:
    return f"{'axes' if len(axes) > 1 else 'axis'} {', '.join(map(repr, axes))}"


def _remedy_for_unplaced(plan: Plan, axes: Axes) -> str:
    tpsp = spec_entry(axes if plan.group.size == 1 else plan.group.axes + axes)
    return (
        f"If it splits the weights' features, set MeshResource(tpsp_resource={tpsp!r}). If it splits the "
        "tokens or nothing, name it in input_axes or in the MeshResource's dp_resource. If it splits a vmap's dim, "
        f"pass spmd_axis_name={spec_entry(axes)!r} to that vmap."
    )
