"""A dense layer as its caller describes it, and the one way from there to a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.fp8.precision import fp8_precision
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.fp8.uses import watched
from te_cgemm._src.partition.collectives import CollectiveOp
from te_cgemm._src.partition.layout import Layout, known_layout
from te_cgemm._src.partition.plan import Plan, WeightsRequest, make_plan
from te_cgemm._src.partition.weights import Weights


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

    def ready_for(self, inputs: Any) -> "Projection":
        """With what FP8 must learn from the call: its precision, and whether its state is differentiated."""
        if not self.quantizers:
            return self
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
        return WeightsRequest(self.argument, op, stored.shape, contracting, hints, self.split_dim)


def plan_for(x: jax.Array, projections: Sequence[Projection]) -> Plan:
    """For one layer, for several that share a gather of x, or for the two of an MLP."""
    settings = projections[0].settings
    token_ndim, x_layout = x.ndim - settings.contracting, known_layout(x, settings.input_layout)
    for stored in (each.weights.stored for each in projections):
        if not (token_ndim and stored.ndim > settings.contracting and x.size and stored.size):
            raise ValueError(
                f"{settings.op} needs tokens and features to split, but the input has shape {x.shape}, the kernel has "
                f"shape {stored.shape}, and {settings.contracting} dims of each are contracted. Add a dim, or use "
                "CollectiveOp.NONE."
            )
    hints = [hint and hint[:token_ndim] for hint in (x_layout, projections[0].output_layout)]
    requests = [each.request(x_layout if each.settings == settings else None) for each in projections]
    numerics = x.dtype, settings.precision, settings.out_dtype
    return make_plan(ambient_mesh(), x.shape[:token_ndim], hints, settings.sequence_first, requests, *numerics)
