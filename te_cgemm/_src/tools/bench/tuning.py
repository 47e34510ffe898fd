"""Finding a backend's best settings for each pass of each product."""

from collections.abc import Callable

from te_cgemm._src import backends
from te_cgemm._src.selection.picks import Choice, everywhere, tuning_groups, with_tuning
from te_cgemm._src.tools.bench.parts import Call, Share
from te_cgemm._src.tools.bench.timing import time_interleaved
from te_cgemm._src.tools.layers import Layer

_ROUNDS = 5


def tune(name: str, layer: Layer, build: Callable[[Choice], Call]) -> Choice:
    """The passes run one after another, so each is tried with the others left at their defaults. All ranks agree."""
    backend, sizes = backends.named(name), Share.of(layer).sizes
    best = start = everywhere(name, len(sizes))
    for products, direction in tuning_groups(start):
        if direction and not layer.backward:
            continue
        tunings = backend.tunings(layer.mesh, sizes[products[0]], bool(direction))
        if len(tunings) > 1:
            calls = {tuning: build(with_tuning(start, products, direction, tuning)) for tuning in tunings}
            timings = time_interleaved(calls, _ROUNDS)
            best = with_tuning(best, products, direction, min(timings, key=lambda tuning: timings[tuning].median))
    return best
