"""The figures behind every modelled time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Route(NamedTuple):
    """The link that a transfer takes, and what it costs there."""

    crosses_hosts: bool
    latency: float
    bandwidth: float
    sms: int  # Those that it takes from the kernels beside it.

    def seconds(self, wire_bytes: float) -> float:
        return self.latency + wire_bytes / self.bandwidth


@dataclass(frozen=True)
class Hardware:
    """The figures of the cost model. The defaults describe hosts of eight H100 SXMs on NVLink.

    Args:
        flops: Operations a second of a large GEMM on 16-bit operands.
        memory_bandwidth: Bytes a second.
        link_bandwidth, network_bandwidth: One GPU's bytes a second in one direction, within a host and between hosts.
        kernel_latency, transfer_latency, network_latency: The seconds that a kernel, a transfer within a host and one
            between hosts take whatever their size.
        exposed_accumulator_traffic: The share of a float32 accumulator's traffic that a GEMM does not hide.
        attention_efficiency, own_gemm_efficiency: The assumed shares of `flops` that cuDNN's attention and our own
            fused kernel reach.
        gpus_per_host: A mesh's devices fill one host after another, in their order.
        sms: A GPU's streaming multiprocessors.
        link_sms, network_sms: How many of them NCCL is assumed to hold during a transfer on that link.
        grouped_gemm_efficiency: The assumed share of `flops` that the grouped GEMM reaches on the tiles it computes.
    """

    flops: float = 780e12
    memory_bandwidth: float = 3.0e12
    link_bandwidth: float = 300e9
    kernel_latency: float = 3e-6
    transfer_latency: float = 35e-6
    exposed_accumulator_traffic: float = 0.5
    attention_efficiency: float = 0.6
    own_gemm_efficiency: float = 0.9
    network_bandwidth: float = 45e9
    network_latency: float = 50e-6
    gpus_per_host: int = 8
    sms: int = 132
    link_sms: int = 16
    network_sms: int = 8
    grouped_gemm_efficiency: float = 0.8

    def __post_init__(self) -> None:
        held = self.link_sms, self.network_sms
        if self.gpus_per_host < 1 or min(held) < 0 or sum(held) >= self.sms:
            raise ValueError(
                f"gpus_per_host={self.gpus_per_host}, link_sms={self.link_sms}, network_sms={self.network_sms}: give a "
                f"host at least one GPU, and leave the GEMMs at least one of the {self.sms} SMs."
            )

    def kernel(self, traffic: float, flops: float = 0) -> float:
        return self.kernel_latency + max(flops / self.flops, traffic / self.memory_bandwidth)

    def transfer(self, wire_bytes: float) -> float:
        return self.transfer_latency + wire_bytes / self.link_bandwidth


def route_of(hardware: Hardware, group: Sequence[int], in_pairs: bool) -> Route:
    """For the devices at these places of the mesh, in a collective or each sending to one other."""
    hosts = len({device // hardware.gpus_per_host for device in group})
    if hosts == 1:
        return Route(False, hardware.transfer_latency, hardware.link_bandwidth, hardware.link_sms)
    # A collective spreads over the network cards of all its GPUs on a host. A pair has only its own.
    cards = 1 if in_pairs else len(group) / hosts
    bandwidth = min(hardware.link_bandwidth, cards * hardware.network_bandwidth)
    return Route(True, hardware.network_latency, bandwidth, hardware.network_sms)
