"""Compiling for GPUs on a machine that has none."""

import contextlib
import math
from typing import Any

import jax
from jax.sharding import Mesh

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.hardware.gpus import jax_has_cuda
from te_cgemm._src.hardware.specs import TARGETS


def h100_devices(count: int) -> list[Any]:
    """Return `count` stand-ins for H100s, to pass as `make_mesh(devices=...)`.

    Steps compile for them with JAX's CUDA plugin, and cannot run.
    """
    return stand_in_devices("h100", count)


def stand_in_devices(target: str, count: int) -> list[jax.Device]:
    if not jax_has_cuda():
        raise UsageError(
            f'Compiling for {target.upper()}s needs JAX\'s CUDA plugin, but no GPU: pip install "jax[cuda13]".'
        )
    from jax.experimental import topologies

    per_host = min(count, Hardware.gpus_per_host)
    topology = f"{math.ceil(count / per_host)}x1x{per_host}"
    description = topologies.get_topology_desc(platform="cuda", topology=topology, target_config=TARGETS[target].config)
    return list(description.devices)[:count]


def is_stand_in(device: jax.Device) -> bool:
    return device.platform == "gpu" and device not in jax.devices()


def compiling_for(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """Return a block that sets the mesh. Stand-ins are left out of it, because tracing may run small programs."""
    if is_stand_in(mesh.devices.flat[0]):
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return jax.set_mesh(mesh)


def memory_bytes(stand_in: jax.Device | None) -> int | None:
    """Return what a program may use of this stand-in, or else of a local device, if that is known."""
    if stand_in is None:
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return next(target.memory_bytes for target in TARGETS.values() if stand_in.device_kind in target.config)
