"""Which experts each token goes to, and with what weights. The arithmetic is that of Transformer Engine's router."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def _log_sqrt_softplus(logits: jax.Array) -> jax.Array:
    is_exponential = logits < -20  # There softplus is exp to the last bit, and soon underflows.
    return jnp.where(is_exponential, logits, jnp.log(jax.nn.softplus(jnp.where(is_exponential, 0, logits)))) / 2


SOFTMAX = "softmax"
SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
    SOFTMAX: jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.exp(_log_sqrt_softplus(logits)),
}
_LOG_SCORES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "sigmoid": jax.nn.log_sigmoid,
    "sqrtsoftplus": _log_sqrt_softplus,
}
_EPSILON = 1e-20


class Routing(NamedTuple):
    """What :func:`route` returns."""

    indices: jax.Array  #: [batch, sequence, k], each token's experts, or -1 for padding.
    weights: jax.Array  #: [batch, sequence, k], in float32. They are zero for padding.
    tokens_per_expert: jax.Array  #: [experts], the real tokens of the whole batch that each expert gets.
    aux_loss: jax.Array  #: The loss that rewards even routing, with its factor.


@dataclass(frozen=True)
class TopKRouter:
    """The options and the arithmetic of the router. Its methods take logits of shape [tokens, experts]."""

    experts: int
    per_token: int
    score: str
    pre_softmax: bool
    groups: int
    groups_kept: int
    scaling: float
    aux_loss_coeff: float
    balances_sequences: bool = False  # The auxiliary loss is then the mean of each sequence's own.

    @property
    def weighs_all_alike(self) -> bool:
        """Whether the weights ignore the logits, because a softmax over one chosen logit is always 1."""
        return self.score == SOFTMAX and not self.pre_softmax and self.per_token == 1 and self.experts > 1

    def choose(self, logits: jax.Array, bias: jax.Array | None) -> jax.Array:
        """Return [tokens, per_token] different experts. Of equal scores the lower expert wins."""
        # Logits rank as their softmax does, and they cannot underflow.
        ranks_by_logits = self.score == SOFTMAX and not (self.pre_softmax and self.groups > 1)
        scores = logits if ranks_by_logits else SCORES[self.score](logits)
        if bias is not None:
            scores = scores + bias[None]
        scores = jax.lax.stop_gradient(scores)
        if self.groups > 1:
            scores = self._only_best_groups(scores)
        _, chosen = jax.lax.top_k(scores, self.per_token)
        return chosen

    def weigh(self, logits: jax.Array, chosen: jax.Array) -> jax.Array:
        """Return [tokens, per_token], the routing weight of each chosen expert."""
        if self.score == SOFTMAX and not self.pre_softmax:
            return self.scaling * jax.nn.softmax(take_chosen(logits, chosen))
        if self.score == SOFTMAX or self.per_token == 1:
            return self.scaling * take_chosen(SCORES[self.score](logits), chosen)
        return self.scaling * self.shares(take_chosen(logits, chosen))

    def shares(self, logits: jax.Array) -> jax.Array:
        """Return each token's scores, scaled to add up to one."""
        return jax.nn.softmax(logits) if self.score == SOFTMAX else _normalized(_LOG_SCORES[self.score](logits))

    def aux_loss(self, shares: jax.Array, counts: jax.Array) -> jax.Array:
        """Return the load-balancing loss, from each expert's sum of shares and count of tokens."""
        counts = counts.astype(shares.dtype)
        tokens = jnp.maximum(counts.sum() / self.per_token, 1)
        return self.aux_loss_coeff * self.experts / self.per_token * ((shares / tokens) * (counts / tokens)).sum()

    def _only_best_groups(self, scores: jax.Array) -> jax.Array:
        """Return the scores, with minus infinity outside each token's `groups_kept` best groups."""
        by_group = scores.reshape(len(scores), self.groups, -1)
        best_in_group, _ = jax.lax.top_k(by_group, self.per_token // self.groups_kept)
        _, best_groups = jax.lax.top_k(best_in_group.sum(-1), self.groups_kept)
        is_kept = one_hot(best_groups, self.groups).any(1)
        return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(scores.shape)


def router_logits(rows: jax.Array, gate: jax.Array, gate_dtype: DTypeLike) -> jax.Array:
    """Return `rows @ gate` in the precision of `gate`, because rounding it would change the choices.

    `gate_dtype` is the dtype in which `gate` was stored.
    """
    if rows.dtype != jnp.bfloat16:
        return jnp.dot(rows.astype(gate.dtype), gate, precision="highest")
    # Three bfloat16 terms add up to a float32 exactly. They keep the GEMM on the tensor cores, and the rows uncopied.
    terms = []
    rest = jax.lax.stop_gradient(gate)
    for _ in range(1 if gate_dtype == jnp.bfloat16 else 3):
        terms.append(jax.lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7))
        rest -= terms[-1]
    terms[0] += gate - jax.lax.stop_gradient(gate)  # Zero, with the gradient.
    products = jnp.dot(rows, jnp.hstack(terms).astype(rows.dtype), preferred_element_type=gate.dtype)
    return products.reshape(len(rows), len(terms), -1).sum(1)


def one_hot(chosen: jax.Array, count: int) -> jax.Array:
    return chosen[..., None] == jnp.arange(count).reshape(*[1] * chosen.ndim, -1)


def take_chosen(values: jax.Array, chosen: jax.Array) -> jax.Array:
    """Return [tokens, per_token] entries of [tokens, experts] values. Unlike indexing, it transposes to no scatter."""
    return jnp.where(one_hot(chosen, values.shape[1]), values[:, None], 0).sum(-1, dtype=values.dtype)


def _normalized(log_scores: jax.Array) -> jax.Array:
    """Return `scores / (scores.sum() + epsilon)`. As a quotient, its derivative would overflow for tiny scores."""
    with_epsilon = jnp.pad(log_scores, ((0, 0), (0, 1)), constant_values=math.log(_EPSILON))
    return jax.nn.softmax(with_epsilon)[:, :-1]
