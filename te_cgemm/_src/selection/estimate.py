"""The modelled time of a dense layer or an MLP, for a choice of backends. All times are in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from te_cgemm._src.backends.base import Call
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.config.calibration import Collective
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.partition.mesh import size_of
from te_cgemm._src.partition.plan import Plan
from te_cgemm._src.selection.cost import Lanes, Sums, seconds_of
from te_cgemm._src.selection.picks import Choice, Pick, needs_order
from te_cgemm._src.selection.transfers import Endpoints, price_transfer

# Assumed. The GEMM beside a transfer may need a further wave of tiles, and ranks drift apart between transfers.
_DOUBT_FOR_A_TRANSFER = 15e-6


class Times(NamedTuple):
    forward: float  # Of a layer that stands alone, so that none of its copies fuses.
    both: float

    @property
    def with_remat(self) -> float:
        """What `auto` makes least. The forward pass counts twice, because remat and inference both favour it."""
        return self.forward + self.both


@dataclass(frozen=True)
class Estimator:
    """All that a call's time depends on. Like layers have equal ones, so their answers can be cached."""

    hardware: Hardware
    endpoints: Endpoints
    in_parts: tuple[Sizes, ...]  # Of each product, if an MLP's inner values stay in chunks or pieces.
    in_order: tuple[Sizes, ...]
    in_relay: bool
    sums: Sums | None
    fsdp: Endpoints | None

    @staticmethod
    def of(call: Call, hardware: Hardware) -> "Estimator":
        plan, sizes = call.plan, (tuple(call.sizes(in_order=False)), tuple(call.sizes(in_order=True)))
        endpoints = Endpoints.over(plan.group.axes, plan.mesh)
        fsdp = Endpoints.over(plan.fsdp_axes, plan.mesh) if plan.fsdp_axes else None
        return Estimator(hardware, endpoints, *sizes, plan.in_relay, _sums(plan), fsdp)

    @property
    def sums_cross_hosts(self) -> bool:
        return self.sums is not None and self.sums.endpoints.hosts(self.hardware) > 1

    def sizes(self, choice: Choice) -> tuple[Sizes, ...]:
        return self.in_order if needs_order(choice) else self.in_parts

    def times(self, choice: Choice) -> Times:
        products = self.sizes(choice)
        forward_steps: list[Step] = []
        backward_steps: list[Step] = []
        for sizes, (forward, backward) in zip(products, choice, strict=True):
            reuses_gather = forward.backend.keeps_gather and not self.in_relay
            forward_steps += forward.backend.steps(sizes, forward.tuning, False, reuses_gather)
            backward_steps[:0] = backward.backend.steps(sizes, backward.tuning, True, reuses_gather)
        forward_wait = self._wait_for_weights(products, forward_steps, backward=False)
        backward_wait = self._wait_for_weights(products, backward_steps, backward=True)
        in_a_model = [step for step in forward_steps + backward_steps if not step.fuses]
        return Times(
            self._seconds(forward_steps) + forward_wait,
            self._seconds(in_a_model, self.sums) + forward_wait + backward_wait,
        )

    def one_pass(self, pick: Pick, products: Sequence[Sizes], backward: bool) -> float:
        steps = [step for sizes in products for step in pick.backend.steps(sizes, pick.tuning, backward, False)]
        return self._seconds(steps) + self._wait_for_weights(products, steps, backward)

    def _seconds(self, steps: Sequence[Step], sums: Sums | None = None) -> float:
        doubt = _DOUBT_FOR_A_TRANSFER * sum(step.send is not None for step in steps)
        return seconds_of(steps, self.hardware, self.endpoints, sums) + doubt

    def _wait_for_weights(self, products: Sequence[Sizes], steps: Sequence[Step], backward: bool) -> float:
        """The time for which a pass waits for FSDP's transfers, and for sums over DP between hosts.

        In a stack of layers XLA moves them into a neighbour like this one, beside the GEMMs that leave the link idle.
        """
        hardware, fsdp = self.hardware, self.fsdp
        entries = sum(sizes.hidden * sizes.features for sizes in products)
        link = 0.0
        if fsdp:
            sent = entries * (len(fsdp.places) - 1) / len(fsdp.places)
            link += price_transfer(hardware, Collective.ALL_GATHER, sent * products[0].operand_size, fsdp).seconds
            if backward:
                link += price_transfer(hardware, Collective.REDUCE_SCATTER, sent * products[0].itemsize, fsdp).seconds
        if backward and self.sums and self.sums_cross_hosts:
            link += self.sums.cost(hardware, entries * products[0].itemsize).seconds
        if not link:
            return 0.0
        idle_gemms = [kernel for step in steps if not step.send for kernel in step.kernels if kernel.flops]
        return max(0.0, link - sum(map(Lanes(hardware).price, idle_gemms)))


def _sums(plan: Plan) -> Sums | None:
    """The sums over DP, of what FSDP has left on each device."""
    if not plan.dp_axes:
        return None
    count, shards = size_of(plan.dp_axes, plan.mesh), size_of(plan.fsdp_axes, plan.mesh)
    return Sums(Endpoints.over(plan.dp_axes, plan.mesh), 2 * (count - 1) / count / shards)
