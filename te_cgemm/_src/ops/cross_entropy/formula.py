"""The options that decide the value of the loss."""

from typing import NamedTuple


class Formula(NamedTuple):
    vocabulary: int  # Later columns are padding.
    z_loss: float = 0.0
    softcap: float | None = None
    label_smoothing: float = 0.0
