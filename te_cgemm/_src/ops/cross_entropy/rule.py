"""The loss on every device of a plan, and its derivative rules.

The gradients need the logits. A sum's cotangent is one number, so its forward pass computes them while it has the
logits, and its backward pass only scales them. Each token's own cotangent comes too late for that, so the backward
pass of the unreduced loss computes the logits again.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import vary_over, varying_axes, without_needless_variance
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.annotations import Scope
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.collectives import Collectives, NoCollectives
from te_cgemm._src.core.layout import axes_in
from te_cgemm._src.core.mesh import Axes
from te_cgemm._src.core.shard_map import REPLICATED, Sharded, on_shards
from te_cgemm._src.ops.cross_entropy.pieces import Pieces
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.weights import Weights, to_gradients, to_matrix

NAME = "loss"  # What `explain` shows in a backend's place.


@dataclass(frozen=True)
class Loss:
    plan: Plan | None  # None without a mesh.
    vocabulary: int
    z_loss: float
    precision: Any

    @property
    def axes(self) -> Axes:
        """Those that split the tokens."""
        return axes_in(self.plan.seq_sharded_layout) if self.plan else ()

    def pieces(self, dtype: Any) -> Pieces:
        # A sum's gradients are added up before they are scaled, which float16 has not the range for.
        is_narrow = dtype == jnp.bfloat16 and not Variable.REDUCE_IN_FLOAT32.is_on()
        collectives = Collectives(self.plan.group) if self.plan else NoCollectives()
        return Pieces(collectives, self.vocabulary, self.z_loss, self.precision, dtype if is_narrow else _wide(dtype))

    def matrix(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        cast = weights.astype(x.dtype)
        return to_matrix(self.plan, self.plan.weights, [Weights(cast)], varying_axes(x)) if self.plan else cast

    def summed(self, weights: jax.Array, d_matrix: jax.Array) -> jax.Array:
        return to_gradients(self.plan, self.plan.weights, [Weights(weights)], d_matrix)[0] if self.plan else d_matrix


@partial(jax.jit, static_argnums=(0, 1))
def run(loss: Loss, reduction: str, x: jax.Array, weights: jax.Array, labels: jax.Array) -> Any:
    """Each token's loss, or their sum, or their mean over the tokens that have a label."""
    plan, axes, reduces = loss.plan, loss.axes, reduction != "none"

    def on_device(x: jax.Array, weights: jax.Array, labels: jax.Array) -> Any:
        operands = x, weights, labels
        varying = set(axes).union(*map(varying_axes, operands))
        # Over the axes of a user's own shard_map, the weights' gradient is summed by JAX, after it has been scaled.
        weights = vary_over(weights, varying - set(axes))
        flat = vary_over(x, varying).reshape(-1, x.shape[-1]), weights, vary_over(labels, varying).ravel()
        if not reduces:
            return without_needless_variance(_each(loss, *flat), operands).reshape(labels.shape)
        count = jnp.maximum(jax.lax.psum((flat[2] >= 0).sum(), axes), 1) if reduction == "mean" else 1
        factor, one = (jnp.asarray(value, _wide(x.dtype)) for value in (1 / count, 1))
        # Applied to the logits' gradient, it spares the weights' a pass of its own. In float16 that would underflow.
        return _total(loss, *flat, one) * factor if x.dtype == jnp.float16 else _total(loss, *flat, factor)

    if plan is None:
        return on_device(x, weights, labels)
    tokens = plan.seq_sharded_layout
    of_labels = Sharded(tokens, pad_with=-1)
    inputs = Sharded((*tokens, ()), pad_with=0), Sharded(plan.weights[0].layout), of_labels
    return on_shards(plan, on_device, inputs, REPLICATED if reduces else of_labels)(x, weights, labels)


def _scope(direction: str) -> Any:
    return jax.named_scope(str(Scope(NAME, CollectiveOp.ALL_GATHER.value, direction)))


def _wide(dtype: Any) -> Any:
    return jnp.promote_types(dtype, jnp.float32)


def _losses(loss: Loss, x: jax.Array, weights: jax.Array, labels: jax.Array) -> jax.Array:
    with _scope("forward"):
        return loss.pieces(x.dtype).losses(x, loss.matrix(x, weights), labels)


def _sum(loss: Loss, x: jax.Array, weights: jax.Array, labels: jax.Array, factor: jax.Array) -> jax.Array:
    return factor * jax.lax.psum(_losses(loss, x, weights, labels).sum(), loss.axes)


def _each_backward(loss: Loss, saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    # Tied to the cotangent, these logits cannot be merged with the forward pass's, which would then stay in memory.
    x, weights, labels = saved
    x, cotangent = jax.lax.optimization_barrier((x, cotangent))
    with _scope("backward"):
        _, dx, d_matrix = loss.pieces(x.dtype).with_gradients(x, loss.matrix(x, weights), labels, cotangent)
        return dx.astype(x.dtype), loss.summed(weights, d_matrix).astype(weights.dtype), None


def _total_forward(
    loss: Loss, x: jax.Array, weights: jax.Array, labels: jax.Array, factor: jax.Array
) -> tuple[jax.Array, Any]:
    with _scope("forward"):
        losses, dx, d_matrix = loss.pieces(x.dtype).with_gradients(x, loss.matrix(x, weights), labels, factor)
    return factor * jax.lax.psum(losses.sum(), loss.axes), (x, weights, dx, d_matrix)


def _total_backward(loss: Loss, saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array, None, None]:
    x, weights, dx, d_matrix = saved
    with _scope("backward"):
        if not varying_axes(x):  # In an unchecked shard_map, the transpose of the sum over devices is another.
            cotangent = jax.lax.psum(cotangent, loss.axes)
        # Scaled last, the gradient needs no pass of its own. XLA drops the usual factor of one.
        d_weights = loss.summed(weights, d_matrix) * cotangent
        return (dx * cotangent).astype(x.dtype), d_weights.astype(weights.dtype), None, None


_each = jax.custom_vjp(_losses, nondiff_argnums=(0,))
_each.defvjp(lambda loss, *operands: (_losses(loss, *operands), operands), _each_backward)
_total = jax.custom_vjp(_sum, nondiff_argnums=(0,))
_total.defvjp(_total_forward, _total_backward)
