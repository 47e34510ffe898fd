"""The choice among the backends that describe their steps to the cost model."""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from te_cgemm._src import backends
from te_cgemm._src.backends.base import PASSES, Call
from te_cgemm._src.backends.work import Sizes, Step
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.partition.layout import axes_in
from te_cgemm._src.partition.mesh import size_of
from te_cgemm._src.selection.cost import Lanes, Sums, seconds_of
from te_cgemm._src.selection.picks import Choice, Pick, everywhere, needs_order
from te_cgemm._src.selection.transfers import Endpoints

LEAST_GAIN = 1.01  # Less than this is within the model's error.
_LEAST_GAIN_BESIDE_SUMS = 1.02  # XLA's schedule is harder to foresee there.


class _Question(NamedTuple):
    hardware: Hardware
    endpoints: Endpoints
    sizes: tuple[tuple[Sizes, ...], tuple[Sizes, ...]]  # With the tokens in chunks, and in order.
    link_is_shared: bool
    sums: Sums | None
    pairs: tuple[tuple[Pick, ...], ...]


def fastest(call: Call, hardware: Hardware) -> tuple[Choice | None, str]:
    """No choice if the layer is best left to XLA."""
    plan, sizes = call.plan, (tuple(call.sizes(in_order=False)), tuple(call.sizes(in_order=True)))
    willing = {each.name for each in backends.every() if each.modelled_passes and not each.problems(call)}
    pairs = tuple(pair for pair in _pairs() if willing.issuperset(pick.name for pick in pair))
    endpoints = Endpoints.over(plan.group.axes, plan.mesh)
    return _answer(_Question(hardware, endpoints, sizes, plan.link_is_shared, _sums(call), pairs))


def covering_choices(products: int) -> list[Choice]:
    """Each modelled backend alone, and choices that give each product every pair that `fastest` may take."""
    alone = [each for each in backends.every() if each.modelled_passes]
    # A backend that extends another has its forward pass, so that pair is covered by it alone.
    pairs = [(forward, backward) for forward, backward in _pairs() if not issubclass(backward.backend, forward.backend)]
    mixed = [tuple(pairs[(first + i) % len(pairs)] for i in range(products)) for first in range(len(pairs))]
    return [*(everywhere(each.name, products) for each in alone), *mixed]


def _pairs() -> list[tuple[Pick, ...]]:
    able = [[Pick(each.name) for each in backends.every() if name in each.modelled_passes] for name in PASSES]
    return list(itertools.product(*able))


def _sums(call: Call) -> Sums | None:
    """The sums over DP. XLA moves those of FSDP into the next layer."""
    plan, axes = call.plan, call.plan.dp_axes
    if not axes:
        return None
    count = size_of(axes, plan.mesh)
    shards = size_of(axes_in(plan.weights[0].layout), plan.mesh) // plan.group.size
    return Sums(Endpoints.over(axes, plan.mesh), 2 * (count - 1) / count / shards)


@functools.lru_cache(1024)
def _answer(question: _Question) -> tuple[Choice | None, str]:
    count, sums = len(question.sizes[0]), question.sums
    choices = list(itertools.product(question.pairs, repeat=count))
    times = {each: _seconds(question, each) for each in choices}
    best, plain = min(times, key=times.__getitem__), everywhere(backends.PLAIN, count)
    ours_us, plain_us = times[best] * 1e6, (_left_to_xla(question, times) if sums else times[plain]) * 1e6
    if best == plain or plain_us < (_LEAST_GAIN_BESIDE_SUMS if sums else LEAST_GAIN) * ours_us:
        return None if sums else plain, f"overlap would gain nothing on {plain_us:.0f} us (modelled, both passes)"
    return best, f"{ours_us:.0f} us against {plain_us:.0f} us for plain collectives (modelled, both passes)"


def _left_to_xla(question: _Question, times: Mapping[Choice, float]) -> float:
    """With no fences, XLA may hide a sum too. This is the best that it has been seen to do."""
    sizes, sums = question.sizes[1], question.sums
    assert sums
    if len(sizes) == 1:
        return min(
            seconds
            for ((forward, backward),), seconds in times.items()
            if backward.backend.keeps_gather and forward.name == backends.PLAIN
        )
    # It leaves both of an MLP's gradients to the end, where the second hides the sum of the first.
    cover = Lanes(question.hardware).price(sizes[1].wgrad(sizes[1].tokens))
    first_sum = sums.cost(question.hardware, sizes[0].weights_grad.weights_grad)
    return times[everywhere(backends.PLAIN, 2)] - min(cover, first_sum.seconds)


def _seconds(question: _Question, choice: Choice) -> float:
    forward_steps: list[Step] = []
    backward_steps: list[Step] = []
    for sizes, (forward, backward) in zip(question.sizes[needs_order(choice)], choice, strict=True):
        # A scan cannot reuse it. XLA then moves the second gather a layer ahead, among the FSDP transfers.
        reuses_gather = forward.backend.keeps_gather and not question.link_is_shared
        forward_steps += forward.backend.steps(sizes, False, reuses_gather)
        backward_steps[:0] = backward.backend.steps(sizes, True, reuses_gather)
    return seconds_of(forward_steps + backward_steps, question.hardware, question.endpoints, question.sums)
