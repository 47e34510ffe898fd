"""`CollectiveOp.NONE`: a plain dot that XLA partitions. It shares no code with the backends, so it can judge them."""

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.layout import (
    Layout,
    along_features,
    axes_in,
    constrain,
    dividing,
    only,
    reduced_axes,
    retype,
    sharding_for,
    typed_layout,
    without,
)
from te_cgemm._src.core.mesh import AnyMesh, roles_of
from te_cgemm._src.fp8.limits import require_blocks
from te_cgemm._src.ops.linear.projection import Projection, Settings
from te_cgemm._src.ops.linear.reference_fp8 import Dots, quantized_dot


def plain_dense(x: jax.Array, projection: Projection) -> jax.Array:
    mesh = ambient_mesh()
    settings, quantizers = projection.settings, projection.quantizers
    contracting = settings.contracting
    token_ndim = x.ndim - contracting
    x = constrain(x, settings.input_layout, mesh)
    weights = projection.weights.stored
    is_used_as_stored = mesh is not None and not (mesh.explicit_axes or quantizers) and weights.dtype == x.dtype
    deferred_layout = None  # The weights' layout, if it is imposed only at the dot.
    if is_used_as_stored:
        deferred_layout = projection.weights_layout
    else:
        weights = constrain(weights, projection.weights_layout, mesh)
    lengths = (x.shape[max(0, token_ndim - 1)], x.shape[-1], weights.shape[-1])
    require_blocks(quantizers, lengths, "in this call")

    wanted = projection.output_layout
    out_sharding = None
    if mesh is not None and mesh.explicit_axes:
        layout = only(wanted or _natural_layout(x, weights, settings, mesh), mesh.explicit_axes)
        layout = dividing(layout, x.shape[:token_ndim] + weights.shape[contracting:], mesh)
        if reduced_axes(weights) and quantizers:
            # JAX cannot quantize a reduced array, so this gradient is summed at once and only then typed as unreduced.
            weights = jax.reshard(weights, sharding_for(typed_layout(weights), mesh))
        elif reduced_axes(weights):
            # JAX leaves the wgrad unreduced only if both of its factors split their tokens alike.
            contracted = typed_layout(x)[token_ndim:]
            tokens = without(layout[:token_ndim], axes_in(contracted))
            x = retype(x, tokens + contracted, mesh)
            wanted = wanted or layout
            layout = tokens + layout[token_ndim:]
        out_sharding = sharding_for(layout, mesh)

    weights = weights.astype(x.dtype)
    dtype = settings.out_dtype or x.dtype
    accumulator_dtype = jnp.promote_types(x.dtype, jnp.float32)
    partial_dtype = accumulator_dtype if Variable.REDUCE_IN_FLOAT32.is_on() else dtype
    if quantizers:
        y = quantized_dot(Dots(contracting, settings.precision, partial_dtype, out_sharding), x, weights, quantizers)
    else:
        dims = ((tuple(range(token_ndim, x.ndim)), tuple(range(contracting))), ((), ()))

        def dot(x: jax.Array, weights: jax.Array) -> jax.Array:
            weights = constrain(weights, deferred_layout, mesh)
            return jax.lax.dot_general(x, weights, dims, settings.precision, partial_dtype, out_sharding=out_sharding)

        # A scan would save a copy of weights that have a constraint, so the backward pass applies it again.
        y = jax.checkpoint(dot, prevent_cse=False)(x, weights) if deferred_layout else dot(x, weights)

    bias = projection.bias
    if bias is not None:
        if out_sharding is not None and mesh is not None:
            bias = retype(bias, typed_layout(y)[token_ndim:], mesh)
        y = y.astype(accumulator_dtype) + along_features(bias.astype(accumulator_dtype), y)
    # Even a constraint that changes nothing can make XLA split the gradients otherwise than for a bare dot.
    is_done = mesh is not None and not mesh.auto_axes and typed_layout(y) == wanted
    return y.astype(dtype) if is_done else constrain(y.astype(dtype), wanted, mesh)


def _natural_layout(x: jax.Array, weights: jax.Array, settings: Settings, mesh: AnyMesh) -> Layout:
    """Return the output's layout, which Explicit axes need spelled out: the operands', with each axis used once."""
    tokens = typed_layout(x)[: -settings.contracting]
    features = typed_layout(weights)[settings.contracting :]
    roles = roles_of(mesh)
    sequence_dim = 1 if len(tokens) > 1 and not settings.sequence_first else 0
    if settings.op.is_reduce_scatter and tokens and set(roles.tpsp).isdisjoint(axes_in(tokens)):
        tokens = (*tokens[:sequence_dim], tokens[sequence_dim] + roles.tpsp, *tokens[sequence_dim + 1 :])
    tokens = without(tokens, set(axes_in(features)) & set(roles.tpsp + roles.tp))
    return tokens + without(features, axes_in(tokens))
