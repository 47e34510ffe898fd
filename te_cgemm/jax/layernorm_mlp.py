"""What we have of `transformer_engine.jax.layernorm_mlp`."""

from te_cgemm import layernorm_mlp

__all__ = ["layernorm_mlp"]
