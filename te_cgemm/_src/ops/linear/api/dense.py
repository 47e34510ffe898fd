"""`dense` and `gemm`."""

from collections.abc import Sequence
from typing import Any

import jax

from te_cgemm._src.core import arguments
from te_cgemm._src.core.collective_op import (
    CollectiveOp,
    CollectiveOpSet,
    forward_op,
    noop_collective_op_set,
    require_op,
)
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.fp8.factory import QuantizerFactory
from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.recipes import Float8CurrentScaling
from te_cgemm._src.fp8.sets import QuantizerSet, noop_quantizer_set
from te_cgemm._src.ops.linear.api.arguments import make_projection
from te_cgemm._src.ops.linear.project import project
from te_cgemm._src.ops.linear.projection import Projection, Settings

ContractingDims = tuple[Sequence[int], Sequence[int]]
DENSE_NAMES = ("kernel", "bias", "kernel_axes")


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    contracting_dims: ContractingDims = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    output_axes: LogicalAxes = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """Return `x @ kernel + bias`, with the collective over TPSP hidden behind the GEMM.

    ================  =============  =========  ======  =============
    Forward op        x              kernel     bias    Result
    ================  =============  =========  ======  =============
    `ALL_GATHER`      (dp, tpsp, -)  (-, tpsp)  (tpsp)  (dp, -, tpsp)
    `REDUCE_SCATTER`  (dp, -, tpsp)  (tpsp, -)  (-)     (dp, tpsp, -)
    ================  =============  =========  ======  =============

    Args:
        x: [batch, sequence, hidden] in bfloat16, float16 or float32. It may have more or fewer dims of either kind.
        kernel: [hidden, features]. It is cast to x's dtype, and its gradient has its own.
        bias: [features], or None.
        contracting_dims: The last dims of x and the first dims of the kernel, so `((2,), (0,))` for the shapes above.
        transpose_batch_sequence: Whether x is [sequence, batch, hidden].
        input_axes, kernel_axes, output_axes: A logical axis name, or None, for each dim of that array. Where the kernel
            has several dims that TPSP could split, they say which.
        collective_op_set: From :meth:`CollectiveOpSet.create`. The default leaves communication to XLA.
        quantizer_set: From :meth:`QuantizerFactory.create_set`, for FP8.

    Returns:
        [batch, sequence, features] in x's dtype, with the tokens in their natural order.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shapes or axes do not fit each other, there is no mesh, or TPSP does not divide the kernel.
        NotImplementedError: The backend that was asked for by name, or the GPU, cannot run the call.
    """
    op = forward_op("collective_op_set", collective_op_set)
    x = arguments.floating("x", x)
    axes = input_axes, kernel_axes, output_axes
    projection = dense_projection(x, kernel, bias, contracting_dims, transpose_batch_sequence, axes, op, quantizer_set)
    return project(x, projection)


def dense_projection(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    contracting_dims: ContractingDims,
    sequence_first: bool,
    axes: tuple[LogicalAxes, LogicalAxes, LogicalAxes],
    op: CollectiveOp,
    quantizers: QuantizerSet,
) -> Projection:
    """Validate `dense`'s arguments. `axes` are those of the input, the kernel and the output."""
    input_axes, kernel_axes, output_axes = axes
    kernel = arguments.floating("kernel", kernel)
    x_dims, kernel_dims = arguments.contraction(contracting_dims, ("x", x.shape), ("kernel", kernel.shape))
    count = len(x_dims)
    usual = (tuple(range(x.ndim - count, x.ndim)), tuple(range(count)))
    if sorted(zip(x_dims, kernel_dims, strict=True)) != list(zip(*usual, strict=True)):
        raise ValueError(
            f"contracting_dims={contracting_dims!r}: dense contracts the last dims of x {x.shape} with the first dims "
            f"of the kernel. Pass contracting_dims={usual}, or use gemm for other layouts."
        )
    input_layout = arguments.layout_of("input_axes", input_axes, x.ndim, op)
    settings = Settings(op, count, bool(sequence_first), input_layout)
    wanted = arguments.layout_of("output_axes", output_axes, x.ndim + kernel.ndim - 2 * count, op)
    return make_projection(DENSE_NAMES, settings, kernel, bias, kernel_axes, quantizers, wanted)


def gemm(
    lhs: jax.Array,
    rhs: jax.Array,
    bias: jax.Array | None = None,
    contracting_dims: ContractingDims = ((-1,), (0,)),
    lhs_quantizer: Any = None,
    rhs_quantizer: Any = None,
    transpose_batch_sequence: bool = False,
    collective_op: CollectiveOp = CollectiveOp.NONE,
    *,
    quantizer_set: QuantizerSet | None = None,
    fuse_bias: bool = False,
) -> jax.Array:
    """Multiply as :func:`dense` does, with its layouts and errors, but over any contracting dims.

    Args:
        lhs, rhs: The activation and the weights. The result has the other dims of `lhs`, then those of `rhs`.
        bias: It has the other dims of `rhs`.
        contracting_dims: The dims of `lhs` and of `rhs` to sum over, in pairs.
        lhs_quantizer, rhs_quantizer: The `.x` and `.kernel` of a quantizer set. Give both or neither.
        collective_op: The forward collective. The backward pass takes the other one.
        transpose_batch_sequence, quantizer_set: As for :func:`dense`.
        fuse_bias: It changes nothing. As in Transformer Engine 2.21, a bias that is given is always added.
    """
    op = require_op("collective_op", collective_op)
    if lhs_quantizer is not None or rhs_quantizer is not None:
        quantizer_set = _set_from_pair(lhs_quantizer, rhs_quantizer)
    lhs = arguments.floating("lhs", lhs)
    rhs = arguments.floating("rhs", rhs)
    lhs_dims, rhs_dims = arguments.contraction(contracting_dims, ("lhs", lhs.shape), ("rhs", rhs.shape))
    lhs, rhs = contract_inner_dims(lhs, rhs, lhs_dims, rhs_dims)
    quantizers = noop_quantizer_set if quantizer_set is None else quantizer_set
    settings = Settings(op, len(lhs_dims), bool(transpose_batch_sequence))
    return project(lhs, make_projection(("rhs", "bias", ""), settings, rhs, bias, None, quantizers))


def _set_from_pair(lhs: object, rhs: object) -> QuantizerSet:
    """Return a set with these two quantizers. The gradient gets one of the same format that needs no state."""
    if not (isinstance(lhs, Quantizer) and isinstance(rhs, Quantizer)):
        raise TypeError(f"lhs_quantizer={lhs!r}, rhs_quantizer={rhs!r}: pass the .x and .kernel of a quantizer set.")
    recipe = lhs.recipe if lhs.by_block else Float8CurrentScaling(fp8_format=lhs.recipe.fp8_format)
    return QuantizerSet(lhs, rhs, QuantizerFactory.create_set(fp8_recipe=recipe).dgrad)


def contract_inner_dims(
    lhs: jax.Array, rhs: jax.Array, lhs_dims: Sequence[int], rhs_dims: Sequence[int]
) -> tuple[jax.Array, jax.Array]:
    """Move the contracting dims to the end of `lhs` and the start of `rhs`."""
    lhs_free = [dim for dim in range(lhs.ndim) if dim not in lhs_dims]
    rhs_free = [dim for dim in range(rhs.ndim) if dim not in rhs_dims]
    if [*lhs_free, *lhs_dims] != list(range(lhs.ndim)):
        lhs = lhs.transpose(*lhs_free, *lhs_dims)
    return lhs, rhs.transpose(*rhs_dims, *rhs_free)
