"""Giving this process its share of the host's devices."""

import socket
from collections.abc import Sequence

import jax
import numpy as np

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.hardware import gpus


def claim(ids: Sequence[int] | None, count: int | None) -> gpus.Claim:
    """Return the GPUs that this process sees and what it asks for. The environment fills in an argument of None."""
    if ids is None:
        ids = gpus.parse_device_ids(Variable.LOCAL_DEVICE_IDS.read() or None)
    if count is None:
        count = gpus.devices_per_process()
    bad_ids = ids is not None and (not ids or min(ids) < 0 or count not in (None, len(ids)))
    if bad_ids or (count is not None and count < 1):
        given = f"local_device_ids={ids} and num_devices_per_process={count}"
        raise UsageError(f"{given}: give one or more devices, alike.")
    visible, _ = gpus.usable_gpus(jax.config.values["jax_platforms"])
    return gpus.Claim(socket.gethostname(), visible, count, ids and list(ids), Variable.SHARE_GPUS.is_on())


def take_alone(ids: Sequence[int] | None, count: int | None) -> None:
    """Take the devices for a job of one process.

    Explicit ids count even where no GPU was found, because CUDA may yet find some.
    """
    asked = claim(ids, count)
    taken = gpus.assign([asked])[0] if asked.visible else asked.ids
    if taken:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, taken)))
    take_cpus(asked)


def take_cpus(asked: gpus.Claim) -> None:
    count = asked.count or len(asked.ids or ())
    if count and not asked.visible:
        jax.config.update("jax_num_cpu_devices", count)


def connect_cpu_groups() -> None:
    """Connect the groups of every regular mesh now, while all ranks are here.

    Gloo connects a group at its first collective, and gives up on a rank that is 30 s late.
    """
    devices = np.array(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))
    count = len(devices)
    divisors = [size for size in range(1, count + 1) if count % size == 0]
    groupings = [
        np.arange(count).reshape(-1, size, stride).transpose(0, 2, 1).reshape(-1, size).tolist()
        for size in divisors[1:]
        for stride in divisors
        if count % (size * stride) == 0
    ]

    def connect() -> jax.Array:
        total = jax.lax.axis_index("all")[None]
        for groups in groupings:
            total = jax.lax.psum(total, "all", axis_index_groups=groups)
        return total

    mesh = jax.sharding.Mesh(devices, "all")
    connect_all = jax.shard_map(connect, mesh=mesh, in_specs=(), out_specs=jax.P("all"), check_vma=False)
    jax.jit(connect_all)().block_until_ready()
