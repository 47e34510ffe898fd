"""A norm followed by an MLP."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core import arguments
from te_cgemm._src.core.collective_op import CollectiveOp, CollectiveOpSet, forward_op, noop_collective_op_set
from te_cgemm._src.core.layout import Layout, constrain
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.ops.linear.activation import Activation, Function
from te_cgemm._src.ops.linear.api.arguments import make_projection
from te_cgemm._src.ops.linear.api.norm import normalize
from te_cgemm._src.ops.linear.intermediate import Intermediate
from te_cgemm._src.ops.linear.project import project_twice
from te_cgemm._src.ops.linear.projection import Projection, Settings


def layernorm_mlp(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    kernels: Sequence[jax.Array],
    biases: Sequence[jax.Array | None],
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    norm_input_axes: LogicalAxes = None,
    dot_1_input_axes: LogicalAxes = None,
    dot_2_input_axes: LogicalAxes = None,
    kernel_1_axes: LogicalAxes = None,
    kernel_2_axes: LogicalAxes = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: Sequence[str | Function] = ("gelu",),
    activation_params: Mapping[str, Any] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set, noop_collective_op_set),
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
) -> jax.Array:
    """Return `activation(norm(x) @ kernels[0] + biases[0]) @ kernels[1] + biases[1]`.

    The layouts below hold for an all-gather followed by a reduce-scatter. The result is like x in shape and dtype.
    The errors are those of :func:`dense`.

    Args:
        x: [batch, sequence, hidden], laid out as (dp, tpsp, -).
        kernels: [hidden, activations, ffn] as (-, -, tpsp), and [ffn, hidden] as (tpsp, -).
        biases: [activations, ffn] as (-, tpsp), and [hidden]. Either may be None.
        gamma, beta, norm_type, zero_centered_gamma, epsilon, transpose_batch_sequence: As for :func:`layernorm_dense`.
        norm_input_axes, dot_1_input_axes, dot_2_input_axes, kernel_1_axes, kernel_2_axes: Logical axis names.
        ffn1_ckpt_name, ffn2_ckpt_name: The names of the GEMMs' results, for the policies of `jax.checkpoint`.
        activation_type: Activations whose results are multiplied, such as `("silu", "linear")`. Each is a function, or
            "linear", "gelu", "quick_gelu", "silu", "relu", "squared_relu", "sigmoid", "clamped_silu" or
            "clamped_linear". A function that is not elementwise gets the whole [batch, sequence, ffn] array.
        activation_params: "limit", "alpha" and "glu_linear_offset", for the clamped activations.
        collective_op_sets: One for each GEMM: all-gather or none, and then reduce-scatter or none.
        quantizer_sets: One for each GEMM, for FP8.
    """
    ops = _mlp_ops(collective_op_sets)
    activation = Activation.parse("activation_type", activation_type, activation_params)
    x = arguments.floating("x", x)
    named = {"dot_1_input_axes": dot_1_input_axes, "dot_2_input_axes": dot_2_input_axes}
    inputs = [arguments.layout_of(argument, names, x.ndim, *ops) for argument, names in named.items()]
    weights = _mlp_weights(kernels, x, activation)
    axes = (kernel_1_axes, kernel_2_axes)
    up, down = mlp_projections(ops, bool(transpose_batch_sequence), inputs, weights, biases, axes, quantizer_sets)
    x = constrain(x, arguments.layout_of("norm_input_axes", norm_input_axes, x.ndim, *ops), ambient_mesh())
    x = normalize(x, gamma, beta, norm_type, zero_centered_gamma, epsilon)
    return checkpoint_name(project_twice(x, up, Intermediate(activation, ffn1_ckpt_name), down), ffn2_ckpt_name)


def mlp_projections(
    ops: Sequence[CollectiveOp],
    sequence_first: bool,
    inputs: Sequence[Layout | None],
    weights: Sequence[jax.Array],
    biases: Any,
    axes: Sequence[LogicalAxes],
    quantizer_sets: Any,
) -> tuple[Projection, Projection]:
    """Return an MLP's two projections.

    The weights are [hidden, activations, ffn] and [ffn, hidden]. `inputs` are the layouts of the GEMMs' inputs.
    """
    biases = _pair("biases", biases)
    quantizer_sets = _pair("quantizer_sets", quantizer_sets)
    inner = inputs[1]
    # The first GEMM's output is the second's input, with one more dim that stacks the activations.
    outputs = (inner and (*inner[:-1], (), inner[-1]), None)

    def make(i: int) -> Projection:
        names = f"kernels[{i}]", f"biases[{i}]", f"kernel_{i + 1}_axes"
        settings = Settings(ops[i], 1, sequence_first, inputs[i])
        return make_projection(names, settings, weights[i], biases[i], axes[i], quantizer_sets[i], outputs[i])

    return replace(make(0), split_dim=2), make(1)


def _pair(argument: str, values: Any) -> tuple[Any, Any]:
    if not isinstance(values, tuple | list) or len(values) != 2:
        found = f"has {len(values)} entries" if isinstance(values, tuple | list) else f"is a {type(values).__name__}"
        raise TypeError(f"{argument} {found}: pass a list of two, one for each GEMM.")
    return values[0], values[1]


def _mlp_ops(collective_op_sets: Sequence[CollectiveOpSet]) -> tuple[CollectiveOp, CollectiveOp]:
    op_sets = _pair("collective_op_sets", collective_op_sets)
    first, second = (forward_op("collective_op_sets", op_set) for op_set in op_sets)
    if first.is_reduce_scatter or second.is_all_gather:
        raise ValueError(
            f"collective_op_sets has the forward ops {first} and {second}. "
            "Pass ALL_GATHER or NONE first, and REDUCE_SCATTER or NONE second."
        )
    return first, second


def _mlp_weights(kernels: Sequence[jax.Array], x: jax.Array, activation: Activation) -> tuple[jax.Array, jax.Array]:
    first, second = (arguments.floating(f"kernels[{i}]", kernel) for i, kernel in enumerate(_pair("kernels", kernels)))
    leading = (*x.shape[-1:], len(activation.functions))
    if first.ndim != 3 or first.shape[:2] != leading:
        raise ValueError(
            f"kernels[0] has shape {first.shape}. For x {x.shape} and activation_type={activation.functions}, "
            f"pass one of shape ({', '.join(map(str, leading))}, ffn)."
        )
    if second.ndim != 2 or second.shape[0] != first.shape[2]:
        raise ValueError(f"kernels[1] has shape {second.shape}: pass one of shape ({first.shape[2]}, hidden).")
    return first, second
