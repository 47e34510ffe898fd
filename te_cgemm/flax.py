"""Linen layers with the arguments, parameters and results of Transformer Engine's."""

from te_cgemm._src.core.logical import extend_logical_axis_rules
from te_cgemm._src.modules.linen import DenseGeneral, LayerNorm, LayerNormDenseGeneral, LayerNormMLP
from te_cgemm._src.modules.linen_hook import make_dot_general_cls
from te_cgemm._src.modules.linen_moe import MoEBlock

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MoEBlock",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
]
