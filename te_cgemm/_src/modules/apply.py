"""Each layer's computation. `layer` is always the Linen module, which an NNX layer keeps for its options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from te_cgemm._src.config import contexts
from te_cgemm._src.core.arguments import floating, layout_of
from te_cgemm._src.core.collective_op import CollectiveOp, require_op
from te_cgemm._src.core.dispatch import is_off
from te_cgemm._src.core.layout import Layout
from te_cgemm._src.core.logical import LogicalAxes, known_names, with_sharding_constraint_by_logical_axes
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.modules.parameters import as_tuple
from te_cgemm._src.ops.linear.activation import Activation, Function
from te_cgemm._src.ops.linear.api.dense import dense_projection
from te_cgemm._src.ops.linear.api.layernorm_mlp import mlp_projections
from te_cgemm._src.ops.linear.api.norm import normalize
from te_cgemm._src.ops.linear.intermediate import Intermediate
from te_cgemm._src.ops.linear.low_rank import LowRank
from te_cgemm._src.ops.linear.overlap_scope import OverlapScope
from te_cgemm._src.ops.linear.project import gains_from_an_overlap_scope, project, project_twice
from te_cgemm._src.ops.linear.projection import Projection
from te_cgemm._src.ops.linear.weights import Gathered, Weights, overlap

Params = Mapping[str, jax.Array]
_MLP_WEIGHTS = ("wi_kernel", "wo_kernel")


def apply_norm(layer: Any, params: Params, x: jax.Array) -> jax.Array:
    x = floating("inputs", x)
    gamma = params["scale"]
    beta = params.get("ln_bias")
    return normalize(x, gamma, beta, layer.layernorm_type, layer.zero_centered_gamma, layer.epsilon)


def apply_dense(
    layer: Any,
    params: Params,
    x: jax.Array,
    input_axes: LogicalAxes,
    op: CollectiveOp,
    quantizers: QuantizerSet,
    owns_input: bool = False,
) -> jax.Array:
    x = floating("x", x)
    dims = as_tuple(layer.axis)
    projection = dense_projection(
        x,
        params["kernel"],
        params.get("bias"),
        (dims, tuple(range(len(dims)))),
        layer.transpose_batch_sequence,
        (known_names(input_axes), known_names(layer.kernel_axes), None),
        require_op("collective_op", op),
        quantizers,
    )
    y = project(x, replace(projection, owns_input=owns_input))
    low_rank = _low_rank(layer, params, op)
    return low_rank.added_to(y, x) if low_rank else y


def apply_norm_dense(
    layer: Any, params: Params, x: jax.Array, op: CollectiveOp, quantizers: QuantizerSet
) -> tuple[jax.Array, jax.Array | None]:
    normed = _apply_leading_norm(layer, params, x)
    owns_input = layer.enable_layernorm and not layer.return_layernorm_output
    y = apply_dense(layer, params, normed, layer.dot_input_axes, op, quantizers, owns_input)
    if layer.depth_scaling is not None:
        y = y / layer.depth_scaling
    return y, normed if layer.return_layernorm_output else None


def apply_norm_mlp(
    layer: Any,
    params: Params,
    x: jax.Array,
    collective: bool,
    quantizers: Sequence[QuantizerSet],
    dropout: Function | None,
    gathered: Gathered,
) -> tuple[jax.Array, jax.Array | None]:
    functions = [function.lower() if isinstance(function, str) else function for function in layer.activations]
    if functions[0] in ("linear", "clamped_linear"):
        functions.reverse()  # As Transformer Engine does, so that its checkpoints mean the same here.
    activation = Activation.parse("activations", functions, layer.activation_params)
    intermediate = Intermediate(activation, layer.ffn1_ckpt_name, dropout)
    input_layouts = [
        layout_of("dot_1_input_axes", layer.dot_1_input_axes, x.ndim),
        layout_of("dot_2_input_axes", layer.dot_2_input_axes, x.ndim),
    ]

    def completed(projection: Projection, prefix: str) -> Projection:
        """Add the kernel's gathered copy and its low-rank adapter, where there are any."""
        name = f"{prefix}kernel"
        weights = Weights(params[name], gathered.get(name))
        return replace(projection, weights=weights, low_rank=_low_rank(layer, params, projection.settings.op, prefix))

    up, down = _projections(layer, params, collective, input_layouts, quantizers)
    up = completed(up, "wi_")
    down = completed(down, "wo_")
    normed = _apply_leading_norm(layer, params, x)
    y = checkpoint_name(project_twice(normed, up, intermediate, down), layer.ffn2_ckpt_name)
    return y, normed if layer.return_layernorm_output else None


def overlap_mlp(
    layer: Any, params: Params, work: Callable[[jax.Array], Any], x: jax.Array, call: Callable[..., Any]
) -> tuple[Any, Callable[..., Any]]:
    """Return `work(x)`, and the function to use in place of `call`. Both run in one overlap scope, if that gains."""
    if not (layer.collective_gemm and params) or contexts.collectives_off.value or is_off():
        return work(x), call
    x = floating("x", x)
    projections = _projections(layer, params, True, [None, None], [noop_quantizer_set, noop_quantizer_set])
    if not gains_from_an_overlap_scope(x, projections):
        return work(x), call
    layouts = {
        name: layout_of(argument, known_names(getattr(layer, argument)), params[name].ndim)
        for name, argument in zip(_MLP_WEIGHTS, ("kernel_axes_1", "kernel_axes_2"), strict=True)
    }
    scope = OverlapScope()
    with scope.running():
        result, gathered = overlap(work, x, params, layouts)

    def call_in_scope(*args: Any, **options: Any) -> Any:
        with scope.running():
            return call(*args, **options, _gathered=gathered)

    return result, call_in_scope


def _projections(
    layer: Any,
    params: Params,
    collective: bool,
    input_layouts: Sequence[Layout | None],
    quantizers: Sequence[QuantizerSet],
) -> tuple[Projection, Projection]:
    ops = (CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER) if collective else (CollectiveOp.NONE,) * 2
    return mlp_projections(
        ops,
        layer.transpose_batch_sequence,
        input_layouts,
        [params[name] for name in _MLP_WEIGHTS],
        [params.get("wi_bias"), params.get("wo_bias")],
        [known_names(layer.kernel_axes_1), known_names(layer.kernel_axes_2)],
        quantizers,
    )


def _apply_leading_norm(layer: Any, params: Params, x: jax.Array) -> jax.Array:
    if as_tuple(layer.axis) not in ((-1,), (x.ndim - 1,)):
        raise ValueError(f"{type(layer).__name__}(axis={layer.axis!r}): only the last dim is supported. Pass -1.")
    if not layer.enable_layernorm:
        return x
    return apply_norm(layer, params, with_sharding_constraint_by_logical_axes(x, layer.layernorm_input_axes))


def _low_rank(layer: Any, params: Params, op: CollectiveOp, prefix: str = "") -> LowRank | None:
    if not layer.enable_low_rank_adaptation:
        return None
    down = params[f"{prefix}lora_a_kernel"]
    up = params[f"{prefix}lora_b_kernel"]
    op = CollectiveOp.NONE if is_off() else op
    return LowRank(down, up, layer.low_rank_adaptation_alpha, op, layer.transpose_batch_sequence)
