"""Transformer Engine's logical axis names, and their translation to mesh axes."""

from te_cgemm._src.core.logical import *  # noqa: F403
from te_cgemm._src.core.logical import __all__ as __all__
