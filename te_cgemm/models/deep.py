"""Hundreds of tiny linear layers."""

from te_cgemm._src.tools.models.deep import Deep

__all__ = ["Deep"]
