"""A training step with AdamW."""

from te_cgemm._src.partition.mesh import FSDP_AXIS
from te_cgemm._src.tools.models.gpt import RULES
from te_cgemm._src.tools.models.training import Batch, State, Trainer

__all__ = ["FSDP_AXIS", "RULES", "Batch", "State", "Trainer"]
