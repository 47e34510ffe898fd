"""TE's collective GEMM on one device's shards, as a primitive of ours.

TE's `gemm` leaves its partition rule to XLA, which runs it long after the call, when the mesh and the mesh resource
that the rule reads from globals may be gone. Our layers are already on shards, so this primitive runs that rule itself
when it is lowered, and holds the resource for as long as TE reads it.
"""

import importlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from te_cgemm._src.compat.compiling import lower_again_for_other_devices
from te_cgemm._src.compat.variance import reduce_scatter
from te_cgemm._src.core.primitives import own_primitive
from te_cgemm._src.ops.linear.backends.te import job, limits, machine, userbuffers


@dataclass(frozen=True)
class GemmConfig:
    gathers: bool
    axis: str  # The TPSP axis.
    size: int  # The TPSP size.
    weights_dim: int  # The contracted dim of the weights.
    precise_fp8_sums: bool


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def collective_gemm(
    call: GemmConfig, activation: jax.Array, weights: jax.Array, *inverse_scales: jax.Array
) -> jax.Array:
    """Multiply [outer, rows, contracted] by a matrix, into bfloat16. Each FP8 operand comes with its inverse scale."""
    return _primitive.bind(activation, weights, *inverse_scales, call=call)[0]


@collective_gemm.defjvp
def _tangents(call: GemmConfig, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Differentiate with plain collectives. Only second derivatives come here, and TE has none."""
    if len(primals) > 2:
        raise NotImplementedError('The backend "te" has no second derivatives in FP8. Use the backend "pipeline".')

    def plain(activation: jax.Array, weights: jax.Array) -> jax.Array:
        if call.gathers:
            activation = jax.lax.all_gather(activation, call.axis, axis=1, tiled=True)
        y = jnp.tensordot(activation, weights, ((2,), (call.weights_dim,)))
        return y if call.gathers else reduce_scatter(y, (call.axis,), 1)

    return collective_gemm(call, *primals), jax.jvp(plain, primals, tangents)[1]


def _result_types(activation: Any, weights: Any, *_: Any, call: GemmConfig) -> list[Any]:
    outer, rows, _ = activation.shape
    shape = (outer, rows * call.size if call.gathers else rows // call.size, weights.shape[1 - call.weights_dim])
    return [activation.update(shape=shape, dtype=jnp.dtype(jnp.bfloat16), weak_type=False)]


def _lower(context: Any, *operands: Any, call: GemmConfig) -> Any:
    # JAX reuses a trace for the same devices in another order, so the order that was approved may not be this one.
    if problems := limits.order_problems(context.module_context.axis_context.mesh, (call.axis,)):
        raise NotImplementedError(f"This function was traced for the backend te, but {problems[0]}.")
    job.start(call.size)
    sharding = importlib.import_module("transformer_engine.jax.sharding")
    # With no DP resource, TE's re-ordering of tokens takes any batch.
    with sharding.global_shard_guard(sharding.MeshResource(tpsp_resource=call.axis)):
        in_turn = partial(userbuffers.after_all_peers, call.axis, partial(_on_device, call))
        return mlir.lower_fun(in_turn, multiple_results=False)(context, *operands)


def _on_device(
    call: GemmConfig, alpha: jax.Array, activation: jax.Array, weights: jax.Array, *inverse_scales: jax.Array
) -> jax.Array:
    te = machine.gemm_module()
    axis = call.axis
    by_block = bool(inverse_scales) and inverse_scales[0].ndim > 1
    if by_block:
        scaling = "MXFP8_1D_SCALING"
    elif inverse_scales:
        scaling = "CURRENT_TENSOR_SCALING"
    else:
        scaling = "NO_SCALING"
    activation_scale, weights_scale = inverse_scales or (jnp.zeros(0, jnp.float32),) * 2
    no_bias = jnp.zeros(0, jnp.bfloat16)
    beta = jnp.zeros(1, jnp.float32)
    operands = (activation, activation_scale, weights, weights_scale, no_bias, alpha, beta)

    replicated = jax.P(None)
    seq_sharded = jax.P(None, axis, None)
    feature_sharded = jax.P(None, None, axis)
    activation_spec, result_spec = (seq_sharded, feature_sharded) if call.gathers else (feature_sharded, seq_sharded)
    weights_spec = jax.P(None, axis) if call.gathers == (call.weights_dim == 0) else jax.P(axis, None)
    if by_block:
        scale_specs = (jax.P(None, None, None) if call.gathers else feature_sharded, weights_spec)
    else:
        scale_specs = (replicated, replicated)
    specs = [activation_spec, scale_specs[0], weights_spec, scale_specs[1], replicated, replicated, replicated]
    mesh = AbstractMesh((call.size,), (axis,))
    types = [_global_type(operand, NamedSharding(mesh, spec)) for operand, spec in zip(operands, specs, strict=True)]
    _, on_shards, (result,), wanted = te.GemmPrimitive.partition(
        out_dtype=jnp.dtype(jnp.bfloat16) if inverse_scales else activation.dtype,
        contracting_dims=((2,), (call.weights_dim,)),
        scaling_mode=te.ScalingMode[scaling],
        use_split_accumulator=call.precise_fp8_sums,
        transpose_batch_sequence=False,
        sequence_dim=1,
        is_outer=True,
        collective_op=te.CollectiveOp.ALL_GATHER if call.gathers else te.CollectiveOp.REDUCE_SCATTER,
        mesh=mesh,
        arg_infos=types,
        result_infos=None,
    )
    theirs = [sharding.spec for sharding in (*wanted, result)]
    ours = [*specs, result_spec]
    if theirs != ours:
        raise RuntimeError(f"Transformer Engine wants the layouts {theirs}, not {ours}. Install its release 2.21.")
    return on_shards(*operands)[0]


def _global_type(shard: jax.Array, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    ranks = sharding.mesh.size
    shape = [length * ranks if axis else length for length, axis in zip(shard.shape, sharding.spec, strict=True)]
    return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=sharding)


_primitive = own_primitive("te_collective_gemm", _result_types, _lower)
lower_again_for_other_devices(_primitive)
