"""A norm followed by a dense layer."""

from dataclasses import replace

import jax

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core import arguments
from te_cgemm._src.core.collective_op import CollectiveOpSet, forward_op, noop_collective_op_set
from te_cgemm._src.core.layout import constrain
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.ops.linear.api.arguments import make_projection
from te_cgemm._src.ops.linear.api.dense import DENSE_NAMES
from te_cgemm._src.ops.linear.api.norm import normalize
from te_cgemm._src.ops.linear.project import project
from te_cgemm._src.ops.linear.projection import Settings


def layernorm_dense(
    x: jax.Array,
    kernel: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    bias: jax.Array | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    layernorm_input_axes: LogicalAxes = None,
    dot_input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
) -> jax.Array:
    """Return `dense(norm(x), kernel, bias)`, with the shapes, layouts and errors of :func:`dense`.

    The norm is over the last dim, in float32. Before an all-gather, each device normalizes only its own tokens.

    Args:
        x, kernel, bias, transpose_batch_sequence, kernel_axes, quantizer_set, collective_op_set: As for :func:`dense`.
        gamma, beta: The norm's scale and shift, [hidden] and not sharded. `beta` may be None, and must be for RMSNorm.
        norm_type: "layernorm" or "rmsnorm".
        zero_centered_gamma: Whether the scale is `1 + gamma`.
        epsilon: Added to the variance.
        layernorm_input_axes, dot_input_axes: Logical axis names for the input of the norm and of the GEMM.
    """
    op = forward_op("collective_op_set", collective_op_set)
    x = arguments.floating("x", x)
    kernel = arguments.floating("kernel", kernel)
    if not x.ndim or kernel.shape[:1] != x.shape[-1:]:
        raise ValueError(f"kernel has shape {kernel.shape}: its first dim must equal the last dim of x {x.shape}.")
    input_layout = arguments.layout_of("dot_input_axes", dot_input_axes, x.ndim, op)
    settings = Settings(op, 1, bool(transpose_batch_sequence), input_layout)
    projection = make_projection(DENSE_NAMES, settings, kernel, bias, kernel_axes, quantizer_set)
    x = constrain(x, arguments.layout_of("layernorm_input_axes", layernorm_input_axes, x.ndim, op), ambient_mesh())
    x = normalize(x, gamma, beta, norm_type, zero_centered_gamma, epsilon)
    return project(x, replace(projection, owns_input=True))
