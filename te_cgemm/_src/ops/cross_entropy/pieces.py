"""One device's part of the loss and of its gradients, a piece of the tokens at a time.

With t devices in the group, each owning n tokens and a slice of the vocabulary, and r = n / pieces:

| Value                  | Shape on one device       |
|------------------------|---------------------------|
| x                      | [n, hidden]               |
| a gathered piece       | [t * r, hidden]           |
| that piece's logits    | [t * r, vocabulary slice] |

All devices work on the same piece at once, so its softmax is known before its logits are dropped. A piece's
dgrad hides the all-gather of the next piece, and its wgrad hides the reduce-scatter of its own dgrad.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.lax import optimization_barrier as fence
from jax.typing import DTypeLike

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.ops.cross_entropy.formula import Formula

_FEWEST_PIECES = 4
_MOST_PIECES = 8  # More pieces add to the wgrad more often, and round it each time.
_TOKENS_IN_A_PIECE = 2048  # With fewer, adding to the wgrad takes longer than the GEMM can hide.


class Normalizer(NamedTuple):
    """The logarithm of each token's sum of exponentials, in two terms: a large first would swallow the second."""

    largest: jax.Array
    log_total: jax.Array


class Head(NamedTuple):
    """The parameters that give the logits, or their gradients."""

    weights: jax.Array
    bias: jax.Array | None


