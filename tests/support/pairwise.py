"""Of the combinations in a module that is marked `pairwise`, the few in which every two choices still meet.

The test function counts as a choice, like each of its parameters. So every transformation meets every backend and every
layer, and every backend meets every layer, but not under every transformation.
"""

import itertools


def pairs_in(item):
    parameters = item.callspec.params.items() if hasattr(item, "callspec") else ()
    choices = [(name, repr(value) if not isinstance(value, set) else repr(sorted(value))) for name, value in parameters]
    return {("", item.originalname), *itertools.combinations([("", item.originalname), *sorted(choices)], 2)}


def redundant(items):
    """Return the items that can be left out. The answer depends only on their order."""
    pairs = {item: pairs_in(item) for item in items}
    unmet = set().union(*pairs.values())
    while unmet:
        best = max(pairs, key=lambda item: len(pairs[item] & unmet))
        unmet -= pairs.pop(best)
    return set(pairs)


def beyond_the_sample(cases):
    """Return those cases of a test that its mark `sample(count)` leaves out. The rest are spread from first to last."""
    (count,) = cases[0].get_closest_marker("sample").args
    kept = {round(i * (len(cases) - 1) / max(1, count - 1)) for i in range(count)}
    return {case for i, case in enumerate(cases) if i not in kept}
