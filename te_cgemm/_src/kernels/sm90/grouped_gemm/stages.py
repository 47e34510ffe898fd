"""What both Hopper kernels share: one warpgroup loads operands into a ring of stages, and two multiply them.

A block computes one tile and ends, so the GPU shares the tiles out among whatever SMs a transfer leaves free.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from te_cgemm._src.kernels.common.indexing import LINE, Ref, split
from te_cgemm._src.kernels.sm90.collective_gemm.multiplier import fence_accumulator
from te_cgemm._src.kernels.sm90.grouped_gemm.tiles import HEIGHT, MULTIPLIERS, TILE

_STAGES = 3
_BAND = 8  # Rows of tiles that run together, so that their operands stay in the L2 cache.
_MULTIPLIER_REGISTERS, _LOADER_REGISTERS = 232, 40
Matrix = tuple[tuple[int, int], Any]  # A shape and a dtype.


@dataclass(frozen=True)
class Stages:
    """Steps are counted from the block's start, and step n uses the stage n % 3."""

    own: Ref  # A matrix for each multiplier and stage.
    shared: Ref  # One for each stage.
    result: Ref  # One for each multiplier.
    filled: Ref
    emptied: Ref
    met: Ref

    def load(self, step: jax.Array, own: Sequence[Ref], shared: Ref) -> None:
        stage = split(step, _STAGES)[1]
        pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
        for multiplier, source in enumerate(own):
            plgpu.copy_gmem_to_smem(source, self.own.at[stage * MULTIPLIERS + multiplier], self.filled.at[stage])
        plgpu.copy_gmem_to_smem(shared, self.shared.at[stage], self.filled.at[stage])

    def multiply(self, step: jax.Array, first: Any, multiplier: jax.Array, total: Ref, prepare: Any) -> None:
        """`prepare` turns the step's two matrices into the operands. The stage of the step before is then free."""
        stage = split(step, _STAGES)[1]
        plgpu.barrier_wait(self.filled.at[stage])
        operands = prepare(self.own.at[stage * MULTIPLIERS + multiplier], self.shared.at[stage])
        fence_accumulator()
        plgpu.wgmma(total, *operands)
        plgpu.wgmma_wait(1)
        self.release(step, first)

    def release(self, following: jax.Array, first: Any) -> None:
        pl.when(following > first)(lambda: plgpu.barrier_arrive(self.emptied.at[split(following - 1, _STAGES)[1]]))

    def meet(self) -> None:
        """What either multiplier has written to a stage, both may then multiply."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.met)
        plgpu.barrier_wait(self.met)

    def store(self, multiplier: jax.Array, target: Ref) -> None:
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(self.result.at[multiplier], target)
        plgpu.wait_smem_to_gmem(0)

    def share_out(self, load_all: Callable[[], jax.Array], multiply_all: Callable[[jax.Array], None]) -> None:
        """`load_all` returns the number of its steps."""
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == MULTIPLIERS)
        def _() -> None:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
            steps = load_all()
            pl.loop(0, jnp.minimum(steps, _STAGES))(lambda stage: plgpu.barrier_wait(self.emptied.at[stage]))

        @pl.when(warpgroup < MULTIPLIERS)
        def _() -> None:
            plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
            multiply_all(warpgroup)


def tile_width(columns: int, dtype: Any) -> int:
    """The wider one needs all of shared memory for a 16-bit result."""
    return 2 * TILE if columns % (2 * TILE) == 0 and jnp.dtype(dtype).itemsize == 2 else TILE


def place_of(block: jax.Array, rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
    """A block's row and column among that many tiles."""
    band, within = split(block, _BAND * columns)
    height = jnp.minimum(_BAND, rows - band * _BAND)
    return band * _BAND + lax.rem(within, height), lax.div(within, height)


def is_between(first: jax.Array, shape: tuple[int, int], start: jax.Array, end: jax.Array) -> jax.Array:
    """For each entry of a matrix whose top row is `first`, whether its row lies from `start` up to `end`."""
    rows = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, 0), plgpu.Layout.WGMMA)
    return (rows >= start - first) & (rows < end - first)


def launch(body: Any, blocks: int, result: Any, own: Matrix, shared: Matrix, interpret: bool) -> Any:
    """Call `body(stages, block, *operands, result)` in each warpgroup. `own` and `shared` make up a stage."""

    def matrices(count: int, shape: tuple[int, int], dtype: Any) -> Any:
        tiling = plgpu.TilingTransform((8, LINE // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
        return plgpu.SMEM((count, *shape), dtype, transforms=(tiling, plgpu.SwizzleTransform(LINE)))  # type: ignore[abstract]

    def te_cgemm_grouped(*refs: Ref, **scratch: Ref) -> None:
        body(Stages(**scratch), lax.axis_index("block"), *refs)

    scratch = {
        "own": matrices(_STAGES * MULTIPLIERS, *own),
        "shared": matrices(_STAGES, *shared),
        "result": matrices(MULTIPLIERS, (HEIGHT, tile_width(result.shape[-1], result.dtype)), result.dtype),
        "filled": plgpu.Barrier(num_arrivals=MULTIPLIERS + 1, num_barriers=_STAGES),
        "emptied": plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=_STAGES),
        "met": plgpu.Barrier(num_arrivals=MULTIPLIERS),
    }
    options: dict[str, Any] = (
        {"interpret": plgpu.InterpretGPUParams(inline_mgpu="ignore", detect_races=True)}
        if interpret
        else {"compiler_params": plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)}
    )
    threads: dict[str, Any] = {"num_threads": MULTIPLIERS + 1, "thread_name": "warpgroup"}
    return plgpu.kernel(
        te_cgemm_grouped,
        out_type=result,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        **threads,
        **options,
    )
