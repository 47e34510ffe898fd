"""What we have of `transformer_engine.jax.dense`."""

from te_cgemm import dense

__all__ = ["dense"]
