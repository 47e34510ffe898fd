"""The grouped GEMMs for any device and dtype: a loop of plain GEMMs, each on one tile of one group's rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from te_cgemm._src.kernels.common.bounds import Term


def multiply(
    x: jax.Array, weights: jax.Array, bounds: jax.Array, contracted: int, dtype: DTypeLike, precision: PrecisionLike
) -> jax.Array:
    """Multiply each row of x by its group's matrix, over dim `contracted` of the weights, which is 1 or 2."""

    def write_group(group: jax.Array, result: jax.Array) -> jax.Array:
        def write_tile(result: jax.Array, top: jax.Array, mask: jax.Array) -> jax.Array:
            tile = lax.dynamic_slice_in_dim(x, top, len(mask))
            previous = lax.dynamic_slice_in_dim(result, top, len(mask))
            product = _dot(tile, weights[group], 1, contracted - 1, precision).astype(dtype)
            return lax.dynamic_update_slice_in_dim(result, jnp.where(mask, product, previous), top, 0)

        return _fold_tiles(write_tile, result, len(x), bounds, group)

    return lax.fori_loop(0, len(weights), write_group, jnp.zeros((len(x), weights.shape[3 - contracted]), dtype))


def outer(terms: Sequence[Term], dtype: DTypeLike, precision: PrecisionLike) -> jax.Array:
    """Return [groups, m, n]: for each group, the sum over all terms of `lhs.T @ rhs` on that group's rows."""
    first_lhs, first_rhs, first_bounds = terms[0]
    accumulator_dtype = jnp.promote_types(first_lhs.dtype, jnp.float32)

    def add_tile(lhs: jax.Array, rhs: jax.Array, total: jax.Array, top: jax.Array, mask: jax.Array) -> jax.Array:
        lhs_tile = jnp.where(mask, lax.dynamic_slice_in_dim(lhs, top, len(mask)), 0)
        rhs_tile = jnp.where(mask, lax.dynamic_slice_in_dim(rhs, top, len(mask)), 0)
        return total + _dot(lhs_tile, rhs_tile, 0, 0, precision)

    def sum_group(group: jax.Array) -> jax.Array:
        total = jnp.zeros((first_lhs.shape[1], first_rhs.shape[1]), accumulator_dtype)
        for lhs, rhs, bounds in terms:
            total = _fold_tiles(partial(add_tile, lhs, rhs), total, len(lhs), bounds, group)
        return total.astype(dtype)

    return lax.map(sum_group, jnp.arange(len(first_bounds) - 1))


def _fold_tiles(
    update: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    carry: jax.Array,
    rows: int,
    bounds: jax.Array,
    group: jax.Array,
) -> jax.Array:
    """Apply `update(carry, top, mask)` for each tile of a group's rows.

    `top` is the tile's first row, and `mask` selects its rows that are in the group and in no earlier tile. A tile is
    half an even group, so all tiles together never hold more than about 1.5 times `rows`.
    """
    groups = len(bounds) - 1
    height = math.ceil(rows / groups / 2)
    start = bounds[group]
    end = bounds[group + 1]

    def step(number: jax.Array, carry: jax.Array) -> jax.Array:
        first_new_row = start + number * height
        top = jnp.minimum(first_new_row, rows - height)  # A tile that would pass the last row moves back.
        indices = top + jnp.arange(height, dtype=jnp.int32)[:, None]
        return update(carry, top, (indices >= first_new_row) & (indices < end))

    return lax.fori_loop(jnp.int32(0), (end - start + height - 1) // height, step, carry)


def _dot(lhs: jax.Array, rhs: jax.Array, lhs_dim: int, rhs_dim: int, precision: PrecisionLike) -> jax.Array:
    dims = (((lhs_dim,), (rhs_dim,)), ((), ()))
    return lax.dot_general(lhs, rhs, dims, precision, jnp.promote_types(lhs.dtype, jnp.float32))
