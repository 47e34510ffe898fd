"""The checks on arguments that the router and the experts share."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config import contexts
from te_cgemm._src.config.contexts import MeshResource, global_shard_guard


@contextlib.contextmanager
def roles_if_there_is_a_mesh(resource: MeshResource | None) -> Iterator[None]:
    """Name the mesh's axes. Without a mesh, names for the dense layers' axes are put aside."""
    with global_shard_guard(resource):
        current = contexts.mesh_resource.value
        has_mesh = ambient_mesh() is not None
        if current and current.ep_resource and not has_mesh:
            raise ValueError(
                f"ep_resource={current.ep_resource!r} needs a mesh, and none is set. Call moe under jax.set_mesh."
            )
        with global_shard_guard(None if has_mesh else MeshResource()):
            yield


def checked_mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    if mask is None:
        return jnp.ones(shape, bool)
    dtype = getattr(mask, "dtype", type(mask).__name__)
    if not hasattr(mask, "dtype") or not jnp.isdtype(dtype, ("bool", "integral")):
        raise TypeError(f"mask is of {dtype}: pass an array of booleans, which are true for real tokens.")
    if mask.shape != shape:
        raise ValueError(f"mask has shape {mask.shape}: pass one entry for each token, {shape}.")
    return jnp.asarray(mask).astype(bool)


def checked_groups(num_groups: int | None, group_topk: int | None, experts: int, per_token: int) -> tuple[int, int]:
    if num_groups in (None, -1) and group_topk in (None, -1):
        return 1, 1
    groups = positive_int("num_groups", num_groups)
    groups_kept = positive_int("group_topk", group_topk)
    if experts % groups or groups_kept > min(groups, per_token) or groups_kept * (experts // groups) < per_token:
        raise ValueError(
            f"num_groups={num_groups!r}, group_topk={group_topk!r} do not fit {per_token} of {experts} experts. Pass a "
            "num_groups that divides num_experts, and a group_topk that is at most num_groups and num_experts_per_tok, "
            "and whose groups hold enough experts."
        )
    return groups, groups_kept


def positive_int(argument: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or not 0 < int(value) < 2**31:
        raise ValueError(f"{argument}={value!r}: pass a Python integer of 1 or more.")
    return int(value)
