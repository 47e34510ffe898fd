"""Finding a backend's best settings for each pass of each product."""

import itertools
from collections.abc import Callable

from te_cgemm._src import backends
from te_cgemm._src.selection.picks import Choice, Pick, everywhere
from te_cgemm._src.tools.bench.parts import Call
from te_cgemm._src.tools.bench.timing import time_interleaved
from te_cgemm._src.tools.layers import Layer

_ROUNDS = 5


def tune(name: str, layer: Layer, build: Callable[[Choice], Call]) -> Choice:
    """The passes run one after another, so each is tried with the others left at their defaults. All ranks agree."""
    default, *others = (Pick(name, tuning) for tuning in backends.named(name).tunings(layer.mesh))
    best = start = everywhere(name, len(layer.ops), default.tuning)
    if not others:
        return start
    baseline = build(start)
    for place in itertools.product(range(len(start)), range(1 + layer.backward)):
        calls = {default: baseline} | {pick: build(_with(start, *place, pick)) for pick in others}
        timings = time_interleaved(calls, _ROUNDS)
        best = _with(best, *place, min(timings, key=lambda pick: timings[pick].median))
    return best


def _with(choice: Choice, product: int, direction: int, pick: Pick) -> Choice:
    pairs = [list(pair) for pair in choice]
    pairs[product][direction] = pick
    return tuple(map(tuple, pairs))
