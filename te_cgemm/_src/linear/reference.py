"""`CollectiveOp.NONE`: a plain dot that XLA partitions. It shares no code with the backends, so it can judge them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.variance import varying_axes
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.fp8.limits import require_blocks
from te_cgemm._src.fp8.quantizer import largest_magnitude
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.linear.projection import Projection
from te_cgemm._src.partition.layout import (
    Layout,
    axes_in,
    constrain,
    dividing,
    only,
    sharding_for,
    typed_layout,
    without,
)
from te_cgemm._src.partition.mesh import AnyMesh, roles_of

Dot = Callable[[jax.Array, jax.Array], jax.Array]


def plain_dense(x: jax.Array, projection: Projection) -> jax.Array:
    mesh, contracting, quantizers = ambient_mesh(), projection.settings.contracting, projection.quantizers
    x, bias, wanted = constrain(x, projection.settings.input_layout, mesh), projection.bias, projection.output_layout
    weights = constrain(projection.weights.stored, projection.weights_layout, mesh)
    lengths = (x.shape[max(0, x.ndim - contracting - 1)], x.shape[-1], weights.shape[-1])
    require_blocks(quantizers, lengths, "in this call")
    token_ndim = x.ndim - contracting
    out_sharding = None
    if mesh is not None and mesh.explicit_axes:
        layout = only(wanted or _natural_layout(x, weights, contracting, mesh), mesh.explicit_axes)
        out_sharding = sharding_for(dividing(layout, x.shape[:token_ndim] + weights.shape[contracting:], mesh), mesh)
    wide_dtype = jnp.promote_types(x.dtype, jnp.float32)
    dims = ((tuple(range(token_ndim, x.ndim)), tuple(range(contracting))), ((), ()))
    dot = partial(jax.lax.dot_general, dimension_numbers=dims, out_sharding=out_sharding)
    if quantizers:
        y = _quantized_dot(dot, contracting, x, weights.astype(x.dtype), quantizers)
    else:
        y = dot(
            x,
            weights.astype(x.dtype),
            preferred_element_type=wide_dtype if Variable.REDUCE_IN_FLOAT32.is_on() else x.dtype,
        )
    if bias is not None:
        if out_sharding is not None and mesh is not None:
            bias = jax.reshard(bias, sharding_for(typed_layout(y)[token_ndim:], mesh))
        y = y.astype(wide_dtype) + jnp.expand_dims(bias.astype(wide_dtype), range(token_ndim))
    return constrain(y.astype(x.dtype), wanted, mesh)


def _natural_layout(x: jax.Array, weights: jax.Array, contracting: int, mesh: AnyMesh) -> Layout:
    """Explicit axes need the output's layout spelled out: the operands', with each axis used once."""
    tokens, features = typed_layout(x)[: x.ndim - contracting], typed_layout(weights)[contracting:]
    roles = roles_of(mesh)
    tokens = without(tokens, set(axes_in(features)) & set(roles.tpsp + roles.tp))
    return tokens + without(features, axes_in(tokens))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _quantized_dot(dot: Dot, contracting: int, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet) -> jax.Array:
    return _quantized_forward(dot, contracting, x, weights, quantizers)[0]


def _quantized_forward(
    dot: Dot, contracting: int, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet
) -> tuple[jax.Array, Any]:
    (for_x, for_weights, _), x_amax, weights_amax = quantizers.all(), _amax(x), _amax(weights)
    y = dot(for_x.round_trip(x, x.ndim - 1, x_amax), for_weights.round_trip(weights, contracting - 1, weights_amax))
    return y.astype(x.dtype), (x, weights, quantizers, x_amax, weights_amax)


def _quantized_backward(
    dot: Dot, contracting: int, saved: Any, dy: jax.Array
) -> tuple[jax.Array, jax.Array, QuantizerSet]:
    x, weights, quantizers, x_amax, weights_amax = saved
    (for_x, for_weights, for_dy), dy_amax, last_token_dim = (
        quantizers.all(),
        _amax(dy),
        max(0, x.ndim - contracting - 1),
    )
    rounded = (
        for_x.round_trip(x, last_token_dim, x_amax),
        for_weights.round_trip(weights, weights.ndim - 1, weights_amax),
    )
    _, pull_back = jax.vjp(dot, *rounded)
    dx, _ = pull_back(for_dy.round_trip(dy, dy.ndim - 1, dy_amax))
    _, d_weights = pull_back(for_dy.round_trip(dy, last_token_dim, dy_amax))
    next_state = QuantizerSet(for_x.after(x_amax), for_weights.after(weights_amax), for_dy.after(dy_amax))
    return dx.astype(x.dtype), d_weights.astype(weights.dtype), next_state


def _amax(array: jax.Array) -> jax.Array:
    return largest_magnitude(array, varying_axes(array))


_quantized_dot.defvjp(_quantized_forward, _quantized_backward)
