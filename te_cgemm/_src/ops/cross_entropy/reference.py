"""The loss on whole logits, which XLA partitions. It shares no code with the pieces, so it can judge them."""

import jax
import jax.numpy as jnp


def plain_losses(logits: jax.Array, labels: jax.Array, vocabulary: int, z_loss: float) -> jax.Array:
    columns = jnp.arange(logits.shape[-1])
    accumulator_dtype = jnp.promote_types(logits.dtype, jnp.float32)
    logits = jnp.where(columns < vocabulary, logits.astype(accumulator_dtype), -jnp.inf)
    largest = jax.lax.stop_gradient(logits.max(-1))
    shifted = logits - largest[..., None]
    # A masked sum, unlike indexing, leaves the vocabulary sharded.
    label_logit = jnp.where(columns == labels[..., None], shifted, 0).sum(-1)
    log_total = jnp.log(jnp.exp(shifted).sum(-1)) * jnp.where(labels < vocabulary, 1, jnp.nan)
    losses = log_total - label_logit
    if z_loss:  # The square may overflow where the loss is finite.
        losses += z_loss * jnp.square(largest + log_total)
    return jnp.where(labels < 0, 0, losses)
