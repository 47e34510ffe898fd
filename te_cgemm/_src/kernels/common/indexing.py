"""Addresses and index arithmetic inside a kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Ref = Any  # A Pallas reference, or a view of one.
IntLike = int | jax.Array
SWIZZLE_BYTES = 128  # The width of one swizzled row of shared memory.


def div_mod(number: IntLike, size: IntLike) -> tuple[jax.Array, jax.Array]:
    """Return `divmod(number, size)`, without the instructions that negative numbers need."""
    number = jnp.int32(number)
    size = jnp.int32(size)
    return lax.div(number, size), lax.rem(number, size)
