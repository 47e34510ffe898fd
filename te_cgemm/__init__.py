"""Tensor-parallel JAX layers that hide their all-gathers and reduce-scatters behind the GEMMs."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from te_cgemm import flax as flax
    from te_cgemm import nnx as nnx
    from te_cgemm import recipe as recipe
    from te_cgemm import sharding as sharding
    from te_cgemm.backends.te.job import collective_gemm_bootstrap as collective_gemm_bootstrap
    from te_cgemm.checking.gradients import check_gradients as check_gradients
    from te_cgemm.collectives import CollectiveOp as CollectiveOp
    from te_cgemm.collectives import CollectiveOpSet as CollectiveOpSet
    from te_cgemm.collectives import noop_collective_op_set as noop_collective_op_set
    from te_cgemm.context import MeshResource as MeshResource
    from te_cgemm.context import autocast as autocast
    from te_cgemm.context import fp8_autocast as fp8_autocast
    from te_cgemm.context import global_shard_guard as global_shard_guard
    from te_cgemm.data.batches import shard_batches as shard_batches
    from te_cgemm.data.shards import from_local_shards as from_local_shards
    from te_cgemm.data.shards import local_shards as local_shards
    from te_cgemm.hardware import Hardware as Hardware
    from te_cgemm.launch.join import initialize as initialize
    from te_cgemm.mesh import make_mesh as make_mesh
    from te_cgemm.ops.dense import dense as dense
    from te_cgemm.ops.dense import gemm as gemm
    from te_cgemm.ops.hook import collective_dot_general as collective_dot_general
    from te_cgemm.ops.layernorm_dense import layernorm_dense as layernorm_dense
    from te_cgemm.ops.layernorm_mlp import layernorm_mlp as layernorm_mlp
    from te_cgemm.ops.shared_gather import share_gather as share_gather
    from te_cgemm.quantization.sets import NVTE_FP8_COLLECTION_NAME as NVTE_FP8_COLLECTION_NAME
    from te_cgemm.quantization.sets import QuantizerFactory as QuantizerFactory
    from te_cgemm.quantization.sets import noop_quantizer_set as noop_quantizer_set
    from te_cgemm.quantization.sets import update_collections as update_collections
    from te_cgemm.schedule.explain import explain as explain
    from te_cgemm.schedule.target import compiler_options as compiler_options
    from te_cgemm.schedule.target import h100_devices as h100_devices
    from te_cgemm.selection.choice import use_backend as use_backend

__version__ = "0.1.0"

# Names load on first use, so that starting ranks and `--help` do not wait for JAX.
_SUBMODULES = ("flax", "nnx", "recipe", "sharding")
_NAMES_BY_MODULE = {
    "backends.te.job": ("collective_gemm_bootstrap",),
    "checking.gradients": ("check_gradients",),
    "collectives": ("CollectiveOp", "CollectiveOpSet", "noop_collective_op_set"),
    "context": ("MeshResource", "autocast", "fp8_autocast", "global_shard_guard"),
    "launch.join": ("initialize",),
    "mesh": ("make_mesh",),
    "ops.dense": ("dense", "gemm"),
    "ops.layernorm_dense": ("layernorm_dense",),
    "ops.layernorm_mlp": ("layernorm_mlp",),
    "ops.hook": ("collective_dot_general",),
    "ops.shared_gather": ("share_gather",),
    "data.batches": ("shard_batches",),
    "data.shards": ("from_local_shards", "local_shards"),
    "hardware": ("Hardware",),
    "quantization.sets": ("NVTE_FP8_COLLECTION_NAME", "QuantizerFactory", "noop_quantizer_set", "update_collections"),
    "schedule.explain": ("explain",),
    "schedule.target": ("compiler_options", "h100_devices"),
    "selection.choice": ("use_backend",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
