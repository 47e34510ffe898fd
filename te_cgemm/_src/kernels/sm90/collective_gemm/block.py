"""What the warps of one block share: its arrays, buffers, barriers and counters, and the list of its tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from te_cgemm._src.kernels.common.indexing import Ref, split
from te_cgemm._src.kernels.sm90.collective_gemm.chip import Buffers, Counters
from te_cgemm._src.kernels.sm90.collective_gemm.peers import LINK_CELLS, Destination, Peers
from te_cgemm._src.kernels.sm90.collective_gemm.problem import Problem
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import FEATURES, MULTIPLIERS, Tile, Tiling

NEXT_TILE, NEXT_BUNDLE, _FIRST_TABLE = range(LINK_CELLS, LINK_CELLS + 3)
Following = Callable[[], jax.Array]


class Barriers(NamedTuple):
    filled: Any  # A stage holds operands.
    emptied: Any  # Every multiplier of the cluster is done with it.
    offered: Any  # A piece's slot is free, or holds a peer's partial sum.
    returned: Any  # The multipliers have written or read it.
    bagged: Any  # A parcel of tokens is ready to leave.


@dataclass(frozen=True)
class Cells:
    """Where each of a rank's counters lies."""

    tiling: Tiling
    clusters: int

    def first_tile(self, cluster: Any) -> Any:
        return _FIRST_TABLE + cluster

    def tile_after(self, number: Any) -> Any:
        return self.first_tile(self.clusters) + number

    def bundles(self, distance: Any, row: Any) -> Any:
        """Counts those that have come from the rank `distance` places on."""
        return self.tile_after(self.tiling.count) + distance * self.tiling.tile_rows + row

    def partials(self, tile: Tile, block: Any) -> Any:
        position = tile.row * self.tiling.tile_columns + tile.column
        return self.bundles(self.tiling.ranks, 0) + position * self.tiling.tiles.blocks + block

    @property
    def count(self) -> int:
        return self.bundles(self.tiling.ranks, 0) + self.tiling.tiles_in_chunk * self.tiling.tiles.blocks


@dataclass(frozen=True)
class Block:
    """Arrays of tokens are [chunk, rows, features]. Their chunks are in the order host, outer, rank."""

    product: Problem
    peers: Peers
    tiling: Tiling
    cells: Cells
    host: Any
    cluster: Any
    counters: Counters
    arrays: dict[str, Ref]
    shared: dict[str, Buffers]
    barriers: Barriers
    bag: Ref = None  # The courier's slots, if there is one.

    def cell(self, cell: Any, host: Any = None) -> Any:
        return (self.host if host is None else host) * self.cells.count + cell

    def chunk(self, host: Any, outer: Any, count: int = 1, index: Any = 0) -> Any:
        return (host * self.tiling.outer + outer) * count + index

    def rank_after(self, rank: Any, distance: Any) -> jax.Array:
        return split(rank + distance, self.tiling.ranks)[1]

    def owners_chunk(self, tile: Tile) -> Any:
        """Where a tile's tokens lie in an array that has those of all ranks."""
        owner = self.rank_after(self.peers.rank(self.host), tile.distance)
        return self.chunk(self.host, self.tiling.tokens_of(tile.row)[0], self.tiling.ranks, owner)

    def first_feature(self, tile: Tile) -> jax.Array:
        return tile.column * self.tiling.tile_features + lax.axis_index("block") * (MULTIPLIERS * FEATURES)

    def partial_sums(self, tile: Tile) -> Any:
        """How many to add to a tile. Each piece takes a turn in a slot for each of them, and one more to leave."""
        return 0 if self.tiling.gathers else jnp.where(tile.distance == 0, self.tiling.ranks - 1, 0)

    def each_tile(self, visit: Callable[[Tile, jax.Array, Following], jax.Array], claims: bool = False) -> jax.Array:
        """Follow the cluster's tiles, which the first block's loader `claims` and lists for the other warps.

        `visit(tile, steps, following)` is given the steps of all earlier tiles, and returns `following()`.
        """

        def listed_at(cell: Any) -> jax.Array:
            @pl.when(claims and lax.axis_index("block") == 0)
            def claim() -> None:
                self.counters.post(self.cell(cell), self.counters.take(self.cell(NEXT_TILE)) + 1)

            return self.counters.wait(self.cell(cell), 1, for_data=False) - 1

        def advance(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            number, steps = state
            following = partial(listed_at, self.cells.tile_after(number))
            return visit(self.tiling.tile(number, self.cells.clusters), steps, following), steps + self.tiling.steps

        start = listed_at(self.cells.first_tile(self.cluster)), jnp.int32(0)
        return lax.while_loop(lambda state: state[0] < self.tiling.count, advance, start)[1]

    def deliver(self, distance: jax.Array, cell: Any, sent_bytes: int, send: Callable[[], None]) -> None:
        """Call `send`, and raise this counter of the rank `distance` places on, unless that is this rank."""

        def announce(to: Destination) -> None:
            self.peers.announce(self.counters, to, self.cell(cell, to.host), sent_bytes)

        signal = partial(pl.when(distance > 0), lambda: self.peers.reach(self.host, distance, announce))
        self.peers.deliver(self.counters, self.host, send, signal)

    def expect_bundles(self, distance: jax.Array, row: jax.Array) -> None:
        self.peers.expect(self.counters, self.cell(self.cells.bundles(distance, row)), self.tiling.bundles_in_row)
