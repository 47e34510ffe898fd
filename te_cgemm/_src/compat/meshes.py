"""The mesh that a call runs under, and the kind of its devices."""

import jax
from jax.sharding import AbstractMesh, Mesh

from te_cgemm._src.compat.private import PrivateName


def ambient_mesh() -> Mesh | AbstractMesh | None:
    """Return the mesh of `jax.set_mesh` or of an enclosing `shard_map`, else that of the deprecated `with mesh:`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty and PrivateName.LEGACY_MESH.exists():
        mesh = PrivateName.LEGACY_MESH.get().env.physical_mesh
    return None if mesh.empty else mesh


def concrete_mesh_of(mesh: Mesh | AbstractMesh) -> Mesh | None:
    """Return `mesh` with its devices. Under jit that is the mesh of `jax.set_mesh`, if `mesh` stands for it."""
    concrete = mesh if isinstance(mesh, Mesh) else PrivateName.CONCRETE_MESH.get()()
    matches = concrete.shape_tuple == mesh.shape_tuple and device_kind(concrete) == device_kind(mesh)
    return concrete if matches else None


def device_kind(mesh: Mesh | AbstractMesh) -> str:
    device = (mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh).abstract_device
    return "" if device is None else str(device.device_kind)
