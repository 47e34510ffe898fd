"""Policies for `jax.checkpoint`, under Transformer Engine's names."""

from te_cgemm._src.core.remat import (
    checkpoint_dots_and_te_gemms,
    dots_and_te_gemms_with_no_batch_dims,
    te_gemms_saveable,
)

__all__ = ["checkpoint_dots_and_te_gemms", "dots_and_te_gemms_with_no_batch_dims", "te_gemms_saveable"]
