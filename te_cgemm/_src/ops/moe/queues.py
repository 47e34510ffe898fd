"""Where each token is during dispatch and combine. Only small arrays of integers are computed here.

A token's use of one expert is an *assignment*. Each device has a queue of assignments for each device of the EP group,
sorted by expert. An all-to-all has a fixed shape, so it carries a *window* of every queue. Rows have three orders:

| Order       | Shape          | Holds                                                                        |
|-------------|----------------|------------------------------------------------------------------------------|
| assignments | [tokens, k]    | This device's tokens                                                         |
| slots       | [peers * rows] | Each peer's window, and then padding. The all-to-all has this order          |
| grouped     | [peers * rows] | The received rows by expert, and then all padding. The GEMMs have this order |

All devices of the group know all counts, and so work out these orders by themselves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.kernels.common.bounds import segment_of
from te_cgemm._src.ops.moe.routing import one_hot, take_chosen


class Window(NamedTuple):
    """The indices that take rows from one order to another. Padding points at any row, and no result depends on it."""

    assignment_of_slot: jax.Array
    slot_of_assignment: jax.Array
    holds_assignment: jax.Array  # [tokens, k]: whether the assignment is in this window.
    slot_of_grouped: jax.Array
    grouped_of_slot: jax.Array
    bounds: jax.Array  # The first row of each local expert in grouped order, and then the end of the last.


class Queues(NamedTuple):
    """This device's queues of assignments, and the lengths of every device's."""

    counts: jax.Array  # [sender, receiver, the receiver's expert]: the assignments that are not dropped.
    rank: jax.Array
    receiver: jax.Array  # [tokens, k]: the device to which each assignment goes.
    position: jax.Array  # [tokens, k]: each assignment's position in its queue, or -1 if it is dropped or padding.
    sorted_assignments: jax.Array  # The flat indices of the assignments, queue after queue.

    @staticmethod
    def of(
        chosen: jax.Array, experts: int, capacity: int | None, collectives: Collectives
    ) -> tuple["Queues", jax.Array]:
        """Return the queues, and their counts before any assignments are dropped.

        Args:
            chosen: [tokens, k], each token's experts. A negative number is none, and one may come twice.
            experts: The number of experts on all devices together.
            capacity: The most assignments that a device receives. Beyond it, the device's last experts lose some.
            collectives: Those of the EP group.
        """
        peers = collectives.group.size
        rank = collectives.rank()
        uses = one_hot(chosen, experts).sum(1, dtype=jnp.int32)  # [tokens, experts]
        repeats = jnp.tril(chosen[:, :, None] == chosen[:, None], -1).sum(-1, dtype=jnp.int32)
        index_in_expert = take_chosen(jnp.cumsum(uses, 0, dtype=jnp.int32) - uses, chosen) + repeats
        requested = collectives.all_gather(uses.sum(0, dtype=jnp.int32)[None], 0).reshape(peers, peers, -1)
        counts = requested
        if capacity is not None:
            counts = _within_capacity(counts, capacity)

        sent_counts = counts[rank]  # [receiver, expert]
        is_kept = (chosen >= 0) & (index_in_expert < sent_counts.ravel()[chosen])
        # An assignment that is not kept gets an index past the end, which the scatter drops.
        sorted_index = jnp.where(
            is_kept, exclusive_sum(sent_counts.ravel())[chosen] + index_in_expert, chosen.size
        ).ravel()
        assignments = jnp.arange(chosen.size, dtype=jnp.int32)
        sorted_assignments = jnp.zeros_like(sorted_index).at[sorted_index].set(assignments, mode="drop")
        position = jnp.where(is_kept, exclusive_sum(sent_counts).ravel()[chosen] + index_in_expert, -1)
        receiver = jnp.maximum(chosen, 0) // sent_counts.shape[1]
        return Queues(counts, rank, receiver, position, sorted_assignments), requested

    @property
    def peers(self) -> int:
        return len(self.counts)

    @property
    def lengths(self) -> jax.Array:
        """The length of every queue, as [sender, receiver]."""
        return self.counts.sum(2, dtype=jnp.int32)

    def in_pieces(self, pieces: int, rows: int, unit: int) -> list[Window]:
        """Cut the queues into `pieces` windows, each of at most `rows` for a peer.

        The pieces are about equal, so that each transfer has a GEMM to hide behind. A receiver gets the same multiple
        of `unit` from all peers, so that a full piece is whole tiles.
        """
        longest = self.lengths.max(0)  # By receiver.
        units_in_a_piece = -(-longest // (pieces * unit))  # Rounded up.
        length = jnp.minimum(units_in_a_piece * unit, rows)
        stacked = jax.vmap(lambda piece: self.window(piece * length, length, rows))(jnp.arange(pieces, dtype=jnp.int32))
        return [Window._make(field[piece] for field in stacked) for piece in range(pieces)]

    def window(self, first: jax.Array, length: jax.Array, rows: int) -> Window:
        """Return the window that holds `length` assignments of each queue, from its position `first` on.

        `first` and `length` have an entry for each receiver, and `length <= rows`.
        """
        slots = jnp.arange(self.peers * rows, dtype=jnp.int32)

        # What this device sends.
        first_sorted_index = exclusive_sum(self.lengths[self.rank]) + first
        row = self.position - first[self.receiver]
        holds_assignment = (row >= 0) & (row < length[self.receiver])

        # What it receives: one segment of rows for each [sender, expert].
        received_counts = self.counts[:, self.rank]
        skipped = first[self.rank]
        starts_in_queue = exclusive_sum(received_counts)
        ends_in_queue = exclusive_sum(received_counts) + received_counts
        starts = jnp.clip(starts_in_queue - skipped, 0, length[self.rank])
        ends = jnp.clip(ends_in_queue - skipped, 0, length[self.rank])
        sizes = ends - starts
        slot_starts = starts + rows * jnp.arange(self.peers, dtype=jnp.int32)[:, None]
        grouped_starts = exclusive_sum(sizes.T.ravel()).reshape(-1, self.peers).T

        sorted_index_of_slot = first_sorted_index[slots // rows] + slots % rows
        return Window(
            assignment_of_slot=self.sorted_assignments.at[sorted_index_of_slot].get(mode="clip"),
            slot_of_assignment=jnp.where(holds_assignment, self.receiver * rows + row, 0),
            holds_assignment=holds_assignment,
            slot_of_grouped=_moved(slots, grouped_starts.T.ravel(), slot_starts.T.ravel()),
            grouped_of_slot=_moved(slots, slot_starts.ravel(), grouped_starts.ravel()),
            bounds=jnp.append(grouped_starts[0], sizes.sum(dtype=jnp.int32)),
        )


def _within_capacity(counts: jax.Array, capacity: int) -> jax.Array:
    """Lower the counts so that no receiver gets more than `capacity`. It fills up by expert, and then by sender."""
    by_receiver = counts.transpose(1, 2, 0)
    taken_before = exclusive_sum(by_receiver.reshape(len(counts), -1)).reshape(by_receiver.shape)
    return jnp.clip(capacity - taken_before, 0, by_receiver).transpose(2, 0, 1)


def exclusive_sum(sizes: jax.Array) -> jax.Array:
    """Return the exclusive prefix sum along the last dim."""
    return jnp.cumsum(sizes, -1, dtype=jnp.int32) - sizes


def _moved(indices: jax.Array, starts: jax.Array, new_starts: jax.Array) -> jax.Array:
    """Return where each index ends up when the segments that begin at `starts` are moved to `new_starts`."""
    shifts = new_starts - starts
    return jnp.minimum(indices + shifts[segment_of(starts, indices)], len(indices) - 1)
