"""What we have of `transformer_engine.jax`."""

from te_cgemm import NVTE_FP8_COLLECTION_NAME, MeshResource, autocast, fp8_autocast, update_collections
from te_cgemm.jax import (
    checkpoint_policies,
    cpp_extensions,
    dense,
    flax,
    layernorm_dense,
    layernorm_mlp,
    moe,
    quantize,
    sharding,
)

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "autocast",
    "checkpoint_policies",
    "cpp_extensions",
    "dense",
    "flax",
    "fp8_autocast",
    "layernorm_dense",
    "layernorm_mlp",
    "moe",
    "quantize",
    "sharding",
    "update_collections",
]
