"""One device's part of the loss and of its gradients, a piece of the tokens at a time.

With t devices in the group, each owning n tokens and a slice of the vocabulary, and r = n / pieces:

| Value                  | Shape on one device       |
|------------------------|---------------------------|
| x                      | [n, hidden]               |
| a gathered piece       | [t * r, hidden]           |
| that piece's logits    | [t * r, vocabulary slice] |

All devices work on the same piece at once, so its softmax is known before its logits are dropped. The GEMMs of
a piece's two gradients hide the gather of the next piece and the scatter of its own.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as fence

from te_cgemm._src.core.collectives import Collectives

# More pieces add the weights' gradient up more often, and round it each time.
_FEWEST_PIECES, _MOST_PIECES = 4, 8
_TOKENS_IN_A_PIECE = 2048  # With fewer, adding to that gradient takes longer than the GEMM can hide.


class Normalizer(NamedTuple):
    """The logarithm of each token's sum of exponentials, in two terms: a large first would swallow the second."""

    largest: jax.Array
    log_total: jax.Array


@dataclass(frozen=True)
class Pieces:
    collectives: Collectives
    vocabulary: int  # Later columns are padding.
    z_loss: float
    precision: Any
    partial_dtype: Any  # In which gradients are added up over pieces and devices.

    def losses(self, x: jax.Array, weights: jax.Array, labels: jax.Array) -> jax.Array:
        own, wanted = self._cut(x, labels), self._for_all_devices(labels, fill=-1)
        piece, losses = self.collectives.all_gather(own[0], 0), []
        for i, each in enumerate(wanted):
            summary = self._summary(self._dot(piece, weights, 1, 0, x.dtype), each)
            piece, summary, weights = fence((self._gathered(own, i + 1), summary, weights))
            losses.append(self._losses(self.collectives.all_gather(summary, 0), each)[0])
        return self._joined(losses, len(x))

    def with_gradients(
        self, x: jax.Array, weights: jax.Array, labels: jax.Array, cotangent: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The losses, x's gradient and this device's term of the weights'. `cotangent` may be one for all tokens."""
        own, wanted = self._cut(x, labels), self._for_all_devices(labels, fill=-1)
        factors = self._for_all_devices(cotangent, fill=0) if cotangent.ndim else [cotangent] * len(own)
        piece, losses, dx = self.collectives.all_gather(own[0], 0), [], []
        d_weights: Any = None
        for i, (each, factor) in enumerate(zip(wanted, factors, strict=True)):
            logits = self._dot(piece, weights, 1, 0, x.dtype)
            loss, normalizer = self._losses(self.collectives.all_gather(self._summary(logits, each), 0), each)
            d_logits = self._d_logits(logits, normalizer, each, factor)
            partial = self._dot(d_logits, weights, 1, 1, self.partial_dtype)
            arriving, partial, d_logits = fence((self._gathered(own, i + 1), partial, d_logits))
            d_weights = self._added(d_weights, piece, d_logits)
            scattered, d_weights, piece = fence((self.collectives.reduce_scatter(partial, 0), d_weights, arriving))
            losses.append(loss)
            dx.append(scattered)
        return self._joined(losses, len(x)), self._joined(dx, len(x)), d_weights

    def _summary(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """[1, 3, tokens]: over this slice, the largest logit, the sum of exponentials below it, and the label's."""
        wide, columns = self._widened(logits)
        largest = jnp.maximum(wide.max(1), jnp.finfo(wide.dtype).min)  # A whole slice may be minus infinity.
        total = jnp.exp(wide - largest[:, None]).sum(1)
        return jnp.stack([largest, total, jnp.where(columns == labels[:, None], wide, 0).sum(1)])[None]

    def _losses(self, summaries: jax.Array, labels: jax.Array) -> tuple[jax.Array, Normalizer]:
        """Return the losses of this device's own tokens, and the normalizers of all gathered ones."""
        largest, totals, chosen = jnp.unstack(summaries, axis=1)
        overall = largest.max(0)
        log_total = jnp.log((totals * jnp.exp(largest - overall)).sum(0))
        log_total = jnp.where(labels < self.vocabulary, log_total, jnp.nan)
        losses = log_total - (chosen.sum(0) - overall)
        if self.z_loss:  # The square may overflow where the loss is finite.
            losses += self.z_loss * jnp.square(overall + log_total)
        losses = jnp.where(labels < 0, 0, losses)
        return losses.reshape(self.collectives.group.size, -1)[self.collectives.rank()], Normalizer(overall, log_total)

    def _d_logits(self, logits: jax.Array, normalizer: Normalizer, labels: jax.Array, factor: jax.Array) -> jax.Array:
        wide, columns = self._widened(logits)
        slope = jnp.exp(wide - normalizer.largest[:, None] - normalizer.log_total[:, None])
        if self.z_loss:
            slope *= 1 + 2 * self.z_loss * (normalizer.largest + normalizer.log_total)[:, None]
        slope -= (columns == labels[:, None]).astype(slope.dtype)
        return jnp.where(labels[:, None] < 0, 0, slope * jnp.reshape(factor, (-1, 1))).astype(logits.dtype)

    def _widened(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the logits, with minus infinity for padding, and each column's place in the vocabulary."""
        width, dtype = logits.shape[1], jnp.promote_types(logits.dtype, jnp.float32)
        columns = (self.collectives.rank() * width + jnp.arange(width))[None]
        return jnp.where(columns < self.vocabulary, logits.astype(dtype), -jnp.inf), columns

    def _dot(self, a: jax.Array, b: jax.Array, a_dim: int, b_dim: int, dtype: Any) -> jax.Array:
        return jax.lax.dot_general(a, b, (((a_dim,), (b_dim,)), ((), ())), self.precision, dtype)

    def _added(self, total: jax.Array | None, piece: jax.Array, d_logits: jax.Array) -> jax.Array:
        term = self._dot(piece, d_logits, 0, 0, self.partial_dtype)
        return term if total is None else total + term

    def _gathered(self, own: list[jax.Array], i: int) -> Any:
        return self.collectives.all_gather(own[i], 0) if i < len(own) else None

    def _cut(self, x: jax.Array, labels: jax.Array) -> list[jax.Array]:
        """A token without a label becomes zeros, so that not even a NaN in it reaches a gradient."""
        return list(self._in_pieces(jnp.where(labels[:, None] < 0, 0, x), fill=0))

    def _for_all_devices(self, values: jax.Array, fill: int) -> list[jax.Array]:
        """One for each token of each gathered piece."""
        return list(self.collectives.all_gather(self._in_pieces(values, fill), 1))

    def _in_pieces(self, values: jax.Array, fill: int) -> jax.Array:
        count = min(max(len(values) * self.collectives.group.size // _TOKENS_IN_A_PIECE, _FEWEST_PIECES), _MOST_PIECES)
        rows = math.ceil(len(values) / count)
        widths = [(0, count * rows - len(values))] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, widths, constant_values=fill).reshape(count, rows, *values.shape[1:])

    def _joined(self, pieces: list[jax.Array], length: int) -> jax.Array:
        return jnp.concatenate(pieces)[:length]
