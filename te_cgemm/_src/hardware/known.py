"""What the table of GPUs says of the devices that a call runs on."""

from collections import Counter

import jax
from jax.sharding import AbstractMesh, Mesh

from te_cgemm._src.compat.meshes import device_kind
from te_cgemm._src.hardware import nvlink
from te_cgemm._src.hardware.calibration import CALIBRATIONS
from te_cgemm._src.hardware.figures import Hardware
from te_cgemm._src.hardware.specs import CALIBRATED, H100, spec_of

hosts_by_process: dict[int, int] = {}  # Filled in by `initialize`.


def host_of(device: jax.Device) -> int:
    """Return a number for the device's host. On GPUs, JAX's slice index tells hosts or NVLink domains apart."""
    index = getattr(device, "slice_index", None) if device.platform != "cpu" else None
    return hosts_by_process.get(device.process_index, 0) if index is None else index


def kind_of(mesh: Mesh | AbstractMesh | None) -> str:
    """Return the kind of the mesh's devices. A mesh that names none will run on the devices at hand."""
    return (mesh and device_kind(mesh)) or jax.devices()[0].device_kind


def compute_capability(mesh: Mesh | AbstractMesh | None) -> float | None:
    """Return the compute capability of the NVIDIA GPUs that a call runs on or is compiled for, if it is known."""
    device = jax.devices()[0]
    kind = device.device_kind if mesh is None else device_kind(mesh)
    if spec := spec_of(kind):
        return spec.compute_capability
    return float(device.compute_capability) if "NVIDIA" in kind and device.device_kind == kind else None


def hardware_of(kind: str) -> Hardware | None:
    """Return the cost model's figures for a kind of GPU, or None if the table lacks it.

    Each figure reaches the same share of its peak as it does on the calibrated GPU. All ranks get the same answer.
    """
    spec = spec_of(kind)
    if spec is None:
        return None
    is_at_hand = kind == jax.devices()[0].device_kind
    has_nvlink = nvlink.joins_all_gpus() if is_at_hand else None
    if has_nvlink is None:
        has_nvlink = spec.usually_has_nvlink
    link_gbps = spec.nvlink_gbps if has_nvlink else spec.pcie_gbps
    measured = CALIBRATIONS[spec.calibration]
    calibrated = CALIBRATED[spec.calibration]
    return Hardware(
        flops=measured.tflops * 1e12 * (spec.tflops / calibrated.tflops),
        memory_bandwidth=Hardware.memory_bandwidth * (spec.memory_gbps / H100.memory_gbps),
        link_bandwidth=measured.all_gather.gbps * 1e9 * (link_gbps / calibrated.nvlink_gbps),
        transfer_latency=measured.all_gather.microseconds * 1e-6,
        network_bandwidth=Hardware.network_bandwidth * (spec.network_gbps / H100.network_gbps),
        gpus_per_host=_gpus_per_host(is_at_hand),
        sms=spec.sms,
        calibration=spec.calibration,
    )


def _gpus_per_host(is_at_hand: bool) -> int:
    counts = Counter(map(host_of, jax.devices())).values()
    if is_at_hand and len(counts) > 1:
        return min(counts)
    # One host that holds the whole job may also stand for several, in a program that is only compiled.
    return max(Hardware.gpus_per_host, *counts)
