"""The choice among the backends that describe their steps to the cost model, and among their settings."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from te_cgemm._src import backends
from te_cgemm._src.backends.base import PASSES, Call, Tuning
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.config.calibration import Collective
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.partition.mesh import AnyMesh, size_of
from te_cgemm._src.selection.cost import Lanes, Sums, seconds_of
from te_cgemm._src.selection.picks import Choice, Pick, backends_in, everywhere, needs_order, tuning_groups, with_tuning
from te_cgemm._src.selection.transfers import Endpoints, price_transfer

# The model's doubt, both assumed. Overlap must gain more than the first. Each transfer is charged the second, because
# the GEMM beside it may need a further wave of tiles, and because ranks drift apart between transfers.
_LEAST_GAIN = 1.02
_DOUBT_FOR_A_TRANSFER = 15e-6
# Q, K and V differ in size, so they would be cut differently, and each would need a gather and a scatter of its own.
_LEAST_WIDENING = 2
_ONE_OF_QKV = "it may be one of Q, K and V, whose transfers only XLA can merge; if so, call them through share_gather"


class _Question(NamedTuple):
    hardware: Hardware | None
    mesh: AnyMesh
    endpoints: Endpoints
    sizes: tuple[tuple[Sizes, ...], tuple[Sizes, ...]]  # With an MLP's inner values in parts, and in order.
    in_relay: bool
    sums: Sums | None
    fsdp: Endpoints | None

    @staticmethod
    def about(call: Call, hardware: Hardware | None) -> "_Question":
        plan, sizes = call.plan, (tuple(call.sizes(in_order=False)), tuple(call.sizes(in_order=True)))
        endpoints = Endpoints.over(plan.group.axes, plan.mesh)
        fsdp = Endpoints.over(plan.fsdp_axes, plan.mesh) if plan.fsdp_axes else None
        return _Question(hardware, plan.mesh, endpoints, sizes, plan.in_relay, _sums(call), fsdp)


def fastest(call: Call, hardware: Hardware) -> tuple[Choice | None, str]:
    """No choice if the layer is best left to XLA."""
    first, *_ = call.sizes(in_order=True)
    if call.plan.may_have_siblings and first.ranks * first.features < _LEAST_WIDENING * first.hidden:
        return None, _ONE_OF_QKV
    willing = {each.name for each in backends.every() if each.modelled_passes and not each.problems(call)}
    pairs = tuple(pair for pair in _pairs() if willing.issuperset(pick.name for pick in pair))
    return _answer(_Question.about(call, hardware), pairs)


def with_settings(choice: Choice, call: Call, hardware: Hardware | None) -> Choice:
    """Give each modelled backend that has none the settings that the model prefers, or with no model its first."""
    return _with_settings(_Question.about(call, hardware), choice)


def covering_choices(products: int) -> list[Choice]:
    """Each modelled backend alone, and choices that give each product every pair that `fastest` may take."""
    alone = [each for each in backends.every() if each.modelled_passes]
    # A backend that extends another has its forward pass, so that pair is covered by it alone.
    pairs = [(forward, backward) for forward, backward in _pairs() if not issubclass(backward.backend, forward.backend)]
    mixed = [tuple(pairs[(first + i) % len(pairs)] for i in range(products)) for first in range(len(pairs))]
    return [*(everywhere(each.name, products) for each in alone), *mixed]


def _pairs() -> list[tuple[Pick, ...]]:
    """The forward and backward backends that `auto` weighs. It does not mix two ways to cut one GEMM."""
    able = [[Pick(each.name) for each in backends.every() if name in each.modelled_passes] for name in PASSES]
    return [pair for pair in itertools.product(*able) if len({pick.backend.cuts_wide_into for pick in pair} - {""}) < 2]


def _sums(call: Call) -> Sums | None:
    """The sums over DP, of what FSDP has left on each device."""
    plan, axes = call.plan, call.plan.dp_axes
    if not axes:
        return None
    count = size_of(axes, plan.mesh)
    return Sums(Endpoints.over(axes, plan.mesh), 2 * (count - 1) / count / size_of(plan.fsdp_axes, plan.mesh))


class _Times(NamedTuple):
    forward: float  # Of a layer that stands alone, so that none of its copies fuses.
    both: float

    @property
    def with_remat(self) -> float:
        """What `auto` makes least. The forward pass counts twice, because remat and inference both favour it."""
        return self.forward + self.both


@functools.lru_cache(1024)
def _answer(question: _Question, pairs: Sequence[tuple[Pick, ...]]) -> tuple[Choice | None, str]:
    count, sums, hardware = len(question.sizes[0]), question.sums, question.hardware
    choices = [_with_settings(question, choice) for choice in itertools.product(pairs, repeat=count)]
    times = {choice: _times(question, choice) for choice in choices}
    plain_choice = everywhere(backends.PLAIN, count)
    plain = times[plain_choice]
    if sums or question.fsdp:
        plain = plain._replace(both=_left_to_xla(question, times))
    # A call may be differentiated or not, so neither pass may pay for a gain in the other.
    harmless = [choice for choice, ours in times.items() if ours.forward <= plain.forward and ours.both <= plain.both]
    if sums and hardware and sums.endpoints.hosts(hardware) > 1:  # In a stack of layers, XLA hides such sums better.
        harmless = [choice for choice in harmless if not any(backend.fences_sums for backend in backends_in(choice))]
    best = min(harmless, key=lambda choice: times[choice].with_remat, default=plain_choice)
    ours_us, plain_us = times[best].both * 1e6, plain.both * 1e6
    # Siblings share what a cut costs, so each gains more than is modelled for it alone.
    least_gain = 1 if question.sizes[1][0].may_have_siblings else _LEAST_GAIN
    if plain.with_remat <= least_gain * times[best].with_remat:
        reason = f"overlap would gain nothing on {plain_us:.0f} us (modelled, both passes)"
        # Without fences, XLA is free to hide the transfers of DP and FSDP.
        return None if sums or question.fsdp else plain_choice, reason
    return best, f"{ours_us:.0f} us against {plain_us:.0f} us for plain collectives (modelled, both passes)"


def _left_to_xla(question: _Question, times: Mapping[Choice, _Times]) -> float:
    """Both passes with no fences, where XLA may hide DP's and FSDP's transfers. This is the best it was seen to do."""
    sizes, sums, hardware = question.sizes[1], question.sums, question.hardware
    if len(sizes) == 1 or question.fsdp or not (sums and hardware):
        uncut = (choice for choice in times if not any(backend.cuts_wide_into for backend in backends_in(choice)))
        return min(times[choice].both for choice in uncut)
    # It leaves both of an MLP's gradients to the end, where the second hides the sum of the first.
    cover = Lanes(hardware).price(sizes[1].wgrad(sizes[1].tokens))
    first_sum = sums.cost(hardware, sizes[0].weights_grad.weights_grad)
    return times[everywhere(backends.PLAIN, 2)].both - min(cover, first_sum.seconds)


@functools.lru_cache(4096)
def _with_settings(question: _Question, choice: Choice) -> Choice:
    sizes = question.sizes[needs_order(choice)]
    for products, direction in tuning_groups(choice):
        pick = choice[products[0]][direction]
        if pick.backend.modelled_passes and not any(choice[product][direction].tuning for product in products):
            tuning = _best_tuning(question, pick.name, tuple(sizes[product] for product in products), bool(direction))
            choice = with_tuning(choice, products, direction, tuning)
    return choice


@functools.lru_cache(4096)
def _best_tuning(question: _Question, name: str, products: Sequence[Sizes], backward: bool) -> Tuning:
    backend = backends.named(name)
    tunings = backend.tunings(question.mesh, products[0], backward)

    def seconds(tuning: Tuning) -> float:
        steps = [step for sizes in products for step in backend.steps(sizes, tuning, backward, reuses_gather=False)]
        return _seconds(question, steps) + _exposed_weights(question, products, steps, backward)

    return min(tunings, key=seconds) if question.hardware and len(tunings) > 1 else tunings[0]


def _times(question: _Question, choice: Choice) -> _Times:
    products = question.sizes[needs_order(choice)]
    forward_steps: list[Step] = []
    backward_steps: list[Step] = []
    for sizes, (forward, backward) in zip(products, choice, strict=True):
        reuses_gather = forward.backend.keeps_gather and not question.in_relay
        forward_steps += forward.backend.steps(sizes, forward.tuning, False, reuses_gather)
        backward_steps[:0] = backward.backend.steps(sizes, backward.tuning, True, reuses_gather)
    forward_wait = _exposed_weights(question, products, forward_steps, backward=False)
    backward_wait = _exposed_weights(question, products, backward_steps, backward=True)
    in_a_model = [step for step in forward_steps + backward_steps if not step.fuses]
    return _Times(
        _seconds(question, forward_steps) + forward_wait,
        _seconds(question, in_a_model, question.sums) + forward_wait + backward_wait,
    )


def _exposed_weights(question: _Question, products: Sequence[Sizes], steps: Sequence[Step], backward: bool) -> float:
    """The time for which a pass waits for FSDP's transfers, and for sums over DP between hosts.

    In a stack of layers XLA moves them into a neighbour like this one, beside the GEMMs that leave the link idle.
    """
    hardware, fsdp, sums = question.hardware, question.fsdp, question.sums
    assert hardware
    entries = sum(sizes.hidden * sizes.features for sizes in products)
    link = 0.0
    if fsdp:
        sent = entries * (len(fsdp.places) - 1) / len(fsdp.places)
        link += price_transfer(hardware, Collective.ALL_GATHER, sent * products[0].operand_size, fsdp).seconds
        if backward:
            link += price_transfer(hardware, Collective.REDUCE_SCATTER, sent * products[0].itemsize, fsdp).seconds
    if backward and sums and sums.endpoints.hosts(hardware) > 1:
        link += sums.cost(hardware, entries * products[0].itemsize).seconds
    if not link:
        return 0.0
    idle_gemms = [kernel for step in steps if not step.send for kernel in step.kernels if kernel.flops]
    return max(0.0, link - sum(map(Lanes(hardware).price, idle_gemms)))


def _seconds(question: _Question, steps: Sequence[Step], sums: Sums | None = None) -> float:
    assert question.hardware
    doubt = _DOUBT_FOR_A_TRANSFER * sum(step.send is not None for step in steps)
    return seconds_of(steps, question.hardware, question.endpoints, sums) + doubt
