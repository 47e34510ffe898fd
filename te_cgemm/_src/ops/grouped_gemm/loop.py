"""The grouped GEMMs for any device and dtype: a loop of plain GEMMs, each on one tile of one group's rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from te_cgemm._src.kernels.common.bounds import Term


def multiply(x: jax.Array, weights: jax.Array, bounds: jax.Array, contracted: int, dtype: Any, precision: Any) -> Any:
    def group(index: jax.Array, result: jax.Array) -> jax.Array:
        def add(result: jax.Array, first: jax.Array, is_own: jax.Array) -> jax.Array:
            tile, before = (lax.dynamic_slice_in_dim(each, first, len(is_own)) for each in (x, result))
            product = _dot(tile, weights[index], 1, contracted - 1, precision).astype(dtype)
            return lax.dynamic_update_slice_in_dim(result, jnp.where(is_own, product, before), first, 0)

        return _over_tiles(add, result, len(x), bounds, index)

    return lax.fori_loop(0, len(weights), group, jnp.zeros((len(x), weights.shape[3 - contracted]), dtype))


def outer(terms: Sequence[Term], dtype: Any, precision: Any) -> jax.Array:
    left, right, bounds = terms[0]

    def group(index: jax.Array) -> jax.Array:
        total = jnp.zeros((left.shape[1], right.shape[1]), jnp.promote_types(left.dtype, jnp.float32))
        for *operands, bounds in terms:

            def add(total: jax.Array, first: jax.Array, is_own: jax.Array, operands: Any = operands) -> jax.Array:
                a, b = (jnp.where(is_own, lax.dynamic_slice_in_dim(each, first, len(is_own)), 0) for each in operands)
                return total + _dot(a, b, 0, 0, precision)

            total = _over_tiles(add, total, len(operands[0]), bounds, index)
        return total.astype(dtype)

    return lax.map(group, jnp.arange(len(bounds) - 1))


def _over_tiles(add: Any, total: jax.Array, rows: int, bounds: jax.Array, group: jax.Array) -> jax.Array:
    """A tile is half an even group, so the tiles never hold more than half as many rows again as there are."""
    height, start, end = math.ceil(rows / (len(bounds) - 1) / 2), bounds[group], bounds[group + 1]

    def tile(number: jax.Array, total: jax.Array) -> jax.Array:
        wanted = start + number * height
        first = jnp.minimum(wanted, rows - height)
        places = first + jnp.arange(height, dtype=jnp.int32)[:, None]
        return add(total, first, (places >= wanted) & (places < end))

    return lax.fori_loop(jnp.int32(0), (end - start + height - 1) // height, tile, total)


def _dot(a: jax.Array, b: jax.Array, a_dim: int, b_dim: int, precision: Any) -> jax.Array:
    return lax.dot_general(a, b, (((a_dim,), (b_dim,)), ((), ())), precision, jnp.promote_types(a.dtype, jnp.float32))
