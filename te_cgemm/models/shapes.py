"""The shapes of real models."""

from te_cgemm._src.tools.models.shapes import DEEP, PRESETS, Shapes

__all__ = ["DEEP", "PRESETS", "Shapes"]
