"""The choice among the backends that model their own time."""

import itertools

from te_cgemm import backends, context
from te_cgemm.backends.base import PASSES, Call
from te_cgemm.backends.estimates import Estimate
from te_cgemm.selection.picks import Choice, Pick, everywhere, needs_order

_LEAST_GAIN = 1.01  # Less than this is within the model's error.


def fastest(call: Call) -> tuple[Choice, str]:
    count = len(call.products)
    sizes = {order: [Estimate.of(call.plan, weights, order) for weights in call.products] for order in (True, False)}

    def seconds(choice: Choice) -> float:
        return sum(_seconds(each, *pair) for each, pair in zip(sizes[needs_order(choice)], choice, strict=True))

    willing = {each.name for each in backends.every() if each.modelled_passes and not each.refusals(call)}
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


def _seconds(sizes: Estimate, forward: Pick, backward: Pick) -> float:
    # A scan cannot reuse it. XLA then moves the second gather a layer ahead, among the FSDP transfers.
    reuses_gather = forward.backend.keeps_gather and not context.link_is_shared()
    return forward.backend.seconds(sizes, False, reuses_gather) + backward.backend.seconds(sizes, True, reuses_gather)
