"""A layer's three GEMMs on FP8 operands.

Each class first encodes an operand as one array with the tokens where they were, so that backends can slice and send it
without knowing what it holds.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.fp8.quantizer import BLOCK, Quantizer, expand_blocks, sums_dtype, unscaled
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.ops.linear.gemms import Dims, Factors, Gemms

Scales = dict[str, jax.Array]  # By the name of the quantizer in its set.
Operand = tuple[str, jax.Array, Dims]  # That name, the encoded array and its contracted dims.


@dataclass(frozen=True, kw_only=True)
class PerTensor(Gemms):
    """The GEMMs multiply the FP8 values alone. Scales on their operands would make XLA multiply in float32, and scales
    on each result would cost a kernel for each chunk. So they come last, where XLA merges them into the next kernel."""

    quantizers: QuantizerSet
    scales: Scales

    def compact(self, role: str, value: jax.Array) -> jax.Array:
        return getattr(self.quantizers, role).cast(value, self.scales[role])

    def encode(self, role: str, value: jax.Array, purpose: str) -> jax.Array:
        # Hopper's FP8 GEMM wants the contracted dim last in both operands. Once here is cheaper than once a chunk.
        return value.T if (role, purpose) == ("kernel", "forward") else value

    def factors(self, role: str, activation: jax.Array, weights: jax.Array) -> Factors:
        return 1, [activation, weights], [1 / self.scales[each].reshape(1) for each in (role, "kernel")]

    def output(self, x: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return self.dot(x, weights, (2,), (1,), dtype)

    def sums_dtype(self, result: Any) -> Any:
        return sums_dtype(result)

    def finish(self, roles: tuple[str, str], sums: jax.Array) -> jax.Array:
        return unscaled(sums, *(self.scales[role] for role in roles))


@dataclass(frozen=True, kw_only=True)
class PerBlock(Gemms):
    """Blocks lie along the contracted dim, so each GEMM needs its own rounding of an operand. A block's exponent
    travels as one more byte for every 32, at the end of the rows that it belongs to."""

    quantizers: QuantizerSet

    def encode(self, role: str, value: jax.Array, purpose: str) -> jax.Array:
        forward = purpose == "forward"
        dims = {"x": [2 if forward else 1], "kernel": [0 if forward else 1], "dgrad": [2, 1]}[role]
        return jnp.concatenate([_pack(getattr(self.quantizers, role), value, dim) for dim in dims], axis=-1)

    def factors(self, role: str, activation: jax.Array, weights: jax.Array) -> Factors:
        weights_dim = int(role == "dgrad")
        parts = [
            _split(getattr(self.quantizers, role), jnp.split(activation, 1 + weights_dim, axis=2)[0], 2),
            _split(self.quantizers.all()[1], weights, weights_dim),
        ]
        return weights_dim, [values for values, _ in parts], [each.view(jnp.float8_e8m0fnu) for _, each in parts]

    def output(self, x: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return self._scaled_dot(("x", x, (2,)), ("kernel", weights, (0,)), dtype)

    def dgrad(self, dy: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return self._scaled_dot(("dgrad", jnp.split(dy, 2, axis=2)[0], (2,)), ("kernel", weights, (1,)), dtype)

    def wgrad(self, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        return self._scaled_dot(("x", x, (0, 1)), ("dgrad", jnp.split(dy, 2, axis=2)[1], (0, 1)), dtype)

    def _scaled_dot(self, a: Operand, b: Operand, dtype: Any) -> jax.Array:
        # XLA cannot compile `lax.scaled_dot` inside `shard_map`. An FP8 value times its scale is exact in bfloat16.
        lhs, rhs = (
            expand_blocks(*_split(getattr(self.quantizers, role), packed, dims[-1]), dims[-1]).astype(jnp.bfloat16)
            for role, packed, dims in (a, b)
        )
        return self.dot(lhs, rhs, a[2], b[2], jnp.float32).astype(dtype)


def _pack(quantizer: Quantizer, value: jax.Array, dim: int) -> jax.Array:
    values, exponents = quantizer.cast_blocks(value, dim)
    return jnp.concatenate([values.view(jnp.uint8), exponents.reshape(*value.shape[:-1], -1)], axis=-1)


def _split(quantizer: Quantizer, packed: jax.Array, dim: int) -> tuple[jax.Array, jax.Array]:
    values, exponents = jnp.split(packed, [packed.shape[-1] * BLOCK // (BLOCK + 1)], axis=-1)
    shape = [length // BLOCK if d == dim else length for d, length in enumerate(values.shape)]
    return values.view(quantizer.q_dtype), exponents.reshape(shape)


def gemms_for(plain: Gemms, quantizers: QuantizerSet, scales: Scales) -> Gemms:
    if quantizers.x is None:
        return plain
    if quantizers.x.by_block:
        return PerBlock(quantizers=quantizers)
    return PerTensor(plain.precision, quantizers=quantizers, scales=scales)
