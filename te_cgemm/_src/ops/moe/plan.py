"""A call of `moe`, validated once into frozen values: where its tokens and weights lie, and its buffers' sizes."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from te_cgemm._src.core.layout import Layout, applied_axes, axes_in, dividing, only, without
from te_cgemm._src.core.mesh import AnyMesh, Axes, Roles, roles_of, size_of
from te_cgemm._src.core.plan import TokenPlan, Tokens, group_over
from te_cgemm._src.kernels.sm90.grouped_gemm.tiles import TILE

HEADROOM = 1.25
_MOST_ROUNDS = 16


class Buffers(NamedTuple):
    """In rows for each peer. The pieces are pipelined. What they leave of a queue follows in rounds."""

    pieces: int
    piece_rows: int
    round_rows: int  # Zero if the pieces hold the longest queue that there can be.


class Stored(NamedTuple):
    """An array of weights as the caller describes it."""

    shape: tuple[int, ...]
    named: Layout | None  # By its logical axes.
    typed: Layout
    reduced: frozenset[str]
    hidden_dim: int


@dataclass(frozen=True)
class ExpertPlan(TokenPlan):
    """Its group is that of EP."""

    weights: tuple[Layout, Layout]
    summed_axes: Axes  # All that split the tokens, with those of an enclosing shard_map.
    experts: int
    per_token: int
    hidden: int
    ffn: int
    dtype: Any
    capacity: int | None
    headroom: float

    @property
    def local_tokens(self) -> int:
        pairs = zip(self.tokens.shape, self.tokens.layout, strict=True)
        return math.prod(math.ceil(length / self.parts(axes)) for length, axes in pairs)

    @property
    def local_experts(self) -> int:
        return self.experts // self.group.size

    @property
    def visits(self) -> int:
        """Those that a device sends, and under even routing receives."""
        return self.local_tokens * self.per_token

    def buffers(self, pieces: int) -> Buffers:
        peers = self.group.size
        longest = min(self.local_tokens * min(self.per_token, self.local_experts), self.capacity or self.visits)
        usual = min(longest, math.ceil(self.headroom * self.visits / peers))
        rows = self._in_whole_tiles(usual / pieces)
        if (left := longest - pieces * rows) <= 0:
            return Buffers(pieces, rows, 0)
        # A round needs no more memory than the pieces, and a slight overflow costs little.
        return Buffers(pieces, rows, self._in_whole_tiles(min(max(left / _MOST_ROUNDS, usual / 4), usual, left)))

    def row_unit(self, rows: float) -> int:
        """With a multiple of it from each peer a buffer is whole tiles. Small buffers would grow too much by that."""
        unit = TILE // math.gcd(TILE, self.group.size)  # The kernels copy any other buffer, to pad it.
        return unit if rows >= 4 * unit else 1

    def _in_whole_tiles(self, rows: float) -> int:
        return math.ceil(rows / self.row_unit(rows)) * self.row_unit(rows)


def make_plan(
    mesh: AnyMesh,
    token_shape: tuple[int, ...],
    hint: Layout | None,
    weights: Sequence[Stored],
    constant_axes: frozenset[str],
    **sizes: Any,
) -> ExpertPlan:
    """`constant_axes` are those of an enclosing shard_map that split no operand, and so no tokens either."""
    roles = roles_of(mesh)
    group = group_over(roles.ep, mesh, "EP", "moe")
    if sizes["experts"] % group.size:
        raise ValueError(
            f"num_experts={sizes['experts']} cannot be shared equally among the {group.size} devices of the EP axes "
            f"{roles.ep}. Choose an EP size that divides it."
        )
    tokens = _plan_tokens(token_shape, hint, mesh, roles)
    used = {*axes_in(tokens.layout), *applied_axes(mesh), *roles.pp}
    if idle := tuple(axis for axis in mesh.axis_names if axis not in used and mesh.shape[axis] > 1):
        warnings.warn(
            f"moe repeats all its work on each device of the axes {idle}, which have no role. Give them one with a "
            "MeshResource, such as ep_resource.",
            stacklevel=3,
        )
    wi, wo = (_plan_weights(each, tokens, mesh, roles) for each in weights)
    exchanging = group.axes if group.size > 1 else ()
    for_tokens = {*roles.split_batch, *_for_sequence(roles)} - constant_axes.difference(exchanging)
    summed = (*(axis for axis in mesh.manual_axes if axis in for_tokens), *axes_in(tokens.layout))
    return ExpertPlan(mesh, group, tokens, (wi, wo), summed, **sizes)


def _for_sequence(roles: Roles) -> Axes:
    """Each splits the sequence unless it splits the batch."""
    return roles.cp + roles.tpsp + roles.tp + roles.ep


def _plan_tokens(shape: tuple[int, ...], hint: Layout | None, mesh: AnyMesh, roles: Roles) -> Tokens:
    """Every axis that has a role gets tokens of its own. One that does not divide the batch splits the sequence."""
    sequence_dim, taken = min(1, len(shape) - 1), applied_axes(mesh)
    layout = list(without(hint or ((),) * len(shape), taken))
    layout[0] += tuple(axis for axis in roles.split_batch if axis not in (*taken, *axes_in(tuple(layout))))
    fitted = list(dividing(tuple(layout), shape, mesh))
    fitted[sequence_dim] = layout[sequence_dim]
    rest = dict.fromkeys((*axes_in(tuple(layout)), *_for_sequence(roles)))
    fitted[sequence_dim] += tuple(axis for axis in rest if axis not in (*taken, *axes_in(tuple(fitted))))
    return Tokens(shape, sequence_dim, tuple(fitted))


def _plan_weights(stored: Stored, tokens: Tokens, mesh: AnyMesh, roles: Roles) -> Layout:
    """The experts are split over EP. Of the other axes, those that split the tokens are gathered by hand."""
    usual = tuple(roles.fsdp if dim == stored.hidden_dim else () for dim in range(len(stored.shape)))
    # The default names give EP alone, which says nothing of FSDP.
    hints = (each for each in (stored.named, stored.typed) if each and any(without(each, roles.ep)))
    layout = next(hints, stored.typed if mesh.explicit_axes and not mesh.auto_axes else usual)
    gathered = only(layout, set(axes_in(tokens.layout)) - stored.reduced - set(roles.ep))
    ep = without((roles.ep,), mesh.manual_axes)[0]
    fitted = dividing(gathered, (stored.shape[0] // size_of(ep, mesh), *stored.shape[1:]), mesh)
    return (ep + fitted[0], *fitted[1:])
