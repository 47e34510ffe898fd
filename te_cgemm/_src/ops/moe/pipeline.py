"""One device's part of the experts' two passes, over some windows of the queues.

Each GEMM of a piece runs beside the all-to-all of a neighbouring piece, and fences keep XLA to that order:

| Pass     | GEMM                       | Beside it                              |
|----------|----------------------------|----------------------------------------|
| forward  | up, of piece i             | dispatch of the tokens of piece i + 1  |
| forward  | down, of piece i           | combine of the results of piece i - 1  |
| backward | down's dgrad, of piece i   | dispatch of dy of piece i + 1          |
| backward | up's dgrad, of piece i     | combine of dx of piece i - 1           |
| backward | up's wgrad, of all pieces  | combine of dx of the last piece        |

With one piece, nothing is fenced: that is the block with plain all-to-alls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.ops.grouped_gemm.gemms import GroupedGemms, Load
from te_cgemm._src.ops.grouped_gemm.operands import ScaledOperand, quantize_rows
from te_cgemm._src.ops.grouped_gemm.rule import bias_gradient, with_bias
from te_cgemm._src.ops.linear.activation import Activation
from te_cgemm._src.ops.moe.queues import Window

Tree = TypeVar("Tree")

# The dim of [experts, inputs, outputs] weights that a GEMM contracts.
_FORWARD_DIM = 1
_DGRAD_DIM = 2


class PieceResiduals(NamedTuple):
    """What the backward pass needs of a piece, in grouped order."""

    x: jax.Array
    hidden: jax.Array  # Before the activation.
    routing_weights: jax.Array


class ExpertOperands(NamedTuple):
    """The experts' inputs, or their gradients."""

    x: Any  # An array, or an `ScaledOperand` where it is saved for the backward pass.
    routing_weights: jax.Array  # [tokens, k], one for each assignment.
    wi: Any
    wo: Any
    bias: jax.Array | None


