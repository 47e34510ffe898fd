"""What we have of `transformer_engine.common.recipe`."""

from te_cgemm.recipe import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling, Recipe

__all__ = ["DelayedScaling", "Float8CurrentScaling", "Format", "MXFP8BlockScaling", "Recipe"]
