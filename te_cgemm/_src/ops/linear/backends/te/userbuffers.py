"""The limits of Userbuffers, which carries TE's transfers. Past most of them it gives a wrong result and no error."""

import socket
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from te_cgemm._src.compat.variance import vary_over
from te_cgemm._src.hardware.specs import HOPPER

TIMEOUT_SECONDS = 30 * 24 * 3600  # When a wait runs out, its kernel goes on with whatever the buffer holds.
_MOST_BUFFERS = 30  # It has 32, and takes two for itself. None is ever freed.
_MOST_BYTES = 2**31  # Offsets into a buffer are signed and have 32 bits.
_SUM_WIDTH = 32  # The kernel that adds up partial sums drops a remainder.
_held: list[socket.socket] = []


class Chunk(NamedTuple):
    """One rank's tokens. All layers with the same chunk share their buffers."""

    rows: int
    hidden: int
    in_fp8: bool


class RankGpu(NamedTuple):
    """A rank's GPU."""

    ordinal: int
    visible: int
    compute_capability: float


def chunk_problems(chunks: Collection[Chunk], taken: Collection[Chunk], tpsp: int) -> list[str]:
    """Return why Userbuffers cannot carry `chunks`, beside the chunks whose buffers are already `taken`."""
    problems = []
    for rows, hidden, _ in chunks:
        if rows * hidden % _SUM_WIDTH:
            problems.append(f"TE needs a rank's {rows} tokens times {hidden} features to be a multiple of {_SUM_WIDTH}")
        # Every layer has a reduce-scatter in one of its passes, which holds 2 * tpsp - 1 chunks in bfloat16.
        bytes_per_row = (2 * tpsp - 1) * hidden * 2
        most = (_MOST_BYTES - 1) // max(1, bytes_per_row)
        if rows > most:
            problems.append(f"TE's offsets overflow with {rows * tpsp} tokens in a group; use at most {most * tpsp}")
    # A chunk needs one buffer to gather and one to scatter. FP8 gathers gradients in another format than inputs.
    buffers = sum(3 if chunk.in_fp8 else 2 for chunk in {*chunks, *taken})
    if buffers > _MOST_BUFFERS:
        problems.append(f"TE's {_MOST_BUFFERS} buffers are taken by layers of other sizes; use fewer distinct shapes")
    return problems


def seat_problems(seats: Sequence[RankGpu], tpsp: int) -> list[str]:
    for rank, seat in enumerate(seats):
        if seat.visible == tpsp and seat.ordinal != rank % tpsp:
            return [f"TE takes GPU {rank % tpsp} on rank {rank}, which has GPU {seat.ordinal}; give them out in order"]
        if seat.compute_capability < HOPPER and seat.visible < tpsp:
            return [f"before Hopper a rank must see its peers' GPUs, and rank {rank} does not; show it all of them"]
    return []


def reserve_host() -> bool:
    """Reserve the host until this rank exits, and return False if another job has it.

    Userbuffers' sockets can have the same names in two jobs. The lock is a socket in the same namespace.
    """
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind("\0te_cgemm-userbuffers")
    except OSError:
        lock.close()
        return False
    _held.append(lock)
    return True


def after_all_peers(axis: str, call: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """Return `call(one, *operands)`, once every peer has finished its earlier calls.

    Otherwise a rank that is ahead would write into a buffer that a peer still reads.

    `one` is [1.0] from an all-reduce, for which the ranks must meet. A loop of one trip keeps XLA from scheduling that
    apart from the call.
    """

    def trip(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        trips, _ = state
        is_first = (jax.lax.axis_index(axis) == trips).astype(jnp.float32)
        return trips + 1, call(jax.lax.psum(is_first[None], axis), *operands)

    (result,) = jax.make_jaxpr(call)(jnp.ones(1, jnp.float32), *operands).out_avals
    unset = vary_over(jax.lax.empty(result.shape, result.dtype), result.manual_axis_type.varying)
    with set_xla_metadata(**{"skip-simplify-while-loops_trip-count-one": "true"}):
        return jax.lax.while_loop(lambda state: state[0] < 1, trip, (jnp.int32(0), unset))[1]
