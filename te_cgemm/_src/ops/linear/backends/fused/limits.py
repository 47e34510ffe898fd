"""Which peers a mesh gives the kernel, and every reason not to launch it."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from te_cgemm._src.compat.meshes import concrete_mesh_of, device_kind
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.mesh import AnyMesh
from te_cgemm._src.hardware import gpus
from te_cgemm._src.hardware.known import compute_capability, host_of
from te_cgemm._src.hardware.specs import HOPPER
from te_cgemm._src.kernels.common.indexing import LINE
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import Tiles, Tiling
from te_cgemm._src.ops.linear.plan import Plan, WeightsPlan

REAL, VIRTUAL, INTERPRETED = "real", "virtual", "interpreted"
_FIRST_JAX_ON_GPUS, _FIRST_JAX_INTERPRETED = (0, 11, 2), (0, 12, 1)
_RESULTS = ("bfloat16", "float16", "float32")
_LARGEST_DOMAIN = 8
_ALIGNMENT = 16  # Bytes. The copy engine takes no other strides.
_MOST_INTERPRETED_STEPS = 1024  # Of one launch. This many take minutes.
_CHECK = "`te-cgemm check --backend fused`"
_ADOPT = "auto takes it where `te-cgemm bench --save FILE` finds it fastest, once TE_CGEMM_WINNERS names that file"
_NO_NVLINK = "`nvidia-smi topo -m` does not show NVLink between all GPUs; let each rank see all of an NVLink host's"


def peers_on(mesh: AnyMesh) -> str:
    if device_kind(mesh) == "cpu":
        return INTERPRETED
    return VIRTUAL if Variable.SHARE_GPUS.is_on() else REAL


def machine_state() -> tuple[bool, str]:
    capabilities = gpus.compute_capabilities()
    if not capabilities:
        aside = "; ".join(_version_problems(_FIRST_JAX_INTERPRETED))
        return False, f"no NVIDIA GPU is visible. {_CHECK} interprets the kernels on a CPU{aside and f', but {aside}'}"
    if problems := [*_generation_problems(*capabilities), *_version_problems(_FIRST_JAX_ON_GPUS)]:
        return False, "; ".join(problems)
    if len(gpus.visible_gpus()) == 1:
        return False, f"there is one GPU. {_CHECK} runs the kernels on virtual ranks"
    return (True, _ADOPT) if gpus.has_nvlink() else (False, _NO_NVLINK)


def refusals(plan: Plan, forced: bool) -> list[str]:
    peers = peers_on(plan.mesh)
    found = _version_problems(_FIRST_JAX_INTERPRETED if peers == INTERPRETED else _FIRST_JAX_ON_GPUS)
    if peers != INTERPRETED:
        found += _generation_problems(compute_capability(plan.mesh))
    if peers == REAL and plan.group.size > 1:
        found += _mesh_problems(plan.mesh)
    if peers != REAL and not forced:
        found.append(f"its peers would be {peers}, which is only for checking")
    if any(jnp.dtype(each).name not in _RESULTS for each in (plan.dtype, plan.out_dtype or plan.dtype)):
        found.append(f"its results must be one of {', '.join(_RESULTS)}")
    for weights in plan.products:
        found += _operand_problems(plan, weights, peers)
        if weights[0].recipe and plan.has_precise_fp8_sums:
            found.append("it has only the fast FP8 sums; leave the precision at its default")
    return list(dict.fromkeys(found))


def lowering_problems(mesh: AnyMesh, runs_here: bool) -> list[str]:
    """JAX tells XLA which devices take part only if it knows them. A program that can never run here needs none."""
    if runs_here and not isinstance(mesh, Mesh):
        return ["the mesh's devices are not known; call it under jax.set_mesh"]
    return _mesh_problems(mesh)


def _version_problems(first: tuple[int, ...]) -> list[str]:
    version = ".".join(map(str, first))
    remedy = f'on Python 3.12 or later, run `pip install "jax{"[cuda13]" * gpus.jax_has_cuda()}>={version}"`'
    return [f"it needs JAX {version} or later, not {jax.__version__}; {remedy}"] * (first > jax.__version_info__)


def _generation_problems(*capabilities: float | None) -> list[str]:
    others = set(capabilities) - {HOPPER}
    return [f"it needs Hopper GPUs (compute capability 9.0), and these have {each or 'another'}" for each in others]


def _mesh_problems(mesh: AnyMesh) -> list[str]:
    """XLA maps the memory of every device of the mesh into every other, and lines them all up before each launch."""
    concrete = concrete_mesh_of(mesh)
    devices = [] if concrete is None else list(concrete.devices.flat)
    if mesh.size > _LARGEST_DOMAIN or len(set(map(host_of, devices))) > 1:
        return [f"the whole mesh, of {mesh.size} GPUs, must lie in one NVLink domain; use a mesh on one host"]
    if (ids := [device.id for device in devices]) != list(range(len(ids))):
        return [f"JAX needs the mesh's device ids to count up from 0, and they are {ids}; use te_cgemm.make_mesh"]
    return [_NO_NVLINK] if devices and devices[0] in jax.devices() and not _has_nvlink() else []


_has_nvlink = functools.cache(gpus.has_nvlink)


def _operand_problems(plan: Plan, weights: Sequence[WeightsPlan], peers: str) -> list[str]:
    if weights[0].has_block_scales:
        return ["it takes one FP8 scale for each tensor; use Float8CurrentScaling or DelayedScaling"]
    size, widths = jnp.dtype(plan.dtype).itemsize if weights[0].recipe is None else 1, plan.local_widths(weights)
    if size > 2:
        return [f"it multiplies bfloat16, float16 or FP8, not {jnp.dtype(plan.dtype).name}; cast the input"]
    if any(width * size % _ALIGNMENT for width in widths):
        multiple = _ALIGNMENT // size
        return [f"one device's weights must have multiples of {multiple} features, not {widths}; pad them"]
    tokens, is_mlp = math.prod(plan.local_token_shape), len(plan.products) > 1
    if plan.group.size == 1 or not (tokens and all(widths)):  # No kernel is launched.
        return []
    outer = 1 if is_mlp else math.prod(plan.local_token_shape[: plan.tokens.sequence_dim])
    gather, scatter = (
        Tiling(Tiles(), gathers, plan.group.size, outer, tokens // outer, depth, width, size, size, widths[0] * size)
        for gathers, (depth, width) in ((True, widths), (False, widths[::-1]))
    )
    if gather.parcel[1] > gather.cargo_bytes:
        return [f"it sends no fewer than {LINE} bytes at a time; use {LINE // size} features, or a longer sequence"]
    steps = max(each.ranks * each.count * (each.steps + each.pieces) for each in (gather, scatter))
    if peers == INTERPRETED and steps > _MOST_INTERPRETED_STEPS:
        return [
            f"a CPU interprets at most {_MOST_INTERPRETED_STEPS} steps of a kernel, and this takes {steps}; "
            "use smaller sizes, or Hopper GPUs"
        ]
    return []
