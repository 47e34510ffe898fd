"""A training step with AdamW."""

from te_cgemm._src.tools.models.training import Batch, State, Trainer

__all__ = ["Batch", "State", "Trainer"]
