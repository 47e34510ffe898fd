"""The grouped GEMM's kernels against NumPy. As a script, it runs many random cases on the GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from layers import assert_close, normal

from te_cgemm._src.kernels.common.bounds import bounds_of
from te_cgemm._src.kernels.sm90.grouped_gemm import kernels

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
_multiply = jax.jit(kernels.multiply, static_argnums=(3, 4, 5))
_outer = jax.jit(kernels.outer, static_argnums=(1, 2))


def _rows(seed, sizes, rows, columns, dtype):
    """NaN after the last group, and each group's own rows in float64."""
    values = normal(seed, (rows, columns), dtype)
    values[sum(sizes) :] = np.nan
    return values, np.split(values.astype(np.float64), np.cumsum(sizes))[:-1]


def check_multiply(sizes, rows, depth, columns, contracted, dtypes, interpret):
    (x, parts), weights = _rows(0, sizes, rows, depth, dtypes[0]), normal(1, (len(sizes), depth, columns), dtypes[1])
    expected = np.concatenate([part @ each.astype(np.float64) for part, each in zip(parts, weights, strict=True)])
    bounds = bounds_of(jnp.array(sizes), rows)
    found = _multiply(x, weights if contracted == 1 else weights.mT, bounds, contracted, dtypes[2], interpret)
    assert_close(found, np.pad(expected, ((0, rows - sum(sizes)), (0, 0))), 5e-3)


def check_outer(terms, rows, depth, columns, dtype, interpret):
    operands, expected = [], 0
    for seed, sizes in enumerate(terms):
        (left, lefts), (right, rights) = (
            _rows(seed, sizes, rows, depth, dtype),
            _rows(9 + seed, sizes, rows, columns, dtype),
        )
        operands.append((left, right, bounds_of(jnp.array(sizes), rows)))
        expected += np.stack([a.T @ b for a, b in zip(lefts, rights, strict=True)])
    assert_close(_outer(operands, dtype, interpret), expected, 5e-3)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    for rows, depth, columns in ((2048, 1024, 1536), (1500, 200, 328)):
        for trial in range(25):
            draw = partial(random.multinomial, random.integers(1, rows + 1), random.dirichlet([0.1 + trial / 8] * 12))
            check_multiply(draw(), rows, depth, columns, 1, ["bfloat16"] * 3, False)
            check_multiply(draw(), rows, depth, columns, 2, ["float16", "float16", "float32"], False)
            check_multiply(draw(), rows, depth, columns, 2, [E5M2, E4M3, "bfloat16"], False)
            check_outer([draw(), draw()], rows, depth, columns, "bfloat16", False)
