"""The table of GPUs. Everything that depends on a GPU's kind or generation reads it here. This imports no JAX."""

import re
from typing import NamedTuple

# Compute capabilities.
AMPERE = 8.0
ADA = 8.9
HOPPER = 9.0
BLACKWELL = 10.0


class GpuSpec(NamedTuple):
    """A GPU's peaks, from NVIDIA's data sheet. A link's rate is in one direction, with a network card for each GPU."""

    pattern: str  # It matches the whole name, so a MIG slice or a cut-down variant stays unknown.
    compute_capability: float
    sms: int
    tflops: float  # Dense, on 16-bit operands.
    memory_gbps: float
    nvlink_gbps: float
    pcie_gbps: float
    network_gbps: float
    usually_has_nvlink: bool  # A PCIe card has it only through a bridge.
    calibration: str = "H100"  # The measured GPU that is most like this one.


A100 = GpuSpec("A100-SXM4-80GB", AMPERE, 108, 312, 2039, 300, 32, 25, True)
H100 = GpuSpec("H100 80GB HBM3|H100 SXM5.*", HOPPER, 132, 989, 3350, 450, 64, 50, True)
H200 = GpuSpec("H200", HOPPER, 132, 989, 4800, 450, 64, 50, True)
B200 = GpuSpec("B200", BLACKWELL, 148, 2250, 7700, 900, 64, 50, True, "B200")
GPUS = (
    A100,
    GpuSpec("A100-SXM4-40GB", AMPERE, 108, 312, 1555, 300, 32, 25, True),
    GpuSpec("A100-PCIE-40GB", AMPERE, 108, 312, 1555, 300, 32, 25, False),
    GpuSpec("A100 80GB PCIe", AMPERE, 108, 312, 1935, 300, 32, 25, False),
    H100,
    GpuSpec("H100 PCIe", HOPPER, 114, 756, 2000, 300, 64, 50, False),
    GpuSpec("H100 NVL", HOPPER, 132, 835, 3900, 300, 64, 50, False),
    H200,
    GpuSpec("H200 NVL", HOPPER, 132, 835, 4800, 450, 64, 50, False),
    B200,
)
CALIBRATED = {"H100": H100, "B200": B200}
_CHIPS = {"A100": A100, "H100": H100, "H200": H200}


class Target(NamedTuple):
    """A GPU that XLA can compile for on a machine that has none."""

    memory_bytes: int
    config: str  # XLA's GpuTargetConfigProto, as text.


_H100_BYTES = 79 << 30
# Without `runtime_version`, XLA widens FP8 GEMMs.
_H100_CONFIG = f"""
    gpu_device_info {{
        core_count: {H100.sms}  fpus_per_core: 128  clock_rate_ghz: 1.98
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        shared_memory_per_block: {48 << 10}  shared_memory_per_block_optin: {227 << 10}
        shared_memory_per_core: {228 << 10}  l2_cache_size: {50 << 20}
        device_memory_size: {_H100_BYTES}  memory_bandwidth: {H100.memory_gbps * 10**9}
        block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        cuda_compute_capability {{ major: 9  feature_extension: ACCELERATED_FEATURES }}
    }}
    platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 13 }}  dnn_version_info {{ major: 9  minor: 10 }}
"""
TARGETS = {"h100": Target(_H100_BYTES, _H100_CONFIG)}


def spec_of(kind: str) -> GpuSpec | None:
    """Return the table's row for a device's `device_kind`, if it has one."""
    return next((spec for spec in GPUS if re.fullmatch(f"(?:NVIDIA )?(?:{spec.pattern})", kind)), None)


def peak_tflops_of(kind: str) -> float | None:
    """Return the GPU's peak. A variant that the table lacks, such as a GH200, still has its chip's."""
    spec = spec_of(kind) or next((spec for chip, spec in _CHIPS.items() if chip in kind), None)
    return None if spec is None else spec.tflops
