"""The three GEMMs of a layer, on [outer, rows, features] activations and [contracted, produced] weights."""

from dataclasses import dataclass

import jax
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from te_cgemm._src.core.arguments import Dims

# The weights' contracted dim, the two operands, and their inverse scales if they have any.
Factors = tuple[int, list[jax.Array], list[jax.Array]]


@dataclass(frozen=True)
class Gemms:
    """The GEMMs without FP8. An operand's role is the name of its quantizer: "x", "kernel" or "dgrad"."""

    precision: PrecisionLike = None

    def compact(self, role: str, value: jax.Array) -> jax.Array:
        """Return the form of an operand that both passes share. This is elementwise, so it works on any shard."""
        return value

    def encode(self, role: str, value: jax.Array, purpose: str) -> jax.Array:
        """Return the form that a compact operand takes on the link and in the "forward" or "backward" GEMMs."""
        return value

    def factors(self, role: str, activation: jax.Array, weights: jax.Array) -> Factors:
        """Return what another library's kernel needs to multiply an encoded "x" or "dgrad" by the weights."""
        weights_dim = 1 if role == "dgrad" else 0
        return weights_dim, [activation, weights], []

    def output(self, x: jax.Array, weights: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self.dot(x, weights, (2,), (0,), dtype)

    def dgrad(self, dy: jax.Array, weights: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self.dot(dy, weights, (2,), (1,), dtype)

    def wgrad(self, x: jax.Array, dy: jax.Array, dtype: DTypeLike) -> jax.Array:
        return self.dot(x, dy, (0, 1), (0, 1), dtype)

    def sums_dtype(self, result: DTypeLike) -> DTypeLike:
        """Return the dtype in which the backend computes a result of this dtype."""
        return result

    def finish(self, roles: tuple[str, str], sums: jax.Array) -> jax.Array:
        """Return the product of the operands with these roles, from the complete sums of their GEMMs."""
        return sums

    def dot(self, lhs: jax.Array, rhs: jax.Array, lhs_dims: Dims, rhs_dims: Dims, dtype: DTypeLike) -> jax.Array:
        return jax.lax.dot_general(lhs, rhs, ((lhs_dims, rhs_dims), ((), ())), self.precision, dtype)
