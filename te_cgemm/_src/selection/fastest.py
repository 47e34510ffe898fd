"""The choice among the backends that describe their steps to the cost model, and among their settings."""

import functools
import itertools
from collections.abc import Mapping, Sequence

from te_cgemm._src import backends
from te_cgemm._src.backends.base import PASSES, Call, Tuning
from te_cgemm._src.backends.work import Sizes
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.partition.mesh import AnyMesh
from te_cgemm._src.selection.cost import Lanes
from te_cgemm._src.selection.estimate import Estimator, Times
from te_cgemm._src.selection.picks import Choice, Pick, backends_in, everywhere, needs_order, tuning_groups, with_tuning

_LEAST_GAIN = 1.02  # Less than this is assumed to be within the model's doubt.
# Q, K and V differ in size, so they would be cut differently, and each would need a gather and a scatter of its own.
_LEAST_WIDENING = 2
_ONE_OF_QKV = "it may be one of Q, K and V, whose transfers only XLA can merge; if so, call them through share_gather"


def fastest(call: Call, hardware: Hardware) -> tuple[Choice | None, str]:
    """No choice if the layer is best left to XLA."""
    estimator = Estimator.of(call, hardware)
    first = estimator.in_order[0]
    if first.may_have_siblings and first.ranks * first.features < _LEAST_WIDENING * first.hidden:
        return None, _ONE_OF_QKV
    willing = {each.name for each in backends.every() if each.modelled_passes and not each.problems(call)}
    pairs = tuple(pair for pair in _pairs() if willing.issuperset(pick.name for pick in pair))
    return _answer(estimator, call.plan.mesh, pairs)


def with_settings(choice: Choice, call: Call, hardware: Hardware | None) -> Choice:
    """Give each modelled backend that has none the settings that the model prefers, or with no model its first."""
    estimator = Estimator.of(call, hardware) if hardware else None
    return _with_settings(choice, call.sizes(needs_order(choice)), call.plan.mesh, estimator)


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


@functools.lru_cache(1024)
def _answer(estimator: Estimator, mesh: AnyMesh, pairs: Sequence[tuple[Pick, ...]]) -> tuple[Choice | None, str]:
    count, moves_weights = len(estimator.in_order), estimator.sums or estimator.fsdp
    names = itertools.product(pairs, repeat=count)
    choices = [_with_settings(choice, estimator.sizes(choice), mesh, estimator) for choice in names]
    times = {choice: estimator.times(choice) for choice in choices}
    plain_choice = everywhere(backends.PLAIN, count)
    plain = times[plain_choice]
    if moves_weights:
        plain = plain._replace(both=_left_to_xla(estimator, times))
    # A call may be differentiated or not, so neither pass may pay for a gain in the other.
    harmless = [choice for choice, ours in times.items() if ours.forward <= plain.forward and ours.both <= plain.both]
    if estimator.sums_cross_hosts:  # In a stack of layers, XLA hides such sums behind more than one GEMM.
        harmless = [choice for choice in harmless if not any(backend.fences_sums for backend in backends_in(choice))]
    best = min(harmless, key=lambda choice: times[choice].with_remat, default=plain_choice)
    ours_us, plain_us = times[best].both * 1e6, plain.both * 1e6
    # Siblings share what a cut costs, so each gains more than is modelled for it alone.
    least_gain = 1 if estimator.in_order[0].may_have_siblings else _LEAST_GAIN
    if plain.with_remat <= least_gain * times[best].with_remat:
        reason = f"overlap would gain nothing on {plain_us:.0f} us (modelled, both passes)"
        # Without fences, XLA is free to hide the transfers of DP and FSDP.
        return None if moves_weights else plain_choice, reason
    return best, f"{ours_us:.0f} us against {plain_us:.0f} us for plain collectives (modelled, both passes)"


def _left_to_xla(estimator: Estimator, times: Mapping[Choice, Times]) -> float:
    """Both passes with no fences, where XLA may hide DP's and FSDP's transfers. This is the best it was seen to do."""
    sizes, sums, hardware = estimator.in_order, estimator.sums, estimator.hardware
    if len(sizes) == 1 or estimator.fsdp or not sums:
        uncut = (choice for choice in times if not any(backend.cuts_wide_into for backend in backends_in(choice)))
        return min(times[choice].both for choice in uncut)
    # It leaves both of an MLP's gradients to the end, where the second hides the sum of the first.
    cover = Lanes(hardware).price(sizes[1].wgrad(sizes[1].tokens))
    first_sum = sums.cost(hardware, sizes[0].weights_grad.weights_grad)
    return times[everywhere(backends.PLAIN, 2)].both - min(cover, first_sum.seconds)


def _with_settings(choice: Choice, sizes: Sequence[Sizes], mesh: AnyMesh, estimator: Estimator | None) -> Choice:
    for products, direction in tuning_groups(choice):
        pick = choice[products[0]][direction]
        if pick.backend.modelled_passes and not any(choice[product][direction].tuning for product in products):
            own_sizes = tuple(sizes[product] for product in products)
            tuning = _best_tuning(pick.name, own_sizes, bool(direction), mesh, estimator)
            choice = with_tuning(choice, products, direction, tuning)
    return choice


@functools.lru_cache(4096)
def _best_tuning(
    name: str, products: Sequence[Sizes], backward: bool, mesh: AnyMesh, estimator: Estimator | None
) -> Tuning:
    tunings = backends.named(name).tunings(mesh, products[0], backward)
    if estimator is None or len(tunings) == 1:
        return tunings[0]
    return min(tunings, key=lambda tuning: estimator.one_pass(Pick(name, tuning), products, backward))
