"""The three warps that move data: the loader, the writer and the courier."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import LINE, Ref, split
from te_cgemm._src.kernels.sm90.collective_gemm.block import NEXT_BUNDLE, Block, Following
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Destination
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import (
    BAG_SLOTS,
    FEATURES,
    MULTIPLIERS,
    PARCELS_IN_BUNDLE,
    PIECE,
    Tile,
)


def loader(block: Block) -> None:
    steps = block.each_tile(partial(_load_tile, block), claims=True)

    # The other block of the cluster still arrives on these barriers, so this one must not end before it has.
    @pl.loop(0, jnp.minimum(steps, block.tiling.tiles.stages))
    def _(stage: jax.Array) -> None:
        plgpu.barrier_wait(block.barriers.emptied.at[stage])


def _load_tile(block: Block, tile: Tile, steps: jax.Array, following: Following) -> jax.Array:
    tiling, arrays, line = block.tiling, block.arrays, LINE // block.tiling.operand_bytes
    (outer, first), chunk = tiling.tokens_of(tile.row), block.owners_chunk(tile)
    if tiling.gathers:
        pl.when(tile.distance > 0)(partial(block.expect_bundles, tile.distance, tile.row))

    @pl.loop(0, tiling.steps)
    def _(step: jax.Array) -> None:
        lap, stage = split(steps + step, tiling.tiles.stages)
        pl.when(lap > 0)(lambda: plgpu.barrier_wait(block.barriers.emptied.at[stage]))
        filled, depth = block.barriers.filled.at[stage], pl.ds(step * line, line)

        def load_tokens(array: Ref, chunk: Any) -> None:
            source, strip = array.at[chunk, pl.ds(first, tiling.tile_tokens), depth], block.shared["tokens"].strip
            shared_by = "block" if tiling.tiles.blocks > 1 else None
            plgpu.copy_gmem_to_smem(source, strip(stage, 0), filled, collective_axes=shared_by)

        if tiling.gathers:
            pl.when(tile.distance == 0)(lambda: load_tokens(arrays["tokens"], block.chunk(block.host, outer)))
            pl.when(tile.distance > 0)(lambda: load_tokens(arrays["gathered"], chunk))
        else:
            load_tokens(arrays["tokens"], chunk)
        for each in range(MULTIPLIERS):
            features = pl.ds(block.first_feature(tile) + each * FEATURES, FEATURES)
            index = (features, depth) if block.product.contracted_dim else (depth, features)
            strip = block.shared["weights"].strip(stage * MULTIPLIERS + each, 0)
            plgpu.copy_gmem_to_smem(arrays["weights"].at[block.host, *index], strip, filled)

    return following()


def writer(block: Block) -> None:
    block.each_tile(partial(_write_tile, block))


def _write_tile(block: Block, tile: Tile, steps: jax.Array, following: Following) -> jax.Array:
    tiling, take_turns = block.tiling, partial(_take_turns, block, tile)
    if tiling.gathers:
        take_turns()
    else:
        arrivals = block.cells.partials(tile, lax.axis_index("block"))
        pl.when(tile.distance == 0)(lambda: block.peers.expect(block.counters, block.cell(arrivals), tiling.ranks - 1))
        block.deliver(tile.distance, arrivals, tiling.pieces * tiling.piece_bytes, take_turns)
    plgpu.wait_smem_to_gmem(0)
    return following()


def _take_turns(block: Block, tile: Tile) -> None:
    """Offer the multipliers a slot for each turn, and store the pieces that they return."""
    tiling, arrays, peers = block.tiling, block.arrays, block.peers
    (outer, first), sums, slots = tiling.tokens_of(tile.row), block.partial_sums(tile), tiling.piece_slots
    turns, width = tiling.pieces * (sums + 1), LINE // tiling.result_bytes

    def each_strip(turn: jax.Array, chunk: Any, copy: Callable[[Ref, tuple[Any, ...]], None]) -> None:
        @pl.loop(0, tiling.strips_in_piece)
        def _(number: jax.Array) -> None:
            multiplier, within = split(number, FEATURES // width)
            strip = block.shared["pieces"].strip(split(turn, slots)[1] * MULTIPLIERS + multiplier, within)
            tokens = pl.ds(first + split(turn, sums + 1)[0] * PIECE, PIECE)
            copy(strip, (chunk, tokens, pl.ds(block.first_feature(tile) + number * width, width)))

    def offer(turn: jax.Array) -> None:
        offered, source = block.barriers.offered.at[split(turn, slots)[1]], split(turn, sums + 1)[1]
        pl.when(source == sums)(lambda: each_strip(turn, 0, lambda *_: plgpu.barrier_arrive(offered)))

        @pl.when(not tiling.gathers and source < sums)
        def fetch() -> None:
            chunk = block.chunk(block.host, outer, tiling.ranks - 1, source)
            each_strip(turn, chunk, lambda to, at: plgpu.copy_gmem_to_smem(arrays["partials"].at[at], to, offered))

    def keep(turn: jax.Array, chunk: Any) -> None:
        each_strip(turn, chunk, lambda strip, at: plgpu.copy_smem_to_gmem(strip, arrays["result"].at[at]))

    def send(turn: jax.Array, to: Destination) -> None:
        # The owner adds them in this order: from the rank after it, round to the one before.
        chunk = block.chunk(to.host, outer, tiling.ranks - 1, tiling.ranks - 1 - tile.distance)
        each_strip(turn, chunk, lambda strip, at: peers.send(strip, to, arrays["partials"], at))

    def store(turn: jax.Array) -> None:
        if tiling.gathers:
            keep(turn, block.owners_chunk(tile))
        else:
            pl.when(tile.distance == 0)(lambda: keep(turn, block.chunk(block.host, outer)))
            pl.when(tile.distance > 0)(lambda: peers.reach(block.host, tile.distance, partial(send, turn)))

    pl.loop(0, slots)(offer)

    @pl.loop(0, turns)
    def _(turn: jax.Array) -> None:
        plgpu.barrier_wait(block.barriers.returned.at[split(turn, slots)[1]])
        pl.when(split(turn, sums + 1)[1] == sums)(partial(store, turn))

        @pl.when(turn + slots < turns)
        def reuse() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            offer(turn + slots)


def courier(block: Block) -> None:
    tiling, take = block.tiling, partial(block.counters.take, block.cell(NEXT_BUNDLE))
    in_chunk = tiling.tile_rows * tiling.bundles_in_row
    count = in_chunk * (tiling.ranks - 1 + block.product.returns_gathered)  # The copy for this rank comes last.

    def advance(number: jax.Array) -> jax.Array:
        # The rank one place back needs our tokens first, because we are one place on from it.
        index, within = split(number, in_chunk)
        _carry_bundle(block, tiling.ranks - 1 - index, *split(within, tiling.bundles_in_row))
        return take()

    number = lax.while_loop(lambda number: number < count, advance, take())

    @pl.when(not tiling.gathers and number == count)
    def await_cargo() -> None:  # No tile does, so one courier must.
        each_row = pl.loop(tiling.tile_rows, tiling.ranks * tiling.tile_rows)
        each_row(lambda index: block.expect_bundles(*split(index, tiling.tile_rows)))


def _carry_bundle(block: Block, distance: jax.Array, row: jax.Array, bundle: jax.Array) -> None:
    tiling, cargo = block.tiling, block.arrays["tokens" if block.tiling.gathers else "cargo"]
    outer, back = tiling.tokens_of(row)[0], block.rank_after(0, tiling.ranks - distance)
    first = bundle * PARCELS_IN_BUNDLE
    end = jnp.minimum(first + PARCELS_IN_BUNDLE, tiling.parcels_in_row)

    def carry(parcel: jax.Array) -> None:
        (token, byte), slot = tiling.parcel_at(row, parcel), block.bag.at[split(parcel, BAG_SLOTS)[1]]
        index = pl.ds(token, slot.shape[0]), pl.ds(split(byte, cargo.dtype.itemsize)[0], slot.shape[1])
        plgpu.wait_smem_to_gmem(BAG_SLOTS - 1, wait_read_only=True)
        source, inside = cargo.at[block.chunk(block.host, outer), *index], plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        plgpu.copy_gmem_to_smem(source, slot, block.barriers.bagged, oob_mode=inside)
        plgpu.barrier_wait(block.barriers.bagged)

        def send(to: Destination) -> None:
            chunk = block.chunk(to.host, outer, tiling.ranks, block.rank_after(to.rank, back))
            block.peers.send(slot, to, block.arrays["gathered"], (chunk, *index))

        block.peers.reach(block.host, distance, send)

    sent = math.prod(tiling.parcel) * tiling.parcels_in_row // tiling.bundles_in_row  # On average.
    block.deliver(distance, block.cells.bundles(back, row), sent, lambda: pl.loop(first, end)(carry))
    plgpu.wait_smem_to_gmem(0)
