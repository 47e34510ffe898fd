"""What stands between this process and TE's kernels. This imports no JAX unless TE is installed."""

import functools
import importlib
import importlib.util
import inspect
import re
from types import ModuleType

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.hardware import gpus

_OLDEST = (2, 17)  # Earlier ones have the same rule, and another bootstrap.
# We call this rule ourselves, so a release that changes it must not be called blindly.
_PARTITION_PARAMETERS = (
    "out_dtype contracting_dims scaling_mode use_split_accumulator transpose_batch_sequence sequence_dim is_outer "
    "collective_op mesh arg_infos result_infos"
)


def is_installed() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None


def gemm_module() -> ModuleType:
    return importlib.import_module("transformer_engine.jax.cpp_extensions.gemm")


def hardware_problems() -> list[str]:
    if not gpus.visible_gpus():
        return ["no NVIDIA GPU is visible"]
    if Variable.SHARE_GPUS.is_on():
        return ["the ranks share a GPU"]
    return [] if gpus.has_nvlink() else ["`nvidia-smi topo -m` does not show NVLink between every pair of GPUs"]


@functools.cache
def breakage() -> str:
    """Return why the TE that is installed cannot be used, or "" if it can."""
    try:
        parameters = inspect.signature(gemm_module().GemmPrimitive.partition).parameters
    except Exception as error:  # A missing library shows as OSError, RuntimeError or AssertionError.
        return (
            f"Transformer Engine is installed but does not load ({type(error).__name__}: {error}); "
            "build it again for this JAX"
        )
    release = importlib.import_module("transformer_engine").__version__
    major_and_minor = tuple(map(int, re.findall(r"\d+", release)[:2]))
    if major_and_minor < _OLDEST:
        return f"Transformer Engine {release} cannot be started by te_cgemm; install transformer-engine 2.21"
    if list(parameters) != _PARTITION_PARAMETERS.split():
        return "this release of Transformer Engine has another GEMM interface; install transformer-engine 2.21"
    return ""


def software_problems() -> list[str]:
    if not is_installed():
        return ['Transformer Engine is not installed; add it with `pip install ".[te]"` in the te_cgemm checkout']
    if breakage():
        return [breakage()]
    return [] if gemm_module().GemmPrimitive.enabled() else ["NVTE_JAX_CUSTOM_CALLS turns TE's GemmPrimitive off"]
