"""Real Transformer Engine, less its questions to the GPU and its innermost kernel.

As a script it is `te-cgemm` on ranks that believe they have NVLink:  te-cgemm run -n 4 te_on_cpu.py check
"""

import importlib
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from transformer_engine.jax.sharding import global_mesh_resource

from te_cgemm._src.ops.linear.backends.te import job

gemm = importlib.import_module("transformer_engine.jax.cpp_extensions.gemm")
communicators = []  # The arguments of each bootstrap, and the folder of its NCCL id.


def answer_as_a_gpu(setattr_, compute_capability):
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine") and "get_device_compute_capability" in vars(module):
            setattr_(module, "get_device_compute_capability", lambda _=0: compute_capability)
    setattr_(gemm, "is_collective_gemm_with_cublasmp", lambda: False)
    setattr_(gemm, "get_cgemm_num_max_streams", _streams)
    setattr_(gemm, "initialize_cgemm_communicator", _make_communicator)
    setattr_(job, "_device_problems", list)


def _streams():
    if not communicators:
        raise RuntimeError("CgemmConfig must be initialized before using it")
    return 3


def _make_communicator(devices, per_process, rank, tpsp, *options):
    """TE's handshake: the first rank of a group writes a file of a fixed name, for which the others wait 10 s."""
    assert not communicators, "TE can be bootstrapped only once"
    path = Path(os.environ["NVTE_JAX_NCCL_FILE_PATH"], f"nccl_tp_unique_id_{devices}_{tpsp}_domain_{rank // tpsp}.bin")
    assert path.parent.stat().st_mode & 0o077 == 0
    if rank % tpsp == 0:
        path.touch()
    limit = time.monotonic() + 10
    while not path.exists():
        assert time.monotonic() < limit
        time.sleep(0.1)
    communicators.append([devices, per_process, rank, tpsp, *options, str(path.parent)])


def _scaled(values, scales, contracted_first):
    """A matrix with its contracted dim last, in float32."""
    values = values.astype(jnp.float32)
    values = values.T if contracted_first else values
    if scales.ndim == 1:
        return values * scales[0] if scales.size else values
    # cuBLAS reads block scales in tiles of 128 rows by 4 columns, whose rows are interleaved in four bands.
    rows, columns = values.shape[0], values.shape[1] // 32
    tiles = scales.astype(jnp.float32).reshape(rows // 128, columns // 4, 32, 4, 4)
    return values * jnp.repeat(jnp.einsum("RCibj->RbiCj", tiles).reshape(rows, columns), 32, axis=1)


def _kernel(lhs, lhs_scales, rhs, rhs_scales, bias, alpha, beta, *, contracting_dims, collective_op, **params):
    """Like the CUDA kernel, it knows only matrices: it gathers and scatters their rows, rank by rank."""
    out, workspace = gemm.GemmPrimitive.abstract(
        lhs, lhs_scales, rhs, rhs_scales, bias, alpha, beta, contracting_dims=contracting_dims,
        collective_op=collective_op, **params,
    )  # fmt: skip
    assert (tuple(contracting_dims[0]), rhs.ndim, bias.size) == ((lhs.ndim - 1,), 2, 0)
    axis, rows = global_mesh_resource().tpsp_resource, lhs.reshape(-1, lhs.shape[-1])
    with jax.named_scope(gemm.GemmPrimitive.name):
        if collective_op.is_all_gather:
            rows = jax.lax.all_gather(rows.astype(jnp.float32), axis, tiled=True)
        y = _scaled(rows, lhs_scales, False) @ _scaled(rhs, rhs_scales, tuple(contracting_dims[1]) == (0,)).T
        if collective_op.is_reduce_scatter:
            y = jax.lax.psum_scatter(y.astype(out.dtype).astype(jnp.float32), axis, tiled=True)
        return y.astype(out.dtype).reshape(out.shape), jnp.zeros(workspace.shape, workspace.dtype)


mlir.register_lowering(gemm.GemmPrimitive.inner_primitive, mlir.lower_fun(_kernel), platform="cpu")

if __name__ == "__main__":
    from te_cgemm._src.tools import commands as cli

    answer_as_a_gpu(setattr, 90)
    cli.main()
