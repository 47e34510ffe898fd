"""What we have of `transformer_engine.common`."""

from te_cgemm.common import recipe

__all__ = ["recipe"]
