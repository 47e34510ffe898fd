"""The oracle's results for a sample of the tokens.

With a cotangent that is zero outside the sample, every gradient depends on the sample alone, so the oracle can give
all of it exactly.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from te_cgemm._src.core.workload.shapes import Shapes

_MOST_TOKENS_IN_FULL = 2048
_POSITIONS_PER_SHARD = 8


def choose_positions(shapes: Shapes, tpsp: int, seed: int) -> np.ndarray:
    """Return the sequence's sampled positions: all of a short one, else both ends and a few more of each shard."""
    everything = np.arange(shapes.sequence)
    if shapes.batch * shapes.sequence <= _MOST_TOKENS_IN_FULL:
        return everything
    random = np.random.default_rng(seed)
    shards = [shard for shard in np.array_split(everything, tpsp) if shard.size]
    return np.unique([[shard[0], shard[-1], *random.choice(shard, _POSITIONS_PER_SHARD - 2)] for shard in shards])


@dataclass(frozen=True)
class Expected:
    """The oracle's results for the tokens at `positions`."""

    positions: np.ndarray
    by_token: Mapping[str, np.ndarray]  # [batch, positions, features]
    by_block: Mapping[tuple[str, int], np.ndarray]  # By name and by where the shard starts in its split dim.

    def pair(self, name: str, shard: jax.Shard) -> tuple[np.ndarray, np.ndarray]:
        """Return the shard's entries that the oracle knows, and their expected values."""
        data = np.asarray(shard.data)
        if name not in self.by_token:
            start = sum(part.start or 0 for part in shard.index)
            return data, self.by_block[name, start]
        rows, sequence, features = shard.index
        local = self.positions - (sequence.start or 0)
        inside = (local >= 0) & (local < data.shape[1])
        return data[:, local[inside]], self.by_token[name][rows, :, features][:, inside]
