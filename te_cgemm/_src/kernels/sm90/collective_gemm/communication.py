"""The communication warp, which all-gathers the payload by writing this rank's part of it to every peer.

A packet is what one TMA copy carries through the send buffer. A message is several packets and then one signal.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import div_mod
from te_cgemm._src.kernels.sm90.collective_gemm.block import NEXT_MESSAGE, BlockContext
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Destination
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import PACKETS_IN_MESSAGE, SEND_SLOTS


def communication_warp(block: BlockContext) -> None:
    tiling = block.tiling
    next_message = block.counter(NEXT_MESSAGE)
    messages_in_chunk = tiling.tile_rows * tiling.messages_in_row
    # If the gathered array is returned, this rank needs a copy too, which it makes last.
    destinations = tiling.ranks if block.problem.returns_gathered else tiling.ranks - 1
    messages = messages_in_chunk * destinations

    def send_and_claim_next(number: jax.Array) -> jax.Array:
        destination, within = div_mod(number, messages_in_chunk)
        # The rank one place back needs our tokens first, because we are one place on from it.
        distance = tiling.ranks - 1 - destination
        row, message = div_mod(within, tiling.messages_in_row)
        _send_message(block, distance, row, message)
        return block.counters.fetch_increment(next_message)

    def wait_for_side_payload() -> None:
        @pl.loop(tiling.tile_rows, tiling.ranks * tiling.tile_rows)
        def _(index: jax.Array) -> None:
            distance, row = div_mod(index, tiling.tile_rows)
            block.wait_for_messages(distance, row)

    first_number = block.counters.fetch_increment(next_message)
    last_number = lax.while_loop(lambda number: number < messages, send_and_claim_next, first_number)
    if not tiling.gathers:
        # No tile waits for it, so the first warp that finds no message left must.
        pl.when(last_number == messages)(wait_for_side_payload)


def _send_message(block: BlockContext, distance: jax.Array, row: jax.Array, message: jax.Array) -> None:
    tiling, send_buffer = block.tiling, block.send_buffer
    assert send_buffer is not None
    payload = block.gmem["tokens" if tiling.gathers else "side_payload"]
    outer, _ = tiling.tokens_of(row)
    distance_back = block.rank_after(0, tiling.ranks - distance)  # How many places on we are from the receiver.
    first_packet = message * PACKETS_IN_MESSAGE
    end_packet = jnp.minimum(first_packet + PACKETS_IN_MESSAGE, tiling.packets_in_row)

    def send_packet(packet: jax.Array) -> None:
        first_token, first_byte = tiling.packet_at(row, packet)
        slot = send_buffer.at[div_mod(packet, SEND_SLOTS)[1]]
        first_feature, _ = div_mod(first_byte, payload.dtype.itemsize)
        index = pl.ds(first_token, slot.shape[0]), pl.ds(first_feature, slot.shape[1])
        plgpu.wait_smem_to_gmem(SEND_SLOTS - 1, wait_read_only=True)
        source = payload.at[block.chunk(block.virtual_rank, outer), *index]
        packet_barrier = block.barriers.packet_barrier
        plgpu.copy_gmem_to_smem(source, slot, packet_barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        plgpu.barrier_wait(packet_barrier)

        def send(to: Destination) -> None:
            sender = block.rank_after(to.rank, distance_back)
            chunk = block.chunk(to.virtual_rank, outer, tiling.ranks, sender)
            block.peers.send(slot, to, block.gmem["gathered"], (chunk, *index))

        block.peers.with_peer(block.virtual_rank, distance, send)

    def send_packets() -> None:
        pl.loop(first_packet, end_packet)(send_packet)

    mean_bytes = math.prod(tiling.packet_shape) * tiling.packets_in_row // tiling.messages_in_row
    block.send_and_signal(distance, block.layout.messages(distance_back, row), mean_bytes, send_packets)
    plgpu.wait_smem_to_gmem(0)
