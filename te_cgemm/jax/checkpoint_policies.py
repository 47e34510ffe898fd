"""What we have of `transformer_engine.jax.checkpoint_policies`."""

from te_cgemm.checkpoint_policies import (
    checkpoint_dots_and_te_gemms,
    dots_and_te_gemms_with_no_batch_dims,
    te_gemms_saveable,
)

__all__ = ["checkpoint_dots_and_te_gemms", "dots_and_te_gemms_with_no_batch_dims", "te_gemms_saveable"]
