"""The layers of `te_cgemm.flax`, for NNX."""

from te_cgemm._src.modules.nnx import (
    DenseGeneral,
    DotGeneral,
    Fp8Meta,
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    MoEBlock,
    _AxisNames,  # noqa: F401  Pickled states name it.
    make_dot_general_cls,
)

__all__ = [
    "DenseGeneral",
    "DotGeneral",
    "Fp8Meta",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MoEBlock",
    "make_dot_general_cls",
]
