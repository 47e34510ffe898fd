"""Which experts each token goes to, and with what weights. The arithmetic is that of Transformer Engine's router."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

SOFTMAX = "softmax"
SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
    SOFTMAX: jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jnp.maximum(jax.nn.softplus(logits), jnp.finfo(logits.dtype).tiny)),
}
_EPSILON = 1e-20


@dataclass(frozen=True)
class Router:
    """Its methods take logits of shape [tokens, experts]."""

    experts: int
    per_token: int
    score: str
    pre_softmax: bool
    groups: int
    groups_kept: int
    scaling: float
    aux_loss_coeff: float

    def choose(self, logits: jax.Array, bias: jax.Array | None) -> jax.Array:
        """[tokens, per_token] different experts. Of equal scores the lower expert wins."""
        ranks_logits = self.score == SOFTMAX and not (self.pre_softmax and self.groups > 1)  # They cannot underflow.
        merit = logits if ranks_logits else SCORES[self.score](logits)
        merit = jax.lax.stop_gradient(merit if bias is None else merit + bias[None])
        if self.groups > 1:
            grouped = merit.reshape(len(merit), self.groups, -1)
            of_groups = jax.lax.top_k(grouped, self.per_token // self.groups_kept)[0].sum(-1)
            is_kept = one_hot(jax.lax.top_k(of_groups, self.groups_kept)[1], self.groups).any(1)
            merit = jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(merit.shape)
        return jax.lax.top_k(merit, self.per_token)[1]

    def weigh(self, logits: jax.Array, chosen: jax.Array) -> jax.Array:
        if self.score == SOFTMAX and not self.pre_softmax:
            return self.scaling * jax.nn.softmax(picked(logits, chosen))
        scores = picked(SCORES[self.score](logits), chosen)
        return self.scaling * (scores if self.score == SOFTMAX or self.per_token == 1 else _normalized(scores))

    def shares(self, logits: jax.Array) -> jax.Array:
        """Each token's scores, scaled to add up to one."""
        scores = SCORES[self.score](logits)
        return scores if self.score == SOFTMAX else _normalized(scores)

    def aux_loss(self, shares: jax.Array, counts: jax.Array) -> jax.Array:
        """From each expert's sum of shares and number of tokens, over the whole batch."""
        counts = counts.astype(shares.dtype)
        tokens = jnp.maximum(counts.sum() / self.per_token, 1)
        return self.aux_loss_coeff * self.experts / self.per_token * ((shares / tokens) * (counts / tokens)).sum()


def one_hot(chosen: jax.Array, count: int) -> jax.Array:
    return chosen[..., None] == jnp.arange(count)[None, None]


def picked(values: jax.Array, chosen: jax.Array) -> jax.Array:
    """[tokens, experts] to [tokens, per_token]. Unlike indexing, its gradient needs no scatter."""
    return jnp.where(one_hot(chosen, values.shape[1]), values[:, None], 0).sum(-1, dtype=values.dtype)


def _normalized(scores: jax.Array) -> jax.Array:
    return scores / (scores.sum(-1, keepdims=True) + _EPSILON)
