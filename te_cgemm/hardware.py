"""The figures behind every modelled time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """The defaults describe an H100 SXM on NVLink. docs/performance.md says where each comes from."""

    flops: float = 780e12  # Of a large GEMM on 16-bit operands, per second.
    memory_bandwidth: float = 3.0e12
    link_bandwidth: float = 300e9  # Bytes a second, in one direction.
    kernel_latency: float = 3e-6
    transfer_latency: float = 35e-6
    # The share of a float32 accumulator's traffic that a GEMM does not hide behind its arithmetic.
    exposed_accumulator_traffic: float = 0.5
    attention_efficiency: float = 0.6  # The share of `flops` that fused attention reaches.
    own_gemm_efficiency: float = 0.9  # The same for a GEMM that makes its own transfer. Assumed, not measured.

    def kernel(self, traffic: float, flops: float = 0) -> float:
        return self.kernel_latency + max(flops / self.flops, traffic / self.memory_bandwidth)

    def transfer(self, wire_bytes: float) -> float:
        return self.transfer_latency + wire_bytes / self.link_bandwidth
