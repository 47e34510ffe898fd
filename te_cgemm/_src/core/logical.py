"""Logical axis names: Transformer Engine's own, and their translation to mesh axes through Flax's rules."""

from collections.abc import Sequence
from typing import Any

import jax

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.layout import Layout, constrain, from_spec, spec_entry, to_spec
from te_cgemm._src.core.mesh import AnyMesh, Axes, as_axes, require_axes, roles_of, size_of

BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"

__all__ = [name for name in dir() if name.endswith("_AXES")]
EXPERT_AXES = "exp"  # TE's default for the experts' dim. It is no `nvte_*` name, so any rule may map it.
__all__ += ["extend_logical_axis_rules", "with_sharding_constraint_by_logical_axes"]

LogicalAxes = Sequence[Any] | None
Rules = Sequence[tuple[str, Any]]


def extend_logical_axis_rules(rules: Rules) -> tuple[tuple[str, Any], ...]:
    """Return Flax's logical axis `rules`, followed by those for the `nvte_*` names on the current mesh.

    Raises:
        ValueError: A rule is not a pair, or maps an `nvte_*` name otherwise than the `MeshResource` does.
    """
    for rule in rules:
        if isinstance(rule, str) or len(rule) != 2 or not isinstance(rule[0], str):
            raise ValueError(f"rules holds {rule!r}: write each rule as (logical name, mesh axis or axes or None).")
    mesh = ambient_mesh()
    extended = [(name, target) for name, target in rules]
    if mesh is None:
        return tuple(extended)
    for name, axes in _builtin_rules(mesh).items():
        given = [target for known, target in rules if known == name]
        if not given:
            extended.append((name, spec_entry(axes)))
        elif not all(_agrees(name, as_axes(target), axes, mesh) for target in given):
            raise ValueError(
                f"rules maps {name!r} to {given}, but the MeshResource maps it to {axes or None}. "
                "Remove that rule, or change the MeshResource."
            )
    return tuple(extended)


def with_sharding_constraint_by_logical_axes(x: jax.Array, logical_axis_names: LogicalAxes) -> jax.Array:
    """Shard `x` by `logical_axis_names`, one for each dim, on any kind of mesh. Without a mesh it does nothing."""
    mesh = ambient_mesh()
    return constrain(x, resolve("logical_axis_names", logical_axis_names, x.ndim, mesh), mesh)


def resolve(argument: str, names: LogicalAxes, ndim: int, mesh: AnyMesh | None, strict: bool = False) -> Layout | None:
    """Return the layout on `mesh` that logical `names` ask of `ndim` dims, if any. Errors call them `argument`.

    Flax's rules come first, then the `nvte_*` names, then the mesh's own axis names. By Flax's convention any other
    name is not sharded. With no rules at all it can only be a slip, and `strict` refuses it.
    """
    if not names:
        return None
    if isinstance(names, str) or len(names) != ndim:
        raise ValueError(f"{argument}={names!r} does not fit an array of {ndim} dims. Give one name, or None, per dim.")
    if mesh is None:
        return None
    from flax import linen  # Slow to import, and only calls that name logical axes need it.

    rules = tuple(linen.get_logical_axis_rules())
    fallbacks = {axis: (axis,) for axis in mesh.axis_names} | _builtin_rules(mesh)
    if strict and not rules:
        for name in names:
            if isinstance(name, str) and name not in fallbacks:
                raise ValueError(
                    f"{argument}={names!r}: unknown axis {name!r}. Use one of the mesh's axes {mesh.axis_names}, "
                    "or map the name with flax.linen.logical_axis_rules."
                )
    ruled = {name for name, _ in rules}
    rules += tuple((name, axes or None) for name, axes in fallbacks.items() if name not in ruled)
    layout = from_spec(linen.logical_to_mesh_axes(tuple(names), rules) or (), ndim)
    for axes in layout:
        require_axes(f"{argument}={names!r}", axes, mesh)
    return layout if any(layout) else None


def known_names(names: LogicalAxes) -> LogicalAxes:
    """Return `names` with None for each that means nothing here. A layer's default names need no rule."""
    mesh = ambient_mesh()
    if not names or mesh is None:
        return names
    from flax import linen

    known = {*mesh.axis_names, *_builtin_rules(mesh), *(name for name, _ in linen.get_logical_axis_rules())}
    return tuple(name if name in known else None for name in names)


def names_for_nnx(names: Sequence[Any]) -> Sequence[Any]:
    """Return `names` with the mesh's axes in place of each that Flax has no rule for, if there is a mesh."""
    mesh = ambient_mesh()
    if mesh is None:
        return names
    from flax import linen

    ruled = {name for name, _ in linen.get_logical_axis_rules()}
    unruled = resolve("out_sharding", [None if name in ruled else name for name in names], len(names), mesh)
    spec = to_spec(unruled or ((),) * len(names))
    return [name if name in ruled else axes for name, axes in zip(names, spec, strict=True)]


def _agrees(name: str, given: Axes, builtin: Axes, mesh: AnyMesh) -> bool:
    """Return whether a user's rule fits the built-in one. As in TE, the batch's rule may leave EP out."""
    return given == builtin or name == EXPERT_AXES or (name == BATCH_AXES and given == roles_of(mesh).batch)


def _builtin_rules(mesh: AnyMesh) -> dict[str, Axes]:
    roles = roles_of(mesh)
    tensor = roles.tpsp if size_of(roles.tpsp, mesh) > 1 else roles.tp or roles.tpsp
    rules = {
        BATCH_AXES: roles.split_batch,
        SEQLEN_TP_AXES: roles.tpsp,
        SEQLEN_CP_AXES: roles.cp,
        W_FSDP_AXES: roles.fsdp,
        HEAD_AXES: tensor,
        HIDDEN_TP_AXES: tensor,
        W_TP_AXES: tensor,
        SEQLEN_AXES: (),
        HIDDEN_AXES: (),
        JOINED_AXES: (),
        W_NO_SHARD_AXES: (),
        W_JOINED_AXES: (),
    }
    if roles.ep:
        rules[EXPERT_AXES] = roles.ep
    return rules
