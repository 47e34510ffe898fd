"""The file in which `te-cgemm bench --save` records the fastest backends."""

from te_cgemm._src.selection.winners import read, save

__all__ = ["read", "save"]
