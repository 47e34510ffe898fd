"""Which operand of a hook's dot or an einsum is the input, and which is the weights."""

from typing import NamedTuple

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.core.mesh import roles_of


class OperandDims(NamedTuple):
    """The part that an operand's dims play in a product."""

    ndim: int
    contracted: tuple[int, ...]
    ends_the_result: bool
    has_ellipsis: bool = False

    @property
    def free_dims(self) -> int:
        return self.ndim - len(self.contracted)

    @property
    def contracts_late(self) -> int:
        """A score of 1 if only its last dims are contracted, -1 if only its first are, and else 0."""
        dims = sorted(self.contracted)
        are_last = dims == list(range(self.free_dims, self.ndim))
        are_first = dims == list(range(len(dims)))
        return int(are_last) - int(are_first)


def index_of_input(lhs: OperandDims, rhs: OperandDims, op: CollectiveOp, axes: tuple[LogicalAxes, LogicalAxes]) -> int:
    """Return 0 or 1. `axes` are the input's and the weights' logical axes, whose lengths may settle it.

    Failing those and an ellipsis, three clues vote: the input is contracted later, has more other dims, and does not
    give the result its last dim. On global arrays a wrong vote only costs transfers. On shards it would change the
    result, so there a close vote is refused.
    """

    def fits_the_axes(operand: OperandDims) -> int:
        as_input, as_weights = (bool(names and len(names) == operand.ndim) for names in axes)
        return _compare(as_input, as_weights)

    # Each score is positive if it speaks for lhs, and negative if it speaks for rhs.
    by_axes = fits_the_axes(lhs) - fits_the_axes(rhs)
    declared = by_axes or _compare(lhs.has_ellipsis, rhs.has_ellipsis)
    if declared:
        return 0 if declared > 0 else 1
    by_position = lhs.contracts_late - rhs.contracts_late
    by_rank = _compare(lhs.free_dims, rhs.free_dims)
    by_result = _compare(rhs.ends_the_result, lhs.ends_the_result)
    votes = by_position + by_rank + by_result
    is_close = abs(votes) < 2 or votes * by_rank < 0
    if is_close and _runs_on_shards(op):
        raise ValueError(
            f"{op} inside a shard_map cannot tell which operand is the input. They have {lhs.ndim} and {rhs.ndim} "
            f"dims, of which {lhs.contracted} and {rhs.contracted} are contracted. Pass input_axes, with a name or "
            "None for each of the input's dims, and give the input a batch dim if the weights have as many. In an "
            'einsum, "..." also marks the input.'
        )
    verdict = votes or by_position or by_rank
    return 0 if verdict >= 0 else 1


def _compare(first: int, second: int) -> int:
    """Return the sign of `first - second`."""
    return int(first > second) - int(first < second)


def _runs_on_shards(op: CollectiveOp) -> bool:
    mesh = ambient_mesh()
    return not op.is_none and mesh is not None and not set(roles_of(mesh).tpsp).isdisjoint(mesh.manual_axes)
