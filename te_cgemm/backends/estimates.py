"""The terms of the backends' modelled times. They come from shapes alone, so that all ranks choose alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from te_cgemm.hardware import Hardware
from te_cgemm.plan import Plan, Weight


@dataclass(frozen=True)
class Estimate:
    """One product on one device. A chunk is [rows, hidden] when narrow and [rows, features] when wide."""

    gathers: bool
    ring_size: int
    rows: int
    hidden: int
    features: int
    itemsize: int
    has_outer_dim: bool
    in_order: bool
    hardware: Hardware

    @staticmethod
    def of(plan: Plan, weights: Sequence[Weight], in_order: bool) -> "Estimate":
        shard, (hidden, features) = plan.narrow_shard, plan.local_widths(weights)
        # An MLP flattens its tokens.
        has_outer_dim = math.prod(shard[: plan.tokens.sequence_dim]) > 1 and len(weights) == len(plan.weights)
        sizes = (plan.group.size, math.prod(shard), hidden, features, jnp.dtype(plan.dtype).itemsize)
        return Estimate(weights[0].op.is_all_gather, *sizes, has_outer_dim, in_order, Hardware())

    def ring(self, step: float) -> float:
        return step + (self.ring_size - 1) * max(step, self.hardware.transfer(self.narrow_bytes))

    def _gemm(self, rows: int) -> float:
        entries = rows * (self.hidden + self.features) + self.hidden * self.features
        return self.hardware.kernel(entries * self.itemsize, 2 * rows * self.hidden * self.features)

    def copy(self, width: int) -> float:
        return self.hardware.kernel(2 * self.rows * width * self.itemsize)

    @property
    def narrow_bytes(self) -> int:
        return self.rows * self.hidden * self.itemsize

    @property
    def chunk_gemm(self) -> float:
        return self._gemm(self.rows)

    @property
    def whole_gemm(self) -> float:
        return self._gemm(self.ring_size * self.rows)

    @property
    def reorder(self) -> float:
        return self.copy(self.features) * self.in_order

    @property
    def sum(self) -> float:
        return self.hardware.kernel((self.ring_size + 1) * self.narrow_bytes)

    @property
    def collective(self) -> float:
        return self.hardware.transfer((self.ring_size - 1) * self.narrow_bytes)

    @property
    def transpose(self) -> float:
        """A plain collective along the sequence needs that dim outermost."""
        return self.copy(self.ring_size * min(self.hidden, self.features)) * self.has_outer_dim

    @property
    def plain_collective(self) -> float:
        return self.collective + self.transpose
