"""Causal attention on each device's own heads."""

from te_cgemm._src.tools.models.attention import causal_attention

__all__ = ["causal_attention"]
