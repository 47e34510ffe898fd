"""What we have of `transformer_engine.jax.flax.moe`."""

from te_cgemm.flax import MoEBlock as _MoEBlock

__all__ = ["_MoEBlock"]
