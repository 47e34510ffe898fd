"""A Hopper GPU as the kernel's target. Its counters lie in global memory, and are accessed by inline PTX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from te_cgemm._src.kernels.common.indexing import SWIZZLE_BYTES, IntLike, Ref, div_mod
from te_cgemm._src.kernels.sm90.collective_gemm.target import Counters, DeviceId, KernelTarget, SmemViews
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import SMS
from te_cgemm._src.kernels.sm90.warpgroups import CONSUMERS


@dataclass(frozen=True)
class Hopper(KernelTarget):
    def clusters(self, ranks: int, blocks: int) -> int:
        return SMS // (ranks * blocks)

    def launch(self, body: Callable[..., None], ranks: int, blocks: int, **types: Any) -> Callable[..., Any]:
        def te_cgemm_fused(*refs: Ref, **scratch: Ref) -> None:
            # Blocks start in order, so interleaving the ranks gives each of them some of the SMs that are free.
            cluster, virtual_rank = div_mod(lax.axis_index("cluster"), ranks)
            body(virtual_rank, cluster, self._make_counters, *refs, **scratch)

        return plgpu.kernel(
            te_cgemm_fused,
            grid=(ranks * self.clusters(ranks, blocks),),
            grid_names=("cluster",),
            cluster=(blocks,),
            cluster_names=("block",),
            num_threads=CONSUMERS + 1,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            **types,
        )

    def smem_type(self, count: int, rows: int, columns: int, dtype: DTypeLike) -> Any:
        """Return two aliases of the same bytes. TMA into the tiled one would need arrays that the tiling divides."""
        box_width = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
        swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]
        tiling = plgpu.TilingTransform((8 if columns == box_width else rows, box_width))  # type: ignore[abstract]
        return plgpu.RefUnion(
            plgpu.SMEM((count, rows, columns), dtype, transforms=(tiling, swizzle)),
            plgpu.SMEM((count, columns // box_width, rows, box_width), dtype, transforms=(swizzle,)),
        )

    def smem_views(self, scratch: Ref) -> SmemViews:
        matrices, boxes = scratch
        return SmemViews(matrix=lambda index: matrices.at[index], box=lambda index, box: boxes.at[index, box])

    def _make_counters(self, count: int) -> Counters:
        return GlobalCounters(pl.get_global(plgpu.SemaphoreType.REGULAR((count,))), round(self.timeout * 1e9))


@dataclass(frozen=True)
class GlobalCounters(Counters):
    semaphores: Ref
    timeout_ns: int

    def fetch_increment(self, counter: IntLike) -> jax.Array:
        return self.run_ptx("@first atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", counter, broadcast=True)

    def publish(self, counter: IntLike, value: jax.Array) -> None:
        self.run_ptx("@first st.relaxed.gpu.global.u32 [$1], $2;", counter, value)

    def signal(self, counter: IntLike, device: DeviceId | None = None) -> None:
        plgpu.wait_smem_to_gmem(0)
        # The copies ran in the async proxy, which a release alone does not order.
        self.run_ptx("fence.proxy.async; @first red.release.sys.global.add.u32 [$1], 1;", counter, device=device)

    def wait(self, counter: IntLike, minimum: IntLike, for_data: bool = True) -> jax.Array:
        ordering = "acquire.sys" if for_data else "relaxed.gpu"
        fence = "fence.proxy.async;" if for_data else ""
        return self.run_ptx(
            f"""{{ .reg .u64 began, waited; .reg .pred go;
            mov.u64 began, %globaltimer;
            POLL: ld.{ordering}.global.u32 $0, [$1];
            setp.ge.s32 go, $0, $2; @go bra READY;
            nanosleep.u32 32; mov.u64 waited, %globaltimer; sub.u64 waited, waited, began;
            setp.lt.s64 go, waited, {self.timeout_ns}; @go bra POLL;
            trap;
            READY: {fence} }}""",
            counter,
            minimum,
        )

    def run_ptx(
        self, ptx: str, counter: IntLike, *values: IntLike, broadcast: bool = False, device: DeviceId | None = None
    ) -> jax.Array:
        """Run PTX that has its result in $0, the counter's address in $1, and the values from $2 on.

        The predicate `first` holds on lane 0 alone. With `broadcast`, all lanes get that lane's result.
        """
        ending = "shfl.sync.idx.b32 $0, $0, 0, 31, -1;" if broadcast else "bar.warp.sync -1;"
        ptx = f"{{ .reg .pred first; mov.u32 $0, %laneid; setp.eq.u32 first, $0, 0;\n{ptx}\n{ending} }}"
        semaphores = self.semaphores if device is None else plgpu.remote_ref(self.semaphores, device)
        return _inline_ptx(ptx, semaphores, [jnp.int32(scalar) for scalar in (counter, *values)])


def _inline_ptx(ptx: str, semaphores: Ref, scalars: Sequence[jax.Array]) -> jax.Array:
    splat = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), *[splat] * len(scalars)),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=splat),
    )
    def instruction(_context: object, memref: ir.Value, *arrays: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        index, *values = (array.registers.item() for array in arrays)
        i32 = ir.IntegerType.get_signless(32)
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [index], i32)
        constraints = f"=&r,l{',r' * len(values)},~{{memory}}"
        result: Any = llvm.inline_asm(i32, [address, *values], ptx, constraints, has_side_effects=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return instruction(semaphores, *scalars)
