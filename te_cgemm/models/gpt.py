"""A decoder-only transformer."""

from te_cgemm._src.partition.mesh import DP_AXIS, FSDP_AXIS, TPSP_AXIS
from te_cgemm._src.tools.models.gpt import EPSILON, RULES, TOKENS, Block, Gpt, padded_vocabulary

__all__ = ["DP_AXIS", "EPSILON", "FSDP_AXIS", "RULES", "TOKENS", "TPSP_AXIS", "Block", "Gpt", "padded_vocabulary"]
