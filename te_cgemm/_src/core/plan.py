"""What the plans of all ops have. A plan is a call, validated once into frozen values that are static arguments."""

from dataclasses import dataclass, field

from te_cgemm._src.compat import vmaps
from te_cgemm._src.core.layout import Layout, without
from te_cgemm._src.core.mesh import AnyMesh, Axes, size_of


@dataclass(frozen=True)
class Group:
    """The devices that take part in one collective."""

    axes: Axes
    size: int
    axes_in_mesh_order: Axes
    mesh_order_index: tuple[int, ...]  # For each rank, its index when the axes are read in the mesh's order.


@dataclass(frozen=True)
class Tokens:
    """The dims of an activation that are not contracted, and their layout."""

    shape: tuple[int, ...]
    sequence_dim: int
    layout: Layout  # In a dense layer's plan it leaves TPSP out.
    undivided: Axes = ()  # Axes that were meant to split a dim, but do not divide it.
    is_assumed: bool = False  # Only the axes' roles say what the layout is.


@dataclass(frozen=True)
class MeshPlan:
    """The mesh of a call, and the transformations around it."""

    mesh: AnyMesh
    # The mesh axes that split the dims of enclosing vmaps.
    vmapped_axes: frozenset[str] = field(default_factory=vmaps.mapped_axes, kw_only=True)

    @property
    def is_nested(self) -> bool:
        """Whether the call is inside a user's `shard_map` that leaves some axes to ours."""
        return bool(self.mesh.manual_axes and self.mapped_axes)

    @property
    def mapped_axes(self) -> frozenset[str]:
        """The axes that are not yet manual. Mapping fewer makes XLA add gathers, or abort on CPU."""
        return frozenset(self.mesh.axis_names) - frozenset(self.mesh.manual_axes)


@dataclass(frozen=True)
class TokenPlan(MeshPlan):
    """The plan of a call whose tokens are split over the mesh."""

    group: Group
    tokens: Tokens

    @property
    def seq_sharded_layout(self) -> Layout:
        """The layout in which each device has tokens of its own."""
        return self.tokens.layout

    @property
    def padding(self) -> int:
        """The number of tokens to append so that the sequence divides."""
        dim = self.tokens.sequence_dim
        return -self.tokens.shape[dim] % self.parts(self.seq_sharded_layout[dim])

    def parts(self, axes: Axes) -> int:
        """Return into how many parts these axes cut a dim that the caller sees."""
        return size_of(without((axes,), self.mesh.manual_axes)[0], self.mesh)

    def fsdp_dims(self, layout: Layout) -> list[tuple[int, Axes]]:
        """Return the dims that an op gathers before it uses weights of this layout, each with its axes."""
        stored = without(layout, self.group.axes)
        return [(dim, axes) for dim, axes in enumerate(stored) if size_of(axes, self.mesh) > 1]


def group_over(axes: Axes, mesh: AnyMesh, role: str, layer: str) -> Group:
    """Return the group over these axes. Errors say that `layer` needs these axes in this `role`."""
    if len({axis in mesh.manual_axes for axis in axes}) > 1:
        raise ValueError(
            f"{role.lower()}_resource={axes} is only partly inside the enclosing shard_map. Map all or none of it."
        )
    if shared := vmaps.mapped_axes().intersection(axes):
        raise ValueError(
            f"{layer} needs the {role} axis {min(shared)!r}, but a vmap's dim is split over it. Use another."
        )
    ordered = tuple(axis for axis in mesh.axis_names if axis in axes)
    indices = [0]
    for axis in axes:
        stride = size_of(ordered[ordered.index(axis) + 1 :], mesh)
        indices = [index + position * stride for index in indices for position in range(mesh.shape[axis])]
    return Group(axes, len(indices), ordered, tuple(indices))
