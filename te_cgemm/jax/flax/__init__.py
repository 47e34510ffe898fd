"""What we have of `transformer_engine.jax.flax`."""

from te_cgemm.flax import (
    DenseGeneral,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    extend_logical_axis_rules,
    make_dot_general_cls,
)
from te_cgemm.jax.flax import module, moe
from te_cgemm.jax.flax.moe import _MoEBlock

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "_MoEBlock",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
    "module",
    "moe",
]
