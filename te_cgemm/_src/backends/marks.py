"""What the layers tell `explain` and `check`, in the name that XLA keeps for each instruction."""

import re
from typing import Any, NamedTuple

import jax

_NAME = re.compile(r"te_cgemm_work((?:_\d+){5,})")
_SCOPE = re.compile(r"te_cgemm\.([\w-]+)\.(\w+)\.(forward|backward)")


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


class Mark(NamedTuple):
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
    def read(op_name: str) -> "Mark | None":
        if not (found := _NAME.search(op_name)):
            return None
        needed_flops, flops, lone_flops, bits, sent, *axes = map(int, found[1].split("_")[1:])
        return Mark(needed_flops, flops, lone_flops, bits, sent, tuple(axes))
