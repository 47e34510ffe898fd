"""The choice among the backends that describe their steps to the cost model."""

import functools
import itertools

from te_cgemm._src import backends
from te_cgemm._src.backends.base import PASSES, Call
from te_cgemm._src.backends.work import Sizes
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.selection.cost import seconds_of
from te_cgemm._src.selection.picks import Choice, Pick, everywhere, needs_order

_LEAST_GAIN = 1.01  # Less than this is within the model's error.


def fastest(call: Call) -> tuple[Choice, str]:
    count = len(call.plan.products)
    sizes = {order: call.sizes(order) for order in (True, False)}

    def seconds(choice: Choice) -> float:
        return sum(
            _seconds(each, call.plan.link_is_shared, *pair)
            for each, pair in zip(sizes[needs_order(choice)], choice, strict=True)
        )

    willing = {each.name for each in backends.every() if each.modelled_passes and not each.problems(call)}
    pairs = [pair for pair in _pairs() if willing.issuperset(pick.name for pick in pair)]
    best, plain = min(itertools.product(pairs, repeat=count), key=seconds), everywhere(backends.PLAIN, count)
    ours_us, plain_us = seconds(best) * 1e6, seconds(plain) * 1e6
    if plain_us < _LEAST_GAIN * ours_us:
        return plain, f"overlap would gain nothing on {plain_us:.0f} us (modelled, both passes)"
    return best, f"{ours_us:.0f} us against {plain_us:.0f} us for plain collectives (modelled, both passes)"


def covering_choices(products: int) -> list[Choice]:
    """Each modelled backend alone, and choices that give each product every pair that `fastest` may take."""
    alone, pairs = [each for each in backends.every() if each.modelled_passes], _pairs()
    mixed = [tuple(pairs[(first + i) % len(pairs)] for i in range(products)) for first in range(len(pairs))]
    return list(dict.fromkeys([*(everywhere(each.name, products) for each in alone), *mixed]))


def _pairs() -> list[tuple[Pick, ...]]:
    able = [[Pick(each.name) for each in backends.every() if name in each.modelled_passes] for name in PASSES]
    return list(itertools.product(*able))


@functools.lru_cache(1024)
def _seconds(sizes: Sizes, link_is_shared: bool, forward: Pick, backward: Pick) -> float:
    # A scan cannot reuse it. XLA then moves the second gather a layer ahead, among the FSDP transfers.
    reuses_gather = forward.backend.keeps_gather and not link_is_shared
    steps = forward.backend.steps(sizes, False, reuses_gather) + backward.backend.steps(sizes, True, reuses_gather)
    return seconds_of(steps, Hardware())
