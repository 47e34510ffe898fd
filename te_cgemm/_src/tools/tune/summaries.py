"""A check of a whole step's results that needs no room for a second set of them.

It compares only the size of each result. That finds a lost or doubled term, or a NaN. Each layer's own check is finer.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.hardware.exchange import all_gather
from te_cgemm._src.tools.tune.arguments import under_mesh_of

_LIMIT = 0.1  # Rounding moves a large array's RMS by under 1%, and in FP8 by a few. A lost term moves it by far more.
_LARGE_SHARE = 0.9  # The arrays that count as large hold this share of all entries.


class Summary(NamedTuple):
    entries: int
    rms: float  # Of the finite entries.
    is_finite: bool


def summarize(results: Any) -> dict[str, Summary]:
    """Return the summary of each floating-point array, by its path. All ranks get rank 0's."""
    summaries = {}
    for path, leaf in jax.tree.leaves_with_path(results):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size:
            with under_mesh_of(leaf):
                rms, is_finite = _rms_and_finiteness(leaf)
            summaries[jax.tree_util.keystr(path)] = leaf.size, float(rms), bool(is_finite)
    return {name: Summary(*values) for name, values in all_gather("timing", summaries)[0].items()}


def differences(actual: Mapping[str, Summary], expected: Mapping[str, Summary]) -> list[str]:
    """Return a sentence for each result that differs. Both must have the same paths.

    A small array may hold only rounding errors, as a key bias's gradient does, so it goes by the largest RMS of all.
    """
    largest = max((summary.rms for summary in expected.values()), default=0.0)
    least_large = _least_large_size([summary.entries for summary in expected.values()])
    found = []
    for name, wanted in expected.items():
        got = actual[name]
        scale = wanted.rms if wanted.entries >= least_large else largest
        if wanted.is_finite and not got.is_finite:
            found.append(f"{name} is not finite")
        elif not abs(got.rms - wanted.rms) <= _LIMIT * scale:
            found.append(f"{name} has an RMS of {got.rms:.3g} in place of {wanted.rms:.3g}")
    return found


def _least_large_size(sizes: list[int]) -> int:
    missing = _LARGE_SHARE * sum(sizes)
    for size in sorted(sizes, reverse=True):
        missing -= size
        if missing <= 0:
            return size
    return 0


@jax.jit
def _rms_and_finiteness(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    values = array.astype(jnp.float32)
    is_finite = jnp.isfinite(values)
    values = jnp.where(is_finite, values, 0)
    scale = jnp.maximum(jnp.abs(values).max(), jnp.finfo(jnp.float32).tiny)  # So that no square overflows or vanishes.
    return scale * jnp.sqrt(jnp.square(values / scale).mean()), is_finite.all()
