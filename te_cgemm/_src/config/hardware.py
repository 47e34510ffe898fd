"""The figures behind every modelled time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """The figures of the cost model. The defaults describe an H100 SXM on NVLink.

    Args:
        flops: Operations a second of a large GEMM on 16-bit operands.
        memory_bandwidth, link_bandwidth: Bytes a second. The link's are in one direction.
        kernel_latency, transfer_latency: The seconds that each one takes whatever its size.
        exposed_accumulator_traffic: The share of a float32 accumulator's traffic that a GEMM does not hide.
        attention_efficiency, own_gemm_efficiency: The assumed shares of `flops` that cuDNN's attention and our own
            fused kernel reach.
    """

    flops: float = 780e12
    memory_bandwidth: float = 3.0e12
    link_bandwidth: float = 300e9
    kernel_latency: float = 3e-6
    transfer_latency: float = 35e-6
    exposed_accumulator_traffic: float = 0.5
    attention_efficiency: float = 0.6
    own_gemm_efficiency: float = 0.9

    def kernel(self, traffic: float, flops: float = 0) -> float:
        return self.kernel_latency + max(flops / self.flops, traffic / self.memory_bandwidth)

    def transfer(self, wire_bytes: float) -> float:
        return self.transfer_latency + wire_bytes / self.link_bandwidth
