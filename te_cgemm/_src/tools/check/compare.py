"""Errors relative to a tensor's own scale, for the whole and for each shard.

A shard's error is the larger of two ratios: the root mean square of the difference over that of the expected values,
and the largest difference over the largest expected value. The second catches a single wrong entry.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Three to four times the largest error of a right result, and a tenth or less of that of the faults in the tests.
LIMITS = {"bfloat16": 2e-2, "float16": 2.5e-3, "float32": 2e-5, "float64": 1e-10}
# Against float64, E5M2's two bits of mantissa set the limit. Two FP8 results differ only where entries round apart.
FP8_ORACLE_LIMIT = 0.2
FP8_LIMIT = 0.05
_BLOCK = 1 << 21  # Entries widened to float64 at a time.
_FEWEST_ENTRIES_WITH_A_SCALE = 16  # Fewer can be small by chance, so they go by the whole tensor's scale.
_SMALLEST_SHARD_SCALE = 1e-6  # Relative to the whole tensor's scale.


@dataclass(frozen=True)
class ShardStats:
    rank: int
    device: int
    where: str
    count: int
    squared_error: float
    squared_expected: float
    peak_error: float
    peak_expected: float


@dataclass(frozen=True)
class Comparison:
    """The error of one tensor that `subject` has computed, `against` an oracle or a reference."""

    tensor: str
    subject: str
    against: str
    limit: float
    overall: float
    worst: float
    worst_shard: ShardStats
    wrong_ranks: tuple[int, ...]

    @property
    def error(self) -> float:
        return max(self.overall, self.worst)

    @property
    def ok(self) -> bool:
        return self.error <= self.limit

    def describe(self) -> str:
        shard = self.worst_shard
        if math.isfinite(self.worst):
            size = f"by {self.worst:.2g} (limit {self.limit:.2g})"
        else:
            size = "without bound (NaN, inf or not 0)"
        return (
            f"{self.tensor} of {self.subject} differs from the {self.against} {size}; worst on rank {shard.rank}, "
            f"device {shard.device}, shard {shard.where}; wrong on ranks {list(self.wrong_ranks)}"
        )


def measure(actual: ArrayLike, expected: ArrayLike, rank: int, device: int, where: str) -> ShardStats:
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"Shard {where} has shape {actual.shape}, but {expected.shape} is expected.")
    # Both hold the difference's figure, and then the expected values'.
    sums = np.zeros(2)
    peaks = np.zeros(2)
    actual = actual.reshape(-1)
    expected = expected.reshape(-1)
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, actual.size, _BLOCK):
            wanted = expected[start : start + _BLOCK].astype(np.float64)
            difference = actual[start : start + _BLOCK].astype(np.float64) - wanted
            sums += [np.square(difference).sum(), np.square(wanted).sum()]
            peaks = np.maximum(peaks, [np.abs(difference).max(), np.abs(wanted).max()])
    return ShardStats(rank, device, where, actual.size, *sums.tolist(), *peaks.tolist())


def judge(tensor: str, subject: str, against: str, limit: float, shards: Sequence[ShardStats]) -> Comparison:
    """Return the errors of a whole tensor. `shards` holds every replica on every rank."""
    finite = [shard for shard in shards if math.isfinite(shard.squared_expected)]
    count = max(1, sum(shard.count for shard in finite))
    rms = math.sqrt(sum(shard.squared_expected for shard in finite) / count)
    peak = max((shard.peak_expected for shard in finite), default=0.0)

    def error(shard: ShardStats) -> float:
        floor = _SMALLEST_SHARD_SCALE if shard.count >= _FEWEST_ENTRIES_WITH_A_SCALE else 1
        entries = max(1, shard.count)
        own_rms = math.sqrt(shard.squared_expected / entries)
        return max(
            _ratio(math.sqrt(shard.squared_error / entries), max(own_rms, floor * rms)),
            _ratio(shard.peak_error, max(shard.peak_expected, floor * peak)),
        )

    worst = max(shards, key=error)
    overall = _ratio(math.sqrt(sum(shard.squared_error for shard in shards) / count), rms)
    wrong_ranks = tuple(sorted({shard.rank for shard in shards if error(shard) > limit}))
    return Comparison(tensor, subject, against, limit, overall, error(worst), worst, wrong_ranks)


def _ratio(error: float, scale: float) -> float:
    """Return `error / scale`, but never NaN, which would compare as within any limit."""
    if error == 0:
        return 0.0
    return error / scale if math.isfinite(error) and 0 < scale < math.inf else math.inf
