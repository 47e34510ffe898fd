"""Compiling for H100s on a machine that has none."""

import math
from typing import Any

import jax

from te_cgemm._src.cluster.gpus import jax_has_cuda
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.config.hardware import Hardware

_H100_BYTES = 79 << 30
# An H100 SXM, as XLA's GpuTargetConfigProto describes one. Without `runtime_version`, XLA widens FP8 GEMMs.
_H100 = f"""
    gpu_device_info {{
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {227 << 10}
        shared_memory_per_core: {228 << 10}  l2_cache_size: {50 << 20}
        device_memory_size: {_H100_BYTES}  memory_bandwidth: 3350000000000
        block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        cuda_compute_capability {{ major: 9  feature_extension: ACCELERATED_FEATURES }}
    }}
    platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9  minor: 10 }}
"""


def h100_devices(count: int) -> list[Any]:
    """`count` stand-ins for `make_mesh(devices=...)`. Steps compile for them with JAX's CUDA plugin, and cannot run."""
    if not jax_has_cuda():
        raise UsageError('Compiling for H100s needs JAX\'s CUDA plugin, but no GPU: pip install "jax[cuda13]".')
    from jax.experimental import topologies

    on_a_host = min(count, Hardware.gpus_per_host)
    topology = f"{math.ceil(count / on_a_host)}x1x{on_a_host}"
    return list(topologies.get_topology_desc(platform="cuda", topology=topology, target_config=_H100).devices)[:count]


def is_stand_in(device: Any) -> bool:
    return device.platform == "gpu" and device not in jax.devices()


def compiling_for(mesh: jax.sharding.Mesh) -> Any:
    """Some backends must know the devices. Stand-ins are left out, because tracing may run small programs."""
    return (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if is_stand_in(mesh.devices.flat[0]) else jax.set_mesh(mesh)
    )


def memory_bytes(stand_in: bool) -> int | None:
    """What a program may use of one device, if that is known."""
    return _H100_BYTES if stand_in else (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
