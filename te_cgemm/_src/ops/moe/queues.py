"""Where each token is at each moment of the exchange. Only small arrays of integers are computed here.

A token's use of one expert is a *visit*. Each device has a queue of visits for each device of the EP group, sorted by
expert. An all-to-all has a fixed shape, so it carries a *window* of every queue:

| Order   | Shape           | Holds                                                                   |
|---------|-----------------|-------------------------------------------------------------------------|
| visits  | [tokens, k]     | This device's tokens                                                    |
| slots   | [peers * rows]  | Each peer's window, and then padding. The all-to-all has this order     |
| grouped | [peers * rows]  | What has arrived, by expert, and then all padding. The GEMMs have this  |

All devices of the group know all counts, so no index is ever sent.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.kernels.common.bounds import segment_of
from te_cgemm._src.ops.moe.routing import one_hot, picked


class Window(NamedTuple):
    """For each row of one order, its row in another. Padding points at any row, and no result depends on it."""

    visit_of_slot: jax.Array
    slot_of_visit: jax.Array
    holds_visit: jax.Array
    slot_of_grouped: jax.Array
    grouped_of_slot: jax.Array
    bounds: jax.Array


class Queues(NamedTuple):
    kept: jax.Array  # [sender, receiver, the receiver's expert]: how many visits are made.
    rank: jax.Array
    receiver: jax.Array  # Of each visit.
    place: jax.Array  # Of each visit in its queue, or -1 if it is not made.
    in_order: jax.Array  # The visits, queue after queue.

    @staticmethod
    def of(chosen: jax.Array, is_real: jax.Array, experts: int, capacity: int | None, collectives: Collectives) -> Any:
        """With [sender, expert], the visits that were asked for. Over `capacity`, a device's last experts lose some."""
        peers, rank = collectives.group.size, collectives.rank()
        visited = (one_hot(chosen, experts).any(1) & is_real[:, None]).astype(jnp.int32)
        turn = picked(jnp.cumsum(visited, 0, dtype=jnp.int32), chosen) - 1
        asked = collectives.all_gather(visited.sum(0, dtype=jnp.int32)[None], 0)
        kept = asked.reshape(peers, peers, -1)
        if capacity is not None:
            arriving = kept.transpose(1, 2, 0)
            earlier = _starts(arriving.reshape(peers, -1)).reshape(arriving.shape)
            kept = jnp.clip(capacity - earlier, 0, arriving).transpose(2, 0, 1)
        own = kept[rank]
        is_made = is_real[:, None] & (turn < own.ravel()[chosen])
        position = jnp.where(is_made, _starts(own.ravel())[chosen] + turn, chosen.size).ravel()
        visits = jnp.arange(chosen.size, dtype=jnp.int32)
        in_order = jnp.zeros_like(position).at[position].set(visits, mode="drop")
        place = jnp.where(is_made, _starts(own).ravel()[chosen] + turn, -1)
        return Queues(kept, rank, chosen // own.shape[1], place, in_order), asked

    @property
    def lengths(self) -> jax.Array:
        """[sender, receiver]."""
        return self.kept.sum(2, dtype=jnp.int32)

    def in_pieces(self, pieces: int, rows: int, unit: int) -> list[Window]:
        """The pieces are about equal, so that each transfer has a GEMM to hide behind. A receiver gets the same
        multiple of `unit` from all peers, so that a full piece is whole tiles."""
        step = jnp.minimum(-(-self.lengths.max(0) // (pieces * unit)) * unit, rows)
        stacked = jax.vmap(lambda i: self.window(i * step, step, rows))(jnp.arange(pieces, dtype=jnp.int32))
        return [Window._make(each[i] for each in stacked) for i in range(pieces)]

    def window(self, first: jax.Array, length: jax.Array, rows: int) -> Window:
        """`length` visits of each queue from its place `first` on. Both are by receiver, and `length <= rows`."""
        peers, slots = len(self.kept), jnp.arange(len(self.kept) * rows, dtype=jnp.int32)
        sent_from = _starts(self.lengths[self.rank]) + first
        row = self.place - first[self.receiver]
        holds_visit = (row >= 0) & (row < length[self.receiver])

        arriving, skipped = self.kept[:, self.rank], first[self.rank]
        starts, ends = (
            jnp.clip(edge - skipped, 0, length[self.rank]) for edge in (_starts(arriving), _starts(arriving) + arriving)
        )
        sizes = ends - starts  # [sender, expert], like the two arrays of starts below.
        in_slots = starts + rows * jnp.arange(peers, dtype=jnp.int32)[:, None]
        in_grouped = _starts(sizes.T.ravel()).reshape(-1, peers).T
        return Window(
            self.in_order.at[sent_from[slots // rows] + slots % rows].get(mode="clip"),
            jnp.where(holds_visit, self.receiver * rows + row, 0),
            holds_visit,
            _moved(slots, in_grouped.T.ravel(), in_slots.T.ravel()),
            _moved(slots, in_slots.ravel(), in_grouped.ravel()),
            jnp.append(in_grouped[0], sizes.sum(dtype=jnp.int32)),
        )


def _starts(sizes: jax.Array) -> jax.Array:
    return jnp.cumsum(sizes, -1, dtype=jnp.int32) - sizes


def _moved(places: jax.Array, starts: jax.Array, new_starts: jax.Array) -> jax.Array:
    """Where each place ends up when the segments that begin at `starts` are moved."""
    return jnp.minimum(places + (new_starts - starts)[segment_of(starts, places)], len(places) - 1)
