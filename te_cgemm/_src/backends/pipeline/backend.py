"""Each collective as a few smaller ones of the same kind, each beside the GEMM of another piece of the tokens.

Piece i has the same rows of every rank's tokens. With t ranks in the group, and r rows in that piece:

| Value                                    | Shape on one device |
|------------------------------------------|---------------------|
| a narrow piece                           | [1, r, hidden]      |
| that piece gathered, or its partial sums | [t, r, hidden]      |
| a wide piece                             | [t, r, features]    |

Left alone, XLA merges the pieces' collectives, or hides some twice over and others not at all. So each transfer is
fenced with the GEMM that is to run beside it. The last GEMM after the gathers is not fenced. In an MLP, that lets it
wait until the earlier pieces have passed through the second GEMM, and hide their scatter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as fence

from te_cgemm._src.backends.base import GATHERS, LEFT_OUT, PASSES, SCATTERS, Backend, Footprint, Tuning, Wide
from te_cgemm._src.backends.marks import BESIDE_GEMM
from te_cgemm._src.backends.pipeline import steps
from te_cgemm._src.backends.pipeline.cuts import Cut, distinct_cuts, recut
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.backends.xla import Xla, by_rank, in_token_order, steps_beside_collectives
from te_cgemm._src.compat.meshes import device_kind
from te_cgemm._src.partition.mesh import AnyMesh


@dataclass(frozen=True)
class Pipeline(Backend):
    name = "pipeline"
    cuts_wide_into = "pieces"
    exchange_pieces = (4, 2, 8)
    modelled_passes = PASSES
    alone = LEFT_OUT

    @classmethod
    def tunings(cls, mesh: AnyMesh, sizes: Sizes, backward: bool) -> Sequence[Tuning]:
        if sizes.gathers and backward:
            return [()]
        cuts = distinct_cuts(sizes.rows)
        if sizes.may_have_siblings:
            # XLA merges the siblings' first two gathers. It cannot merge later ones, which wait for a layer's own GEMM.
            cuts = [cut for cut in cuts if cut.pieces <= 2]
        # A CPU's times say nothing about overlap, so two cuts are enough to rehearse on.
        return [cut.tuning for cut in (cuts[:2] if device_kind(mesh) == "cpu" else cuts)]

    @classmethod
    def require_tuning(cls, tuning: Tuning) -> None:
        if unknown := dict(tuning).keys() - {field.name for field in fields(Cut)}:
            raise ValueError(f"the backend {cls.name} has no setting {min(unknown)!r}")
        Cut.of(tuning)

    @classmethod
    def steps(cls, sizes: Sizes, tuning: Tuning, backward: bool, reuses_gather: bool) -> list[Step]:
        lengths = Cut.of(tuning).lengths(sizes.rows)
        if sizes.gathers:
            return steps_beside_collectives(sizes) if backward else steps.gather_gemm(sizes, lengths)
        return steps.gemm_scatter_grads(sizes, lengths) if backward else steps.gemm_scatter(sizes, lengths)

    @classmethod
    def footprint(cls, mesh: AnyMesh, size: int, tuning: Tuning, gathers: bool, backward: bool) -> Footprint:
        if gathers and backward:
            return {GATHERS: 1, SCATTERS: 1}
        return {GATHERS if gathers or backward else SCATTERS: dict(tuning).get("pieces", 1)}

    def sums_itself(self, gathers: bool) -> bool:
        """In a relay, the last piece's wgrad waits for a transfer of the layer before."""
        plan = self.plan
        return bool(plan.dp_axes) and not (gathers or plan.in_relay or plan.dp_crosses_hosts)

    def gather_gemm(self, x: jax.Array, weights: jax.Array, in_order: bool) -> Wide:
        first, *later = self._cut_narrow(x)
        gathered = self.links.gather(first, 0)
        y = []
        for following in later:
            gathered, following = fence((gathered, following))
            output = self.gemms.output(gathered, weights, self.plan.dtype)
            gathered, output = fence((self._gather_beside_gemm(following), output))
            y.append(output)
        y.append(self.gemms.output(gathered, weights, self.plan.dtype))
        # A wide value of one entry is always in order.
        return self._joined(y, len(x)) if in_order or len(y) == 1 else tuple(y)

    def gemm_scatter(self, x: Wide, weights: jax.Array) -> jax.Array:
        first, *later = self._cut_wide(x)
        partial = self.gemms.output(first, weights, self.partial_dtype)
        sums: list[jax.Array] = []
        for following in later:
            partial, weights, sums = fence((partial, weights, sums))
            with jax.named_scope(BESIDE_GEMM):
                sums.append(self.links.scatter(partial, 0))
            partial = self.gemms.output(following, weights, self.partial_dtype)
        partial, sums = fence((partial, sums))
        y = jnp.concatenate([*sums, self.links.scatter(partial, 0)], axis=1).astype(self.plan.dtype)
        outer = len(x[0]) if len(x) == 1 else 1
        return y.reshape(outer, -1, y.shape[2])

    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]:
        """Nothing is cut, because each whole GEMM hides the collective that only the other needs."""
        if len(dy) > 1:
            # Tied to dy, this gather cannot move into the trip of a scan before, where nothing hides it. A dense layer
            # leaves it free, so that XLA can merge it with those of other layers on the same input.
            x, dy = fence((x, self._joined(dy, len(x))))
        return Xla(self.plan, self.gemms, self.links).gather_gemm_grads(x, weights, dy)

    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, Any]:
        """Both GEMMs of a piece hide the gather of the next, and the last dgrad hides the sum over DP."""
        (first, *later), x_pieces = self._cut_narrow(dy), self._cut_wide(x)
        gathered = self.links.gather(first, 0)
        dx = []
        d_weights = None
        for x_piece, following in zip(x_pieces[:-1], later, strict=True):
            gathered, following = fence((gathered, following))
            dgrad = self.gemms.input_grad(gathered, weights, self.plan.dtype)
            d_weights = self._accumulate(d_weights, x_piece, gathered)
            gathered, dgrad, d_weights = fence((self._gather_beside_gemm(following), dgrad, d_weights))
            dx.append(dgrad)
        d_weights = self._accumulate(d_weights, x_pieces[-1], gathered)
        if self.sums_itself(gathers=False):
            dgrad, d_weights = self.beside_sum(d_weights, gathered, weights, self.plan.dtype)
        else:
            dgrad, d_weights = self.pinned((self.gemms.input_grad(gathered, weights, self.plan.dtype), d_weights))
        dx.append(dgrad)
        if len(x) == 1:
            return self._joined(dx, len(dy)), d_weights
        return recut(dx, [piece.shape[1] for piece in x]), d_weights

    def _gather_beside_gemm(self, piece: jax.Array) -> jax.Array:
        with jax.named_scope(BESIDE_GEMM):
            return self.links.gather(piece, 0)

    def _accumulate(self, total: jax.Array | None, x: jax.Array, dy: jax.Array) -> jax.Array:
        """In the dtype of partial sums, so that the GEMM can add to the total in place."""
        term = self.gemms.weights_grad(x, dy, self.partial_dtype)
        return term if total is None else total + term

    def _cut_narrow(self, narrow: jax.Array) -> Wide:
        return self._cut([narrow.reshape(1, -1, narrow.shape[2])])

    def _cut_wide(self, wide: Wide) -> Wide:
        if len(wide) > 1:
            return self._cut(wide)
        size = self.plan.group.size
        return self._cut([by_rank(wide[0], size).reshape(size, -1, wide[0].shape[2])])

    def _cut(self, pieces: Sequence[jax.Array]) -> Wide:
        return recut(pieces, Cut.of(self.tuning).lengths(sum(piece.shape[1] for piece in pieces)))

    def _joined(self, pieces: Sequence[jax.Array], outer: int) -> Wide:
        size, _, features = pieces[0].shape
        return (in_token_order(jnp.concatenate(pieces, axis=1).reshape(size * outer, -1, features), size),)
