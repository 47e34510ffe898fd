"""A decoder-only transformer."""

from te_cgemm._src.tools.models.gpt import EPSILON, RULES, Gpt, padded_vocabulary

__all__ = ["EPSILON", "RULES", "Gpt", "padded_vocabulary"]
