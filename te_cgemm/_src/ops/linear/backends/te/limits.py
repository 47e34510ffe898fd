"""Every reason not to call TE's kernels, found before they are called. No answer depends on which rank asks."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from te_cgemm._src.compat.meshes import concrete_mesh_of
from te_cgemm._src.core.mesh import AnyMesh
from te_cgemm._src.ops.linear.backends.te import job as jobs
from te_cgemm._src.ops.linear.backends.te import userbuffers
from te_cgemm._src.ops.linear.plan import Plan, WeightsPlan
from te_cgemm._src.ops.linear.sizes import sizes_of

_USERBUFFERS_ALIGNMENT = 8  # It moves 16 bytes at a time.
_FP8_ALIGNMENT = 16
_BLOCK_SCALE_TILE = 128


def refusals(plan: Plan, forced: bool) -> list[str]:
    # No other rank is waited for here, because a function may be traced on one rank alone.
    job = jobs.known()
    if job is None and not forced:
        return ["the job was not joined by te_cgemm.initialize(); call te_cgemm.collective_gemm_bootstrap()"]
    job = job or jobs.Job([], [])  # The ranks compare their machines when the backend runs.
    if job.problems and not forced:
        return job.problems
    found = jobs.start_problems(job, plan.group.size, plan.mesh.size)
    found += order_problems(plan.mesh, plan.group.axes)
    dtypes = {jnp.dtype(dtype).name for dtype in (plan.dtype, plan.out_dtype or plan.dtype)}
    if dtypes != {"bfloat16"}:
        found.append(f"TE's collective GEMM needs bfloat16, not {min(dtypes - {'bfloat16'})}")
    if plan.reduce_in_float32 and not forced:
        found.append("TE's kernels ignore NVTE_JAX_ALL_REDUCE_IN_FP32")
    for weights in plan.products:
        found += _shape_problems(plan, weights, job)
    chunks = {userbuffers.Chunk(sizes.rows, sizes.hidden, sizes.in_fp8) for sizes in sizes_of(plan, in_order=True)}
    found += userbuffers.chunk_problems(sorted(chunks), job.chunks, plan.group.size)
    return list(dict.fromkeys(found))


def order_problems(mesh: AnyMesh, axes: Sequence[str]) -> list[str]:
    """Return why the order of the devices does not suit TE.

    TE never sees the mesh. It groups consecutive ranks, so any other order would silently mix up tokens.
    """
    concrete = concrete_mesh_of(mesh)
    if concrete is None:
        return ["the order of the mesh's devices is not known; call the layer under jax.set_mesh"]
    if len(axes) > 1:
        return [f"TE needs one TPSP axis, not {tuple(axes)}"]
    size = concrete.shape[axes[0]]
    groups = np.moveaxis(concrete.devices, concrete.axis_names.index(axes[0]), -1).reshape(-1, size)
    for group in groups:
        ranks = [rank_of(device) for device in group]
        if ranks[0] % size or ranks != list(range(ranks[0], ranks[0] + size)):
            return [f"TE groups consecutive ranks, and a TPSP group has the ranks {ranks}; use te_cgemm.make_mesh"]
    return []


def rank_of(device: jax.Device) -> int:
    return int(device.process_index)


def _shape_problems(plan: Plan, weights: Sequence[WeightsPlan], job: jobs.Job) -> list[str]:
    hidden, features = plan.local_widths(weights)
    if weights[0].recipe is None:
        return _misaligned("the unsplit features", _USERBUFFERS_ALIGNMENT, [hidden])
    if not weights[0].has_block_scales:
        return _misaligned("both dims of an FP8 kernel's shard", _FP8_ALIGNMENT, [hidden, features])
    if job.options.get("use_cublasmp"):
        return ["MXFP8 is not supported with use_cublasmp=True"]
    rows = math.prod(plan.local_token_shape[plan.tokens.sequence_dim :])
    return _misaligned("an MXFP8 shard's sequence and kernel", _BLOCK_SCALE_TILE, [rows, hidden, features])


def _misaligned(what: str, multiple: int, sizes: list[int]) -> list[str]:
    if any(size % multiple for size in sizes):
        return [f"TE needs {what} in multiples of {multiple}, not {sizes}"]
    return []
