"""The loss on whole logits, which XLA partitions. It shares no code with the pieces, so it can judge them."""

import jax
import jax.numpy as jnp


def plain_losses(logits: jax.Array, labels: jax.Array, vocabulary: int, z_loss: float) -> jax.Array:
    columns = jnp.arange(logits.shape[-1])
    logits = jnp.where(columns < vocabulary, logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), -jnp.inf)
    # A masked sum, unlike indexing, leaves the vocabulary sharded.
    chosen = jnp.where(columns == labels[..., None], logits, 0).sum(-1)
    normalizer = jax.nn.logsumexp(logits, axis=-1) * jnp.where(labels < vocabulary, 1, jnp.nan)
    return jnp.where(labels < 0, 0, normalizer - chosen + z_loss * jnp.square(normalizer))
