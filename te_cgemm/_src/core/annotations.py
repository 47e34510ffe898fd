"""What the layers tell `explain` and `check`, in the name that XLA keeps for each instruction."""

import re
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from te_cgemm._src.core.cost.work import GROUPED_GEMM, KernelCost

OVERFLOW = "te_cgemm_overflow"  # Names a loop that makes no trip unless routing is uneven.
BESIDE_GEMM = "te_cgemm_beside_gemm"  # Names a collective on one piece that the GEMM of another should hide.
_GROUPED_COST = re.compile(r"te_cgemm_grouped_(\d+)_(\d+)_(\d+)_(\d+)")
_COST = re.compile(r"te_cgemm_work((?:_\d+){5,})")
_SCOPE = re.compile(r"te_cgemm\.([\w-]+)\.(\w+)\.(forward|backward|routing)")
_TRANSFORMS = re.compile(r"\bjit\([^()]*\)|\w+\(|\)")
_NOT_LAYERS = frozenset({"shard_map", "while", "body", "checkpoint", "rematted_computation", "closed_call", "remat2"})


def layers_in(name_stack: str) -> list[str]:
    """Return the names of the user's modules in one of JAX's name stacks."""
    names = dict.fromkeys(_TRANSFORMS.sub("", name_stack).split("/"))
    return [name for name in names if name and name not in _NOT_LAYERS]


class Scope(NamedTuple):
    """One pass of one product."""

    backend: str
    op: str
    direction: str

    def __str__(self) -> str:
        return ".".join(("te_cgemm", *self))

    @staticmethod
    def read(op_name: str) -> "Scope | None":
        found = _SCOPE.search(op_name)
        return Scope(*found.groups()) if found else None


class CostAnnotation(NamedTuple):
    """The work of a GEMM kernel that makes its own transfer."""

    needed_flops: int
    flops: int  # It includes what is lost to tile and wave quantization.
    lone_flops: int  # The FLOPs before the first byte can be sent, or after the last has arrived.
    operand_bits: int
    sent_bytes: int
    axes: tuple[int, ...]  # The indices of the mesh axes over which it sends.

    def scope(self) -> AbstractContextManager[None]:
        return jax.named_scope("_".join(map(str, ("te_cgemm_work", *self[:-1], *self.axes))))

    @staticmethod
    def read(op_name: str) -> "CostAnnotation | None":
        if not (found := _COST.search(op_name)):
            return None
        needed_flops, flops, lone_flops, bits, sent, *axes = map(int, found[1].split("_")[1:])
        return CostAnnotation(needed_flops, flops, lone_flops, bits, sent, tuple(axes))


class GroupedCostAnnotation(NamedTuple):
    """A grouped GEMM's work if its groups are even."""

    needed_flops: int
    flops: int  # It includes the tiles that are computed for two groups.
    operand_bits: int
    traffic: int

    @property
    def cost(self) -> KernelCost:
        return KernelCost(self.traffic, self.flops, self.operand_bits, kind=GROUPED_GEMM)

    def scope(self) -> AbstractContextManager[None]:
        return jax.named_scope("_".join(map(str, ("te_cgemm_grouped", *self))))

    @staticmethod
    def read(op_name: str) -> "GroupedCostAnnotation | None":
        found = _GROUPED_COST.search(op_name)
        return GroupedCostAnnotation(*map(int, found.groups())) if found else None
