"""The layers of `te_cgemm.flax`, for NNX."""

from te_cgemm._src.modules.nnx import DenseGeneral, Fp8Meta, LayerNormDenseGeneral, LayerNormMLP

__all__ = ["DenseGeneral", "Fp8Meta", "LayerNormDenseGeneral", "LayerNormMLP"]
