"""How one rank's product is cut into tiles, what that takes of shared memory, and in which order the tiles run.

A tile is up to 256 tokens by 128 features for each block, and a pair of blocks shares the tokens. The tensor cores
compute its transpose, because every operand in shared memory is then exactly one swizzled line wide. Only for that
shape can the copy engine fill in and clip the edges of arrays that tiles do not divide.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.core.annotations import CostAnnotation
from te_cgemm._src.hardware.specs import H100
from te_cgemm._src.kernels.common.indexing import LINE, split

SMS = H100.sms  # The most that a Hopper has. Where fewer are free, the last blocks find no work left.
MULTIPLIERS = 2  # Warpgroups.
FEATURES = 64  # Of a tile, for each multiplier.
PIECE = 32  # Tokens that leave the accumulator at a time.
BAG_SLOTS = 2
PARCELS_IN_BUNDLE = 8  # Sent under one signal.
_PARCEL_BYTES = 8 << 10
_MOST_TOKENS = 256
_SHARED_BYTES = 226 << 10  # Barriers take some of the last KiB.
_TILES_IN_A_BAND = 8  # Blocks that run together then read about as many tokens as features.


@dataclass(frozen=True)
class Tiles:
    """What `bench` tunes."""

    tokens: int = _MOST_TOKENS  # At most. A chunk is cut into tiles of equal length.
    stages: int = 3  # Operand buffers. What they leave of shared memory holds results on their way out.
    blocks: int = 2  # In a cluster.

    def __post_init__(self) -> None:
        allowed = {"tokens": range(PIECE, _MOST_TOKENS + 1, PIECE), "stages": range(2, 9), "blocks": (1, 2)}
        for name, values in allowed.items():
            if type(value := getattr(self, name)) is not int or value not in values:
                raise ValueError(f"{name} is {value!r}, and must be one of {', '.join(map(str, values))}")
        widest_piece, widest_bag = PIECE * MULTIPLIERS * FEATURES * 4, BAG_SLOTS * _PARCEL_BYTES
        if self.operand_bytes(self.tokens) + widest_piece + widest_bag > _SHARED_BYTES:
            raise ValueError(f"{self.stages} stages of {self.tokens} tokens do not fit in shared memory")

    def operand_bytes(self, tokens: int) -> int:
        return self.stages * (tokens + MULTIPLIERS * FEATURES) * LINE


class Tile(NamedTuple):
    distance: jax.Array  # Its tokens belong to the rank this many places on.
    row: jax.Array  # Which tile of that rank's tokens.
    column: jax.Array  # Which tile of the features.


@dataclass(frozen=True)
class Tiling:
    """A chunk, one rank's tokens, is [outer, rows]. It is multiplied by weights of `depth` x `width`."""

    tiles: Tiles
    gathers: bool
    ranks: int
    outer: int
    rows: int
    depth: int
    width: int
    operand_bytes: int
    result_bytes: int
    cargo_bytes: int  # Of each token that is gathered, which in a scatter may be none.

    @property
    def tile_tokens(self) -> int:
        return PIECE * math.ceil(self.rows / self._tiles_in_rows / PIECE)

    @property
    def tile_features(self) -> int:
        return self.tiles.blocks * MULTIPLIERS * FEATURES

    @property
    def tile_rows(self) -> int:
        return self.outer * self._tiles_in_rows

    @property
    def tile_columns(self) -> int:
        return math.ceil(self.width / self.tile_features)

    @property
    def tiles_in_chunk(self) -> int:
        return self.tile_rows * self.tile_columns

    @property
    def count(self) -> int:
        return self.ranks * self.tiles_in_chunk

    @property
    def steps(self) -> int:
        return math.ceil(self.depth * self.operand_bytes / LINE)

    @property
    def pieces(self) -> int:
        return self.tile_tokens // PIECE

    @property
    def piece_bytes(self) -> int:
        return PIECE * MULTIPLIERS * FEATURES * self.result_bytes

    @property
    def strips_in_piece(self) -> int:
        return self.piece_bytes // (PIECE * LINE)

    @property
    def piece_slots(self) -> int:
        bag = BAG_SLOTS * _PARCEL_BYTES * bool(self.cargo_bytes)
        return min(self.pieces, (_SHARED_BYTES - self.tiles.operand_bytes(self.tile_tokens) - bag) // self.piece_bytes)

    @property
    def parcel(self) -> tuple[int, int]:
        """Its tokens and the bytes of each. It is one run of memory, which Pallas needs in whole lines."""
        unit = LINE // math.gcd(LINE, self.cargo_bytes)
        if tokens := min(self.rows, self.tile_tokens, _PARCEL_BYTES // self.cargo_bytes) // unit * unit:
            return tokens, self.cargo_bytes
        parts = max(2, math.ceil(self.cargo_bytes / _PARCEL_BYTES))
        return 1, LINE * math.ceil(self.cargo_bytes / parts / LINE)

    @property
    def parcels_in_row(self) -> int:
        return math.ceil(min(self.rows, self.tile_tokens) / self.parcel[0]) * self._parcels_in_token

    @property
    def bundles_in_row(self) -> int:
        return math.ceil(self.parcels_in_row / PARCELS_IN_BUNDLE)

    @property
    def _parcels_in_token(self) -> int:
        return math.ceil(self.cargo_bytes / self.parcel[1])

    @property
    def _tiles_in_rows(self) -> int:
        return math.ceil(self.rows / self.tiles.tokens)

    def mark(self, axes: tuple[int, ...]) -> CostAnnotation:
        clusters = SMS // self.tiles.blocks
        wave = clusters * 2 * self.tile_tokens * self.tile_features * self.steps * LINE // self.operand_bytes
        sent = (
            (self.ranks - 1)
            * self.outer
            * self.rows
            * (self.cargo_bytes + (not self.gathers) * self.width * self.result_bytes)
        )
        needed = 2 * self.ranks * self.outer * self.rows * self.depth * self.width
        return CostAnnotation(needed, math.ceil(self.count / clusters) * wave, wave, 8 * self.operand_bytes, sent, axes)

    def tokens_of(self, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The outer index and the first token of a row of tiles."""
        outer, within = split(row, self._tiles_in_rows)
        return outer, within * self.tile_tokens

    def parcel_at(self, row: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its first token and byte. Nothing clips a run, so one that would cross an edge moves back and overlaps."""
        (tokens, size), (group, part) = self.parcel, split(number, self._parcels_in_token)
        token = jnp.minimum(self.tokens_of(row)[1] + group * tokens, self.rows - tokens)
        return token, jnp.minimum(part * size, self.cargo_bytes - size)

    def tile(self, number: jax.Array, at_once: int) -> Tile:
        """The order in which tiles are handed to the `at_once` clusters that run together."""
        if self.gathers:  # Our own tokens first, and then each peer's as they arrive.
            distance, position = split(number, self.tiles_in_chunk)
            return Tile(distance, *self._banded(position, _TILES_IN_A_BAND))
        # A position is done for each peer in turn, which spreads the sending and the summing over the whole kernel.
        # Our own tile, which adds up the peers', follows a wave later. So no tile waits for one with a higher number.
        peers, lag = self.ranks - 1, min(at_once, self.tiles_in_chunk)
        head, tail = lag * peers, self.count - lag
        first, rest = split(number, peers), split(jnp.maximum(number - head, 0), self.ranks)
        turn = jnp.where(number < head, first[1], jnp.where(number < tail, rest[1], peers))
        position = jnp.where(number < head, first[0], rest[0] + lag * (turn < peers).astype(jnp.int32))
        position = jnp.where(number < tail, position, number - peers * self.tiles_in_chunk)
        distance = split(turn + 1, self.ranks)[1]
        return Tile(distance, *self._banded(position, max(1, _TILES_IN_A_BAND // self.ranks)))

    def _banded(self, position: jax.Array, band: int) -> tuple[jax.Array, jax.Array]:
        index, within = split(position, band * self.tile_columns)
        column, row = split(within, jnp.minimum(band, self.tile_rows - index * band))
        return index * band + row, column
