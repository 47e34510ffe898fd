"""FP8 recipes, with Transformer Engine's names and defaults."""

from te_cgemm._src.fp8.recipes import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling, Recipe

__all__ = ["DelayedScaling", "Float8CurrentScaling", "Format", "MXFP8BlockScaling", "Recipe"]
