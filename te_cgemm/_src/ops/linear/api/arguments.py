"""From a dense layer's arguments to a `Projection`."""

from collections.abc import Sequence
from typing import Any

import jax

from te_cgemm._src.compat.interception import refuse_a_rule_of_qwix
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.arguments import layout_of, optional_shaped
from te_cgemm._src.core.layout import Layout, axes_in
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.core.mesh import AnyMesh, roles_of, size_of
from te_cgemm._src.fp8.limits import require_device
from te_cgemm._src.fp8.sets import noop_quantizer_set, require_set
from te_cgemm._src.ops.linear.projection import Projection, Settings
from te_cgemm._src.ops.linear.weights import Weights


def make_projection(
    names: Sequence[str],
    settings: Settings,
    weights: jax.Array,
    bias: Any = None,
    axes: LogicalAxes = None,
    quantizers: Any = noop_quantizer_set,
    output_layout: Layout | None = None,
) -> Projection:
    """Validate the arguments. `names` are those that held the weights, the bias and the weights' logical `axes`."""
    weights_name, bias_name, axes_name = names
    mesh = ambient_mesh()
    op, contracting = settings.op, settings.contracting
    if quantizers or not op.is_none:
        refuse_a_rule_of_qwix()
    bias = optional_shaped(bias_name, bias, weights.shape[contracting:], f"the features of {weights_name}")
    layout = layout_of(axes_name, axes, weights.ndim, op)
    if layout and mesh and not op.is_none:
        _require_tpsp_on_its_side(f"{axes_name}={axes!r}", layout, settings, mesh)
    require_device(require_set("quantizer_set", quantizers), mesh)
    return Projection(weights_name, settings, Weights(weights), bias, layout, output_layout, quantizers)


def _require_tpsp_on_its_side(source: str, layout: Layout, settings: Settings, mesh: AnyMesh) -> None:
    """Refuse a layout with TPSP on the wrong side of the weights, which would be resharded on every call."""
    op, contracting = settings.op, settings.contracting
    tpsp = roles_of(mesh).tpsp
    wrong_side = layout[:contracting] if op.is_all_gather else layout[contracting:]
    if size_of(tpsp, mesh) > 1 and set(tpsp) & set(axes_in(wrong_side)):
        side, other = ("feature", "REDUCE_SCATTER") if op.is_all_gather else ("contracting", "ALL_GATHER")
        raise ValueError(f"{source}: {op} needs {tpsp} on a {side} dim. Move it there, or use {other}.")
