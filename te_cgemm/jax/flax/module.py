"""What we have of `transformer_engine.jax.flax.module`."""

from te_cgemm.flax import DenseGeneral, LayerNorm, LayerNormDenseGeneral, LayerNormMLP, make_dot_general_cls

__all__ = ["DenseGeneral", "LayerNorm", "LayerNormDenseGeneral", "LayerNormMLP", "make_dot_general_cls"]
