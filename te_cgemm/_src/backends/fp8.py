"""A layer's three GEMMs on FP8 operands.

Each class first encodes an operand as one array with the tokens where they were, so that backends can slice and send it
without knowing what it holds.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.backends.gemms import Dims, Factors, Gemms
from te_cgemm._src.fp8.quantizer import BLOCK, Quantizer, expand_blocks
from te_cgemm._src.fp8.sets import QuantizerSet

Amaxes = dict[str, jax.Array]  # By the name of the quantizer in its set.


@dataclass(frozen=True, kw_only=True)
class PerTensor(Gemms):
    quantizers: QuantizerSet
    amaxes: Amaxes

    def encode(self, role: str, value: jax.Array, purpose: str) -> jax.Array:
        values = getattr(self.quantizers, role).cast(value, self._scale(role))
        # Hopper's FP8 GEMM wants the contracted dim last in both operands. Once here is cheaper than once a chunk.
        return values.T if (role, purpose) == ("kernel", "forward") else values

    def factors(self, role: str, activation: jax.Array, weights: jax.Array) -> Factors:
        return 1, [activation, weights], [1 / self._scale(each).reshape(1) for each in (role, "kernel")]

    def output(self, x: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return self.dot(self._decode("x", x), self._decode("kernel", weights), (2,), (1,), dtype)

    def input_grad(self, dy: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return super().input_grad(self._decode("dgrad", dy), self._decode("kernel", weights), dtype)

    def weights_grad(self, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        return super().weights_grad(self._decode("x", x), self._decode("dgrad", dy), dtype)

    def dot(self, a: jax.Array, b: jax.Array, a_dims: Dims, b_dims: Dims, dtype: Any) -> jax.Array:
        # cuBLASLt refuses the folded GEMM unless its result has the dtype of the decoded operands.
        return super().dot(a, b, a_dims, b_dims, jnp.float32).astype(dtype)

    def _scale(self, role: str) -> jax.Array:
        return getattr(self.quantizers, role).scale_for(self.amaxes[role])

    def _decode(self, role: str, values: jax.Array) -> jax.Array:
        """XLA folds this into an FP8 GEMM on GPUs."""
        return values.astype(jnp.float32) * (1 / self._scale(role))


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

    def input_grad(self, dy: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return self._scaled_dot(("dgrad", jnp.split(dy, 2, axis=2)[0], (2,)), ("kernel", weights, (1,)), dtype)

    def weights_grad(self, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        return self._scaled_dot(("x", x, (0, 1)), ("dgrad", jnp.split(dy, 2, axis=2)[1], (0, 1)), dtype)

    def _scaled_dot(self, a: tuple[str, jax.Array, Dims], b: tuple[str, jax.Array, Dims], dtype: Any) -> jax.Array:
        # An FP8 value times a power of two is exact in bfloat16.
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


def gemms_for(plain: Gemms, quantizers: QuantizerSet, amaxes: Amaxes) -> Gemms:
    if quantizers.x is None:
        return plain
    return PerBlock(quantizers=quantizers) if quantizers.x.by_block else PerTensor(quantizers=quantizers, amaxes=amaxes)
