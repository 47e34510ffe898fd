"""From global arrays to each device's flattened shards, and back."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import vary_if_reduced, vary_over, varying_axes, without_needless_variance
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.linear.manual import map_remaining_axes
from te_cgemm._src.linear.relay import Baton
from te_cgemm._src.partition.layout import Layout, axes_in, constrain, reduced_axes, retype, to_spec, without
from te_cgemm._src.partition.plan import Plan, TokenPlan
from te_cgemm._src.partition.weights import Weights

Biases = Sequence[jax.Array | None]
Quantizers = Sequence[QuantizerSet]
Results = tuple[Sequence[jax.Array], Baton | None]
Body = Callable[[jax.Array, tuple[Weights, ...], Biases, Quantizers, Baton | None], Results]


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else (y.astype(bias.dtype) + bias).astype(y.dtype)


def run_on_shards(
    plan: Plan, body: Body, x: jax.Array, weights: Sequence[Weights], biases: Biases, quantizers: Quantizers, baton: Any
) -> Results:
    """Call `body` on each device. It has one result for each of the weights of the plan's last product."""
    mesh, sequence_dim, token_ndim = plan.mesh, plan.tokens.sequence_dim, len(plan.tokens.shape)

    def on_device(x: jax.Array, weights: list[Weights], biases: Biases, quantizers: Quantizers, baton: Any) -> Results:
        # A reduced operand varies from here on, so that each device keeps its own term of that gradient.
        x, weights, biases = operands = jax.tree.map(vary_if_reduced, (x, weights, biases))
        varying = set(plan.group.axes).union(*map(varying_axes, jax.tree.leaves(operands)))
        # In float32, so that a bias's gradient is summed in float32 over tokens, pieces and devices.
        wide_dtype = jnp.promote_types(plan.dtype, jnp.float32)
        biases = jax.tree.map(lambda bias: vary_over(bias.astype(wide_dtype), varying).reshape(1, 1, -1), biases)
        features = [plan.local_shape(each)[each.contracting :] for each in plan.products[-1]]
        before, after = x.shape[:sequence_dim], x.shape[sequence_dim + 1 : token_ndim]
        flat_shape = (math.prod(before), math.prod(x.shape[sequence_dim:token_ndim]), math.prod(x.shape[token_ndim:]))
        baton = baton or (Baton.new(axes_in(plan.narrow_tokens)) if plan.in_relay else None)
        results, baton = body(vary_over(x, varying).reshape(flat_shape), tuple(weights), biases, quantizers, baton)
        return [
            without_needless_variance(y, operands).reshape(*before, y.shape[1] // math.prod(after), *after, *own)
            for y, own in zip(results, features, strict=True)
        ], baton

    if not plan.mapped_axes:
        return on_device(x, list(weights), biases, quantizers, baton)

    spec = partial(spec_within, plan)

    def typed(array: Any, layout: Layout) -> Any:
        return array if array is None else retype(array, layout, mesh)

    x_layout = plan.input_layout(plan.weights[0])
    out_layouts = list(map(plan.output_layout, plan.products[-1]))
    bias_layouts = list(map(plan.bias_layout, plan.weights))
    weights_layouts = [Weights.layouts(plan, each) for each in plan.weights]
    weights_specs = [Weights._make(map(spec, *pair)) for pair in zip(weights_layouts, weights, strict=True)]
    baton_spec = spec((axes_in(plan.narrow_tokens),)) if plan.in_relay else jax.P()
    in_specs = (spec(x_layout, x), weights_specs, list(map(spec, bias_layouts, biases)), jax.P(), baton_spec)
    mapped = map_remaining_axes(plan, on_device, in_specs, (list(map(spec, out_layouts)), baton_spec))
    x = pad_sequence(plan, x, x_layout)
    weights = [Weights._make(map(typed, each, layouts)) for each, layouts in zip(weights, weights_layouts, strict=True)]
    results, baton = mapped(x, weights, list(map(typed, biases, bias_layouts)), quantizers, baton)
    return [unpad_sequence(plan, y, layout) for y, layout in zip(results, out_layouts, strict=True)], baton


def _whole_sequence(plan: TokenPlan, layout: Layout) -> Layout:
    return without(layout, layout[plan.tokens.sequence_dim])


def spec_within(plan: TokenPlan, layout: Layout, array: Any = None) -> jax.P:
    """For our `shard_map`, which may be inside the user's."""
    return to_spec(without(layout, plan.mesh.manual_axes), frozenset() if array is None else reduced_axes(array))


def pad_sequence(plan: TokenPlan, x: jax.Array, layout: Layout, fill: int = 0) -> jax.Array:
    if plan.padding:
        widths = [(0, plan.padding if dim == plan.tokens.sequence_dim else 0) for dim in range(x.ndim)]
        x = jnp.pad(retype(x, _whole_sequence(plan, layout), plan.mesh), widths, constant_values=fill)
    return retype(x, layout, plan.mesh)


def unpad_sequence(plan: TokenPlan, y: jax.Array, layout: Layout) -> jax.Array:
    if not plan.padding:
        return y
    dim = plan.tokens.sequence_dim
    y = jax.lax.slice_in_dim(retype(y, _whole_sequence(plan, layout), plan.mesh), 0, plan.tokens.shape[dim], axis=dim)
    return constrain(y, layout, plan.mesh)
