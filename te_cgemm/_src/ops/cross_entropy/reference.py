"""The loss on whole logits, which XLA partitions. It shares no code with the pieces, so it can judge them."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.core.layout import along_features, retype, typed_layout
from te_cgemm._src.ops.cross_entropy.formula import Formula
from te_cgemm._src.ops.linear.projection import Projection
from te_cgemm._src.ops.linear.reference import plain_dense
from te_cgemm._src.ops.linear.weights import Weights


def plain_logits(x: jax.Array, projection: Projection) -> jax.Array:
    """Return the logits in float32 or wider. Their gradient is rounded, so that all GEMMs keep x's dtype."""
    wide = jnp.promote_types(x.dtype, jnp.float32)
    bare = replace(projection, weights=Weights(None))

    def product(dtype: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return plain_dense(x, replace(bare, weights=Weights(kernel), settings=replace(bare.settings, out_dtype=dtype)))

    def with_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        return product(wide, *primals), jax.jvp(partial(product, None), primals, tangents)[1].astype(wide)

    logits = jax.custom_jvp(lambda x, kernel: product(wide, x, kernel))
    logits.defjvp(with_tangent)
    return logits(x, projection.weights.stored)


def plain_losses(logits: jax.Array, bias: jax.Array | None, labels: jax.Array, formula: Formula) -> jax.Array:
    vocabulary, z_loss, softcap, smoothing = formula
    if bias is not None:
        mesh = jax.typeof(logits).sharding.mesh
        logits += along_features(retype(bias.astype(logits.dtype), typed_layout(logits)[-1:], mesh), logits)
    if softcap:
        logits = softcap * jnp.tanh(logits / softcap)
    columns = jnp.arange(logits.shape[-1])
    logits = jnp.where(columns < vocabulary, logits, -jnp.inf)
    largest = jax.lax.stop_gradient(logits.max(-1))
    shifted = logits - largest[..., None]
    # A masked sum, unlike indexing, leaves the vocabulary sharded.
    target_logit = jnp.where(columns == labels[..., None], shifted, 0).sum(-1)
    if smoothing:
        mean_logit = jnp.where(columns < vocabulary, shifted, 0).sum(-1) / vocabulary
        target_logit = (1 - smoothing) * target_logit + smoothing * mean_logit
    log_total = jnp.log(jnp.exp(shifted).sum(-1)) * jnp.where(labels < vocabulary, 1, jnp.nan)
    losses = log_total - target_logit
    if z_loss:  # The square may overflow where the loss is finite.
        losses += z_loss * jnp.square(largest + log_total)
    return jnp.where(labels < 0, 0, losses)
