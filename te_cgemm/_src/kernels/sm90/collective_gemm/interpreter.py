"""Pallas's GPU interpreter as a chip, so that a CPU runs the kernel's whole protocol.

It has no semaphores, and runs one cluster at a time with a thread for each warp. So here all ranks lie in one cluster,
and the counters are Python's.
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

from te_cgemm._src.kernels.common.indexing import LINE, Ref
from te_cgemm._src.kernels.sm90.collective_gemm import kernel
from te_cgemm._src.kernels.sm90.collective_gemm.chip import Buffers, Chip, Counters
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers
from te_cgemm._src.kernels.sm90.collective_gemm.problem import Operands, Problem
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import MULTIPLIERS

_changed = threading.Condition()
_values: defaultdict[int, int] = defaultdict(int)
_outcomes: "queue.SimpleQueue[Any]" = queue.SimpleQueue()
_compiled = jax.jit(kernel.run, static_argnums=(0, 1))


def run(product: Problem, peers: Peers, operands: Operands) -> list[np.ndarray] | Exception:
    """After an error some threads stay blocked, as on a GPU the context is lost. The process must then end."""

    def work() -> None:
        try:
            _outcomes.put(jax.device_get(_compiled(product, peers, operands)))
        except Exception as error:
            _outcomes.put(RuntimeError(f"The interpreter failed: {error}"))

    _values.clear()
    threading.Thread(target=work, daemon=True).start()
    return _outcomes.get()


@dataclass(frozen=True)
class Interpreter(Chip):
    patience: float = 120.0  # Without any counter changing.
    resident: int = 1  # Clusters of each rank that run together.
    waves: int = 1  # As when another kernel holds SMs, a later wave starts only once the one before has ended.

    def clusters(self, ranks: int, blocks: int) -> int:
        return self.resident * self.waves

    def launch(self, body: Callable[..., None], ranks: int, blocks: int, **types: Any) -> Callable[..., Any]:
        def te_cgemm_fused(*refs: Ref, **scratch: Any) -> None:
            cluster = lax.axis_index("wave") * self.resident + lax.axis_index("cluster")
            body(
                lax.axis_index("rank"), cluster, lambda _: HostCounters(refs[-1], self.patience), *refs[:-1], **scratch
            )

        interpreted = plgpu.kernel(
            te_cgemm_fused,
            out_type=[*types["out_type"], jax.ShapeDtypeStruct((1,), jnp.int32)],
            scratch_types=types["scratch_types"],
            grid=(self.waves,),
            grid_names=("wave",),
            cluster=(ranks, self.resident, blocks),
            cluster_names=("rank", "cluster", "block"),
            num_threads=MULTIPLIERS + 1,
            thread_name="warpgroup",
            interpret=plgpu.InterpretGPUParams(inline_mgpu="ignore"),
        )
        return lambda *operands: interpreted(*operands)[:-1]

    def buffer_type(self, count: int, rows: int, columns: int, dtype: Any) -> Any:
        width = LINE // jnp.dtype(dtype).itemsize
        transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]
        return plgpu.SMEM((count, rows, columns), dtype, transforms=transforms)

    def buffers(self, scratch: Any) -> Buffers:
        width = LINE // scratch.dtype.itemsize
        return Buffers(
            lambda index: scratch.at[index], lambda index, strip: scratch.at[index, :, pl.ds(strip * width, width)]
        )


@dataclass(frozen=True)
class HostCounters(Counters):
    anchor: Ref
    patience: float

    def take(self, cell: Any) -> jax.Array:
        return self.in_order(_add, cell, 1)

    def post(self, cell: Any, value: jax.Array) -> None:
        self.in_order(_add, cell, value)

    def signal(self, cell: Any, device: Any = None) -> None:
        plgpu.wait_smem_to_gmem(0)
        self.in_order(_add, cell, 1)

    def wait(self, cell: Any, least: Any, for_data: bool = True) -> jax.Array:
        return self.in_order(partial(_wait, self.patience), cell, least)

    def in_order(self, function: Callable[..., int], *arguments: Any) -> jax.Array:
        """Only accesses to memory keep their order in the interpreter, so a call lies between a read and a write."""

        def call(_: Any, *arguments: Any) -> Any:
            return np.int32(function(*map(int, arguments)))

        self.anchor[0] = result = jax.pure_callback(
            call, jax.ShapeDtypeStruct((), jnp.int32), self.anchor[0], *arguments
        )
        return result


def _add(cell: int, amount: int) -> int:
    with _changed:
        _values[cell] += amount
        _changed.notify_all()
        return _values[cell] - amount


def _wait(patience: float, cell: int, least: int) -> int:
    with _changed:
        while _values[cell] < least:
            if not _changed.wait(patience):
                _outcomes.put(TimeoutError(f"A peer of the fused kernel did not come in {patience:g} s."))
        return _values[cell]
