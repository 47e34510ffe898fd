"""A Hopper GPU as a chip: counters in global memory, and buffers with two views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from te_cgemm._src.kernels.common.indexing import LINE, Ref, split
from te_cgemm._src.kernels.sm90.collective_gemm.chip import Buffers, Chip, Counters
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import MULTIPLIERS, SMS


@dataclass(frozen=True)
class Hopper(Chip):
    def clusters(self, ranks: int, blocks: int) -> int:
        return SMS // (ranks * blocks)

    def launch(self, body: Callable[..., None], ranks: int, blocks: int, **types: Any) -> Callable[..., Any]:
        def te_cgemm_fused(*refs: Ref, **scratch: Any) -> None:
            # Blocks start in order, so taking turns gives every rank some of the SMs that are free.
            cluster, rank = split(lax.axis_index("cluster"), ranks)
            body(rank, cluster, self._counters, *refs, **scratch)

        return plgpu.kernel(
            te_cgemm_fused,
            grid=(ranks * self.clusters(ranks, blocks),),
            grid_names=("cluster",),
            cluster=(blocks,),
            cluster_names=("block",),
            num_threads=MULTIPLIERS + 1,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            **types,
        )

    def buffer_type(self, count: int, rows: int, columns: int, dtype: Any) -> Any:
        """The same bytes twice. A copy into a tiled buffer would need arrays that the tiling divides."""
        width, swizzle = LINE // jnp.dtype(dtype).itemsize, plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]
        tiling = plgpu.TilingTransform((8 if columns == width else rows, width))  # type: ignore[abstract]
        return plgpu.RefUnion(
            plgpu.SMEM((count, rows, columns), dtype, transforms=(tiling, swizzle)),
            plgpu.SMEM((count, columns // width, rows, width), dtype, transforms=(swizzle,)),
        )

    def buffers(self, scratch: Any) -> Buffers:
        matrices, strips = scratch
        return Buffers(lambda index: matrices.at[index], lambda index, strip: strips.at[index, strip])

    def _counters(self, count: int) -> Counters:
        return GlobalCounters(pl.get_global(plgpu.SemaphoreType.REGULAR((count,))), round(self.patience * 1e9))


@dataclass(frozen=True)
class GlobalCounters(Counters):
    cells: Ref
    patience_ns: int

    def take(self, cell: Any) -> jax.Array:
        return self.run("@first atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", cell, share=True)

    def post(self, cell: Any, value: jax.Array) -> None:
        self.run("@first st.relaxed.gpu.global.u32 [$1], $2;", cell, value)

    def signal(self, cell: Any, device: Any = None) -> None:
        plgpu.wait_smem_to_gmem(0)
        # The copies ran in the async proxy, which a release alone does not order.
        self.run("fence.proxy.async; @first red.release.sys.global.add.u32 [$1], 1;", cell, device=device)

    def wait(self, cell: Any, least: Any, for_data: bool = True) -> jax.Array:
        return self.run(
            f"""{{ .reg .u64 began, waited; .reg .pred go;
            mov.u64 began, %globaltimer;
            POLL: ld.{"acquire.sys" if for_data else "relaxed.gpu"}.global.u32 $0, [$1];
            setp.ge.s32 go, $0, $2; @go bra READY;
            nanosleep.u32 32; mov.u64 waited, %globaltimer; sub.u64 waited, waited, began;
            setp.lt.s64 go, waited, {self.patience_ns}; @go bra POLL;
            trap;
            READY: {"fence.proxy.async;" * for_data} }}""",
            cell,
            least,
        )

    def run(self, text: str, cell: Any, *values: Any, share: bool = False, device: Any = None) -> jax.Array:
        """PTX with the result in $0, the cell's address in $1 and then the values. `first` holds on one lane, whose
        result all get if they `share`."""
        ending = "shfl.sync.idx.b32 $0, $0, 0, 31, -1;" if share else "bar.warp.sync -1;"
        text = f"{{ .reg .pred first; mov.u32 $0, %laneid; setp.eq.u32 first, $0, 0;\n{text}\n{ending} }}"
        cells = self.cells if device is None else plgpu.remote_ref(self.cells, device)
        return _inline(text, cells, [jnp.int32(each) for each in (cell, *values)])


def _inline(text: str, cells: Ref, scalars: Sequence[jax.Array]) -> jax.Array:
    splat = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), *[splat] * len(scalars)),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=splat),
    )
    def instruction(_: Any, cells: Any, *arrays: Any) -> Any:
        index, *values = (each.registers.item() for each in arrays)
        i32 = ir.IntegerType.get_signless(32)
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(cells), [index], i32)
        constraints = f"=&r,l{',r' * len(values)},~{{memory}}"
        result = llvm.inline_asm(i32, [address, *values], text, constraints, has_side_effects=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return instruction(cells, *scalars)
