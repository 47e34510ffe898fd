"""A dense layer as its caller describes it, and the one way from there to a plan."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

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
    """The settings that layers must have in common to share a gather."""

    op: CollectiveOp
    contracting: int = 1  # The number of contracted dims, which are last in x and first in the weights.
    sequence_first: bool = False
    input_layout: Layout | None = None
    precision: PrecisionLike = None
    out_dtype: DTypeLike | None = None


@dataclass(frozen=True)
class Projection:
    """One dense layer with its operands. The layouts are those that the caller's logical axes ask for."""

    argument: str  # The name of the argument that held the weights.
    settings: Settings
    weights: Weights
    bias: jax.Array | None = None
    weights_layout: Layout | None = None
    output_layout: Layout | None = None
    quantizers: QuantizerSet = noop_quantizer_set
    split_dim: int | None = None  # The only dim of the weights that TPSP may split.
    low_rank: LowRank | None = None
    owns_input: bool = False  # No other layer can read it, because it comes from this layer's own norm.
    is_hook: bool = False  # It stands in for a dot of the user's, which had none of these layouts.

    def turned_off(self) -> "Projection":
        """Return the layer as it would be without this library."""
        if not self.is_hook:
            return self
        return replace(self, settings=replace(self.settings, input_layout=None), weights_layout=None)

    def ready_for(self, inputs: Any) -> "Projection":
        """Capture the current matmul precision, which may be gone by the backward pass, and watch FP8's state."""
        if not self.quantizers:
            asked = self.settings.precision
            precision = jax.config.jax_default_matmul_precision if asked is None else asked
            return replace(self, settings=replace(self.settings, precision=precision))
        settings = replace(self.settings, precision=fp8_precision(self.settings.precision))
        return replace(self, settings=settings, quantizers=watched(self.quantizers, (inputs, self.weights.stored)))

    def request(self, input_layout: Layout | None) -> WeightsRequest:
        """Return the weights' description for `make_plan`.

        Their own layout says best which dim TPSP splits. That of the feature-sharded activation is the next best.
        """
        stored = self.weights.stored
        op, contracting = self.settings.op, self.settings.contracting
        features = stored.ndim - contracting
        if op.is_all_gather:
            from_activation = self.output_layout and ((),) * contracting + self.output_layout[-features:]
        else:
            from_activation = input_layout and input_layout[-contracting:] + ((),) * features
        hints = (known_layout(stored, self.weights_layout), from_activation)
        recipe = None if self.quantizers.x is None else type(self.quantizers.x.recipe)
        reduced = reduced_axes(stored)
        return WeightsRequest(self.argument, op, stored.shape, contracting, hints, self.split_dim, reduced, recipe)


def plan_for(x: jax.Array, projections: Sequence[Projection], needs_tpsp: bool = True) -> Plan | FallbackReason:
    """Return the plan for one layer, for several that share a gather of x, or for an MLP. Or say why there is none."""
    if unsplittable := _nothing_to_split(x, projections):
        return unsplittable
    first = projections[0]
    settings = first.settings
    token_ndim = x.ndim - settings.contracting
    x_layout = known_layout(x, settings.input_layout)
    hints = [hint and hint[:token_ndim] for hint in (x_layout, first.output_layout)]
    requests = [projection.request(x_layout if projection.settings == settings else None) for projection in projections]
    parameters = [(projection.weights, projection.bias) for projection in projections]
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
        overlap_scope_admits=partial(admits, (x, parameters)),
        needs_tpsp=needs_tpsp,
    )
    return vmap_obstacle(plan) or plan


def products_of(projections: Sequence[Projection]) -> tuple[Product, ...]:
    """Return a product for each collective. Layers that share a gather are named by the first one's weights."""
    groups = itertools.groupby(projections, lambda projection: projection.settings.op)
    return tuple(Product(op.value, next(group).weights.stored.shape) for op, group in groups)


def _nothing_to_split(x: jax.Array, projections: Sequence[Projection]) -> FallbackReason | None:
    settings = projections[0].settings
    for projection in projections:
        kernel_shape = projection.weights.stored.shape
        shapes = f"the input has shape {x.shape}, and the kernel has shape {kernel_shape}"
        if min(x.ndim, len(kernel_shape)) == settings.contracting:
            if vmaps.is_vmapped():
                remedy = "Call the layer on the whole batch, outside the vmap."
                return FallbackReason(f"a vmap hides its tokens: {shapes}", remedy)
            raise ValueError(
                f"{settings.op} needs tokens and features to split, but {shapes}, of which {settings.contracting} dims "
                "each are contracted. Add a dim, or use CollectiveOp.NONE."
            )
        lengths = x.shape + kernel_shape
        if any(map(jax.export.is_symbolic_dim, lengths)):
            return FallbackReason(f"a size is symbolic: {shapes}", "Export it with fixed sizes.")
        if 0 in lengths:
            return FallbackReason(f"it is empty: {shapes}")
    return None
