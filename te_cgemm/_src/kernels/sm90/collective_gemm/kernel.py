"""The one kernel: a GEMM that gathers its tokens, or scatters and sums its results.

Each block has two warpgroups that multiply, and three warps that move data:

| Warp    | Job                                                                                            |
|---------|------------------------------------------------------------------------------------------------|
| loader  | Brings a tile's operands into shared memory, once its tokens have arrived                      |
| writer  | Stores a finished tile here or on its owner, and brings the peers' partial sums of our own     |
| courier | Sends our tokens to every peer. In a scatter it may gather the weight gradient's other operand |

Tiles and bundles of tokens are handed out by counters, so the blocks that are running do all the work, however few of
them another kernel leaves room for. Sending never waits for a peer, and a tile waits only for bundles or for tiles with
lower numbers, so no cycle can form. Every signal is awaited, so no peer writes here after the kernel has ended.
"""

from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import LINE, Ref
from te_cgemm._src.kernels.sm90.collective_gemm import movers
from te_cgemm._src.kernels.sm90.collective_gemm.block import Barriers, Block, Cells
from te_cgemm._src.kernels.sm90.collective_gemm.multiplier import multiplier
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers
from te_cgemm._src.kernels.sm90.collective_gemm.problem import Operands, Problem
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import BAG_SLOTS, FEATURES, MULTIPLIERS, PIECE

_MULTIPLIER_REGISTERS, _MOVER_REGISTERS = 224, 56


def run(product: Problem, peers: Peers, operands: Operands) -> list[jax.Array]:
    """The results of `product`, for the ranks that `peers` hosts."""
    tiling, results, chip = product.tiling(operands), product.result_types(operands), peers.chip
    ranks, rows, stages = tiling.ranks, tiling.rows, tiling.tiles.stages
    cargo = product.cargo(operands)

    def chunks(count: int, like: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((peers.hosted * tiling.outer * count, rows, like.shape[-1]), like.dtype)

    written = {"result": chunks(ranks if product.gathers else 1, results[0])}
    if cargo is not None:
        written["gathered"] = chunks(ranks, cargo)
    if not product.gathers:
        written["partials"] = chunks(ranks - 1, results[0])
    read = {name: array for name, array in operands._asdict().items() if array is not None}
    read |= {name: read[name].reshape(-1, rows, read[name].shape[-1]) for name in read.keys() & {"tokens", "cargo"}}

    depth = LINE // tiling.operand_bytes
    emptied = plgpu.Barrier if tiling.tiles.blocks == 1 else partial(plgpu.ClusterBarrier, collective_axes=("block",))
    buffers = {
        "tokens": chip.buffer_type(stages, tiling.tile_tokens, depth, operands.tokens.dtype),
        "weights": chip.buffer_type(stages * MULTIPLIERS, FEATURES, depth, operands.weights.dtype),
        "pieces": chip.buffer_type(tiling.piece_slots * MULTIPLIERS, PIECE, FEATURES, product.dtype),
    }
    barriers = Barriers(
        filled=plgpu.Barrier(num_arrivals=1 + MULTIPLIERS, num_barriers=stages),
        emptied=emptied(num_arrivals=MULTIPLIERS, num_barriers=stages),
        offered=plgpu.Barrier(num_arrivals=tiling.strips_in_piece, num_barriers=tiling.piece_slots),
        returned=plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=tiling.piece_slots),
        bagged=plgpu.Barrier(),
    )
    cells = Cells(tiling, chip.clusters(peers.hosted, tiling.tiles.blocks))

    scratch: dict[str, Any] = {"buffers": buffers, "barriers": barriers}
    if cargo is not None:
        scratch["bag"] = plgpu.SMEM(
            (BAG_SLOTS, tiling.parcel[0], tiling.parcel[1] // cargo.dtype.itemsize), cargo.dtype
        )

    def body(host: Any, cluster: Any, make_counters: Any, *refs: Ref, buffers: dict[str, Any], **rest: Any) -> None:
        arrays = dict(zip([*read, *written], refs, strict=True))
        shared = {name: chip.buffers(each) for name, each in buffers.items()}
        counters = make_counters(peers.hosted * cells.count)
        _share_out_the_jobs(Block(product, peers, tiling, cells, host, cluster, counters, arrays, shared, **rest))

    types = {"out_type": list(written.values()), "scratch_types": scratch}
    outputs = chip.launch(body, peers.hosted, tiling.tiles.blocks, **types)(*read.values())
    return [array.reshape(like.shape) for array, like in zip(outputs, results, strict=False)]


def _share_out_the_jobs(block: Block) -> None:
    warpgroup, jobs = lax.axis_index("warpgroup"), [movers.loader, movers.writer, movers.courier]

    @pl.when(warpgroup == MULTIPLIERS)
    def move() -> None:
        plgpu.set_max_registers(_MOVER_REGISTERS, action="decrease")

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            for number, job in enumerate(jobs[:-1] if block.bag is None else jobs):
                pl.when(warp == number)(partial(job, block))

    @pl.when(warpgroup < MULTIPLIERS)
    def multiply() -> None:
        plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
        multiplier(block, warpgroup)
