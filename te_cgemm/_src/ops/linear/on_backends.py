"""Running a plan on the backends that were chosen: each product goes through the derivative rule on every device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from te_cgemm._src.compat.variance import vary_over, varying_axes, without_needless_variance
from te_cgemm._src.core.choice import Choice
from te_cgemm._src.core.layout import axes_in, constrain
from te_cgemm._src.core.shard_map import REPLICATED, Sharded, on_shards
from te_cgemm._src.fp8.limits import require_blocks
from te_cgemm._src.fp8.uses import shared
from te_cgemm._src.ops.linear import backends
from te_cgemm._src.ops.linear.choices import needs_order
from te_cgemm._src.ops.linear.intermediate import Intermediate
from te_cgemm._src.ops.linear.overlap_scope import ScheduleToken, current_scope
from te_cgemm._src.ops.linear.plan import Plan, WeightsPlan
from te_cgemm._src.ops.linear.projection import Projection
from te_cgemm._src.ops.linear.rule import CollectiveGemm, multiply
from te_cgemm._src.ops.linear.weights import Weights, split_features

Results = tuple[list[jax.Array], ScheduleToken | None]  # One for each of the weights of the plan's last product.


class LayerParameters(NamedTuple):
    """Each list has an entry for each of the plan's weights."""

    weights: Sequence[Any]
    biases: Sequence[Any]
    quantizers: Any


def run_on_backends(
    plan: Plan, choice: Choice, x: jax.Array, projections: Sequence[Projection], intermediate: Intermediate | None
) -> list[jax.Array]:
    """Return the results of the projections that make up the plan's last product."""
    _require_blocks_in_shards(plan, projections)
    # It gets the plan's layout, since the named one may have the sequence whole, which would gather it once more.
    x = constrain(x, projections[0].settings.input_layout and plan.input_layout(plan.weights[0]), plan.mesh)
    # The plan imposes its own layout anyway, and a scan would save a copy of weights that have a constraint.
    weights = []
    for projection, planned in zip(projections, plan.weights, strict=True):
        layout = None if projection.weights_layout == planned.layout else projection.weights_layout
        weights.append(projection.weights.for_input(x, layout, plan.mesh))
    biases = [projection.bias for projection in projections]
    parameters = LayerParameters(weights, biases, [projection.quantizers for projection in projections])
    scope = current_scope() if plan.in_overlap_scope else None
    results, token = _on_all_devices(plan, choice, intermediate, x, parameters, scope and scope.token)
    if scope:
        scope.token = token
        scope.token_axes = axes_in(plan.seq_sharded_layout)
    return results


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else (y.astype(bias.dtype) + bias).astype(y.dtype)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _on_all_devices(
    plan: Plan,
    choice: Choice,
    intermediate: Intermediate | None,
    x: jax.Array,
    parameters: LayerParameters,
    token: ScheduleToken | None,
) -> Results:
    of_x = Sharded(plan.input_layout(plan.weights[0]), pad_with=0)
    of_parameters = LayerParameters(
        weights=[Weights._make(map(Sharded, Weights.layouts(plan, weight))) for weight in plan.weights],
        biases=[Sharded(plan.bias_layout(weight)) for weight in plan.weights],
        quantizers=REPLICATED,
    )
    of_token = Sharded((axes_in(plan.seq_sharded_layout),), is_in_place=True) if plan.in_overlap_scope else REPLICATED
    of_results = [Sharded(plan.output_layout(weight), pad_with=0) for weight in plan.products[-1]]
    on_device = partial(_on_device, plan, choice, intermediate)
    return on_shards(plan, on_device, (of_x, of_parameters, of_token), (of_results, of_token))(x, parameters, token)


def _on_device(
    plan: Plan,
    choice: Choice,
    intermediate: Intermediate | None,
    x: jax.Array,
    parameters: LayerParameters,
    token: ScheduleToken | None,
) -> Results:
    """Flatten the shards to the three dims that backends take, multiply them, and restore the results' dims."""
    operands = x, parameters.weights, parameters.biases
    varying = set(plan.group.axes).union(*map(varying_axes, jax.tree.leaves(operands)))
    # In float32, so that a bias's gradient is summed in float32 over tokens, pieces and devices.
    bias_dtype = jnp.promote_types(plan.out_dtype or plan.dtype, jnp.float32)
    biases = jax.tree.map(lambda bias: vary_over(bias.astype(bias_dtype), varying).reshape(1, 1, -1), parameters.biases)
    if token is None and plan.in_overlap_scope:
        token = ScheduleToken.new(axes_in(plan.seq_sharded_layout))
    sequence_dim = plan.tokens.sequence_dim
    token_ndim = len(plan.tokens.shape)
    outer_dims = x.shape[:sequence_dim]
    inner_dims = x.shape[sequence_dim + 1 : token_ndim]
    flat_shape = math.prod(outer_dims), math.prod(x.shape[sequence_dim:token_ndim]), math.prod(x.shape[token_ndim:])
    flat = vary_over(x, varying).reshape(flat_shape)
    results, token = _products(plan, choice, intermediate, flat, parameters._replace(biases=biases), token)

    def restored(y: jax.Array, weight: WeightsPlan) -> jax.Array:
        sequence = y.shape[1] // math.prod(inner_dims)
        features = plan.local_shape(weight)[weight.contracting :]
        return without_needless_variance(y, operands).reshape(*outer_dims, sequence, *inner_dims, *features)

    return list(map(restored, results, plan.products[-1])), token


def _products(
    plan: Plan,
    choice: Choice,
    intermediate: Intermediate | None,
    x: jax.Array,
    parameters: LayerParameters,
    token: ScheduleToken | None,
) -> Results:
    weights, biases, quantizers = parameters
    gemms = [
        CollectiveGemm(plan, planned, backends.configured(forward), backends.configured(backward), needs_order(choice))
        for planned, (forward, backward) in zip(plan.products, choice, strict=True)
    ]
    last = gemms[-1]
    value: Any = x if last.gathers else (x,)
    if intermediate:
        # The activation treats all tokens alike, so they may be gathered in the order that needs no transpose.
        value, _ = multiply(gemms[0], x.reshape(1, -1, x.shape[2]), (weights[0],), quantizers[0])
        value = tuple(checkpoint_name(add_bias(part, biases[0]), intermediate.name) for part in value)
        # The rule does not save its result. FP8 saves a small copy, and a user's function may hold parameters.
        if quantizers[1] or any(map(callable, intermediate.activation.functions)):
            value = tuple(map(intermediate.activation, value))
        else:
            last = replace(last, activation=intermediate.activation)
    count = len(last.weights)
    y, token = multiply(last, value, tuple(weights[-count:]), shared(quantizers[-count:]), token)
    results = map(add_bias, split_features(plan, last.weights, y[0] if last.gathers else y), biases[-count:])
    return [result.reshape(x.shape[0], -1, result.shape[2]) for result in results], token


def _require_blocks_in_shards(plan: Plan, projections: Sequence[Projection]) -> None:
    for weight, projection in zip(plan.weights, projections, strict=True):
        shape = plan.local_shape(weight)
        lengths = plan.local_token_shape[-1], shape[weight.contracting - 1], shape[-1]
        require_blocks(projection.quantizers, lengths, "on one device")
