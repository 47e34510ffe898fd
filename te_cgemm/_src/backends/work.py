"""The terms in which a backend describes a pass, and `explain` a compiled program, for the one cost model to price."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from te_cgemm._src.config.calibration import Collective
from te_cgemm._src.partition.plan import Plan, WeightsPlan

# Kernels that fall short of a library GEMM's rate.
ATTENTION, OWN_GEMM, GROUPED_GEMM = "attention", "own GEMM", "grouped GEMM"


class Work(NamedTuple):
    """One kernel. Traffic is in bytes."""

    traffic: float
    flops: int = 0
    operand_bits: int = 16
    accumulator_traffic: int = 0
    kind: str = ""
    unpriced: str = ""  # What it is, if its traffic does not set its time.
    k: int = 0  # The length of a library GEMM's sums. Short ones, or few of them, lower its rate.


class Send(NamedTuple):
    """One device's part of a transfer."""

    kind: Collective
    wire_bytes: int


class Step(NamedTuple):
    """Kernels that run one after another, beside a transfer if there is one."""

    kernels: Sequence[Work]
    send: Send | None = None
    weights_grad: int = 0  # The bytes of one that is complete after this step, but for its sum over DP.
    hides_sum: bool = False  # That sum runs beside this step.
    fuses: bool = False  # It is a copy that XLA merges into an elementwise kernel next to the layer, if there is one.


@dataclass(frozen=True)
class Sizes:
    """One product on one device. A chunk is [rows, hidden] when narrow and [rows, features] when wide.

    They come from shapes alone, so that all ranks choose alike.
    """

    gathers: bool
    ranks: int
    rows: int
    hidden: int
    features: int
    itemsize: int
    has_outer_dim: bool
    in_order: bool
    in_fp8: bool = False  # Operands and gathers then take one byte an entry. Partial sums do not.
    first_features: int = 0  # Those of the call's first product, which in an MLP comes before this one.
    may_have_siblings: bool = False

    @staticmethod
    def of(plan: Plan, weights: Sequence[WeightsPlan], in_order: bool, in_fp8: bool = False) -> "Sizes":
        shard = plan.narrow_shard
        has_outer_dim = math.prod(shard[: plan.tokens.sequence_dim]) > 1 and len(plan.products) == 1  # An MLP has none.
        sizes = (plan.group.size, math.prod(shard), *plan.local_widths(weights), plan.dtype.itemsize)
        _, first_features = plan.local_widths(plan.products[0])
        gathers = weights[0].op.is_all_gather
        return Sizes(gathers, *sizes, has_outer_dim, in_order, in_fp8, first_features, plan.may_have_siblings)

    @property
    def tokens(self) -> int:
        """Those of the whole group."""
        return self.ranks * self.rows

    @property
    def operand_size(self) -> int:
        return 1 if self.in_fp8 else self.itemsize

    @property
    def operand_bits(self) -> int:
        return 8 if self.in_fp8 else 16

    def chunk_bytes(self, gathered: bool) -> int:
        return self.rows * self.hidden * (self.operand_size if gathered else self.itemsize)

    def collective_bytes(self, gathered: bool) -> int:
        return (self.ranks - 1) * self.chunk_bytes(gathered)

    def collective(self, gathered: bool) -> Send:
        return Send(Collective.ALL_GATHER if gathered else Collective.REDUCE_SCATTER, self.collective_bytes(gathered))

    def output(self, tokens: int) -> Work:
        return self._gemm(tokens, k=self.hidden if self.gathers else self.features)

    def dgrad(self, tokens: int) -> Work:
        return self._gemm(tokens, k=self.features if self.gathers else self.hidden)

    def wgrad(self, tokens: int) -> Work:
        return self._gemm(tokens, k=tokens)

    def _gemm(self, tokens: int, k: int) -> Work:
        entries = tokens * (self.hidden + self.features) + self.hidden * self.features
        return Work(entries * self.operand_size, 2 * tokens * self.hidden * self.features, self.operand_bits, k=k)

    @property
    def weights_grad(self) -> Step:
        """Marks the point at which it is complete."""
        return Step([], weights_grad=self.hidden * self.features * self.itemsize)

    def copy(self, width: int) -> Work:
        return Work(2 * self.rows * width * self.itemsize)

    def ring(self, kernels: Sequence[Work], gathered: bool) -> list[Step]:
        """`kernels` for each chunk, beside the transfer of the next."""
        kind = Collective.SWAP_PERMUTE if self.ranks == 2 else Collective.RING_PERMUTE
        return [Step(kernels, Send(kind, self.chunk_bytes(gathered)))] * (self.ranks - 1) + [Step(kernels)]
