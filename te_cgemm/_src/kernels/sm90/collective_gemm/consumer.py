"""A consumer warpgroup, which computes 64 features of each tile, and adds the peers' partial sums to them."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import IntLike, Ref, div_mod
from te_cgemm._src.kernels.sm90.collective_gemm.block import BlockContext, NextTile
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import SUBTILE_TOKENS, Tile
from te_cgemm._src.kernels.sm90.warpgroups import CONSUMERS, WGMMA_M
from te_cgemm._src.kernels.sm90.wgmma import fence_accumulator

_T = TypeVar("_T")


def consumer_warpgroup(block: BlockContext, consumer: jax.Array) -> None:
    block.for_each_tile(partial(_compute_tile, block, consumer))


def _compute_tile(
    block: BlockContext, consumer: jax.Array, tile: Tile, steps_done: jax.Array, next_tile: NextTile
) -> jax.Array:
    tiling = block.tiling

    def stage_of(step: IntLike) -> jax.Array:
        return div_mod(steps_done + step, tiling.tiles.stages)[1]

    def release_stage(step: IntLike) -> None:
        plgpu.barrier_arrive(block.barriers.empty_barrier.at[stage_of(step)])

    def mainloop(accumulator: Ref) -> tuple[jax.Array, jax.Array]:
        @pl.loop(0, tiling.k_steps)
        def _(step: jax.Array) -> None:
            stage = stage_of(step)
            plgpu.barrier_wait(block.barriers.full_barrier.at[stage])
            fence_accumulator()
            weights = block.smem["weights"].matrix(stage * CONSUMERS + consumer)
            tokens = block.smem["tokens"].matrix(stage).transpose((1, 0))
            if not block.problem.contracted_dim:
                weights = weights.transpose((1, 0))
            plgpu.wgmma(accumulator, weights, tokens)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: release_stage(step - 1))

        next_number = next_tile()  # The last wgmma hides this round trip to memory.
        return accumulator[...], next_number

    result, next_number = pl.run_scoped(mainloop, plgpu.ACC((WGMMA_M, tiling.tile_tokens), jnp.float32))
    release_stage(tiling.k_steps - 1)
    if "scale" in block.gmem:
        result = result * block.gmem["scale"][0]
    _pass_to_epilogue(block, consumer, tile, result)
    return next_number


def _pass_to_epilogue(block: BlockContext, consumer: jax.Array, tile: Tile, result: jax.Array) -> None:
    """Add the partial sums to each subtile and write it to a slot, in the turns that `epilogue` describes."""
    layout = plgpu.Layout.WGMMA_TRANSPOSED
    partial_sums = block.partial_sum_count(tile)

    def with_slot(turn: IntLike, use: Callable[[Ref], _T]) -> _T:
        _, slot = div_mod(turn, block.tiling.epilogue_slots)
        plgpu.barrier_wait(block.barriers.slot_ready_barrier.at[slot])
        value = use(block.smem["subtiles"].matrix(slot * CONSUMERS + consumer).transpose((1, 0)))
        plgpu.commit_smem()
        plgpu.barrier_arrive(block.barriers.slot_done_barrier.at[slot])
        return value

    def add_partial_sum(turn: jax.Array, subtile: jax.Array) -> jax.Array:
        partial_sum = with_slot(turn, lambda slot: plgpu.layout_cast(slot[...], layout))
        return subtile + partial_sum.astype(jnp.float32)

    def write(subtile: jax.Array, slot: Ref) -> None:
        slot[...] = subtile.astype(slot.dtype)

    for number in range(block.tiling.subtiles):
        subtile = plgpu.layout_cast(result[:, number * SUBTILE_TOKENS : (number + 1) * SUBTILE_TOKENS], layout)
        first_turn = number * (partial_sums + 1)
        if not block.tiling.gathers:
            subtile = lax.fori_loop(first_turn, first_turn + partial_sums, add_partial_sum, subtile)
        with_slot(first_turn + partial_sums, partial(write, subtile))
