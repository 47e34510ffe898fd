"""The terms in which a backend describes a pass, and `explain` a compiled program, for the one cost model to price."""

from collections.abc import Sequence
from typing import NamedTuple

from te_cgemm._src.hardware.calibration import CollectiveKind

# Kernels that fall short of a library GEMM's rate.
ATTENTION = "attention"
OWN_GEMM = "own GEMM"
GROUPED_GEMM = "grouped GEMM"


class KernelCost(NamedTuple):
    """One kernel. Traffic is in bytes."""

    traffic: float
    flops: int = 0
    operand_bits: int = 16
    accumulator_traffic: int = 0
    kind: str = ""
    unpriced: str = ""  # What it is, if its traffic does not set its time.
    k: int = 0  # A library GEMM's contracted length. A short one, or few outputs, lowers its rate.


class Send(NamedTuple):
    """One device's part of a transfer."""

    kind: CollectiveKind
    wire_bytes: int


class Step(NamedTuple):
    """Kernels that run one after another, beside a transfer if there is one."""

    kernels: Sequence[KernelCost]
    send: Send | None = None
    wgrad_bytes: int = 0  # The size of a wgrad that is complete after this step, but for its all-reduce over DP.
    hides_all_reduce: bool = False  # That all-reduce runs beside this step.
    fuses: bool = False  # It is a copy that XLA merges into an elementwise kernel next to the layer, if there is one.
