"""The cost model: a compute lane, the link within a host, and the network.

`auto` plays a backend's steps on it, and `explain` a program's.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from te_cgemm._src.backends.work import ATTENTION, GROUPED_GEMM, OWN_GEMM, Step, Work
from te_cgemm._src.config.hardware import Hardware, Route, route_of


class _Hold(NamedTuple):
    start: float
    end: float
    sms: int


@dataclass
class Lanes:
    """Times are modelled, in seconds."""

    hardware: Hardware
    now: float = 0.0
    _free_at: defaultdict[bool | str, float] = field(default_factory=lambda: defaultdict(float))  # Links and streams.
    _holds: list[_Hold] = field(default_factory=list)

    def price(self, work: Work) -> float:
        """With the GPU to itself."""
        return self._around(work, self._arithmetic(work))

    def price_now(self, work: Work) -> float:
        """Beside the transfers that are under way or queued, whose SMs it lacks while they last."""
        self._holds = [each for each in self._holds if each.end > self.now]
        left, time = self._arithmetic(work), self.now
        for change in sorted(edge for each in self._holds for edge in each[:2] if edge > self.now):
            rate = 1 - sum(each.sms for each in self._holds if each.start <= time < each.end) / self.hardware.sms
            spent = min(change - time, left / rate)
            left, time = max(0.0, left - spent * rate), time + spent
        return self._around(work, time + left - self.now) if self._holds else self.price(work)

    def send(self, seconds: float, route: Route, stream: str = "") -> float:
        """Queue a transfer behind those on its link and those on its stream, and return when it will end."""
        start = max(self.now, self._free_at[route.crosses_hosts], self._free_at[stream])
        self._free_at[route.crosses_hosts] = self._free_at[stream] = start + seconds
        self._holds += [_Hold(start, start + seconds, route.sms)] * bool(route.sms)
        return start + seconds

    def wait_until(self, end: float) -> float:
        """Hold the compute lane, and return for how long: the exposed time."""
        exposed = max(0.0, end - self.now)
        self.now += exposed
        return exposed

    def _arithmetic(self, work: Work) -> float:
        shares = {
            ATTENTION: self.hardware.attention_efficiency,
            OWN_GEMM: self.hardware.own_gemm_efficiency,
            GROUPED_GEMM: self.hardware.grouped_gemm_efficiency,
        }
        return work.flops * work.operand_bits / 16 / shares.get(work.kind, 1) / self.hardware.flops

    def _around(self, work: Work, arithmetic: float) -> float:
        hardware = self.hardware
        accumulating = work.accumulator_traffic * hardware.exposed_accumulator_traffic / hardware.memory_bandwidth
        return hardware.kernel(work.traffic, arithmetic * hardware.flops) + accumulating


class Sums(NamedTuple):
    """How the weights' gradients are summed over the devices that saw other tokens."""

    route: Route
    share: float  # Of a gradient's bytes, those that a device sends.
    has_own_stream: bool

    def seconds(self, gradient_bytes: int) -> float:
        return self.route.seconds(gradient_bytes * self.share)


def seconds_of(steps: Iterable[Step], hardware: Hardware, group: Sequence[int], sums: Sums | None = None) -> float:
    """`group` has the places in the mesh of the devices that send to each other."""
    lanes, routes = Lanes(hardware), [route_of(hardware, group, in_pairs) for in_pairs in (False, True)]
    latest = left = 0  # Bytes of gradients that are not yet being summed.
    summed = 0.0
    for kernels, sent, in_pairs, weights_grad, hides_sum in steps:
        # On the layer's own stream, a sum that the next step does not hide is left to the end.
        if sums and latest and (sums.has_own_stream or hides_sum):
            latest, summed = 0, lanes.send(sums.seconds(latest), sums.route, "sums")
        end = 0.0 if sent is None else lanes.send(routes[in_pairs].seconds(sent), routes[in_pairs])
        for kernel in kernels:
            lanes.now += lanes.price_now(kernel)
        lanes.wait_until(max(end, summed) if sums and hides_sum and not sums.has_own_stream else end)
        latest, left = weights_grad, left + latest
    return max(lanes.now, summed) + (sums.seconds(left + latest) if sums and left + latest else 0)
