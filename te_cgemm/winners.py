"""The file in which `te-cgemm bench --save` records the fastest backends."""

from te_cgemm._src.core.winners import read, save

__all__ = ["read", "save"]
