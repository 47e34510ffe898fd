"""The cost model: a compute lane, the link within a host, and the network.

`auto` plays a backend's steps on it, and `explain` a program's.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from te_cgemm._src.core.cost.transfers import Endpoints, TransferCost, price_transfer
from te_cgemm._src.core.cost.work import ATTENTION, GROUPED_GEMM, OWN_GEMM, KernelCost, Step
from te_cgemm._src.hardware.calibration import CALIBRATIONS, GEMM_KS, GEMM_OUTPUTS, CollectiveKind
from te_cgemm._src.hardware.figures import Hardware


class _Hold(NamedTuple):
    start: float
    end: float
    sms: int


@dataclass
class Lanes:
    """Times are modelled, in seconds."""

    hardware: Hardware
    now: float = 0.0
    _free_at: defaultdict[bool | str, float] = field(
        default_factory=lambda: defaultdict(float)
    )  # Collectives and streams.
    _holds: list[_Hold] = field(default_factory=list)

    def price(self, work: KernelCost) -> float:
        """With the GPU to itself."""
        return self._around(work, self._arithmetic(work))

    def price_now(self, work: KernelCost) -> float:
        """Beside the transfers that are under way or queued, whose SMs it lacks while they last."""
        self._holds = [each for each in self._holds if each.end > self.now]
        left, time = self._arithmetic(work), self.now
        for change in sorted(edge for each in self._holds for edge in each[:2] if edge > self.now):
            rate = 1 - sum(each.sms for each in self._holds if each.start <= time < each.end) / self.hardware.sms
            spent = min(change - time, left / rate)
            left, time = max(0.0, left - spent * rate), time + spent
        return self._around(work, time + left - self.now) if self._holds else self.price(work)

    def send(self, cost: TransferCost, stream: str = "") -> float:
        """Queue a transfer behind those on its link and those on its stream, and return when it will end."""
        start = max(self.now, self._free_at[cost.crosses_hosts], self._free_at[stream])
        end = self._free_at[cost.crosses_hosts] = self._free_at[stream] = start + cost.seconds
        if cost.sms:
            self._holds.append(_Hold(start, end, cost.sms))
        return end

    def wait_until(self, end: float) -> float:
        """Hold the compute lane, and return for how long: the exposed time."""
        exposed = max(0.0, end - self.now)
        self.now += exposed
        return exposed

    def _arithmetic(self, work: KernelCost) -> float:
        shares = {
            ATTENTION: self.hardware.attention_efficiency,
            OWN_GEMM: self.hardware.own_gemm_efficiency,
            GROUPED_GEMM: self.hardware.grouped_gemm_efficiency,
        }
        share = _share_of_full_rate(self.hardware.calibration, work.flops, work.k) if work.k else 1
        return work.flops * work.operand_bits / 16 / shares.get(work.kind, share) / self.hardware.flops

    def _around(self, work: KernelCost, arithmetic: float) -> float:
        hardware = self.hardware
        accumulating = work.accumulator_traffic * hardware.exposed_accumulator_traffic / hardware.memory_bandwidth
        return hardware.kernel(work.traffic, arithmetic * hardware.flops) + accumulating


@functools.lru_cache(4096)
def _share_of_full_rate(calibration: str, flops: int, k: int) -> float:
    """A GEMM with few outputs cannot fill the SMs, and one with short sums spends its time starting tiles."""
    measured = CALIBRATIONS[calibration]
    at_this_k = [np.interp(k, GEMM_KS, row) for row in measured.gemm_tflops]
    return float(np.interp(flops / 2 / k, GEMM_OUTPUTS, at_this_k)) / measured.tflops


class DpAllReduce(NamedTuple):
    """How the weights' gradients are summed over the devices that saw other tokens."""

    endpoints: Endpoints
    share: float  # Of a gradient's bytes, those that a device sends.

    def cost(self, hardware: Hardware, gradient_bytes: int) -> TransferCost:
        return price_transfer(hardware, CollectiveKind.ALL_REDUCE, gradient_bytes * self.share, self.endpoints)


def seconds_of(
    steps: Iterable[Step], hardware: Hardware, endpoints: Endpoints, sums: DpAllReduce | None = None
) -> float:
    """All transfers take turns on one stream, as they do without compiler options."""
    lanes = Lanes(hardware)
    latest = left = 0  # Bytes of gradients that are not yet being summed.
    for step in steps:
        end = 0.0
        # Other sums are left to the end. One between hosts is too long to fence with a GEMM, in a stack of layers.
        if sums and latest and step.hides_all_reduce and sums.endpoints.hosts(hardware) == 1:
            latest, end = 0, lanes.send(sums.cost(hardware, latest))
        if step.send:
            end = lanes.send(price_transfer(hardware, *step.send, endpoints))
        for kernel in step.kernels:
            lanes.now += lanes.price_now(kernel)
        lanes.wait_until(end)
        latest, left = step.wgrad_bytes, left + latest
    return lanes.now + (sums.cost(hardware, left + latest).seconds if sums and left + latest else 0)
