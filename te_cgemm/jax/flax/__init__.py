"""What we have of `transformer_engine.jax.flax`."""

from te_cgemm.flax import (
    DenseGeneral,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    extend_logical_axis_rules,
    make_dot_general_cls,
)
from te_cgemm.jax.flax import module

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
    "module",
]
