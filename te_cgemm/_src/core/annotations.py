"""What the layers tell `explain` and `check`, in the name that XLA keeps for each instruction."""

import re
from typing import Any, NamedTuple

import jax

from te_cgemm._src.core.cost.work import GROUPED_GEMM, KernelCost

OVERFLOW = "te_cgemm_overflow"  # Names a loop that makes no trip unless routing is uneven.
BESIDE_GEMM = "te_cgemm_beside_gemm"  # Names a collective on one piece that the GEMM of another should hide.
_GROUPED = re.compile(r"te_cgemm_grouped_(\d+)_(\d+)_(\d+)_(\d+)")
_NAME = re.compile(r"te_cgemm_work((?:_\d+){5,})")
_SCOPE = re.compile(r"te_cgemm\.([\w-]+)\.(\w+)\.(forward|backward|routing)")


class Scope(NamedTuple):
    """One pass of one product."""

    backend: str
    op: str
    direction: str

    def __str__(self) -> str:
        return ".".join(("te_cgemm", *self))

    @staticmethod
    def read(op_name: str) -> "Scope | None":
        return Scope(*found.groups()) if (found := _SCOPE.search(op_name)) else None


class CostAnnotation(NamedTuple):
    """A GEMM that makes its own transfer."""

    needed_flops: int
    flops: int  # With what whole tiles and whole waves of them waste.
    lone_flops: int  # Those before the first byte can leave, or after the last has come.
    operand_bits: int
    sent_bytes: int
    axes: tuple[int, ...]  # Their places among the mesh's.

    def scope(self) -> Any:
        return jax.named_scope("_".join(map(str, ("te_cgemm_work", *self[:-1], *self.axes))))

    @staticmethod
    def read(op_name: str) -> "CostAnnotation | None":
        if not (found := _NAME.search(op_name)):
            return None
        needed_flops, flops, lone_flops, bits, sent, *axes = map(int, found[1].split("_")[1:])
        return CostAnnotation(needed_flops, flops, lone_flops, bits, sent, tuple(axes))


class GroupedCostAnnotation(NamedTuple):
    """A grouped GEMM's work if its groups are even."""

    needed_flops: int
    flops: int  # With the tiles that are computed for two groups.
    operand_bits: int
    traffic: int

    @property
    def cost(self) -> KernelCost:
        return KernelCost(self.traffic, self.flops, self.operand_bits, kind=GROUPED_GEMM)

    def scope(self) -> Any:
        return jax.named_scope("_".join(map(str, ("te_cgemm_grouped", *self))))

    @staticmethod
    def read(op_name: str) -> "GroupedCostAnnotation | None":
        return GroupedCostAnnotation(*map(int, found.groups())) if (found := _GROUPED.search(op_name)) else None
