"""What one launch of the kernel computes. These are one rank's shapes. A first dim may stack hosted ranks.

| Problem | tokens                   | result                   | gathered, if returned       |
|---------|--------------------------|--------------------------|-----------------------------|
| gather  | [outer, rows, depth]     | [outer, t * rows, width] | [outer, t * rows, depth]    |
| scatter | [outer, t * rows, depth] | [outer, rows, width]     | The cargo, gathered likewise |
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.kernels.sm90.collective_gemm.tiling import Tiles, Tiling


class Operands(NamedTuple):
    tokens: Any
    weights: Any
    scale: Any = None  # [1], for all ranks. It multiplies the product of FP8 operands.
    cargo: Any = None  # [outer, rows, any]. A scatter gathers it on the side.


@dataclass(frozen=True)
class Problem:
    gathers: bool
    ranks: int
    contracted_dim: int  # Of the weights. FP8 needs it last.
    dtype: Any  # Of the result, and of partial sums on the link.
    returns_gathered: bool = False
    tiles: Tiles = Tiles()

    def cargo(self, operands: Operands) -> Any:
        """What is sent to every peer, if anything."""
        return operands.tokens if self.gathers else operands.cargo

    def tiling(self, operands: Operands) -> Tiling:
        outer, rows, depth = operands.tokens.shape[-3:]
        cargo = self.cargo(operands)
        return Tiling(
            self.tiles,
            self.gathers,
            self.ranks,
            outer,
            rows if self.gathers else rows // self.ranks,
            depth,
            operands.weights.shape[-1 - self.contracted_dim],
            operands.tokens.dtype.itemsize,
            jnp.dtype(self.dtype).itemsize,
            0 if cargo is None else cargo.shape[-1] * cargo.dtype.itemsize,
        )

    def result_types(self, operands: Operands) -> list[jax.ShapeDtypeStruct]:
        tiling, cargo = self.tiling(operands), self.cargo(operands)
        outer, whole = operands.tokens.shape[:-2], self.ranks * tiling.rows
        result = jax.ShapeDtypeStruct((*outer, whole if self.gathers else tiling.rows, tiling.width), self.dtype)
        if not self.returns_gathered:
            return [result]
        return [result, jax.ShapeDtypeStruct((*outer, whole, cargo.shape[-1]), cargo.dtype)]
