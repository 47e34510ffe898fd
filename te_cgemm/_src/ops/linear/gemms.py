"""The three GEMMs of a layer, on [outer, rows, features] activations and [contracted, produced] weights."""

from dataclasses import dataclass
from typing import Any

import jax

Dims = tuple[int, ...]
Factors = tuple[int, list[jax.Array], list[jax.Array]]


@dataclass(frozen=True)
class Gemms:
    precision: Any = None

    def compact(self, role: str, value: jax.Array) -> jax.Array:
        """The form of "x", "kernel" or "dgrad" that both passes share. It works entry by entry, on any shard."""
        return value

    def encode(self, role: str, value: jax.Array, purpose: str) -> jax.Array:
        """The form that a compact operand takes on the link and in the "forward" or "backward" GEMMs."""
        return value

    def factors(self, role: str, activation: jax.Array, weights: jax.Array) -> Factors:
        """For another library's product of an encoded "x" or "dgrad": the weights' contracted dim, both operands, and
        their inverse scales if they have any."""
        return int(role == "dgrad"), [activation, weights], []

    def output(self, x: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return self.dot(x, weights, (2,), (0,), dtype)

    def dgrad(self, dy: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        return self.dot(dy, weights, (2,), (1,), dtype)

    def wgrad(self, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        return self.dot(x, dy, (0, 1), (0, 1), dtype)

    def sums_dtype(self, result: Any) -> Any:
        """What the backend computes in, for a result of this dtype."""
        return result

    def finish(self, roles: tuple[str, str], sums: jax.Array) -> jax.Array:
        """The product of the operands with these roles, from the complete sums of their GEMMs."""
        return sums

    def dot(self, a: jax.Array, b: jax.Array, a_dims: Dims, b_dims: Dims, dtype: Any) -> jax.Array:
        return jax.lax.dot_general(a, b, ((a_dims, b_dims), ((), ())), self.precision, dtype)
