"""The cost model: one compute lane and one link. `auto` plays a backend's steps on it, and `explain` a program's."""

from collections.abc import Iterable
from dataclasses import dataclass

from te_cgemm._src.backends.work import ATTENTION, OWN_GEMM, Step, Work
from te_cgemm._src.config.hardware import Hardware


@dataclass
class Lanes:
    """Times are modelled, in seconds."""

    hardware: Hardware
    now: float = 0.0
    link_free_at: float = 0.0

    def price(self, work: Work) -> float:
        hardware = self.hardware
        efficiency = {ATTENTION: hardware.attention_efficiency, OWN_GEMM: hardware.own_gemm_efficiency}.get(
            work.kind, 1
        )
        accumulating = work.accumulator_traffic * hardware.exposed_accumulator_traffic / hardware.memory_bandwidth
        return hardware.kernel(work.traffic, work.flops * work.operand_bits / 16 / efficiency) + accumulating

    def send(self, seconds: float) -> float:
        """Queue a transfer on the link, and return when it will end."""
        self.link_free_at = max(self.now, self.link_free_at) + seconds
        return self.link_free_at

    def wait_until(self, end: float) -> float:
        """Hold the compute lane, and return for how long: the exposed time."""
        exposed = max(0.0, end - self.now)
        self.now += exposed
        return exposed


def seconds_of(steps: Iterable[Step], hardware: Hardware) -> float:
    lanes = Lanes(hardware)
    for kernels, sent in steps:
        end = 0.0 if sent is None else lanes.send(hardware.transfer(sent))
        lanes.now += sum(map(lanes.price, kernels))
        lanes.wait_until(end)
    return lanes.now
