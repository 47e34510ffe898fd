"""The reference's dot in FP8, on whole arrays that XLA partitions."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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
    values: jax.Array  # Still wide for MXFP8, where each dot rounds along its own contracted dim.
    scale: jax.Array
    amax: jax.Array


@dataclass(frozen=True)
class Dots:
    contracting: int
    precision: Any
    dtype: Any
    out_sharding: Any

    def __call__(
        self, a: tuple[Quantizer, _Quantized, range], b: tuple[Quantizer, _Quantized, range], sharding: Any
    ) -> Any:
        """Each operand comes with its quantizer and its contracted dims."""
        lhs, rhs = (
            _in_blocks(quantizer, operand.values, dims) if quantizer.by_block else operand.values
            for quantizer, operand, dims in (a, b)
        )
        numbers = (tuple(a[2]), tuple(b[2])), ((), ())
        sums = jax.lax.dot_general(lhs, rhs, numbers, self.precision, sums_dtype(self.dtype), out_sharding=sharding)
        return unscaled(sums, a[1].scale, b[1].scale)


# Remat rounds a value that it saves as if it had IEEE's range, which turns E4M3's largest into NaN. A jit hides them.
@partial(jax.jit, static_argnums=0)
def quantized_dot(dots: Dots, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet) -> jax.Array:
    # Inside a shard_map, this makes autodiff sum each gradient over the axes on which its operand is the same.
    varying = varying_axes(x) | varying_axes(weights)
    return _dot(dots, x.dtype, vary_over(x, varying), vary_over(weights, varying), quantizers)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _dot(dots: Dots, dtype: Any, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet) -> jax.Array:
    return _forward(dots, dtype, x, weights, quantizers)[0]


def _forward(
    dots: Dots, dtype: Any, x: jax.Array, weights: jax.Array, quantizers: QuantizerSet
) -> tuple[jax.Array, Any]:
    (for_x, for_weights, _), tokens = quantizers.all(), x.ndim - dots.contracting
    saved = _quantize(for_x, x), _quantize(for_weights, weights)
    y = dots(
        (for_x, saved[0], range(tokens, x.ndim)), (for_weights, saved[1], range(dots.contracting)), dots.out_sharding
    )
    return y.astype(dots.dtype), (*saved, quantizers)


def _backward(dots: Dots, dtype: Any, saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array, QuantizerSet]:
    x, weights, quantizers = saved
    for_x, for_weights, for_dy = quantizers.all()
    dy, tokens = _quantize(for_dy, cotangent), range(x.values.ndim - dots.contracting)
    like_x, like_weights = (dots.out_sharding and jax.typeof(each.values).sharding for each in (x, weights))
    features = range(dots.contracting, weights.values.ndim)
    dx = dots((for_dy, dy, range(len(tokens), cotangent.ndim)), (for_weights, weights, features), like_x)
    d_weights = dots((for_x, x, tokens), (for_dy, dy, tokens), like_weights)
    next_state = QuantizerSet(for_x.after(x.amax), for_weights.after(weights.amax), for_dy.after(dy.amax))
    return dx.astype(dtype), d_weights.astype(dtype), next_state


_dot.defvjp(_forward, _backward)


def _quantize(quantizer: Quantizer, array: jax.Array) -> _Quantized:
    amax = on_all_devices(quantizer.measure(array))
    if quantizer.by_block:
        return _Quantized(array, jnp.float32(1), amax.overall)
    scale = quantizer.scale_for(amax.finite)
    return _Quantized(quantizer.cast(array, scale), scale, amax.overall)


def _in_blocks(quantizer: Quantizer, array: jax.Array, dims: range) -> jax.Array:
    """An FP8 value times a power of two is exact in bfloat16."""
    dim = max(dims, default=0)
    return expand_blocks(*quantizer.cast_blocks(array, dim), dim).astype(jnp.bfloat16)
