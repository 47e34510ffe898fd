"""The loss on every device of a plan, and its derivative rules.

The gradients need the logits. A sum's cotangent is one number, so its forward pass computes them while it has the
logits, and its backward pass only scales them. Each token's own cotangent comes too late for that, so the backward
pass of the unreduced loss computes the logits again.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from te_cgemm._src.compat.variance import vary_over, varying_axes, without_needless_variance
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.annotations import Scope
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.collectives import Collectives, NoCollectives
from te_cgemm._src.core.layout import axes_in
from te_cgemm._src.core.mesh import Axes
from te_cgemm._src.core.shard_map import REPLICATED, Sharded, on_shards
from te_cgemm._src.ops.cross_entropy.formula import Formula
from te_cgemm._src.ops.cross_entropy.pieces import Head, Pieces
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.weights import Weights, to_gradients, to_matrix

NAME = "loss"  # What `explain` shows in a backend's place.


@dataclass(frozen=True)
class Loss:
    """Everything about one call of the loss that is known while it is traced."""

    plan: Plan | None  # None without a mesh.
    formula: Formula
    precision: PrecisionLike

    @property
    def token_axes(self) -> Axes:
        """The mesh axes that split the tokens."""
        return axes_in(self.plan.seq_sharded_layout) if self.plan else ()

    def pieces(self, dtype: DTypeLike) -> Pieces:
        # A sum's gradients are added up before they are scaled, which float16 has not the range for.
        sums_in_bfloat16 = dtype == jnp.bfloat16 and not Variable.REDUCE_IN_FLOAT32.is_on()
        partial_dtype = dtype if sums_in_bfloat16 else _accumulator_dtype(dtype)
        collectives = Collectives(self.plan.group) if self.plan and self.plan.group.axes else NoCollectives()
        return Pieces(collectives, self.formula, self.precision, partial_dtype)

    def gathered(self, x: jax.Array, head: Head) -> Head:
        """Return the head with its weights in x's dtype, gathered over FSDP."""
        weights = head.weights.astype(x.dtype)
        if self.plan:
            weights = to_matrix(self.plan, self.plan.weights, [Weights(weights)], varying_axes(x))
        return head._replace(weights=weights)

    def dp_all_reduce(self, head: Head, grads: Head) -> Head:
        """Sum the wgrad over the devices that saw other tokens, and leave it laid out like the weights."""
        if self.plan is None:
            return grads
        (reduced,) = to_gradients(self.plan, self.plan.weights, [Weights(head.weights)], grads.weights)
        return grads._replace(weights=reduced)


@partial(jax.jit, static_argnums=(0, 1))
def run(loss: Loss, reduction: str, x: jax.Array, head: Head, labels: jax.Array) -> jax.Array:
    """Return each token's loss, or their sum, or their mean over the tokens that have a label."""
    plan = loss.plan
    on_device = partial(_on_device, loss, reduction)
    if plan is None:
        return on_device(x, head, labels)
    token_layout = plan.seq_sharded_layout
    per_token = Sharded(token_layout, pad_with=-1)
    of_head = Head._make(map(Sharded, (plan.weights[0].layout, plan.bias_layout(plan.weights[0]))))
    output = per_token if reduction == "none" else REPLICATED
    return on_shards(plan, on_device, (Sharded((*token_layout, ()), pad_with=0), of_head, per_token), output)(
        x, head, labels
    )


