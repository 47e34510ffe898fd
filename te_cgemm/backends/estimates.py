"""Modelled times of each backend's passes, from shapes alone, so that all ranks choose alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from te_cgemm import context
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

    def seconds(self, forward: str, backward: str) -> float:
        # A scan cannot reuse it. XLA then moves the second gather a layer ahead, among the FSDP transfers.
        reuses_gather = forward == "xla" and not context.link_is_shared()
        return self.forward_seconds(forward) + self._backward(backward, reuses_gather)

    def forward_seconds(self, backend: str) -> float:
        if backend == "xla":
            return self._whole_gemm + self._plain_collective
        return self._ring(self._chunk_gemm + self._reorder) + (0 if self.gathers else self._sum)

    def _backward(self, backend: str, reuses_gather: bool) -> float:
        t, gemm, chunk_gemm = self.ring_size, self._whole_gemm, self._chunk_gemm + self._reorder
        if backend == "ring":
            accumulator = 4 * self.hidden * self.features
            exposed = 2 * accumulator * self.hardware.exposed_accumulator_traffic / self.hardware.memory_bandwidth
            term, rounding = self._chunk_gemm + exposed, self.hardware.kernel(1.5 * accumulator)
            if self.gathers:
                return self._ring(chunk_gemm) + self._ring(term) + self._sum + rounding
            return self._ring(chunk_gemm + self._reorder + term) + rounding
        if backend == "ring-bulk" and self.gathers:
            return 2 * max(gemm, self._collective) + self._copy(t * self.features) * (
                self.has_outer_dim and self.in_order
            )
        if backend == "ring-bulk":
            return (
                self._ring(chunk_gemm + self._copy(self.hidden))
                + gemm
                + self._copy(t * self.features) * (not self.in_order)
            )
        if not self.gathers:
            return self._plain_collective + 2 * gemm
        return gemm + max(gemm, self._collective) + self._transpose + (0 if reuses_gather else self._plain_collective)

    def _ring(self, step: float) -> float:
        return step + (self.ring_size - 1) * max(step, self.hardware.transfer(self._narrow_bytes))

    def _gemm(self, rows: int) -> float:
        entries = rows * (self.hidden + self.features) + self.hidden * self.features
        return self.hardware.kernel(entries * self.itemsize, 2 * rows * self.hidden * self.features)

    def _copy(self, width: int) -> float:
        return self.hardware.kernel(2 * self.rows * width * self.itemsize)

    @property
    def _narrow_bytes(self) -> int:
        return self.rows * self.hidden * self.itemsize

    @property
    def _chunk_gemm(self) -> float:
        return self._gemm(self.rows)

    @property
    def _whole_gemm(self) -> float:
        return self._gemm(self.ring_size * self.rows)

    @property
    def _reorder(self) -> float:
        return self._copy(self.features) * self.in_order

    @property
    def _sum(self) -> float:
        return self.hardware.kernel((self.ring_size + 1) * self._narrow_bytes)

    @property
    def _collective(self) -> float:
        return self.hardware.transfer((self.ring_size - 1) * self._narrow_bytes)

    @property
    def _transpose(self) -> float:
        """A plain collective along the sequence needs that dim outermost."""
        return self._copy(self.ring_size * min(self.hidden, self.features)) * self.has_outer_dim

    @property
    def _plain_collective(self) -> float:
        return self._collective + self._transpose
