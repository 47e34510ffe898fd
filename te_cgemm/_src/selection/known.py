"""The GPUs that the cost model knows, and their figures."""

import re
from collections import Counter
from typing import NamedTuple

import jax

from te_cgemm._src.cluster import nvlink
from te_cgemm._src.compat.meshes import device_kind
from te_cgemm._src.config.calibration import CALIBRATIONS
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.partition.mesh import AnyMesh, Axes, host_of
from te_cgemm._src.selection.transfers import Endpoints


class Sheet(NamedTuple):
    """Peaks from NVIDIA's data sheets. The links' are in one direction, and the network has a card for each GPU."""

    tflops: float  # Dense, on 16-bit operands.
    memory_gbps: float
    nvlink_gbps: float
    pcie_gbps: float
    network_gbps: float
    sms: int
    usually_has_nvlink: bool  # A PCIe card has it only through a bridge.
    calibration: str = "H100"  # The measured GPU that is most like it.


# By a pattern for the whole name. A MIG slice or a cut-down variant has another name, and so stays unknown.
_SHEETS = {
    "A100-SXM4-40GB": Sheet(312, 1555, 300, 32, 25, 108, True),
    "A100-SXM4-80GB": Sheet(312, 2039, 300, 32, 25, 108, True),
    "A100-PCIE-40GB": Sheet(312, 1555, 300, 32, 25, 108, False),
    "A100 80GB PCIe": Sheet(312, 1935, 300, 32, 25, 108, False),
    "H100 PCIe": Sheet(756, 2000, 300, 64, 50, 114, False),
    "H100 NVL": Sheet(835, 3900, 300, 64, 50, 132, False),
    "H100 80GB HBM3|H100 SXM5.*": (_H100 := Sheet(989, 3350, 450, 64, 50, 132, True)),
    "H200": Sheet(989, 4800, 450, 64, 50, 132, True),
    "H200 NVL": Sheet(835, 4800, 450, 64, 50, 132, False),
    "B200": (_B200 := Sheet(2250, 7700, 900, 64, 50, 148, True, "B200")),
}
_MEASURED = {"H100": _H100, "B200": _B200}
_CHIPS = {"A100": "A100-SXM4-80GB", "H100": "H100 80GB HBM3", "H200": "H200"}


def kind_of(mesh: AnyMesh | None) -> str:
    """A mesh that names no device will run on those at hand."""
    return (mesh and device_kind(mesh)) or jax.devices()[0].device_kind


def crosses_hosts(axes: Axes, mesh: AnyMesh) -> bool:
    hardware = hardware_of(kind_of(mesh))
    return hardware is not None and Endpoints.over(axes, mesh).hosts(hardware) > 1


def sheet_of(kind: str) -> Sheet | None:
    return next((sheet for name, sheet in _SHEETS.items() if re.fullmatch(f"(?:NVIDIA )?(?:{name})", kind)), None)


def peak_tflops_of(kind: str) -> float | None:
    """A variant that we have no sheet for, such as a GH200, still has its chip's peak."""
    sheet = sheet_of(kind) or next((sheet_of(name) for chip, name in _CHIPS.items() if chip in kind), None)
    return sheet and sheet.tflops


def hardware_of(kind: str) -> Hardware | None:
    """Each figure reaches the share of its peak that the measured GPU's does. All ranks get the same answer."""
    if (sheet := sheet_of(kind)) is None:
        return None
    usual, is_here = Hardware(), kind == jax.devices()[0].device_kind
    seen = nvlink.joins_all_gpus() if is_here else None
    link = sheet.nvlink_gbps if (sheet.usually_has_nvlink if seen is None else seen) else sheet.pcie_gbps
    hosts = Counter(map(host_of, jax.devices()))
    measured, its_sheet = CALIBRATIONS[sheet.calibration], _MEASURED[sheet.calibration]
    return Hardware(
        flops=measured.tflops * 1e12 * (sheet.tflops / its_sheet.tflops),
        memory_bandwidth=usual.memory_bandwidth * (sheet.memory_gbps / _H100.memory_gbps),
        link_bandwidth=measured.all_gather.gbps * 1e9 * (link / its_sheet.nvlink_gbps),
        transfer_latency=measured.all_gather.microseconds * 1e-6,
        network_bandwidth=usual.network_bandwidth * (sheet.network_gbps / _H100.network_gbps),
        # One host that holds the whole job may also stand for several, in a program that is only compiled.
        gpus_per_host=min(hosts.values()) if is_here and len(hosts) > 1 else max(usual.gpus_per_host, *hosts.values()),
        sms=sheet.sms,
        calibration=sheet.calibration,
    )
