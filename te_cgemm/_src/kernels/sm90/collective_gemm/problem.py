"""What one launch of the kernel computes, for a group of t ranks.

The table has one rank's shapes. One more dim in front may stack the ranks of a launch.

| Problem | tokens               | result               | gathered, if returned                |
|---------|----------------------|----------------------|--------------------------------------|
| gather  | [outer, rows, k]     | [outer, t * rows, n] | The tokens, [outer, t * rows, k]     |
| scatter | [outer, t * rows, k] | [outer, rows, n]     | The side payload, gathered like that |
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.kernels.sm90.collective_gemm.tiling import Tiles, Tiling


class GemmOperands(NamedTuple):
    tokens: jax.Array
    weights: jax.Array
    scale: jax.Array | None = None  # [1], the same for all ranks. It multiplies the product of FP8 operands.
    side_payload: jax.Array | None = None  # [outer, rows, any]. A scatter all-gathers it beside its GEMM.


@dataclass(frozen=True)
class Problem:
    gathers: bool
    ranks: int
    contracted_dim: int  # Which dim of the weights is k. FP8 needs it last.
    dtype: DTypeLike  # The result's, and that of partial sums on the link.
    returns_gathered: bool = False
    tiles: Tiles = Tiles()

    def payload(self, operands: GemmOperands) -> jax.Array | None:
        """Return the operand that the kernel all-gathers, if there is one."""
        return operands.tokens if self.gathers else operands.side_payload

    def tiling(self, operands: GemmOperands) -> Tiling:
        outer, rows, k = operands.tokens.shape[-3:]
        payload = self.payload(operands)
        return Tiling(
            tiles=self.tiles,
            gathers=self.gathers,
            ranks=self.ranks,
            outer=outer,
            rows=rows if self.gathers else rows // self.ranks,
            k=k,
            n=operands.weights.shape[-1 - self.contracted_dim],
            operand_bytes=operands.tokens.dtype.itemsize,
            result_bytes=jnp.dtype(self.dtype).itemsize,
            payload_bytes=0 if payload is None else payload.shape[-1] * payload.dtype.itemsize,
        )

    def result_types(self, operands: GemmOperands) -> list[jax.ShapeDtypeStruct]:
        tiling = self.tiling(operands)
        leading_dims = operands.tokens.shape[:-2]
        gathered_rows = self.ranks * tiling.rows
        result_rows = gathered_rows if self.gathers else tiling.rows
        result = jax.ShapeDtypeStruct((*leading_dims, result_rows, tiling.n), self.dtype)
        if not self.returns_gathered:
            return [result]
        payload = self.payload(operands)
        assert payload is not None
        return [result, jax.ShapeDtypeStruct((*leading_dims, gathered_rows, payload.shape[-1]), payload.dtype)]
