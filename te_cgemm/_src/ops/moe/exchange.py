"""Which of a device's assignments go in the pieces, and which are left for the overflow rounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.ops.moe.plan import BufferRows, ExpertPlan
from te_cgemm._src.ops.moe.queues import Queues
from te_cgemm._src.ops.moe.routing import one_hot, take_chosen


class Exchange(NamedTuple):
    queues: Queues
    leftovers: Queues | None  # None if the overflow rounds just go on where the pieces end.
    is_kept: jax.Array  # [tokens, k]: whether the assignment is computed at all.
    received: jax.Array  # The assignments that are routed to this device, with any that a capacity drops.

    @staticmethod
    def of(plan: ExpertPlan, buffers: BufferRows, collectives: Collectives, chosen: jax.Array) -> "Exchange":
        """`chosen` is [tokens, k], with each assignment's expert, or a negative number for none."""
        rank = collectives.rank()
        if not 0 < buffers.destination_rows < len(chosen):
            queues, requested = Queues.of(chosen, plan.experts, plan.capacity, collectives)
            return Exchange(queues, None, queues.position >= 0, requested[:, rank].sum(dtype=jnp.int32))
        # A destination's rows may run out before its queues do.
        destination = chosen // (plan.local_experts * plan.span)
        goes_there = one_hot(destination, plan.group.size // plan.span).any(1)
        is_late = take_chosen(jnp.cumsum(goes_there, 0, dtype=jnp.int32), destination) > buffers.destination_rows
        queues, _ = Queues.of(jnp.where(is_late, -1, chosen), plan.experts, None, collectives)
        in_pieces = buffers.pieces * buffers.piece_rows
        is_left = is_late | (queues.position >= in_pieces)
        leftovers, _ = Queues.of(jnp.where(is_left, chosen, -1), plan.experts, None, collectives)
        received = (jnp.minimum(queues.lengths, in_pieces) + leftovers.lengths)[:, rank].sum(dtype=jnp.int32)
        return Exchange(queues, leftovers, chosen >= 0, received)
