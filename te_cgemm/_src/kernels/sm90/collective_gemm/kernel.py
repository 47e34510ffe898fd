"""A persistent, warp-specialized GEMM that all-gathers its tokens, or reduce-scatters its results.

Each block has two consumer warpgroups, which run wgmma. Three warps of a third warpgroup move data with TMA:

| Warp          | Job                                                                                         |
|---------------|---------------------------------------------------------------------------------------------|
| producer      | Loads a tile's operands into shared memory, once its tokens have arrived                    |
| epilogue      | Stores a finished tile here or on its owner, and loads the peers' partial sums of our tiles |
| communication | Sends our tokens to every peer. In a scatter it may gather the wgrad's other operand        |

Counters hand out the tiles and the messages, so the blocks that are running do all the work, however few of them
another kernel leaves room for. Sending never waits for a peer, and a tile waits only for messages or for tiles with
lower numbers, so no cycle can form. Every signal is awaited, so no peer writes here after the kernel has ended.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import Ref
from te_cgemm._src.kernels.sm90.collective_gemm.block import Barriers, BlockContext, CounterLayout
from te_cgemm._src.kernels.sm90.collective_gemm.communication import communication_warp
from te_cgemm._src.kernels.sm90.collective_gemm.consumer import consumer_warpgroup
from te_cgemm._src.kernels.sm90.collective_gemm.epilogue import epilogue_warp
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers
from te_cgemm._src.kernels.sm90.collective_gemm.problem import GemmOperands, Problem
from te_cgemm._src.kernels.sm90.collective_gemm.producer import producer_warp
from te_cgemm._src.kernels.sm90.collective_gemm.target import Counters, KernelTarget
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import SEND_SLOTS, SUBTILE_TOKENS, Tiling
from te_cgemm._src.kernels.sm90.warpgroups import CONSUMERS, WGMMA_M

_CONSUMER_REGISTERS = 224
_TMA_REGISTERS = 56


class _Scratch(NamedTuple):
    """A block's shared memory: first the types, and inside the kernel the references."""

    send_buffer: Ref | None
    barriers: Barriers
    matrices: dict[str, Ref]


def run(problem: Problem, peers: Peers, operands: GemmOperands) -> list[jax.Array]:
    """Return the results of `problem` for each rank of the launch, stacked like the operands."""
    tiling = problem.tiling(operands)
    result_types = problem.result_types(operands)
    payload = problem.payload(operands)
    target = peers.target
    layout = CounterLayout(tiling, target.clusters(peers.ranks_per_launch, tiling.tiles.blocks))

    def chunks(count: int, like: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (peers.ranks_per_launch * tiling.outer * count, tiling.rows, like.shape[-1])
        return jax.ShapeDtypeStruct(shape, like.dtype)

    output_types = {"result": chunks(tiling.ranks if problem.gathers else 1, result_types[0])}
    if payload is not None:
        output_types["gathered"] = chunks(tiling.ranks, payload)
    if not problem.gathers:
        output_types["partial_sums"] = chunks(tiling.ranks - 1, result_types[0])

    inputs = {name: array for name, array in operands._asdict().items() if array is not None}
    for name in ("tokens", "side_payload"):
        if name in inputs:
            inputs[name] = inputs[name].reshape(-1, tiling.rows, inputs[name].shape[-1])

    def body(
        virtual_rank: jax.Array,
        cluster: jax.Array,
        make_counters: Callable[[int], Counters],
        *refs: Ref,
        scratch: _Scratch,
    ) -> None:
        block = BlockContext(
            problem=problem,
            peers=peers,
            tiling=tiling,
            layout=layout,
            virtual_rank=virtual_rank,
            cluster=cluster,
            counters=make_counters(peers.ranks_per_launch * layout.count),
            gmem=dict(zip([*inputs, *output_types], refs, strict=True)),
            smem={name: target.smem_views(matrices) for name, matrices in scratch.matrices.items()},
            barriers=scratch.barriers,
            send_buffer=scratch.send_buffer,
        )
        _specialize_warps(block)

    kernel = target.launch(
        body,
        peers.ranks_per_launch,
        tiling.tiles.blocks,
        out_type=list(output_types.values()),
        scratch_types={"scratch": _scratch_types(problem, tiling, target, operands)},
    )
    outputs = kernel(*inputs.values())
    # Outputs beyond the problem's results are only buffers for the peers to write.
    return [array.reshape(like.shape) for array, like in zip(outputs, result_types, strict=False)]


def _scratch_types(problem: Problem, tiling: Tiling, target: KernelTarget, operands: GemmOperands) -> _Scratch:
    stages = tiling.tiles.stages
    matrices = {
        "tokens": target.smem_type(stages, tiling.tile_tokens, tiling.tile_k, operands.tokens.dtype),
        "weights": target.smem_type(stages * CONSUMERS, WGMMA_M, tiling.tile_k, operands.weights.dtype),
        "subtiles": target.smem_type(tiling.epilogue_slots * CONSUMERS, SUBTILE_TOKENS, WGMMA_M, problem.dtype),
    }

    cluster_barrier: Callable[..., Any] = plgpu.Barrier
    if tiling.tiles.blocks > 1:
        cluster_barrier = partial(plgpu.ClusterBarrier, collective_axes=("block",))
    barriers = Barriers(
        full_barrier=plgpu.Barrier(num_arrivals=1 + CONSUMERS, num_barriers=stages),
        empty_barrier=cluster_barrier(num_arrivals=CONSUMERS, num_barriers=stages),
        slot_ready_barrier=plgpu.Barrier(num_arrivals=tiling.boxes_in_subtile, num_barriers=tiling.epilogue_slots),
        slot_done_barrier=plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=tiling.epilogue_slots),
        packet_barrier=plgpu.Barrier(),
    )

    payload = problem.payload(operands)
    send_buffer = None
    if payload is not None:
        packet_tokens, token_bytes = tiling.packet_shape
        send_buffer = plgpu.SMEM((SEND_SLOTS, packet_tokens, token_bytes // payload.dtype.itemsize), payload.dtype)
    return _Scratch(send_buffer, barriers, matrices)


def _specialize_warps(block: BlockContext) -> None:
    warpgroup = lax.axis_index("warpgroup")
    roles = [producer_warp, epilogue_warp]
    if block.send_buffer is not None:
        roles.append(communication_warp)

    @pl.when(warpgroup == CONSUMERS)
    def move_data() -> None:
        plgpu.set_max_registers(_TMA_REGISTERS, action="decrease")

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            for number, role in enumerate(roles):
                pl.when(warp == number)(partial(role, block))

    @pl.when(warpgroup < CONSUMERS)
    def multiply() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consumer_warpgroup(block, warpgroup)
