"""One device's part of the experts' two passes, over some windows of the queues.

Each GEMM of a piece runs beside the transfer of a neighbouring piece, and fences keep XLA to that order:

| Pass     | GEMM                          | Beside it                        |
|----------|-------------------------------|----------------------------------|
| forward  | up, of piece i                | the tokens of piece i + 1 arrive |
| forward  | down, of piece i              | the results of piece i - 1 leave |
| backward | down's input gradient         | dy of piece i + 1 arrives        |
| backward | up's input gradient           | dx of piece i - 1 leaves         |
| backward | up's weights' gradient, whole | dx of the last piece leaves      |

With one piece, nothing is fenced: that is the block with plain all-to-alls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.ops.grouped_gemm.gemms import GroupedGemms, Load
from te_cgemm._src.ops.grouped_gemm.operands import Operand, of_rows
from te_cgemm._src.ops.grouped_gemm.rule import bias_gradient, with_bias
from te_cgemm._src.ops.linear.activation import Activation
from te_cgemm._src.ops.moe.queues import Window

Work = Callable[[int, jax.Array], Any]  # From a piece's number and its rows.


class Kept(NamedTuple):
    """What the backward pass needs of a piece, in grouped order."""

    x: jax.Array
    hidden: jax.Array  # Before the activation.
    weight: jax.Array


class Operands(NamedTuple):
    """The experts' inputs, or their gradients."""

    x: Any  # Saved for the backward pass, it is an `Operand`.
    visit_weights: jax.Array
    wi: jax.Array
    wo: jax.Array
    bias: jax.Array | None


