"""The plan of a dense layer or an MLP.

TPSP splits an activation's sequence (*seq-sharded*) or its features (*feature-sharded*). An all-gather GEMM turns the
first into the second, and a reduce-scatter GEMM turns it back.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.lax import Precision

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.cost.transfers import crosses_hosts
from te_cgemm._src.core.layout import Layout, applied_axes, axes_in, dividing, only, without
from te_cgemm._src.core.mesh import TPSP_AXIS, AnyMesh, Axes, Roles, roles_of, size_of
from te_cgemm._src.core.plan import Group, TokenPlan, Tokens, group_over
from te_cgemm._src.fp8.recipes import MXFP8BlockScaling, Recipe

# A dim this short stacks projections (gate and up; Q, K and V). It does not count heads.
_MOST_STACKED = 3


@dataclass(frozen=True)
class WeightsPlan:
    """Weights whose contracting dims come first."""

    op: CollectiveOp
    shape: tuple[int, ...]
    contracting: int
    split_dim: int
    layout: Layout
    splits_heads_apart: bool  # There are fewer heads than devices, so a dim inside each is split.
    reduced: frozenset[str]  # The axes over which the user will sum their gradient.
    recipe: type[Recipe] | None  # The kind of FP8 in which they are multiplied.

    @property
    def has_block_scales(self) -> bool:
        return self.recipe is MXFP8BlockScaling


@dataclass(frozen=True)
class Plan(TokenPlan):
    weights: tuple[WeightsPlan, ...]
    dtype: Any
    reduce_in_float32: bool
    precision: Any = None
    out_dtype: Any = None  # If it is not `dtype`.
    in_overlap_scope: bool = False  # A reduce-scatter's wgrad then waits, to hide a transfer of the layer before.
    may_have_siblings: bool = False  # Other layers may gather the same input, as gate and up do, unseen by this call.
    dp_crosses_hosts: bool = False  # One GEMM then cannot hide a sum over DP, and XLA must be free to use many.

    @property
    def products(self) -> list[tuple[WeightsPlan, ...]]:
        """For each collective, the weights that share it. A dense layer has one product, and an MLP two."""
        return [tuple(weights) for _, weights in itertools.groupby(self.weights, lambda each: each.op)]

    @property
    def has_precise_fp8_sums(self) -> bool:
        """Whether FP8 GEMMs must move their sums to float32 as they go."""
        return self.precision is Precision.HIGHEST

    @property
    def dp_axes(self) -> Axes:
        """The axes over which the backward pass all-reduces the wgrad."""
        return _dp_axes(self.tokens, self.weights[0], self.mesh)

    @property
    def fsdp_axes(self) -> Axes:
        """Those over which each pass gathers the weights."""
        stored = axes_in(without(self.weights[0].layout, self.group.axes))
        return tuple(axis for axis in stored if self.mesh.shape[axis] > 1)

    @property
    def seq_sharded_layout(self) -> Layout:
        return _appended(self.tokens.layout, self.tokens.sequence_dim, self.group.axes)

    @property
    def local_token_shape(self) -> tuple[int, ...]:
        """The token dims of a narrow activation on one device, with their padding."""
        parts = [self.parts(axes) for axes in self.seq_sharded_layout]
        if self.weights[0].op.is_reduce_scatter and self.group.axes[0] in self.mesh.manual_axes:
            parts[self.tokens.sequence_dim] *= self.group.size
        return tuple(math.ceil(length / count) for length, count in zip(self.tokens.shape, parts, strict=True))

    def local_widths(self, weights: Sequence[WeightsPlan]) -> tuple[int, int]:
        """The features of the narrow and of the wide activation on one device, for weights that share a collective."""
        contracted = math.prod(weights[0].shape[: weights[0].contracting])
        produced = sum(math.prod(weight.shape[weight.contracting :]) for weight in weights)
        narrow, wide = (contracted, produced) if weights[0].op.is_all_gather else (produced, contracted)
        return narrow, wide // self.parts(self.group.axes)

    def local_shape(self, weight: WeightsPlan) -> tuple[int, ...]:
        """On one device, once FSDP has gathered them."""
        parts = self.parts(self.group.axes)
        return tuple(length // parts if dim == weight.split_dim else length for dim, length in enumerate(weight.shape))

    def input_layout(self, weight: WeightsPlan) -> Layout:
        tokens = self.seq_sharded_layout if weight.op.is_all_gather else self.tokens.layout
        return tokens + only(weight.layout[: weight.contracting], self.group.axes)

    def bias_layout(self, weight: WeightsPlan) -> Layout:
        return only(weight.layout[weight.contracting :], self.group.axes)

    def output_layout(self, weight: WeightsPlan) -> Layout:
        return (self.tokens.layout if weight.op.is_all_gather else self.seq_sharded_layout) + self.bias_layout(weight)


@dataclass(frozen=True)
class WeightsRequest:
    """Weights as the caller describes them. `hints` are layouts of their dims, the most trusted first."""

    argument: str
    op: CollectiveOp
    shape: tuple[int, ...]
    contracting: int
    hints: tuple[Layout | None, ...]
    split_dim: int | None = None
    reduced: frozenset[str] = frozenset()
    recipe: type[Recipe] | None = None


def make_plan(
    mesh: AnyMesh | None,
    token_shape: tuple[int, ...],
    token_hints: Sequence[Layout | None],
    sequence_first: bool,
    requests: Sequence[WeightsRequest],
    dtype: Any,
    precision: Any = None,
    out_dtype: Any = None,
    may_have_siblings: bool = False,
    overlap_scope_admits: Callable[[AnyMesh, Axes], bool] = lambda mesh, token_axes: False,
) -> Plan:
    op = requests[0].op
    if mesh is None:
        raise ValueError(
            f"{op} needs a mesh, and none is set. Call the layer under `with jax.set_mesh(te_cgemm.make_mesh(...)):`, "
            "or pass noop_collective_op_set to run on one device."
        )
    roles = roles_of(mesh)
    group = _plan_group(op, mesh, roles)
    tokens = _plan_tokens(token_shape, token_hints, sequence_first, mesh, roles)
    length = token_shape[tokens.sequence_dim]
    if op.is_reduce_scatter and group.axes[0] in mesh.manual_axes and length % group.size:
        raise ValueError(
            f"x has a sequence of {length} inside a shard_map over {group.axes}, which cannot return unequal shards. "
            f"Pad the sequence to a multiple of {group.size}, or leave that axis out of the shard_map's axis_names."
        )
    weights = tuple(_plan_weight(request, tokens, mesh, roles) for request in requests)
    # Beside queries that are split by head, weights with that head size that are split inside it have few heads.
    head_sizes = {each.shape[-1] for each in weights if each.contracting <= each.split_dim == len(each.shape) - 2}
    weights = tuple(
        replace(each, splits_heads_apart=True)
        if each.contracting < each.split_dim == len(each.shape) - 1 and each.shape[-1] in head_sizes
        else each
        for each in weights
    )
    token_axes = axes_in(_appended(tokens.layout, tokens.sequence_dim, group.axes))
    return Plan(
        mesh,
        group,
        tokens,
        weights,
        dtype,
        reduce_in_float32=Variable.REDUCE_IN_FLOAT32.is_on(),
        precision=precision,
        out_dtype=out_dtype,
        in_overlap_scope=overlap_scope_admits(mesh, token_axes),
        may_have_siblings=may_have_siblings,
        dp_crosses_hosts=crosses_hosts(_dp_axes(tokens, weights[0], mesh), mesh),
    )


def _dp_axes(tokens: Tokens, weight: WeightsPlan, mesh: AnyMesh) -> Axes:
    elsewhere = {*axes_in(weight.layout), *weight.reduced}
    return tuple(axis for axis in axes_in(tokens.layout) if axis not in elsewhere and mesh.shape[axis] > 1)


def _plan_group(op: CollectiveOp, mesh: AnyMesh, roles: Roles) -> Group:
    axes = roles.tpsp
    if not axes:
        raise ValueError(
            f"{op} needs a TPSP axis, and tpsp_resource names none of the mesh's axes {mesh.axis_names}. Call one "
            f"{TPSP_AXIS!r}, or name it with `te_cgemm.autocast(mesh_resource=MeshResource(tpsp_resource=...))`."
        )
    return group_over(axes, mesh, "TPSP", f"{op}")


def _plan_tokens(
    shape: tuple[int, ...], hints: Sequence[Layout | None], sequence_first: bool, mesh: AnyMesh, roles: Roles
) -> Tokens:
    sequence_dim = 0 if sequence_first or len(shape) == 1 else 1
    batch_dim = 0 if len(shape) == 1 else 1 - sequence_dim
    layout = _appended(_appended(((),) * len(shape), batch_dim, roles.split_batch), sequence_dim, roles.cp)
    known = [hint for hint in hints if hint]
    sequence_dim = next((dim for hint in known for dim in _dims_with(roles.tpsp, hint)), sequence_dim)
    if hinted := next((rest for hint in known if any(rest := without(hint, roles.tpsp))), None):
        # On a mesh of mixed axis types, an array's type says nothing of the Auto ones.
        unseen = without(only(layout, mesh.auto_axes if mesh.explicit_axes else ()), axes_in(hinted))
        layout = tuple(hidden + shown for hidden, shown in zip(unseen, hinted, strict=True))
    layout = without(layout, applied_axes(mesh))
    # The sequence is padded to fit. Any other dim that an axis does not divide is computed on all of that axis.
    fitted = dividing(layout, shape, mesh)
    fitted = (*fitted[:sequence_dim], layout[sequence_dim], *fitted[sequence_dim + 1 :])
    return Tokens(shape, sequence_dim, fitted, axes_in(without(layout, axes_in(fitted))), not hinted)


def _plan_weight(request: WeightsRequest, tokens: Tokens, mesh: AnyMesh, roles: Roles) -> WeightsPlan:
    shape, contracting = request.shape, request.contracting
    split_dim = _choose_split_dim(request, mesh, roles.tpsp)
    free_dim = 0 if request.op.is_all_gather else len(shape) - 1
    stored = request.hints[0] or _appended(((),) * len(shape), free_dim, roles.fsdp)
    # Only axes that also split the tokens are gathered by hand: their gradient is then one reduce-scatter.
    gathered = dividing(only(stored, set(axes_in(tokens.layout)) - request.reduced), shape, mesh)
    layout = (*gathered[:split_dim], roles.tpsp, *gathered[split_dim + 1 :])
    asked = [dim for hint in request.hints if hint for dim in _dims_with(roles.tpsp, hint)]
    # Without a hint, a short dim counts KV heads if the layer narrows its input. Gate and up, or Q, K and V, widen it.
    narrows = math.prod(shape[contracting:]) <= math.prod(shape[:contracting])
    heads = asked[:1] or [dim for dim in range(contracting, len(shape)) if narrows or shape[dim] > _MOST_STACKED]
    inside_heads = any(contracting <= dim < split_dim for dim in heads)
    return WeightsPlan(request.op, shape, contracting, split_dim, layout, inside_heads, request.reduced, request.recipe)


def _choose_split_dim(request: WeightsRequest, mesh: AnyMesh, tpsp: Axes) -> int:
    shape, gathers = request.shape, request.op.is_all_gather
    candidates = list(range(request.contracting, len(shape)) if gathers else range(request.contracting))
    hinted = [dim for hint in request.hints if hint for dim in _dims_with(tpsp, hint) if dim in candidates]
    size = 1 if tpsp[0] in mesh.manual_axes else size_of(tpsp, mesh)
    if request.split_dim is not None:
        candidates = [request.split_dim]
    elif hinted:
        # With fewer heads than devices, as in grouped-query attention, the dims inside a head are split instead.
        few_heads = shape[hinted[0]] < size and size % shape[hinted[0]] == 0
        candidates = [dim for dim in candidates if dim == hinted[0] or (few_heads and dim > hinted[0])]
    divisible = [dim for dim in candidates if shape[dim] % size == 0]
    if not divisible:
        lengths = " or ".join(str(shape[dim]) for dim in candidates)
        raise ValueError(
            f"{request.argument} has shape {shape}, and {request.op} splits one of its "
            f"{'feature' if gathers else 'contracting'} dims over {size} TPSP devices, but {size} does not divide "
            f"{lengths}. Pad that dim to {math.ceil(shape[candidates[-1]] / size) * size}, or change the TPSP size."
        )
    return next((dim for dim in divisible if shape[dim] > _MOST_STACKED), divisible[-1])


def _dims_with(axes: Axes, layout: Layout) -> list[int]:
    return [dim for dim, entry in enumerate(layout) if set(entry) & set(axes)]


def _appended(layout: Layout, dim: int, axes: Axes) -> Layout:
    return (*layout[:dim], layout[dim] + axes, *layout[dim + 1 :])
