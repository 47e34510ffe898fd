"""The mesh that a call runs under, and the kind of its devices."""

import jax
from jax.sharding import AbstractMesh, Mesh

from te_cgemm._src.compat.private import CONCRETE_MESH, LEGACY_MESH, exists, private


def ambient_mesh() -> Mesh | AbstractMesh | None:
    """The mesh of `jax.set_mesh` or of an enclosing `shard_map`, else that of the deprecated `with mesh:`."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty and exists(LEGACY_MESH):
        mesh = private(LEGACY_MESH).env.physical_mesh
    return None if mesh.empty else mesh


def concrete_mesh_of(mesh: Mesh | AbstractMesh) -> Mesh | None:
    """`mesh` with its devices. Under jit that is the mesh of `jax.set_mesh`, if `mesh` stands for it."""
    concrete = mesh if isinstance(mesh, Mesh) else private(CONCRETE_MESH)()
    return concrete if concrete.shape_tuple == mesh.shape_tuple and device_kind(concrete) == device_kind(mesh) else None


def device_kind(mesh: Mesh | AbstractMesh) -> str:
    device = (mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh).abstract_device
    return "" if device is None else str(device.device_kind)


def compute_capability(mesh: Mesh | AbstractMesh | None) -> float | None:
    """That of the NVIDIA GPUs that a call runs on or is compiled for, if it is known."""
    kind = jax.devices()[0].device_kind if mesh is None else device_kind(mesh)
    if "H100" in kind:
        return 9.0  # Also when they are stand-ins.
    device = jax.devices()[0]
    return float(device.compute_capability) if "NVIDIA" in kind and device.device_kind == kind else None