@dataclass(frozen=True)
class ExpertPipeline:
    """The experts' GEMMs and all-to-alls on one device. Piece i is `windows[i]`."""

    collectives: Collectives
    gemms: GroupedGemms
    activation: Activation
    up_quantizers: QuantizerSet
    down_quantizers: QuantizerSet
    dtype: DTypeLike
    load: Load  # That of one window.
    x: ScaledOperand
    routing_weights: jax.Array
    wi: ScaledOperand
    wo: ScaledOperand
    bias: jax.Array | None
    windows: Sequence[Window]

    def up(self) -> list[PieceResiduals]:
        """Dispatch the tokens, and multiply them by `wi`."""

        def up_gemm(piece: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            hidden = self._multiply(piece, self.x._replace(values=x), self.wi, _FORWARD_DIM)
            return x, with_bias(hidden, self.bias, self.windows[piece].bounds)

        # Only the backward pass reads the routing weights at the experts, but here the link is idle.
        slot_weights = [_take_rows(self.routing_weights.ravel(), window.assignment_of_slot) for window in self.windows]
        results, received_weights = self._dispatch(self.x.values, up_gemm, trailing=jnp.stack(slot_weights, 1))
        assert received_weights is not None
        residuals = []
        for piece, (x, hidden) in enumerate(results):
            routing_weights = _take_rows(received_weights[:, piece], self.windows[piece].slot_of_grouped)
            residuals.append(PieceResiduals(x, hidden, routing_weights))
        return residuals

    def down(self, residuals: list[PieceResiduals]) -> jax.Array:
        """Activate, multiply by `wo`, and combine. Return the weighted sum of each token's results."""

        def down_gemm(piece: int, hidden: jax.Array) -> jax.Array:
            activated = quantize_rows(self.down_quantizers.x, self.activation.without_remat(hidden))
            return self._multiply(piece, activated, self.wo, _FORWARD_DIM)

        y, _, _ = self._combine([saved.hidden for saved in residuals], down_gemm, self.routing_weights)
        return y

    def gradients(self, residuals: list[PieceResiduals], dy: ScaledOperand, with_wgrads: bool = True) -> ExpertOperands:
        """Return the gradient of every operand. Without wgrads, `wi` and `wo` get the terms that `wgrad` takes.

        dy is dispatched unweighted, so the gradient of a routing weight needs none of the forward results.
        """
        accumulator_dtype = self.routing_weights.dtype

        def down_dgrad(piece: int, dy_rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
            saved = residuals[piece]
            d_activated = self._multiply(piece, dy._replace(values=dy_rows), self.wo, _DGRAD_DIM)
            d_activated = d_activated.astype(accumulator_dtype)
            activated, pull_back = jax.vjp(self.activation.without_remat, saved.hidden.astype(accumulator_dtype))
            weights = saved.routing_weights[:, None]
            (d_hidden,) = pull_back(weights * d_activated)
            weighted = weights * activated
            d_hidden = d_hidden.astype(self.dtype)
            weighted = weighted.astype(self.dtype)
            d_slot_weights = _take_rows((activated * d_activated).sum(1), self.windows[piece].grouped_of_slot)
            return dy_rows, weighted, d_hidden, d_slot_weights

        def up_dgrad(piece: int, d_hidden: jax.Array) -> jax.Array:
            return self._multiply(piece, quantize_rows(self.up_quantizers.dgrad, d_hidden), self.wi, _DGRAD_DIM)

        def wgrad(inputs: Sequence[ScaledOperand], cotangents: Sequence[ScaledOperand]) -> Any:
            terms = list(zip(inputs, cotangents, [window.bounds for window in self.windows], strict=True))
            return self.wgrad(terms) if with_wgrads else terms

        def up_wgrad(d_hidden: Sequence[jax.Array]) -> Any:
            inputs = [self.x._replace(values=saved.x) for saved in residuals]
            return wgrad(inputs, [ScaledOperand(rows) for rows in d_hidden])

        results, _ = self._dispatch(dy.values, down_dgrad)
        dy_rows, weighted, d_hidden, d_slot_weights = zip(*results, strict=True)  # Each has an entry for every piece.
        d_wo = wgrad([ScaledOperand(rows) for rows in weighted], [dy._replace(values=rows) for rows in dy_rows])
        d_wo, d_hidden = self._fence((d_wo, d_hidden))

        ones = jnp.ones_like(self.routing_weights)  # d_hidden is weighted already.
        dx, d_returned_weights, d_wi = self._combine(
            d_hidden, up_dgrad, ones, leading=jnp.stack(d_slot_weights, 1), beside_last=up_wgrad
        )
        assert d_returned_weights is not None
        assert d_wi is not None
        d_weight_terms = [
            jnp.where(window.holds_assignment, _take_rows(d_returned_weights[:, piece], window.slot_of_assignment), 0)
            for piece, window in enumerate(self.windows)
        ]
        if self.bias is None:
            return ExpertOperands(dx, _sum(d_weight_terms), d_wi, d_wo, None)
        d_bias_terms = [bias_gradient(rows, window.bounds) for window, rows in zip(self.windows, d_hidden, strict=True)]
        return ExpertOperands(dx, _sum(d_weight_terms), d_wi, d_wo, _sum(d_bias_terms))

    def wgrad(self, terms: Sequence[tuple[ScaledOperand, ScaledOperand, jax.Array]]) -> jax.Array:
        """Return the wgrad of several pieces together, from one grouped GEMM. A term is (inputs, cotangent, bounds)."""
        return self.gemms.outer(terms, self.dtype, self.load.times(len(terms)))

    def _dispatch(
        self, tokens: jax.Array, compute: Callable[[int, jax.Array], Tree], trailing: jax.Array | None = None
    ) -> tuple[list[Tree], jax.Array | None]:
        """Send each piece of `tokens` to its experts, while the piece before it is computed.

        Args:
            tokens: [tokens, hidden].
            compute: It takes a piece's number, and the rows that have been received, in grouped order.
            trailing: An array in slot order, which is sent after the last piece.

        Returns:
            The result of `compute` for each piece, and `trailing` as it is received.
        """
        pieces = len(self.windows)
        per_token = self.routing_weights.shape[1]

        def send_buffer(piece: int) -> jax.Array | None:
            if piece < pieces:
                return _take_rows(tokens, self.windows[piece].assignment_of_slot // per_token)
            return trailing if piece == pieces else None

        # `tokens` passes through every fence, so that each send buffer is filled in its own step.
        to_send, tokens = self._fence((send_buffer(0), tokens))
        received, to_send, tokens = self._fence((self._all_to_all(to_send), send_buffer(1), tokens))
        results = []
        for piece, window in enumerate(self.windows):
            assert received is not None
            result = compute(piece, _take_rows(received, window.slot_of_grouped))
            received = self._all_to_all(to_send)
            to_send = send_buffer(piece + 2)
            result, received, to_send, tokens = self._fence((result, received, to_send, tokens))
            results.append(result)
        return results, received

    def _combine(
        self,
        inputs: Sequence[jax.Array],
        compute: Callable[[int, jax.Array], jax.Array],
        weights: jax.Array,
        leading: jax.Array | None = None,
        beside_last: Callable[[Sequence[jax.Array]], jax.Array] | None = None,
    ) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
        """Compute each piece, and send its results back to their tokens while the next piece is computed.

        Args:
            inputs: The rows of each piece, in grouped order.
            compute: It takes a piece's number and its input, and returns rows in the same order.
            weights: [tokens, k], the factor of each assignment.
            leading: An array in slot order, which is sent before the first piece.
            beside_last: A function of `inputs`, which runs while the last piece is sent.

        Returns:
            The weighted sum of each token's results, `leading` as it is received, and the result of `beside_last`.
        """
        to_send = leading
        transfers: list[Any] = []
        for piece, window in enumerate(self.windows):
            result = _take_rows(compute(piece, inputs[piece]), window.grouped_of_slot)
            to_send, received, inputs = self._fence((result, self._all_to_all(to_send), inputs))
            transfers.append(received)
        received_leading, *received_pieces = transfers

        # The earlier pieces are summed while the last one is sent.
        earlier_terms = [
            _weighted_sum(window, slots, weights)
            for window, slots in zip(self.windows[:-1], received_pieces, strict=True)
        ]
        earlier_sum = _sum(earlier_terms) if earlier_terms else None
        last_piece = self._all_to_all(to_send)
        side_result = beside_last(inputs) if beside_last else None
        last_piece, earlier_sum, side_result = self._fence((last_piece, earlier_sum, side_result))
        assert last_piece is not None
        total = _weighted_sum(self.windows[-1], last_piece, weights)
        if earlier_sum is not None:
            total = earlier_sum + total
        return total, received_leading, side_result

    def _multiply(self, piece: int, rows: ScaledOperand, weights: ScaledOperand, contracted: int) -> jax.Array:
        return self.gemms.multiply(rows, weights, self.windows[piece].bounds, contracted, self.dtype, self.load)

    def _all_to_all(self, slots: jax.Array | None) -> jax.Array | None:
        if slots is None:
            return None
        if slots.dtype.itemsize > 1:
            return self.collectives.all_to_all(slots)
        return self.collectives.all_to_all(slots.view(jnp.uint8)).view(slots.dtype)  # XLA would widen FP8 for the link.

    def _fence(self, values: Tree) -> Tree:
        return jax.lax.optimization_barrier(values) if len(self.windows) > 1 else values


def _weighted_sum(window: Window, slots: jax.Array, weights: jax.Array) -> jax.Array:
    """Return [tokens, hidden], the weighted sum of the results that this window holds for each token."""
    choices = zip(window.holds_assignment.T, weights.T, window.slot_of_assignment.T, strict=True)
    terms = [
        jnp.where(is_held[:, None], weight[:, None] * _take_rows(slots, slot), 0) for is_held, weight, slot in choices
    ]
    return _sum(terms)


def _take_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def _sum(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])
