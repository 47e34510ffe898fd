"""A training step with AdamW."""

from te_cgemm._src.tools.models.training import Trainer

__all__ = ["Trainer"]
