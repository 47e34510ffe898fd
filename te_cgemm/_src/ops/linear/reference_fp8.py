"""The reference's dot in FP8, on whole arrays that XLA partitions."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.fp8.quantizer import (
    Quantizer,
    expand_blocks,
    on_all_devices,
    sums_dtype,
    unscaled,
)
from te_cgemm._src.fp8.sets import QuantizerSet


class _Quantized(NamedTuple):
    values: jax.Array  # Not yet rounded under MXFP8, where each dot rounds along its own contracted dim.
    scale: jax.Array
    amax: jax.Array


_Residuals = tuple[_Quantized, _Quantized, QuantizerSet]  # The input, the weights and the quantizers.


class _Factor(NamedTuple):
    """One side of a dot."""

    quantizer: Quantizer
    operand: _Quantized
    contracted: range

    def rounded(self) -> jax.Array:
        """Return the values to multiply. An FP8 value times a block's power of two is exact in bfloat16."""
        if not self.quantizer.by_block:
            return self.operand.values
        dim = max(self.contracted, default=0)
        values, exponents = self.quantizer.cast_blocks(self.operand.values, dim)
        return expand_blocks(values, exponents, dim).astype(jnp.bfloat16)


@dataclass(frozen=True)
class Dots:
    """The static settings of a layer's three dots."""

    contracting: int
    precision: PrecisionLike
    dtype: DTypeLike
    out_sharding: NamedSharding | None

    def __call__(self, lhs: _Factor, rhs: _Factor, sharding: NamedSharding | None) -> jax.Array:
        dims = (tuple(lhs.contracted), tuple(rhs.contracted)), ((), ())
        sums = jax.lax.dot_general(
            lhs.rounded(), rhs.rounded(), dims, self.precision, sums_dtype(self.dtype), out_sharding=sharding
        )
        return unscaled(sums, lhs.operand.scale, rhs.operand.scale)


# Remat rounds a value that it saves as if it had IEEE's range, which turns E4M3's largest into NaN. A jit hides them.
@partial(jax.jit, static_argnums=0)
def quantized_dot(dots: Dots, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet) -> jax.Array:
    # Inside a shard_map, this makes autodiff sum each gradient over the axes on which its operand is the same.
    varying = varying_axes(x) | varying_axes(weights)
    return _dot(dots, x.dtype, vary_over(x, varying), vary_over(weights, varying), quantizers)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _dot(dots: Dots, dtype: DTypeLike, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet) -> jax.Array:
    return _forward(dots, dtype, x, weights, quantizers)[0]


def _forward(
    dots: Dots, dtype: DTypeLike, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet
) -> tuple[jax.Array, _Residuals]:
    for_x, for_weights, _ = quantizers.all()
    lhs = _Factor(for_x, _quantize(for_x, x), range(x.ndim - dots.contracting, x.ndim))
    rhs = _Factor(for_weights, _quantize(for_weights, weights), range(dots.contracting))
    y = dots(lhs, rhs, dots.out_sharding)
    return y.astype(dots.dtype), (lhs.operand, rhs.operand, quantizers)


def _backward(
    dots: Dots, dtype: DTypeLike, residuals: _Residuals, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, QuantizerSet]:
    x, weights, quantizers = residuals
    for_x, for_weights, for_dy = quantizers.all()
    dy = _quantize(for_dy, cotangent)
    tokens = range(x.values.ndim - dots.contracting)
    dy_features = range(len(tokens), cotangent.ndim)
    weight_features = range(dots.contracting, weights.values.ndim)
    x_sharding = jax.typeof(x.values).sharding if dots.out_sharding else None
    weights_sharding = jax.typeof(weights.values).sharding if dots.out_sharding else None
    dgrad = dots(_Factor(for_dy, dy, dy_features), _Factor(for_weights, weights, weight_features), x_sharding)
    wgrad = dots(_Factor(for_x, x, tokens), _Factor(for_dy, dy, tokens), weights_sharding)
    next_state = QuantizerSet(for_x.after(x.amax), for_weights.after(weights.amax), for_dy.after(dy.amax))
    return dgrad.astype(dtype), wgrad.astype(dtype), next_state


_dot.defvjp(_forward, _backward)


def _quantize(quantizer: Quantizer, array: jax.Array) -> _Quantized:
    amax = on_all_devices(quantizer.measure(array))
    if quantizer.by_block:
        return _Quantized(array, jnp.float32(1), amax.overall)
    scale = quantizer.scale_for(amax.finite)
    return _Quantized(quantizer.cast(array, scale), scale, amax.overall)
