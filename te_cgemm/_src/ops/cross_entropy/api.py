"""The output projection and its loss."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core import arguments
from te_cgemm._src.core.call import FallbackReason
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.dispatch import Plain, dispatch, leave_to_xla
from te_cgemm._src.core.layout import impose
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.core.mesh import roles_of, size_of
from te_cgemm._src.ops.cross_entropy import rule
from te_cgemm._src.ops.cross_entropy.call import LossCall
from te_cgemm._src.ops.cross_entropy.formula import Formula
from te_cgemm._src.ops.cross_entropy.pieces import Head
from te_cgemm._src.ops.cross_entropy.reference import plain_logits, plain_losses
from te_cgemm._src.ops.linear.api.arguments import make_projection
from te_cgemm._src.ops.linear.api.dense import DENSE_NAMES
from te_cgemm._src.ops.linear.projection import Projection, Settings, plan_for, products_of

_REDUCTIONS = ("none", "sum", "mean")


def linear_cross_entropy(
    x: jax.Array,
    kernel: jax.Array,
    labels: jax.Array,
    *,
    bias: jax.Array | None = None,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: str = "none",
    vocabulary_size: int | None = None,
    kernel_axes: LogicalAxes = None,
) -> jax.Array:
    """Return the softmax cross-entropy of the logits `x @ kernel`, of which no device ever holds its whole share.

    The logits and the softmax are in float32, whatever x's dtype. It works on any mesh, and without one.

    Args:
        x: [batch, sequence, hidden], laid out as (dp, tpsp, -).
        kernel: [hidden, vocabulary], laid out as (-, tpsp). For tied embeddings, pass the table's transpose.
        labels: Integers, [batch, sequence]. A negative one gives no loss and no gradient, and one past the vocabulary
            gives NaN.
        bias: [vocabulary], added to the logits.
        softcap: If it is given, the logits become `softcap * tanh(logits / softcap)`, after the bias.
        label_smoothing: The share of the target that is spread evenly over the whole vocabulary.
        z_loss: Adds this times the square of the logarithm of the softmax's denominator.
        reduction: "none" returns each token's float32 loss. "sum" and "mean" return one number, the mean being over
            the tokens that have a label. With gradients, they take three GEMMs where "none" takes four.
        vocabulary_size: If the kernel's last columns are only padding, the number of real ones.
        kernel_axes: Logical axis names for the kernel.

    Raises:
        ValueError: The shapes do not match, or an option is unknown or out of its range.
        TypeError: The labels are not integers, or an option is not a Python number.
    """
    x = arguments.floating("x", x)
    kernel = arguments.floating("kernel", kernel)
    if x.ndim < 2 or kernel.ndim != 2 or x.shape[-1] != kernel.shape[0] or not kernel.size:
        raise ValueError(
            f"x has shape {x.shape} and kernel {kernel.shape}: pass [batch, sequence, hidden] and "
            "[hidden, vocabulary]. An embedding table needs `.T`."
        )
    labels = _checked_labels(labels, x.shape[:-1])
    bias = arguments.optional_shaped("bias", bias, kernel.shape[1:], "one for each column of the kernel")
    kernel, bias, columns = _pad_vocabulary(kernel, bias)
    vocabulary = columns if vocabulary_size is None else vocabulary_size
    if not isinstance(vocabulary, numbers.Integral) or not 0 < int(vocabulary) <= columns:
        raise ValueError(f"vocabulary_size={vocabulary!r}: pass a whole number from 1 to {columns}.")
    formula = _checked_formula(int(vocabulary), z_loss, softcap, label_smoothing)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction={reduction!r}: pass one of {', '.join(map(repr, _REDUCTIONS))}.")
    settings = Settings(CollectiveOp.ALL_GATHER)
    projection = make_projection(DENSE_NAMES, settings, kernel, None, kernel_axes).ready_for(x)
    call, in_pieces = _dispatched(x, projection)
    if call and in_pieces:
        loss = rule.Loss(call.plan, formula, projection.settings.precision)
        return rule.run(loss, reduction, x, Head(projection.weights.stored, bias), labels)
    with jax.named_scope(settings.op.value):
        x = jnp.where(labels[..., None] < 0, 0, x)  # So that not even a NaN in such a token reaches a gradient.
        if call and call.plan and not call.fallback:  # XLA would otherwise gather the masked x again for the wgrad.
            for tokens in (call.plan.seq_sharded_layout, call.plan.tokens.layout):
                x = impose(x, (*tokens, ()), call.plan.mesh)
            labels = impose(labels, call.plan.tokens.layout, call.plan.mesh)
        losses = plain_losses(plain_logits(x, projection), bias, labels, formula)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / jnp.maximum((labels >= 0).sum(), 1)


def _checked_labels(labels: Any, shape: tuple[int, ...]) -> jax.Array:
    if not jnp.issubdtype(getattr(labels, "dtype", float), jnp.integer):
        found = getattr(labels, "dtype", type(labels).__name__)
        raise TypeError(f"labels is of {found}: pass an array of integers, with each token's place in the vocabulary.")
    if labels.shape != shape:
        raise ValueError(f"labels has shape {labels.shape}: pass one for each token of x, {shape}.")
    return jnp.asarray(labels).astype(jnp.int32)


def _checked_formula(vocabulary: int, z_loss: Any, softcap: Any, label_smoothing: Any) -> Formula:
    given = {"z_loss": z_loss, "softcap": 1 if softcap is None else softcap, "label_smoothing": label_smoothing}
    arguments.python_numbers(**given)
    if not 0 < given["softcap"] < math.inf:
        raise ValueError(f"softcap={softcap!r}: pass a positive number, such as 30.0, or None for no cap.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing!r}: pass a number from 0 to 1.")
    return Formula(vocabulary, float(z_loss), softcap and float(softcap), float(label_smoothing))


def _pad_vocabulary(kernel: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array | None, int]:
    """Return the two, padded so that TPSP divides their columns, and how many they had on all devices together."""
    mesh = ambient_mesh()
    columns = kernel.shape[1]
    tpsp = roles_of(mesh).tpsp if mesh else ()
    if not (mesh and tpsp):
        return kernel, bias, columns
    if tpsp[0] in mesh.manual_axes:
        return kernel, bias, columns * size_of(tpsp, mesh)
    if padding := -columns % size_of(tpsp, mesh):
        kernel = jnp.pad(kernel, ((0, 0), (0, padding)))
        bias = None if bias is None else jnp.pad(bias, (0, padding))
    return kernel, bias, columns


def _dispatched(x: jax.Array, projection: Projection) -> tuple[LossCall | None, bool]:
    """Return the call if it can be planned, and whether it runs in pieces. Otherwise it is left to XLA."""
    if not x.size:
        return None, False
    plan = plan_for(x, [projection], needs_tpsp=False) if ambient_mesh() else None
    if isinstance(plan, FallbackReason):
        leave_to_xla(plan, products_of([projection]), x.shape[:-1])
        return None, False
    call = LossCall.of(plan, x, projection.weights.stored)
    return call, not isinstance(dispatch(call), Plain)
