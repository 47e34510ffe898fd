"""The file in which `tune` and `te-cgemm bench --save` record the fastest backends."""

from te_cgemm._src.core.winners import read, save

__all__ = ["read", "save"]
