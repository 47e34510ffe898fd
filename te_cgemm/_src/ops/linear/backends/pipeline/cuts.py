"""How a device's tokens are cut into pieces."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import jax
import jax.numpy as jnp

from te_cgemm._src.core.choice import Tuning
from te_cgemm._src.fp8.quantizer import BLOCK
from te_cgemm._src.ops.linear.backends.base import Parts

MOST_PIECES = 16
_TILE_ROWS = 128  # A piece that ends inside a GEMM's tile wastes the rest of it.


@dataclass(frozen=True)
class Cut:
    """The backend's settings. `first` and `last` are the sizes of those pieces, in percent of one between them."""

    pieces: int = 4
    first: int = 33
    last: int = 33

    def __post_init__(self) -> None:
        for name, most in (("pieces", MOST_PIECES), ("first", 100), ("last", 100)):
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= most:
                raise ValueError(f"{name} is {value!r}, and must be a whole number from 1 to {most}")

    @property
    def tuning(self) -> Tuning:
        return tuple(sorted(asdict(self).items()))

    def lengths(self, rows: int) -> list[int]:
        """Return the rows of each piece. There are fewer pieces if `rows` does not suffice, and none is empty."""
        unit = _unit(rows)
        units = rows // unit
        count = min(self.pieces, units)
        if count == 1:
            return [rows]
        percents = [self.first, *[100] * (count - 2), self.last]
        total = sum(percents)
        edges = [0]  # In units.
        for percent_so_far in itertools.accumulate(percents[:-1]):
            wanted = round(units * percent_so_far / total)
            earliest = edges[-1] + 1
            latest = units - (count - len(edges))  # It leaves a unit for each later piece.
            edges.append(min(max(wanted, earliest), latest))
        starts = [unit * edge for edge in edges]
        return [end - start for start, end in itertools.pairwise([*starts, rows])]


# A small first piece suits gathers, and a small last one scatters. Equal ones suit a link that sets the pace.
_USUAL_CUTS = (
    Cut(4, 33, 33),
    Cut(2, 14, 100),
    Cut(2, 33, 100),
    Cut(2, 100, 100),
    Cut(2, 100, 33),
    Cut(2, 100, 14),
    Cut(3, 33, 100),
    Cut(3, 100, 100),
    Cut(3, 100, 33),
    Cut(3, 17, 17),
    Cut(3, 50, 50),
    Cut(4, 100, 100),
    Cut(6, 50, 50),
    Cut(8, 100, 100),
)


def distinct_cuts(rows: int) -> list[Cut]:
    """Return the cuts that are worth trying, each with the number of pieces that it really gives."""
    found: dict[tuple[int, ...], Cut] = {}
    for cut in _USUAL_CUTS:
        lengths = tuple(cut.lengths(rows))
        found.setdefault(lengths, replace(cut, pieces=len(lengths)))
    return list(found.values())


def _unit(rows: int) -> int:
    """Return the rows of which pieces are multiples. Where MXFP8 could be in use, they never split its blocks."""
    smallest = 1 if rows % BLOCK else BLOCK
    unit = _TILE_ROWS
    while unit > smallest and rows < MOST_PIECES * unit:
        unit //= 2
    return unit


def recut(pieces: Sequence[jax.Array], lengths: Sequence[int]) -> Parts:
    """Return the same rows in pieces of other lengths. Each new piece reads only the old ones that it overlaps."""
    old = list(itertools.pairwise([0, *itertools.accumulate(piece.shape[1] for piece in pieces)]))
    result = []
    for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        parts = [
            jax.lax.slice_in_dim(piece, max(start, low) - low, min(end, high) - low, axis=1)
            for piece, (low, high) in zip(pieces, old, strict=True)
            if low < end and start < high
        ]
        result.append(jnp.concatenate(parts, axis=1))
    return tuple(result)
