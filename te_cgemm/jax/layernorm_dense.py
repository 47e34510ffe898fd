"""What we have of `transformer_engine.jax.layernorm_dense`."""

from te_cgemm import layernorm_dense

__all__ = ["layernorm_dense"]
