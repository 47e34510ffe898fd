"""The sizes of a model."""

from te_cgemm._src.core.workload.shapes import Shapes

__all__ = ["Shapes"]
