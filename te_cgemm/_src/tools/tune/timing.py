"""Interleaved timing, so that a drifting clock or temperature touches all candidates alike."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from te_cgemm._src.hardware.exchange import all_gather

_SAMPLE_S = 0.02  # Long enough that the first dispatch and the last wait do not count.
_MOST_CALLS = 100
FEWEST_ROUNDS = 5  # With fewer, even winning every round may well be chance.
_CHANCE = 0.05  # How often a candidate that is no faster may win that many rounds.
_LEAST_GAIN = 1.01
Name = TypeVar("Name")
Sampler = Callable[[int], float]  # It makes that many calls, and returns their mean time on this rank.


@dataclass(frozen=True)
class Deadline:
    """A time on this rank's monotonic clock."""

    at: float = math.inf

    @property
    def seconds_left(self) -> float:
        return self.at - time.monotonic()

    def leaves(self, seconds: float = 0) -> bool:
        """Return whether every rank has that much time left. All ranks must call this together."""
        return all(all_gather("timing", self.seconds_left > seconds))

    def share(self, parts: int, reserve: float = 0) -> "Deadline":
        """Return the end of the first of equal parts of the time that is left beyond `reserve`."""
        return Deadline(time.monotonic() + (self.seconds_left - reserve) / parts)


class Timing(NamedTuple):
    """The seconds of one call in each round, on that round's slowest rank. All ranks therefore have the same."""

    samples: Sequence[float]

    @property
    def median(self) -> float:
        return float(np.median(self.samples))

    @property
    def spread(self) -> float:
        return _interquartile_range(self.samples)


class Gain(NamedTuple):
    """The baseline's time divided by a candidate's, in each round."""

    ratios: Sequence[float]

    @staticmethod
    def of(candidate: Timing, baseline: Timing) -> "Gain":
        return Gain(np.divide(baseline.samples, candidate.samples).tolist())

    @property
    def median(self) -> float:
        return float(np.median(self.ratios))

    @property
    def spread(self) -> float:
        return _interquartile_range(self.ratios)

    @property
    def is_beyond_noise(self) -> bool:
        """Whether the gain is worth having, and passes a sign test."""
        rounds = len(self.ratios)
        wins = sum(ratio > 1 for ratio in self.ratios)
        by_chance = sum(math.comb(rounds, count) for count in range(wins, rounds + 1)) / 2**rounds
        return by_chance <= _CHANCE and self.median >= _LEAST_GAIN


def time_interleaved(
    calls: Mapping[Name, Callable[[], Any]],
    rounds: int,
    on_round: Callable[[], None] = lambda: None,
    deadline: Deadline = Deadline(),
) -> dict[Name, Timing]:
    """Return the time that each call takes, after one call to warm up."""
    for call in calls.values():
        jax.block_until_ready(call())
    samplers = {name: partial(seconds_of, call) for name, call in calls.items()}
    return sample_interleaved(samplers, rounds, on_round, deadline)


def sample_interleaved(
    samplers: Mapping[Name, Sampler], rounds: int, on_round: Callable[[], None], deadline: Deadline
) -> dict[Name, Timing]:
    """Let the samplers take turns. Past the deadline, they stop as soon as there are enough rounds to judge by."""
    if not samplers:
        return {}
    names = list(samplers)
    estimates = np.max(all_gather("timing", [sampler(1) for sampler in samplers.values()]), axis=0)
    counts = {
        name: min(_MOST_CALLS, math.ceil(_SAMPLE_S / seconds)) for name, seconds in zip(names, estimates, strict=True)
    }
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        if number >= FEWEST_ROUNDS and not deadline.leaves():
            break
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(samplers[name](counts[name]))
        on_round()
    slowest = np.max(all_gather("timing", list(samples.values())), axis=0).tolist()
    return dict(zip(names, map(Timing, slowest), strict=True))


def seconds_of(call: Callable[[], Any], count: int) -> float:
    """Return the mean time of `count` calls in a row, which all ranks begin together."""
    all_gather("timing", None)
    began = time.perf_counter()
    on_cpu = jax.default_backend() == "cpu"
    for _ in range(count):
        result = call()
        if on_cpu:  # Queued CPU programs can starve each other's collectives of threads.
            jax.block_until_ready(result)
    jax.block_until_ready(result)
    return (time.perf_counter() - began) / count


def _interquartile_range(values: Sequence[float]) -> float:
    low, high = np.percentile(values, [25, 75])
    return float(high - low)
