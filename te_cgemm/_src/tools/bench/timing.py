"""Interleaved timing, so that a drifting clock or temperature touches all candidates alike."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from te_cgemm._src.hardware.exchange import all_gather

_SAMPLE_S = 0.02  # Long enough that the first dispatch and the last wait do not count.
_MOST_CALLS = 100
Name = TypeVar("Name")


class Timing(NamedTuple):
    median: float
    spread: float  # The interquartile range.


def time_interleaved(
    calls: Mapping[Name, Callable[[], Any]], rounds: int, on_round: Callable[[], None] = lambda: None
) -> dict[Name, Timing]:
    """Return the seconds that each call takes. All ranks agree, because a sample is as slow as its slowest rank."""
    for call in calls.values():
        jax.block_until_ready(call())
    estimates = np.max(all_gather("timing", [_seconds(call, 1) for call in calls.values()]), axis=0)
    counts = {
        name: min(_MOST_CALLS, math.ceil(_SAMPLE_S / seconds)) for name, seconds in zip(calls, estimates, strict=True)
    }
    names = list(calls)
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            all_gather("timing", None)  # A barrier, so that the ranks start together.
            samples[name].append(_seconds(calls[name], counts[name]))
        on_round()
    slowest = np.max(all_gather("timing", list(samples.values())), axis=0)
    quartiles = np.percentile(slowest, [25, 50, 75], axis=1).T.tolist()
    return {name: Timing(median, high - low) for name, (low, median, high) in zip(calls, quartiles, strict=True)}


def _seconds(call: Callable[[], Any], count: int) -> float:
    """Return the mean time of `count` calls in a row."""
    began = time.perf_counter()
    on_cpu = jax.default_backend() == "cpu"
    for _ in range(count):
        result = call()
        if on_cpu:  # Queued CPU programs can starve each other's collectives of threads.
            jax.block_until_ready(result)
    jax.block_until_ready(result)
    return (time.perf_counter() - began) / count