def _on_device(loss: Loss, reduction: str, x: jax.Array, head: Head, labels: jax.Array) -> jax.Array:
    operands = (x, head, labels)
    varying = set(loss.token_axes).union(*map(varying_axes, jax.tree.leaves(operands)))
    bias = None if head.bias is None else vary_over(head.bias.astype(_accumulator_dtype(x.dtype)), varying)
    # Over the axes of a user's own shard_map, the wgrad is summed by JAX, after it has been scaled.
    head = Head(vary_over(head.weights, varying - set(loss.token_axes)), bias)
    rows = vary_over(x, varying).reshape(-1, x.shape[-1])
    row_labels = vary_over(labels, varying).ravel()
    if reduction == "none":
        losses = _unreduced(loss, rows, head, row_labels)
        return without_needless_variance(losses, operands).reshape(labels.shape)

    count = jnp.maximum(jax.lax.psum((row_labels >= 0).sum(), loss.token_axes), 1) if reduction == "mean" else 1
    factor = jnp.asarray(1 / count, _accumulator_dtype(x.dtype))
    one = jnp.asarray(1, _accumulator_dtype(x.dtype))
    # Applied to the logits' gradient, the factor spares the wgrad a pass of its own. In float16 that would underflow.
    if x.dtype == jnp.float16:
        return _scaled_sum(loss, rows, head, row_labels, one) * factor
    return _scaled_sum(loss, rows, head, row_labels, factor)


def _losses(loss: Loss, x: jax.Array, head: Head, labels: jax.Array) -> jax.Array:
    with _scope("forward"):
        return loss.pieces(x.dtype).losses(x, loss.gathered(x, head), labels)


def _unreduced_fwd(loss: Loss, x: jax.Array, head: Head, labels: jax.Array) -> tuple[jax.Array, tuple[Any, ...]]:
    return _losses(loss, x, head, labels), (x, head, labels)


def _unreduced_bwd(loss: Loss, residuals: tuple[Any, ...], cotangent: jax.Array) -> tuple[jax.Array, Head, None]:
    x, head, labels = residuals
    # Tied to the cotangent, these logits cannot be merged with the forward pass's, which would then stay in memory.
    x, cotangent = jax.lax.optimization_barrier((x, cotangent))
    with _scope("backward"):
        _, dgrad, grads = loss.pieces(x.dtype).with_gradients(x, loss.gathered(x, head), labels, cotangent)
        return dgrad.astype(x.dtype), _like(head, loss.dp_all_reduce(head, grads)), None


_unreduced = jax.custom_vjp(_losses, nondiff_argnums=(0,))
_unreduced.defvjp(_unreduced_fwd, _unreduced_bwd)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scaled_sum(loss: Loss, x: jax.Array, head: Head, labels: jax.Array, factor: jax.Array) -> jax.Array:
    """Return `factor` times the sum of the losses of all devices' tokens."""
    return factor * jax.lax.psum(_losses(loss, x, head, labels).sum(), loss.token_axes)


def _scaled_sum_fwd(
    loss: Loss, x: jax.Array, head: Head, labels: jax.Array, factor: jax.Array
) -> tuple[jax.Array, tuple[Any, ...]]:
    with _scope("forward"):
        losses, dgrad, grads = loss.pieces(x.dtype).with_gradients(x, loss.gathered(x, head), labels, factor)
    return factor * jax.lax.psum(losses.sum(), loss.token_axes), (x, head, dgrad, grads)


def _scaled_sum_bwd(loss: Loss, residuals: tuple[Any, ...], cotangent: jax.Array) -> tuple[jax.Array, Head, None, None]:
    x, head, dgrad, grads = residuals
    with _scope("backward"):
        if not varying_axes(x):  # In an unchecked shard_map, the transpose of the sum over devices is another.
            cotangent = jax.lax.psum(cotangent, loss.token_axes)
        # Scaled last, the wgrad needs no pass of its own. XLA drops the usual factor of one.
        grads = jax.tree.map(lambda grad: grad * cotangent, loss.dp_all_reduce(head, grads))
        return (dgrad * cotangent).astype(x.dtype), _like(head, grads), None, None


_scaled_sum.defvjp(_scaled_sum_fwd, _scaled_sum_bwd)


def _like(head: Head, grads: Head) -> Head:
    return jax.tree.map(lambda parameter, grad: grad.astype(parameter.dtype), head, grads)


def _scope(direction: str) -> AbstractContextManager[None]:
    return jax.named_scope(str(Scope(NAME, CollectiveOp.ALL_GATHER.value, direction)))


def _accumulator_dtype(dtype: DTypeLike) -> DTypeLike:
    return jnp.promote_types(dtype, jnp.float32)