@dataclass(frozen=True)
class Pipeline:
    collectives: Collectives
    products: GroupedGemms
    activation: Activation
    quantizers: tuple[QuantizerSet, QuantizerSet]
    dtype: Any
    load: Load  # Of one window.
    x: Operand
    visit_weights: jax.Array
    wi: Operand
    wo: Operand
    bias: jax.Array | None
    windows: Sequence[Window]

    def up(self) -> list[Kept]:
        def work(i: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            hidden = self._multiply(i, self.x._replace(values=x), self.wi, 1)
            return x, with_bias(hidden, self.bias, self.windows[i].bounds)

        # Only the backward pass reads the weights at the experts, but here the link is idle.
        weights = jnp.stack([_rows(self.visit_weights.ravel(), each.visit_of_slot) for each in self.windows], 1)
        results, weights = self._arriving(self.x.values, work, weights)
        return [Kept._make((*results[i], _rows(weights[:, i], w.slot_of_grouped))) for i, w in enumerate(self.windows)]

    def down(self, kept: list[Kept]) -> jax.Array:
        """The weighted sum of each token's results."""

        def work(i: int, hidden: jax.Array) -> jax.Array:
            return self._multiply(i, of_rows(self.quantizers[1].x, self.activation.without_remat(hidden)), self.wo, 1)

        return self._leaving(None, [each.hidden for each in kept], work, self.visit_weights, lambda inputs: None)[1]

    def gradients(self, kept: list[Kept], dy: Operand) -> Operands:
        """dy travels unweighted, so the gradient of a visit's weight needs none of the forward results."""
        windows, wide = self.windows, self.visit_weights.dtype

        def through_down(i: int, rows: jax.Array) -> tuple[jax.Array, ...]:
            d_active = self._multiply(i, dy._replace(values=rows), self.wo, 2).astype(wide)
            active, pull_back = jax.vjp(self.activation.without_remat, kept[i].hidden.astype(wide))
            weight = kept[i].weight[:, None]
            d_hidden, weighted = (each.astype(self.dtype) for each in (*pull_back(weight * d_active), weight * active))
            return rows, weighted, d_hidden, _rows((active * d_active).sum(1), windows[i].grouped_of_slot)

        def through_up(i: int, d_hidden: jax.Array) -> jax.Array:
            return self._multiply(i, of_rows(self.quantizers[0].dgrad, d_hidden), self.wi, 2)

        def up_gradient(d_hidden: Sequence[jax.Array]) -> jax.Array:
            return self._outer((self.x._replace(values=each.x) for each in kept), map(Operand, d_hidden))

        dys, weighted, d_hidden, d_slots = zip(*self._arriving(dy.values, through_down, None)[0], strict=True)
        d_wo = self._outer(map(Operand, weighted), (dy._replace(values=each) for each in dys))
        d_wo, d_hidden = self._fence((d_wo, d_hidden))
        ones = jnp.ones_like(self.visit_weights)
        back, dx, d_wi = self._leaving(jnp.stack(d_slots, 1), d_hidden, through_up, ones, up_gradient)
        d_weights = [jnp.where(w.holds_visit, _rows(back[:, i], w.slot_of_visit), 0) for i, w in enumerate(windows)]
        biases = [bias_gradient(d, w.bounds) for w, d in zip(windows, d_hidden, strict=True) if self.bias is not None]
        return Operands(dx, _sum(d_weights), d_wi, d_wo, _sum(biases) if biases else None)

    def _arriving(self, tokens: jax.Array, work: Work, trailing: jax.Array | None) -> tuple[list[Any], Any]:
        """`work` on each piece of `tokens` once it is at its experts, and `trailing`, which follows the last piece."""
        windows, per_token = self.windows, self.visit_weights.shape[1]

        def packed(i: int) -> jax.Array | None:
            if i < len(windows):
                return _rows(tokens, windows[i].visit_of_slot // per_token)
            return trailing if i == len(windows) else None

        first, tokens = self._fence((packed(0), tokens))
        arrived, waiting, tokens = self._fence((self._sent(first), packed(1), tokens))
        results = []
        for i, window in enumerate(windows):
            result = work(i, _rows(arrived, window.slot_of_grouped))
            result, arrived, waiting, tokens = self._fence((result, self._sent(waiting), packed(i + 2), tokens))
            results.append(result)
        return results, arrived

    def _leaving(
        self, leading: Any, inputs: Sequence[jax.Array], work: Work, weights: jax.Array, last: Callable[[Any], Any]
    ) -> tuple[Any, jax.Array, Any]:
        """`leading` once it is back, each token's weighted sum of the pieces' `work`, and `last(inputs)`."""
        waiting, returned = leading, []
        for i, window in enumerate(self.windows):
            result = _rows(work(i, inputs[i]), window.grouped_of_slot)
            waiting, back, inputs = self._fence((result, self._sent(waiting), inputs))
            returned.append(back)

        def collected(window: Window, slots: jax.Array) -> jax.Array:
            visits = zip(window.holds_visit.T, weights.T, window.slot_of_visit.T, strict=True)
            return _sum([jnp.where(held[:, None], w[:, None] * _rows(slots, slot), 0) for held, w, slot in visits])

        earlier = [_sum(list(map(collected, self.windows, returned[1:])))] if returned[1:] else []
        back, earlier, beside = self._fence((self._sent(waiting), earlier, last(inputs)))
        return returned[0], _sum([*earlier, collected(self.windows[-1], back)]), beside

    def _multiply(self, i: int, rows: Operand, weights: Operand, contracted: int) -> jax.Array:
        return self.products.multiply(rows, weights, self.windows[i].bounds, contracted, self.dtype, self.load)

    def _outer(self, lefts: Any, rights: Any) -> jax.Array:
        terms = list(zip(lefts, rights, (each.bounds for each in self.windows), strict=True))
        return self.products.outer(terms, self.dtype, self.load.times(len(terms)))

    def _sent(self, slots: jax.Array | None) -> Any:
        if slots is None or slots.dtype.itemsize > 1:
            return slots if slots is None else self.collectives.all_to_all(slots)
        return self.collectives.all_to_all(slots.view(jnp.uint8)).view(slots.dtype)  # XLA would widen FP8 for the link.

    def _fence(self, values: Any) -> Any:
        return jax.lax.optimization_barrier(values) if len(self.windows) > 1 else values


def _rows(array: jax.Array, places: jax.Array) -> jax.Array:
    return array.at[places].get(mode="clip", wrap_negative_indices=False)


def _sum(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])
