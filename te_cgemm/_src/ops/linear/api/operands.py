"""Which operand of a hook's dot or an einsum is the input, and which is the weights."""

from typing import NamedTuple

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.core.mesh import roles_of


class Operand(NamedTuple):
    ndim: int
    contracted: tuple[int, ...]
    ends_the_result: bool
    has_ellipsis: bool = False

    @property
    def free_dims(self) -> int:
        return self.ndim - len(self.contracted)

    @property
    def contracts_late(self) -> int:
        """Return 1 if its last dims are contracted, -1 if its first are, and else 0."""
        dims = sorted(self.contracted)
        return (dims == list(range(self.free_dims, self.ndim))) - (dims == list(range(len(dims))))


def index_of_input(lhs: Operand, rhs: Operand, op: CollectiveOp, axes: tuple[LogicalAxes, LogicalAxes]) -> int:
    """Return 0 or 1. `axes` are the input's and the weights' logical axes, whose lengths may settle it.

    Failing those and an ellipsis, three clues vote: the input is contracted later, has more other dims, and does not
    give the result its last dim. On global arrays a wrong vote only costs transfers. On shards it would change the
    result, so there a close vote is refused.
    """

    def fits_the_axes(operand: Operand) -> int:
        as_input, as_weights = (bool(names) and len(names or ()) == operand.ndim for names in axes)
        return as_input - as_weights

    if declared := fits_the_axes(lhs) - fits_the_axes(rhs) or lhs.has_ellipsis - rhs.has_ellipsis:
        return int(declared < 0)
    by_position = lhs.contracts_late - rhs.contracts_late
    by_rank = (lhs.free_dims > rhs.free_dims) - (lhs.free_dims < rhs.free_dims)
    votes_for_lhs = by_position + by_rank + (rhs.ends_the_result - lhs.ends_the_result)
    if (abs(votes_for_lhs) < 2 or votes_for_lhs * by_rank < 0) and _runs_on_shards(op):
        raise ValueError(
            f"{op} inside a shard_map cannot tell which operand is the input. They have {lhs.ndim} and {rhs.ndim} "
            f"dims, of which {lhs.contracted} and {rhs.contracted} are contracted. Pass input_axes, with a name or "
            "None for each of the input's dims, and give the input a batch dim if the weights have as many. In an "
            'einsum, "..." also marks the input.'
        )
    return int((votes_for_lhs or by_position or by_rank) < 0)


def _runs_on_shards(op: CollectiveOp) -> bool:
    mesh = ambient_mesh()
    return not op.is_none and mesh is not None and not set(roles_of(mesh).tpsp).isdisjoint(mesh.manual_axes)
