"""Which experts each token goes to, and with what weights. The arithmetic is that of Transformer Engine's router."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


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

    @property
    def weighs_all_alike(self) -> bool:
        """A softmax over one chosen logit is always 1."""
        return self.score == SOFTMAX and not self.pre_softmax and self.per_token == 1 < self.experts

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
        if self.score == SOFTMAX or self.per_token == 1:
            return self.scaling * picked(SCORES[self.score](logits), chosen)
        return self.scaling * self.shares(picked(logits, chosen))

    def shares(self, logits: jax.Array) -> jax.Array:
        """Each token's scores, scaled to add up to one."""
        return jax.nn.softmax(logits) if self.score == SOFTMAX else _normalized(_LOG_SCORES[self.score](logits))

    def aux_loss(self, shares: jax.Array, counts: jax.Array) -> jax.Array:
        """From each expert's sum of shares and number of tokens, over the whole batch."""
        counts = counts.astype(shares.dtype)
        tokens = jnp.maximum(counts.sum() / self.per_token, 1)
        return self.aux_loss_coeff * self.experts / self.per_token * ((shares / tokens) * (counts / tokens)).sum()


def router_logits(rows: jax.Array, gate: jax.Array, gate_dtype: Any) -> jax.Array:
    """Multiply in the precision of `gate`, which was stored as `gate_dtype`. Rounding it would change the choices."""
    if rows.dtype != jnp.bfloat16:
        return jnp.dot(rows.astype(gate.dtype), gate, precision="highest")
    # Three bfloat16 terms add up to a float32 exactly. They keep the GEMM on the tensor cores, and the rows uncopied.
    terms, rest = [], jax.lax.stop_gradient(gate)
    for _ in range(1 if gate_dtype == jnp.bfloat16 else 3):
        terms.append(jax.lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7))
        rest -= terms[-1]
    terms[0] += gate - jax.lax.stop_gradient(gate)  # Zero, with the gradient.
    products = jnp.dot(rows, jnp.hstack(terms).astype(rows.dtype), preferred_element_type=gate.dtype)
    return products.reshape(len(rows), len(terms), -1).sum(1)


def one_hot(chosen: jax.Array, count: int) -> jax.Array:
    return chosen[..., None] == jnp.arange(count)[None, None]


def picked(values: jax.Array, chosen: jax.Array) -> jax.Array:
    """[tokens, experts] to [tokens, per_token]. Unlike indexing, its gradient needs no scatter."""
    return jnp.where(one_hot(chosen, values.shape[1]), values[:, None], 0).sum(-1, dtype=values.dtype)


def _normalized(log_scores: jax.Array) -> jax.Array:
    """Return `scores / (scores.sum() + epsilon)`. As a quotient, its derivative would overflow for tiny scores."""
    return jax.nn.softmax(jnp.pad(log_scores, ((0, 0), (0, 1)), constant_values=math.log(_EPSILON)))[:, :-1]
