"""Pallas's GPU interpreter as the kernel's target, so that a CPU runs the whole protocol.

The interpreter has no semaphores, and runs one cluster at a time with a thread for each warp. So here all ranks lie in
one cluster, and the counters are Python integers.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from te_cgemm._src.kernels.common.indexing import SWIZZLE_BYTES, IntLike, Ref
from te_cgemm._src.kernels.sm90.collective_gemm import kernel
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers
from te_cgemm._src.kernels.sm90.collective_gemm.problem import GemmOperands, Problem
from te_cgemm._src.kernels.sm90.collective_gemm.target import Counters, DeviceId, KernelTarget, SmemViews
from te_cgemm._src.kernels.sm90.warpgroups import CONSUMERS

_changed = threading.Condition()
_values: defaultdict[int, int] = defaultdict(int)
_outcomes: queue.SimpleQueue[list[np.ndarray] | Exception] = queue.SimpleQueue()
_compiled = jax.jit(kernel.run, static_argnums=(0, 1))


def run(problem: Problem, peers: Peers, operands: GemmOperands) -> list[np.ndarray] | Exception:
    """Return the kernel's results, or its error.

    After an error some threads stay blocked, much as a GPU loses its context. The process must then end.
    """

    def work() -> None:
        try:
            _outcomes.put(jax.device_get(_compiled(problem, peers, operands)))
        except Exception as error:
            _outcomes.put(RuntimeError(f"The interpreter failed: {error}"))

    _values.clear()
    threading.Thread(target=work, daemon=True).start()
    return _outcomes.get()


@dataclass(frozen=True)
class Interpreter(KernelTarget):
    timeout: float = 120.0  # Seconds in which no counter changes.
    resident: int = 1  # Clusters of each rank that run together.
    waves: int = 1  # As when another kernel holds SMs, a later wave starts only once the one before has ended.

    def clusters(self, ranks: int, blocks: int) -> int:
        return self.resident * self.waves

    def launch(self, body: Callable[..., None], ranks: int, blocks: int, **types: Any) -> Callable[..., Any]:
        def te_cgemm_fused(*refs: Ref, **scratch: Ref) -> None:
            *arrays, anchor = refs
            cluster = lax.axis_index("wave") * self.resident + lax.axis_index("cluster")
            body(lax.axis_index("rank"), cluster, lambda _: HostCounters(anchor, self.timeout), *arrays, **scratch)

        anchor_type = jax.ShapeDtypeStruct((1,), jnp.int32)
        interpreted = plgpu.kernel(
            te_cgemm_fused,
            out_type=[*types["out_type"], anchor_type],
            scratch_types=types["scratch_types"],
            grid=(self.waves,),
            grid_names=("wave",),
            cluster=(ranks, self.resident, blocks),
            cluster_names=("rank", "cluster", "block"),
            num_threads=CONSUMERS + 1,
            thread_name="warpgroup",
            interpret=plgpu.InterpretGPUParams(inline_mgpu="ignore"),
        )
        return lambda *operands: interpreted(*operands)[:-1]

    def smem_type(self, count: int, rows: int, columns: int, dtype: DTypeLike) -> Any:
        tiling = plgpu.TilingTransform((8, SWIZZLE_BYTES // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
        swizzle = plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]
        return plgpu.SMEM((count, rows, columns), dtype, transforms=(tiling, swizzle))

    def smem_views(self, scratch: Ref) -> SmemViews:
        box_width = SWIZZLE_BYTES // scratch.dtype.itemsize
        return SmemViews(
            matrix=lambda index: scratch.at[index],
            box=lambda index, box: scratch.at[index, :, pl.ds(box * box_width, box_width)],
        )


@dataclass(frozen=True)
class HostCounters(Counters):
    anchor: Ref  # A dummy output, which `in_order` reads and writes.
    timeout: float

    def fetch_increment(self, counter: IntLike) -> jax.Array:
        return self.in_order(_add, counter, 1)

    def publish(self, counter: IntLike, value: jax.Array) -> None:
        self.in_order(_add, counter, value)

    def signal(self, counter: IntLike, device: DeviceId | None = None) -> None:
        plgpu.wait_smem_to_gmem(0)
        self.in_order(_add, counter, 1)

    def wait(self, counter: IntLike, minimum: IntLike, for_data: bool = True) -> jax.Array:
        return self.in_order(partial(_wait, self.timeout), counter, minimum)

    def in_order(self, function: Callable[..., int], *arguments: IntLike) -> jax.Array:
        """Call a Python function between a read and a write, since the interpreter orders only accesses to memory."""

        def call(_anchor: np.ndarray, *arguments: np.ndarray) -> np.int32:
            return np.int32(function(*map(int, arguments)))

        result = jax.pure_callback(call, jax.ShapeDtypeStruct((), jnp.int32), self.anchor[0], *arguments)
        self.anchor[0] = result
        return result


def _add(counter: int, amount: int) -> int:
    with _changed:
        _values[counter] += amount
        _changed.notify_all()
        return _values[counter] - amount


def _wait(timeout: float, counter: int, minimum: int) -> int:
    with _changed:
        while _values[counter] < minimum:
            if not _changed.wait(timeout):
                _outcomes.put(TimeoutError(f"A peer of the fused kernel did not come in {timeout:g} s."))
        return _values[counter]
