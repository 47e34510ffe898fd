"""Which collective a GEMM is fused with."""

import enum
from dataclasses import dataclass

from te_cgemm._src.compat.pickles import public_in


@public_in("te_cgemm")
class CollectiveOp(enum.Enum):
    """The collective over the TPSP axis that goes with a GEMM. `NONE` leaves communication to XLA."""

    NONE = "none"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"

    @property
    def is_none(self) -> bool:
        return self is CollectiveOp.NONE

    @property
    def is_all_gather(self) -> bool:
        return self is CollectiveOp.ALL_GATHER

    @property
    def is_reduce_scatter(self) -> bool:
        return self is CollectiveOp.REDUCE_SCATTER


_TRANSPOSE = {
    CollectiveOp.NONE: CollectiveOp.NONE,
    CollectiveOp.ALL_GATHER: CollectiveOp.REDUCE_SCATTER,
    CollectiveOp.REDUCE_SCATTER: CollectiveOp.ALL_GATHER,
}


@public_in("te_cgemm")
@dataclass(frozen=True)
class CollectiveOpSet:
    """A layer's two collectives. Make one with :meth:`create`. It is hashable, so it can be a static argument.

    Args:
        forward, backward: The collective of the output, and the one that the input's gradient needs.
    """

    forward: CollectiveOp
    backward: CollectiveOp

    @staticmethod
    def create(forward_collective_op: CollectiveOp) -> "CollectiveOpSet":
        """Return the set for `forward_collective_op`. Each collective's backward pass is the other one."""
        forward = require_op("forward_collective_op", forward_collective_op)
        return CollectiveOpSet(forward, _TRANSPOSE[forward])


def require_op(argument: str, value: object) -> CollectiveOp:
    if not isinstance(value, CollectiveOp):
        raise TypeError(f"{argument}={value!r}: pass te_cgemm.CollectiveOp.NONE, .ALL_GATHER or .REDUCE_SCATTER.")
    return value


def forward_op(argument: str, value: object) -> CollectiveOp:
    """Validate a user's op set, and return its forward collective."""
    if not isinstance(value, CollectiveOpSet):
        raise TypeError(f"{argument}={value!r}: pass te_cgemm.CollectiveOpSet.create(te_cgemm.CollectiveOp...).")
    if value != CollectiveOpSet.create(value.forward):
        raise ValueError(
            f"{argument}={value}: the backward op must be the transpose of the forward op. "
            f"Use CollectiveOpSet.create({value.forward})."
        )
    return value.forward


noop_collective_op_set = CollectiveOpSet.create(CollectiveOp.NONE)
