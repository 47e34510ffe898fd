"""`initialize`: from a lone process to a rank of a JAX job."""

import contextlib
import dataclasses
import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

import te_cgemm
from te_cgemm._src import backends
from te_cgemm._src.cluster import gpus
from te_cgemm._src.compat.runtime import backends_are_initialized, bind_cpu_collectives
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.launch import rendezvous
from te_cgemm._src.launch.guard import Guard
from te_cgemm._src.launch.placement import Address, Placement, discover, parse_device_ids
from te_cgemm._src.launch.wire import Message
from te_cgemm._src.partition.mesh import hosts_by_process
from te_cgemm._src.selection import winners

JOIN_TIMEOUT_S = 600.0
_guard: Guard | None = None


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: int | Sequence[int] | None = None,
    *,
    num_devices_per_process: int | None = None,
    timeout: float = JOIN_TIMEOUT_S,
) -> None:
    """Join the job that this process was started in. Call it before anything uses a device.

    It needs no arguments under `te-cgemm run`, mpirun, torchrun or srun. It does nothing in a single process, or if
    `jax.distributed` is already initialized. From then on, a rank that fails ends the whole job.

    Args:
        coordinator_address, num_processes, process_id: For ranks started by hand. The address is rank 0's HOST:PORT.
        local_device_ids: The GPUs to use, as indices into those that this process sees.
        num_devices_per_process: How many to take. By default one, or all if no other rank sees the same ones.
        timeout: The seconds to wait for the other ranks.

    Raises:
        UsageError: The arguments contradict each other or the launcher, or JAX has already used a device.
        JobError: Rank 0's port is taken. Any later failure ends the process with a message.
    """
    if jax.distributed.is_initialized():
        return
    placement = discover(coordinator_address, num_processes, process_id)
    if placement is None and num_processes not in (None, 1):
        raise UsageError(f"num_processes={num_processes} needs process_id and coordinator_address, or a launcher.")
    ids = [local_device_ids] if isinstance(local_device_ids, int) else local_device_ids
    if placement is not None and placement.size > 1:
        join(placement, ids, num_devices_per_process, timeout)
    elif placement is not None and not backends_are_initialized():
        take_devices_alone(ids, num_devices_per_process)


def current_guard() -> Guard | None:
    return _guard


def join(
    placement: Placement,
    device_ids: Sequence[int] | None,
    device_count: int | None,
    timeout: float,
    agreed: Mapping[str, Any] | None = None,
    json_fd: int | None = None,
) -> Guard:
    """Ranks must match in `agreed`. If the job breaks, rank 0 writes a JSON error to `json_fd`."""
    global _guard
    if backends_are_initialized():
        raise UsageError("JAX has already used a device. Call te_cgemm.initialize() before any other JAX work.")
    claim = _claim(device_ids, device_count)
    versions = {"te_cgemm": te_cgemm.__version__, "jax": jax.__version__, "jaxlib": jaxlib.__version__}
    hello = {
        "rank": placement.rank,
        "size": placement.size,
        "claim": dataclasses.asdict(claim),
        "agreed": {
            **versions,
            str(Variable.WINNERS): winners.digest(),
            "the platform": "gpu" if claim.visible else "cpu",
            **(agreed or {}),
        },
    }
    meeting, listener = rendezvous.arrange(placement)
    with contextlib.ExitStack() as held:
        port_holder = listener and held.enter_context(rendezvous.reserve_port(listener.getsockname()[0]))
        port = port_holder.getsockname()[1] if port_holder else None
        _guard = Guard(placement, meeting, hello, listener, port, json_fd)
        if listener:
            listener.close()
        Variable.JOINED_PID.write(str(os.getpid()))
        job_limit = _time_left_for_the_job()
        _guard.set_deadline(*min(filter(None, [(timeout, f"Timed out after {timeout:g} s"), job_limit])))
        _start_jax(placement, claim, _guard.wait_for_start())
        for backend in backends.every():
            backend.join_job()
    _guard.set_deadline(*_time_left_for_the_job() or (None, ""))
    return _guard


def take_devices_alone(device_ids: Sequence[int] | None, device_count: int | None) -> None:
    """What `join` does about devices, for a job of one process."""
    claim = _claim(device_ids, device_count)
    if claim.visible:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpus.assign([claim])[0])))
    elif count := claim.count or len(claim.ids or ()):
        jax.config.update("jax_num_cpu_devices", count)


def _claim(ids: Sequence[int] | None, count: int | None) -> gpus.Claim:
    if ids is None:
        ids = parse_device_ids(Variable.LOCAL_DEVICE_IDS.read() or None)
    count = int(Variable.DEVICES_PER_PROCESS.read() or 0) or None if count is None else count
    if (count is not None and count < 1) or (
        ids is not None and (not ids or min(ids) < 0 or count not in (None, len(ids)))
    ):
        raise UsageError(
            f"local_device_ids={ids} and num_devices_per_process={count}: give one or more devices, alike."
        )
    visible, _ = gpus.usable_gpus(jax.config.values["jax_platforms"])
    return gpus.Claim(socket.gethostname(), visible, count, ids and list(ids), Variable.SHARE_GPUS.is_on())


def _time_left_for_the_job() -> tuple[float, str] | None:
    if not (deadline := Variable.DEADLINE.read()):
        return None
    end, limit = map(float, deadline.split("/"))
    return max(0.0, end - time.time()), f"Timed out after {limit:g} s"


def _start_jax(placement: Placement, claim: gpus.Claim, start: Message) -> None:
    # Otherwise JAX swallows SIGTERM, and a launcher cannot end the job.
    if Variable.PREEMPTION_SERVICE.read() is None:
        jax.config.update("jax_enable_preemption_service", False)
    if not claim.visible:
        if count := claim.count or len(claim.ids or ()):
            jax.config.update("jax_num_cpu_devices", count)
        # CPU ranks of JAX 0.12.1 hang if their programs differ in a script's path.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    if rendezvous.is_loopback(start["hub_host"]):
        Variable.NCCL_INTERFACE.suggest("lo")
    if claim.share:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        Variable.NCCL_HOST.write(f"te_cgemm-rank-{placement.rank}")
        Variable.PREALLOCATE.suggest("false")
    coordinator = str(Address(start["hub_host"], start["coordinator_port"]))
    jax.distributed.initialize(
        coordinator,
        placement.size,
        placement.rank,
        start["device_ids"] or None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    addresses = start["addresses"]
    hosts_by_process.update({rank: addresses.index(address) for rank, address in enumerate(addresses)})
    bind_cpu_collectives(addresses[placement.rank])
    if jax.default_backend() == "cpu":
        _connect_cpu_groups()


def _connect_cpu_groups() -> None:
    """Gloo connects a group at its first collective, and gives up on a rank that is 30 s late. So connect the groups
    of every regular mesh now, while all ranks are here."""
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
    jax.jit(
        jax.shard_map(connect, mesh=mesh, in_specs=(), out_specs=jax.P("all"), check_vma=False)
    )().block_until_ready()
