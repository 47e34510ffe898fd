"""A warpgroup that multiplies 64 features of each tile, and adds the peers' partial sums to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm

from te_cgemm._src.kernels.common.indexing import Ref, split
from te_cgemm._src.kernels.sm90.collective_gemm.block import Block, Following
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import FEATURES, MULTIPLIERS, PIECE, Tile


def multiplier(block: Block, own: jax.Array) -> None:
    block.each_tile(partial(_multiply, block, own))


def _multiply(block: Block, own: jax.Array, tile: Tile, steps: jax.Array, following: Following) -> jax.Array:
    tiling = block.tiling

    def release(step: Any) -> None:
        plgpu.barrier_arrive(block.barriers.emptied.at[split(steps + step, tiling.tiles.stages)[1]])

    def accumulate(total: Ref) -> tuple[jax.Array, jax.Array]:
        @pl.loop(0, tiling.steps)
        def _(step: jax.Array) -> None:
            stage = split(steps + step, tiling.tiles.stages)[1]
            plgpu.barrier_wait(block.barriers.filled.at[stage])
            fence_accumulator()
            weights = block.shared["weights"].matrix(stage * MULTIPLIERS + own)
            tokens = block.shared["tokens"].matrix(stage).transpose((1, 0))
            plgpu.wgmma(total, weights if block.product.contracted_dim else weights.transpose((1, 0)), tokens)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: release(step - 1))

        number = following()  # The last step hides this round trip to memory.
        return total[...], number

    total, number = pl.run_scoped(accumulate, plgpu.ACC((FEATURES, tiling.tile_tokens), jnp.float32))
    release(tiling.steps - 1)
    _hand_over(block, own, tile, total * block.arrays["scale"][0] if "scale" in block.arrays else total)
    return number


@plgpu.inline_mgpu()
def fence_accumulator(_: Any) -> None:
    """Left to add this itself after a wait, ptxas sometimes serializes every wgmma."""
    nvvm.wgmma_fence_aligned()


def _hand_over(block: Block, own: jax.Array, tile: Tile, total: jax.Array) -> None:
    layout, sums = plgpu.Layout.WGMMA_TRANSPOSED, block.partial_sums(tile)

    def take_turn(turn: Any, use: Callable[[Ref], Any]) -> Any:
        slot = split(turn, block.tiling.piece_slots)[1]
        plgpu.barrier_wait(block.barriers.offered.at[slot])
        result = use(block.shared["pieces"].matrix(slot * MULTIPLIERS + own).transpose((1, 0)))
        plgpu.commit_smem()
        plgpu.barrier_arrive(block.barriers.returned.at[slot])
        return result

    def add_partial_sum(turn: jax.Array, piece: jax.Array) -> jax.Array:
        return piece + take_turn(turn, lambda slot: plgpu.layout_cast(slot[...], layout)).astype(jnp.float32)

    def store(piece: jax.Array, slot: Ref) -> None:
        slot[...] = piece.astype(slot.dtype)

    for number in range(block.tiling.pieces):
        piece, first = plgpu.layout_cast(total[:, number * PIECE : (number + 1) * PIECE], layout), number * (sums + 1)
        if not block.tiling.gathers:
            piece = lax.fori_loop(first, first + sums, add_partial_sum, piece)
        take_turn(first + sums, partial(store, piece))
