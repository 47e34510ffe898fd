"""`grouped_dense` on one device, and its derivative rule."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.kernels.common.bounds import for_each_row
from te_cgemm._src.ops.grouped_gemm.gemms import GroupedGemms, Load
from te_cgemm._src.ops.grouped_gemm.operands import Operand, of_rows, of_weights


@dataclass(frozen=True)
class Grouped:
    products: GroupedGemms
    quantizers: QuantizerSet  # Those of current scaling, which hold no state.
    contracted: int
    dtype: Any


@partial(jax.jit, static_argnums=0)
def run(how: Grouped, x: jax.Array, weights: jax.Array, bias: jax.Array | None, bounds: jax.Array) -> jax.Array:
    operands = x, weights.astype(x.dtype), bias, bounds
    varying = frozenset().union(*map(varying_axes, jax.tree.leaves(operands)))
    return _dense(how, *jax.tree.map(partial(vary_over, axes=varying), operands))


def with_bias(y: jax.Array, bias: jax.Array | None, bounds: jax.Array) -> jax.Array:
    if bias is None:
        return y
    return (y + for_each_row(bias, bounds, len(y)).astype(jnp.promote_types(y.dtype, jnp.float32))).astype(y.dtype)


def bias_gradient(dy: jax.Array, bounds: jax.Array) -> jax.Array:
    """As a product with each group's row of ones, because a scatter would add in an order that changes."""
    places, wide = jnp.arange(len(dy))[None], jnp.promote_types(dy.dtype, jnp.float32)
    is_own = ((bounds[:-1, None] <= places) & (places < bounds[1:, None])).astype(dy.dtype)
    return jnp.dot(is_own, _without_padding(dy, bounds), precision="highest", preferred_element_type=wide)


def _without_padding(rows: jax.Array, bounds: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(rows))[:, None] < bounds[-1], rows, 0)


def _quantized(quantizer: Any, rows: jax.Array, bounds: jax.Array) -> Operand:
    return of_rows(quantizer, rows if quantizer is None else _without_padding(rows, bounds))


def _forward(how: Grouped, x: jax.Array, weights: jax.Array, bias: Any, bounds: jax.Array) -> tuple[jax.Array, Any]:
    operands = _quantized(how.quantizers.x, x, bounds), of_weights(how.quantizers.kernel, weights)
    y = how.products.multiply(*operands, bounds, how.contracted, how.dtype, Load.even(len(x), len(weights)))
    return with_bias(y, bias, bounds), (x, operands[1], bias, bounds)


def _backward(how: Grouped, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    x, weights, bias, bounds = saved
    dy, load = cotangent.astype(x.dtype), Load.even(len(x), len(weights.values))
    rows = _quantized(how.quantizers.dgrad, dy, bounds)
    dx = how.products.multiply(rows, weights, bounds, 3 - how.contracted, x.dtype, load)
    left, right = (x, dy) if how.contracted == 1 else (dy, x)
    d_weights = how.products.outer([(Operand(left), Operand(right), bounds)], x.dtype, load)
    return dx, d_weights, None if bias is None else bias_gradient(cotangent, bounds).astype(bias.dtype), None


_dense = jax.custom_vjp(lambda how, x, weights, bias, bounds: _forward(how, x, weights, bias, bounds)[0], (0,))
_dense.defvjp(_forward, _backward)
