"""A dense layer as its caller describes it, and the one way from there to a plan."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from te_cgemm._src.compat import vmaps
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.call import FallbackReason, Product
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.layout import Layout, known_layout, reduced_axes
from te_cgemm._src.fp8.precision import fp8_precision
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.fp8.uses import watched
from te_cgemm._src.ops.linear.fallback import vmap_obstacle
from te_cgemm._src.ops.linear.low_rank import LowRank
from te_cgemm._src.ops.linear.overlap_scope import admits
from te_cgemm._src.ops.linear.plan import Plan, WeightsRequest, make_plan
from te_cgemm._src.ops.linear.weights import Weights


@dataclass(frozen=True)
class Settings:
    """What layers that share a gather must have in common. The contracting dims are last in x, and first in weights."""

    op: CollectiveOp
    contracting: int = 1
    sequence_first: bool = False
    input_layout: Layout | None = None
    precision: Any = None
    out_dtype: Any = None


@dataclass(frozen=True)
class Projection:
    """The layouts are those that the caller's logical axes ask for."""

    argument: str  # The one that held the weights.
    settings: Settings
    weights: Weights
    bias: jax.Array | None = None
    weights_layout: Layout | None = None
    output_layout: Layout | None = None
    quantizers: QuantizerSet = noop_quantizer_set
    split_dim: int | None = None  # The only dim of the weights that TPSP may split.
    low_rank: LowRank | None = None
    owns_input: bool = False  # No other layer can read it, because it comes from this layer's own norm.

    def ready_for(self, inputs: Any) -> "Projection":
        """With the precision of now, which may be gone by the backward pass, and with FP8's state watched."""
        if not self.quantizers:
            asked = self.settings.precision
            precision = jax.config.jax_default_matmul_precision if asked is None else asked
            return replace(self, settings=replace(self.settings, precision=precision))
        settings = replace(self.settings, precision=fp8_precision(self.settings.precision))
        return replace(self, settings=settings, quantizers=watched(self.quantizers, (inputs, self.weights.stored)))

    def request(self, input_layout: Layout | None) -> WeightsRequest:
        """The weights' own layout says best which dim TPSP splits. The wide activation's is the next best."""
        stored, op, contracting = self.weights.stored, self.settings.op, self.settings.contracting
        features = stored.ndim - contracting
        if op.is_all_gather:
            from_activation = self.output_layout and ((),) * contracting + self.output_layout[-features:]
        else:
            from_activation = input_layout and input_layout[-contracting:] + ((),) * features
        hints = (known_layout(stored, self.weights_layout), from_activation)
        recipe = None if self.quantizers.x is None else type(self.quantizers.x.recipe)
        reduced = reduced_axes(stored)
        return WeightsRequest(self.argument, op, stored.shape, contracting, hints, self.split_dim, reduced, recipe)


def plan_for(x: jax.Array, projections: Sequence[Projection]) -> Plan | FallbackReason:
    """Return the plan for one layer, for several that share a gather of x, or for an MLP's two. Or say why there is none."""
    if unsplittable := _nothing_to_split(x, projections):
        return unsplittable
    first = projections[0]
    settings = first.settings
    token_ndim = x.ndim - settings.contracting
    x_layout = known_layout(x, settings.input_layout)
    hints = [hint and hint[:token_ndim] for hint in (x_layout, first.output_layout)]
    requests = [one.request(x_layout if one.settings == settings else None) for one in projections]
    plan = make_plan(
        ambient_mesh(),
        x.shape[:token_ndim],
        hints,
        settings.sequence_first,
        requests,
        dtype=x.dtype,
        precision=settings.precision,
        out_dtype=settings.out_dtype,
        may_have_siblings=len(projections) == 1 and settings.op.is_all_gather and not first.owns_input,
        overlap_scope_admits=partial(admits, (x, [(one.weights, one.bias) for one in projections])),
    )
    return vmap_obstacle(plan) or plan


def products_of(projections: Sequence[Projection]) -> tuple[Product, ...]:
    """Return a product for each collective. Layers that share a gather are named by the first one's weights."""
    groups = itertools.groupby(projections, lambda projection: projection.settings.op)
    return tuple(Product(op.value, next(group).weights.stored.shape) for op, group in groups)


def _nothing_to_split(x: jax.Array, projections: Sequence[Projection]) -> FallbackReason | None:
    settings = projections[0].settings
    for shapes in ((x.shape, each.weights.stored.shape) for each in projections):
        said = f"the input has shape {shapes[0]}, and the kernel has shape {shapes[1]}"
        if min(map(len, shapes)) == settings.contracting:
            if vmaps.is_vmapped():
                return FallbackReason(
                    f"a vmap hides its tokens: {said}", "Call the layer on the whole batch, outside the vmap."
                )
            raise ValueError(
                f"{settings.op} needs tokens and features to split, but {said}, of which {settings.contracting} dims "
                "each are contracted. Add a dim, or use CollectiveOp.NONE."
            )
        if any(map(jax.export.is_symbolic_dim, shapes[0] + shapes[1])):
            return FallbackReason(f"a size is symbolic: {said}", "Export it with fixed sizes.")
        if 0 in shapes[0] + shapes[1]:
            return FallbackReason(f"it is empty: {said}")
    return None
