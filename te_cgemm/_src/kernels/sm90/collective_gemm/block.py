"""What the warps of one thread block share: its arrays, buffers, barriers and counters, and the list of its tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from te_cgemm._src.kernels.common.indexing import IntLike, Ref, div_mod
from te_cgemm._src.kernels.sm90.collective_gemm.peers import LINK_COUNTERS, Destination, Peers
from te_cgemm._src.kernels.sm90.collective_gemm.problem import Problem
from te_cgemm._src.kernels.sm90.collective_gemm.target import Counters, SmemViews
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import BLOCK_FEATURES, Tile, Tiling

# Indices among a rank's counters. The first two hand out work.
NEXT_TILE = LINK_COUNTERS
NEXT_MESSAGE = NEXT_TILE + 1
_FIRST_TABLE = NEXT_MESSAGE + 1

NextTile = Callable[[], jax.Array]  # Waits for the number of the cluster's next tile.
TileBody = Callable[[Tile, jax.Array, NextTile], jax.Array]


class Barriers(NamedTuple):
    full_barrier: Ref  # A stage holds operands.
    empty_barrier: Ref  # Every consumer of the cluster is done with that stage.
    slot_ready_barrier: Ref  # An epilogue slot is free, or holds a peer's partial sum.
    slot_done_barrier: Ref  # The consumers have written or read that slot.
    packet_barrier: Ref  # A packet is in the send buffer.


@dataclass(frozen=True)
class CounterLayout:
    """The index of each of a rank's counters. They lie in four tables, one after another."""

    tiling: Tiling
    clusters: int

    def first_tile(self, cluster: IntLike) -> IntLike:
        """Return the counter that holds one more than the number of the cluster's first tile."""
        return _FIRST_TABLE + cluster

    def tile_after(self, number: IntLike) -> IntLike:
        """Return the counter that holds one more than the number of the tile that the same cluster takes next."""
        return self.first_tile(self.clusters) + number

    def messages(self, distance: IntLike, row: IntLike) -> IntLike:
        """Return the counter of the messages for a row of tiles that have come from the rank `distance` places on."""
        return self.tile_after(self.tiling.count) + distance * self.tiling.tile_rows + row

    def partial_sums(self, tile: Tile, block: IntLike) -> IntLike:
        """Return the counter of the peers whose partial sums have come, for one block's part of a tile."""
        position = tile.row * self.tiling.tile_columns + tile.column
        return self.messages(self.tiling.ranks, 0) + position * self.tiling.tiles.blocks + block

    @property
    def count(self) -> int:
        return int(self.messages(self.tiling.ranks, 0)) + self.tiling.tiles_in_chunk * self.tiling.tiles.blocks


@dataclass(frozen=True)
class BlockContext:
    """One thread block's view of the kernel.

    Arrays of tokens are [chunk, rows, features]. Their chunks are ordered by virtual rank, then outer index, then rank.
    """

    problem: Problem
    peers: Peers
    tiling: Tiling
    layout: CounterLayout
    virtual_rank: jax.Array  # Which of the launch's ranks this block works for. It is 0 unless the peers are virtual.
    cluster: jax.Array
    counters: Counters
    gmem: dict[str, Ref]
    smem: dict[str, SmemViews]
    barriers: Barriers
    send_buffer: Ref | None  # None if the kernel gathers nothing.

    def counter(self, index: IntLike, virtual_rank: IntLike | None = None) -> IntLike:
        """Return where a rank's counter lies among those of the whole launch. The default is this block's rank."""
        if virtual_rank is None:
            virtual_rank = self.virtual_rank
        return virtual_rank * self.layout.count + index

    def chunk(self, virtual_rank: IntLike, outer: IntLike, count: int = 1, index: IntLike = 0) -> IntLike:
        """Return a chunk's place in an array that has `count` chunks for each outer index."""
        return (virtual_rank * self.tiling.outer + outer) * count + index

    def rank_after(self, rank: IntLike, distance: IntLike) -> jax.Array:
        return div_mod(rank + distance, self.tiling.ranks)[1]

    def owners_chunk(self, tile: Tile) -> IntLike:
        """Return where a tile's tokens lie in an array that has the tokens of all ranks."""
        owner = self.rank_after(self.peers.rank(self.virtual_rank), tile.distance)
        outer, _ = self.tiling.tokens_of(tile.row)
        return self.chunk(self.virtual_rank, outer, self.tiling.ranks, owner)

    def first_feature(self, tile: Tile) -> jax.Array:
        return tile.column * self.tiling.tile_features + lax.axis_index("block") * BLOCK_FEATURES

    def partial_sum_count(self, tile: Tile) -> IntLike:
        """Return how many of the peers' partial sums are added to a tile."""
        if self.tiling.gathers:
            return 0
        return jnp.where(tile.distance == 0, self.tiling.ranks - 1, 0)

    def for_each_tile(self, body: TileBody, claims: bool = False) -> jax.Array:
        """Call `body(tile, steps_done, next_tile)` for each of the cluster's tiles, and return their total of k steps.

        `steps_done` counts the k steps of all earlier tiles, and `body` must return `next_tile()`. Only the producer
        `claims`: that of the cluster's first block takes each tile, and publishes its number for all other warps.
        """

        def tile_listed_at(index: IntLike) -> jax.Array:
            def claim() -> None:
                entry = self.counter(index)
                number = self.counters.fetch_increment(self.counter(NEXT_TILE))
                self.counters.publish(entry, number + 1)  # Zero means that nothing is published yet.

            if claims:
                pl.when(lax.axis_index("block") == 0)(claim)
            return self.counters.wait(self.counter(index), 1, for_data=False) - 1

        def advance(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            number, steps_done = state
            next_tile = partial(tile_listed_at, self.layout.tile_after(number))
            next_number = body(self.tiling.tile(number, self.layout.clusters), steps_done, next_tile)
            return next_number, steps_done + self.tiling.k_steps

        first_number = tile_listed_at(self.layout.first_tile(self.cluster))
        _, steps = lax.while_loop(lambda state: state[0] < self.tiling.count, advance, (first_number, jnp.int32(0)))
        return steps

    def send_and_signal(self, distance: jax.Array, index: IntLike, sent_bytes: int, send: Callable[[], None]) -> None:
        """Call `send`, and then increment a counter of the rank `distance` places on, unless that is this rank."""
        is_peer = distance > 0

        def signal_peer(to: Destination) -> None:
            self.peers.signal(self.counters, to, self.counter(index, to.virtual_rank), sent_bytes)

        def signal() -> None:
            pl.when(is_peer)(lambda: self.peers.with_peer(self.virtual_rank, distance, signal_peer))

        self.peers.send_and_signal(self.counters, self.virtual_rank, send, signal)

    def wait_for_messages(self, distance: jax.Array, row: jax.Array) -> None:
        """Wait until the tokens of a row of tiles have come from the rank `distance` places on."""
        self.peers.wait(self.counters, self.counter(self.layout.messages(distance, row)), self.tiling.messages_in_row)
