"""The producer warp, which claims tiles and loads their operands into the stages of shared memory."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import IntLike, Ref, div_mod
from te_cgemm._src.kernels.sm90.collective_gemm.block import BlockContext, NextTile
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import Tile
from te_cgemm._src.kernels.sm90.warpgroups import CONSUMERS, WGMMA_M


def producer_warp(block: BlockContext) -> None:
    steps = block.for_each_tile(partial(_load_tile, block), claims=True)

    # The other block of the cluster still arrives on these barriers, so this one must not end before it has.
    @pl.loop(0, jnp.minimum(steps, block.tiling.tiles.stages))
    def _(stage: jax.Array) -> None:
        plgpu.barrier_wait(block.barriers.empty_barrier.at[stage])


def _load_tile(block: BlockContext, tile: Tile, steps_done: jax.Array, next_tile: NextTile) -> jax.Array:
    tiling, gmem = block.tiling, block.gmem
    multicast_axis = "block" if tiling.tiles.blocks > 1 else None
    outer, first_token = tiling.tokens_of(tile.row)
    owners_chunk = block.owners_chunk(tile)
    if tiling.gathers:
        pl.when(tile.distance > 0)(partial(block.wait_for_messages, tile.distance, tile.row))

    @pl.loop(0, tiling.k_steps)
    def _(step: jax.Array) -> None:
        earlier_uses, stage = div_mod(steps_done + step, tiling.tiles.stages)
        pl.when(earlier_uses > 0)(lambda: plgpu.barrier_wait(block.barriers.empty_barrier.at[stage]))
        full_barrier = block.barriers.full_barrier.at[stage]
        k_slice = pl.ds(step * tiling.tile_k, tiling.tile_k)

        def load_tokens(array: Ref, chunk: IntLike) -> None:
            source = array.at[chunk, pl.ds(first_token, tiling.tile_tokens), k_slice]
            box = block.smem["tokens"].box(stage, 0)
            plgpu.copy_gmem_to_smem(source, box, full_barrier, collective_axes=multicast_axis)

        if tiling.gathers:
            pl.when(tile.distance == 0)(lambda: load_tokens(gmem["tokens"], block.chunk(block.virtual_rank, outer)))
            pl.when(tile.distance > 0)(lambda: load_tokens(gmem["gathered"], owners_chunk))
        else:
            load_tokens(gmem["tokens"], owners_chunk)
        for consumer in range(CONSUMERS):
            features = pl.ds(block.first_feature(tile) + consumer * WGMMA_M, WGMMA_M)
            index = (features, k_slice) if block.problem.contracted_dim else (k_slice, features)
            box = block.smem["weights"].box(stage * CONSUMERS + consumer, 0)
            plgpu.copy_gmem_to_smem(gmem["weights"].at[block.virtual_rank, *index], box, full_barrier)

    return next_tile()
