"""Each layer's computation, from its options and its parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from te_cgemm import _compat
from te_cgemm.collectives import CollectiveOp, CollectiveOpSet
from te_cgemm.layers.parameters import as_tuple
from te_cgemm.ops.activation import Activation
from te_cgemm.ops.dense import dense
from te_cgemm.ops.layernorm_mlp import mlp_projections
from te_cgemm.ops.mlp import GATHER, SCATTER, Between, Mlp
from te_cgemm.ops.norm import normalize
from te_cgemm.ops.prefetch import Gathered, gather_behind
from te_cgemm.quantization.sets import QuantizerSet
from te_cgemm.sharding import LogicalAxes, known_names, resolve, with_sharding_constraint_by_logical_axes

Params = Mapping[str, jax.Array]


def apply_dense(
    layer: Any, params: Params, x: jax.Array, input_axes: LogicalAxes, op: CollectiveOp, quantizers: QuantizerSet
) -> jax.Array:
    dims = as_tuple(layer.axis)
    return dense(
        x,
        params["kernel"],
        params.get("bias"),
        (dims, tuple(range(len(dims)))),
        layer.transpose_batch_sequence,
        known_names(input_axes),
        known_names(layer.kernel_axes),
        collective_op_set=CollectiveOpSet.create(op),
        quantizer_set=quantizers,
    )


def apply_norm_dense(
    layer: Any, params: Params, x: jax.Array, op: CollectiveOp, quantizers: QuantizerSet
) -> tuple[jax.Array, jax.Array | None]:
    normed = _apply_norm(layer, params, x)
    y = apply_dense(layer, params, normed, layer.dot_input_axes, op, quantizers)
    return (
        y if layer.depth_scaling is None else y / layer.depth_scaling,
        normed if layer.return_layernorm_output else None,
    )


def apply_norm_mlp(
    layer: Any,
    params: Params,
    x: jax.Array,
    collective: bool,
    quantizers: Sequence[QuantizerSet],
    dropout: Between,
    gathered: Gathered | None,
) -> tuple[jax.Array, jax.Array | None]:
    names = [each.lower() if isinstance(each, str) else each for each in layer.activations]
    if names[0] in ("linear", "clamped_linear"):
        names.reverse()  # As Transformer Engine does, so that its checkpoints mean the same here.
    ops = (GATHER, SCATTER) if collective else (CollectiveOp.NONE, CollectiveOp.NONE)
    mesh = _compat.ambient_mesh()
    mlp = Mlp(
        Activation.parse("activations", names, layer.activation_params),
        ops,
        (layer.ffn1_ckpt_name, layer.ffn2_ckpt_name),
        layer.transpose_batch_sequence,
        resolve("dot_1_input_axes", layer.dot_1_input_axes, x.ndim, mesh),
        resolve("dot_2_input_axes", layer.dot_2_input_axes, x.ndim, mesh),
        defers_kernel_grad=gathered is not None,
    )
    kernels, biases = (params["wi_kernel"], params["wo_kernel"]), (params.get("wi_bias"), params.get("wo_bias"))
    axes = known_names(layer.kernel_axes_1), known_names(layer.kernel_axes_2)
    up, down = mlp_projections(kernels, biases, axes, ops, quantizers)
    normed = _apply_norm(layer, params, x)
    if gathered:
        if other := {copy.dtype for copy in gathered if copy is not None} - {normed.dtype}:
            raise TypeError(
                f"overlap_with got an x of {other.pop()} and gathered the kernels in that dtype, but the MLP got an "
                f"input of {normed.dtype}. Cast one of them to the other's dtype."
            )
        up, down = replace(up, gathered=gathered[0]), replace(down, gathered=gathered[1])
    return mlp(normed, up, down, dropout), normed if layer.return_layernorm_output else None


def overlap_mlp(layer: Any, params: Params, work: Callable[[jax.Array], Any], x: jax.Array) -> tuple[Any, Gathered]:
    if not (layer.collective_gemm and params):
        return work(x), (None, None)
    mesh = _compat.ambient_mesh()
    layouts = [
        resolve("kernel_axes_1", known_names(layer.kernel_axes_1), 3, mesh),
        resolve("kernel_axes_2", known_names(layer.kernel_axes_2), 2, mesh),
    ]
    return gather_behind(work, x, (params["wi_kernel"], params["wo_kernel"]), layouts)


def _apply_norm(layer: Any, params: Params, x: jax.Array) -> jax.Array:
    if as_tuple(layer.axis) not in ((-1,), (x.ndim - 1,)):
        raise ValueError(f"{type(layer).__name__}(axis={layer.axis!r}): only the last dim is supported. Pass -1.")
    if not layer.enable_layernorm:
        return x
    x = with_sharding_constraint_by_logical_axes(x, layer.layernorm_input_axes)
    return normalize(
        x, params["scale"], params.get("ln_bias"), layer.layernorm_type, layer.zero_centered_gamma, layer.epsilon
    )
