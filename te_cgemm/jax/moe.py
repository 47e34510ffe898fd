"""What we have of `transformer_engine.jax.moe`."""

from te_cgemm import moe

__all__ = ["moe"]
