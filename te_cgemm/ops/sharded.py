"""From global arrays to each device's flattened shards, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm import _compat
from te_cgemm.layout import Layout, constrain, only, retype, to_spec, without
from te_cgemm.ops.kernels import Kernel, local_shape
from te_cgemm.ops.manual import map_remaining_axes
from te_cgemm.plan import Plan
from te_cgemm.quantization.sets import QuantizerSet

Biases = Sequence[jax.Array | None]
Quantizers = Sequence[QuantizerSet]
Body = Callable[[jax.Array, tuple[Kernel, ...], Biases, Quantizers], Sequence[jax.Array]]


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    return y if bias is None else (y.astype(bias.dtype) + bias).astype(y.dtype)


def run_on_shards(
    plan: Plan,
    body: Body,
    producers: Sequence[int],
    x: jax.Array,
    kernels: Sequence[Kernel],
    biases: Biases,
    quantizers: Quantizers,
) -> tuple[jax.Array, ...]:
    """Call `body` on each device. Its i-th result has the features of the weight numbered `producers[i]`."""
    mesh, sequence_dim, token_ndim = plan.mesh, plan.tokens.sequence_dim, len(plan.tokens.shape)

    def on_device(x: jax.Array, kernels: list[Kernel], biases: Biases, quantizers: Quantizers) -> list[jax.Array]:
        varying = set(plan.group.axes).union(*map(_compat.varying_axes, jax.tree.leaves((x, kernels, biases))))
        # In float32, so that a bias's gradient is summed in float32 over tokens, pieces and devices.
        wide_dtype = jnp.promote_types(plan.dtype, jnp.float32)
        biases = jax.tree.map(
            lambda bias: _compat.vary_over(bias.astype(wide_dtype), varying).reshape(1, 1, -1), biases
        )
        features = [local_shape(plan, weight)[weight.contracting :] for weight in plan.weights]
        before, after = x.shape[:sequence_dim], x.shape[sequence_dim + 1 : token_ndim]
        flat_shape = (math.prod(before), math.prod(x.shape[sequence_dim:token_ndim]), math.prod(x.shape[token_ndim:]))
        results = body(_compat.vary_over(x, varying).reshape(flat_shape), tuple(kernels), biases, quantizers)
        return [
            y.reshape(*before, y.shape[1] // math.prod(after), *after, *features[producer])
            for y, producer in zip(results, producers, strict=True)
        ]

    if not plan.mapped_axes:
        return tuple(on_device(x, list(kernels), biases, quantizers))

    def spec(layout: Layout) -> jax.P:
        return to_spec(without(layout, mesh.manual_axes))

    def typed(array: Any, layout: Layout) -> Any:
        return array if array is None else retype(array, layout, mesh)

    x_layout = plan.input_layout(plan.weights[0])
    out_layouts = [plan.output_layout(plan.weights[producer]) for producer in producers]
    bias_layouts = [plan.bias_layout(weight) for weight in plan.weights]
    kernel_layouts = [(weight.layout, only(weight.layout, plan.group.axes)) for weight in plan.weights]
    results = map_remaining_axes(
        plan,
        on_device,
        in_specs=(
            spec(x_layout),
            [Kernel._make(map(spec, layouts)) for layouts in kernel_layouts],
            list(map(spec, bias_layouts)),
            jax.P(),
        ),
        out_specs=list(map(spec, out_layouts)),
    )(
        retype(_pad(plan, x), x_layout, mesh),
        [Kernel._make(map(typed, kernel, layouts)) for kernel, layouts in zip(kernels, kernel_layouts, strict=True)],
        list(map(typed, biases, bias_layouts)),
        quantizers,
    )
    return tuple(_unpad(plan, y, layout) for y, layout in zip(results, out_layouts, strict=True))


def _whole_sequence(plan: Plan, layout: Layout) -> Layout:
    return without(layout, layout[plan.tokens.sequence_dim])


def _pad(plan: Plan, x: jax.Array) -> jax.Array:
    if not plan.padding:
        return x
    widths = [(0, plan.padding if dim == plan.tokens.sequence_dim else 0) for dim in range(x.ndim)]
    return jnp.pad(retype(x, _whole_sequence(plan, plan.input_layout(plan.weights[0])), plan.mesh), widths)


def _unpad(plan: Plan, y: jax.Array, layout: Layout) -> jax.Array:
    if not plan.padding:
        return y
    dim = plan.tokens.sequence_dim
    y = jax.lax.slice_in_dim(retype(y, _whole_sequence(plan, layout), plan.mesh), 0, plan.tokens.shape[dim], axis=dim)
    return constrain(y, layout, plan.mesh)
