"""What we have of `transformer_engine.jax.dense`."""

from te_cgemm import dense, grouped_dense

__all__ = ["dense", "grouped_dense"]