@dataclass(frozen=True)
class Pieces:
    """The loss on one device. Its methods take this device's tokens, and its slice of the vocabulary."""

    collectives: Collectives
    formula: Formula
    precision: PrecisionLike
    partial_dtype: DTypeLike  # The dtype in which gradients are added up over pieces and devices.

    def losses(self, x: jax.Array, head: Head, labels: jax.Array) -> jax.Array:
        """Return the loss of each token."""
        x_pieces = self._cut_tokens(x, labels)
        label_pieces = self._cut_and_gather(labels, fill=-1)
        gathered = self.collectives.all_gather(x_pieces[0], 0)
        losses = []
        for i, piece_labels in enumerate(label_pieces):
            logits = self._logits(gathered, head)
            summary = self._summary(logits, piece_labels)
            gathered, summary, head = fence((self._gather_next(x_pieces, i), summary, head))
            piece_losses, _ = self._finish_softmax(summary, piece_labels)
            losses.append(piece_losses)
        return _joined(losses, len(x))

    def with_gradients(
        self, x: jax.Array, head: Head, labels: jax.Array, cotangent: jax.Array
    ) -> tuple[jax.Array, jax.Array, Head]:
        """Return the losses, the dgrad, and this device's terms of the head's gradients.

        `cotangent` has an entry for each token, or is one number for all of them.
        """
        x_pieces = self._cut_tokens(x, labels)
        label_pieces = self._cut_and_gather(labels, fill=-1)
        cotangents = self._cut_and_gather(cotangent, fill=0) if cotangent.ndim else [cotangent] * len(x_pieces)
        gathered = self.collectives.all_gather(x_pieces[0], 0)
        losses = []
        dgrads = []
        wgrad = None
        d_bias = None if head.bias is None else jnp.zeros_like(head.bias)
        for i, (piece_labels, piece_cotangent) in enumerate(zip(label_pieces, cotangents, strict=True)):
            logits = self._logits(gathered, head)
            piece_losses, normalizer = self._finish_softmax(self._summary(logits, piece_labels), piece_labels)
            d_logits = self._d_logits(logits, normalizer, piece_labels, piece_cotangent)
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.astype(x.dtype)

            partial_dgrad = self._dot(d_logits, head.weights, (1, 1), self.partial_dtype)
            next_gathered = self._gather_next(x_pieces, i)
            next_gathered, partial_dgrad, d_logits = fence((next_gathered, partial_dgrad, d_logits))

            wgrad = self._accumulate_wgrad(wgrad, gathered, d_logits)
            dgrad = self.collectives.reduce_scatter(partial_dgrad, 0)
            dgrad, wgrad, d_bias, gathered = fence((dgrad, wgrad, d_bias, next_gathered))
            losses.append(piece_losses)
            dgrads.append(dgrad)
        assert wgrad is not None
        return _joined(losses, len(x)), _joined(dgrads, len(x)), Head(wgrad, d_bias)

    def _logits(self, rows: jax.Array, head: Head) -> jax.Array:
        logits = self._dot(rows, head.weights, (1, 0), jnp.promote_types(rows.dtype, jnp.float32))
        if head.bias is not None:
            logits += head.bias[None]
        softcap = self.formula.softcap
        return softcap * jnp.tanh(logits / softcap) if softcap else logits

    def _summary(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Return [1, 3, tokens], all that the softmax needs of this slice of the vocabulary.

        The three are the largest logit, the sum of exponentials relative to it, and the logits weighted by the target.
        """
        masked, columns = self._mask_padding(logits)
        largest = jnp.maximum(masked.max(1), jnp.finfo(masked.dtype).min)  # A whole slice may be minus infinity.
        total = jnp.exp(masked - largest[:, None]).sum(1)
        target = self._target(columns, labels, logits.dtype)
        return jnp.stack([largest, total, jnp.where(target > 0, target * masked, 0).sum(1)])[None]

    def _finish_softmax(self, summary: jax.Array, labels: jax.Array) -> tuple[jax.Array, Normalizer]:
        """Gather all slices' summaries. Return the losses of this device's tokens, and the normalizers of all."""
        slice_largest, slice_totals, target_logits = jnp.unstack(self.collectives.all_gather(summary, 0), axis=1)
        largest = slice_largest.max(0)
        log_total = jnp.log((slice_totals * jnp.exp(slice_largest - largest)).sum(0))
        log_total = jnp.where(labels < self.formula.vocabulary, log_total, jnp.nan)
        losses = log_total - (target_logits.sum(0) - largest)
        if self.formula.z_loss:  # The square may overflow where the loss is finite.
            losses += self.formula.z_loss * jnp.square(largest + log_total)
        losses = jnp.where(labels < 0, 0, losses)
        own_losses = losses.reshape(self.collectives.group.size, -1)[self.collectives.rank()]
        return own_losses, Normalizer(largest, log_total)

    def _d_logits(
        self, logits: jax.Array, normalizer: Normalizer, labels: jax.Array, cotangent: jax.Array
    ) -> jax.Array:
        masked, columns = self._mask_padding(logits)
        slope = jnp.exp(masked - normalizer.largest[:, None] - normalizer.log_total[:, None])
        if self.formula.z_loss:
            slope *= 1 + 2 * self.formula.z_loss * (normalizer.largest + normalizer.log_total)[:, None]
        slope -= self._target(columns, labels, slope.dtype)
        if softcap := self.formula.softcap:
            slope *= 1 - jnp.square(logits / softcap)
        return jnp.where(labels[:, None] < 0, 0, slope * jnp.reshape(cotangent, (-1, 1)))

    def _target(self, columns: jax.Array, labels: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Return the probabilities that each token should give to this slice of the vocabulary."""
        vocabulary, _, _, smoothing = self.formula
        is_label = (columns == labels[:, None]).astype(dtype)
        if not smoothing:
            return is_label
        return (1 - smoothing) * is_label + smoothing / vocabulary * (columns < vocabulary).astype(dtype)

    def _mask_padding(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the logits with minus infinity for padding, and each column's global index."""
        width = logits.shape[1]
        columns = (self.collectives.rank() * width + jnp.arange(width))[None]
        return jnp.where(columns < self.formula.vocabulary, logits, -jnp.inf), columns

    def _dot(self, lhs: jax.Array, rhs: jax.Array, contracted: tuple[int, int], dtype: DTypeLike) -> jax.Array:
        lhs_dim, rhs_dim = contracted
        return jax.lax.dot_general(lhs, rhs, (((lhs_dim,), (rhs_dim,)), ((), ())), self.precision, dtype)

    def _accumulate_wgrad(self, wgrad: jax.Array | None, gathered: jax.Array, d_logits: jax.Array) -> jax.Array:
        """Return `wgrad` plus one piece's term."""
        term = self._dot(gathered, d_logits, (0, 0), self.partial_dtype)
        return term if wgrad is None else wgrad + term

    def _gather_next(self, x_pieces: list[jax.Array], current: int) -> jax.Array | None:
        return self.collectives.all_gather(x_pieces[current + 1], 0) if current + 1 < len(x_pieces) else None

    def _cut_tokens(self, x: jax.Array, labels: jax.Array) -> list[jax.Array]:
        """Cut x into pieces. A token without a label becomes zeros, so that not even a NaN in it reaches a gradient."""
        return list(self._in_pieces(jnp.where(labels[:, None] < 0, 0, x), fill=0))

    def _cut_and_gather(self, values: jax.Array, fill: int) -> list[jax.Array]:
        """Return, for each piece, the values of all devices' tokens. One all-gather serves all pieces."""
        return list(self.collectives.all_gather(self._in_pieces(values, fill), 1))

    def _in_pieces(self, values: jax.Array, fill: int) -> jax.Array:
        """Return [pieces, rows, ...], padded with `fill`."""
        gathered_tokens = len(values) * self.collectives.group.size
        pieces = min(max(gathered_tokens // _TOKENS_IN_A_PIECE, _FEWEST_PIECES), _MOST_PIECES)
        rows = math.ceil(len(values) / pieces)
        widths = [(0, pieces * rows - len(values))] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, widths, constant_values=fill).reshape(pieces, rows, *values.shape[1:])


def _joined(pieces: list[jax.Array], length: int) -> jax.Array:
    return jnp.concatenate(pieces)[:length]
