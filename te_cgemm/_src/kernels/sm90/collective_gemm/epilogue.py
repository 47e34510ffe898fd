"""The epilogue warp, which moves a tile's results out of shared memory, and the peers' partial sums into it.

A tile leaves the consumers' registers one subtile at a time, through a ring of slots in shared memory. One use of a
slot is a turn. A subtile takes a turn for each partial sum that is added to it, and one more to be stored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import SWIZZLE_BYTES, IntLike, Ref, div_mod
from te_cgemm._src.kernels.sm90.collective_gemm.block import BlockContext, NextTile
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Destination
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import SUBTILE_TOKENS, Tile
from te_cgemm._src.kernels.sm90.warpgroups import CONSUMERS, WGMMA_M


def epilogue_warp(block: BlockContext) -> None:
    block.for_each_tile(partial(_store_tile, block))


def _store_tile(block: BlockContext, tile: Tile, steps_done: jax.Array, next_tile: NextTile) -> jax.Array:
    tiling = block.tiling
    if tiling.gathers:
        _store_subtiles(block, tile)
    else:
        arrivals = block.layout.partial_sums(tile, lax.axis_index("block"))
        pl.when(tile.distance == 0)(lambda: block.peers.wait(block.counters, block.counter(arrivals), tiling.ranks - 1))
        sent_bytes = tiling.subtiles * tiling.subtile_bytes
        block.send_and_signal(tile.distance, arrivals, sent_bytes, partial(_store_subtiles, block, tile))
    plgpu.wait_smem_to_gmem(0)
    return next_tile()


def _store_subtiles(block: BlockContext, tile: Tile) -> None:
    """Prepare a slot for each of the consumers' turns, and store the subtiles that they finish."""
    tiling, gmem, peers = block.tiling, block.gmem, block.peers
    slots = tiling.epilogue_slots
    box_width = SWIZZLE_BYTES // tiling.result_bytes
    outer, first_token = tiling.tokens_of(tile.row)
    partial_sums = block.partial_sum_count(tile)
    turns = tiling.subtiles * (partial_sums + 1)

    def slot_of(turn: jax.Array) -> jax.Array:
        return div_mod(turn, slots)[1]

    def subtile_of(turn: jax.Array) -> jax.Array:
        return div_mod(turn, partial_sums + 1)[0]

    def place_in_subtile(turn: jax.Array) -> jax.Array:
        """Return which partial sum the turn adds. It equals `partial_sums` in the turn that stores."""
        return div_mod(turn, partial_sums + 1)[1]

    def for_each_box(turn: jax.Array, chunk: IntLike, copy: Callable[[Ref, tuple[Any, ...]], None]) -> None:
        """Call `copy(box, index)` for each box of the turn's slot, with its index in an array of chunks."""

        @pl.loop(0, tiling.boxes_in_subtile)
        def _(number: jax.Array) -> None:
            consumer, within = div_mod(number, WGMMA_M // box_width)
            box = block.smem["subtiles"].box(slot_of(turn) * CONSUMERS + consumer, within)
            tokens = pl.ds(first_token + subtile_of(turn) * SUBTILE_TOKENS, SUBTILE_TOKENS)
            features = pl.ds(block.first_feature(tile) + number * box_width, box_width)
            copy(box, (chunk, tokens, features))

    def prepare_slot(turn: jax.Array) -> None:
        ready_barrier = block.barriers.slot_ready_barrier.at[slot_of(turn)]
        place = place_in_subtile(turn)

        def load_box(box: Ref, index: tuple[Any, ...]) -> None:
            plgpu.copy_gmem_to_smem(gmem["partial_sums"].at[index], box, ready_barrier)

        def load_partial_sum() -> None:
            for_each_box(turn, block.chunk(block.virtual_rank, outer, tiling.ranks - 1, place), load_box)

        # The barrier expects an arrival for each box, even when the slot is only to be written.
        pl.when(place == partial_sums)(lambda: for_each_box(turn, 0, lambda *_: plgpu.barrier_arrive(ready_barrier)))
        if not tiling.gathers:
            pl.when(place < partial_sums)(load_partial_sum)

    def store_here(turn: jax.Array, chunk: IntLike) -> None:
        for_each_box(turn, chunk, lambda box, index: plgpu.copy_smem_to_gmem(box, gmem["result"].at[index]))

    def send_to_owner(turn: jax.Array, to: Destination) -> None:
        # The owner adds them in this order: from the rank after it, round to the one before.
        chunk = block.chunk(to.virtual_rank, outer, tiling.ranks - 1, tiling.ranks - 1 - tile.distance)
        for_each_box(turn, chunk, lambda box, index: peers.send(box, to, gmem["partial_sums"], index))

    def store(turn: jax.Array) -> None:
        if tiling.gathers:
            store_here(turn, block.owners_chunk(tile))
        else:
            send = partial(send_to_owner, turn)
            pl.when(tile.distance == 0)(lambda: store_here(turn, block.chunk(block.virtual_rank, outer)))
            pl.when(tile.distance > 0)(lambda: peers.with_peer(block.virtual_rank, tile.distance, send))

    pl.loop(0, slots)(prepare_slot)

    @pl.loop(0, turns)
    def _(turn: jax.Array) -> None:
        plgpu.barrier_wait(block.barriers.slot_done_barrier.at[slot_of(turn)])
        pl.when(place_in_subtile(turn) == partial_sums)(partial(store, turn))

        @pl.when(turn + slots < turns)
        def reuse_slot() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            prepare_slot(turn + slots)
