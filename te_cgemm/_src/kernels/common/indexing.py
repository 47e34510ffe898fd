"""Addresses and index arithmetic inside a kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Ref = Any
LINE = 128  # The bytes in one swizzled line of shared memory.


def split(number: Any, size: Any) -> tuple[jax.Array, jax.Array]:
    """`divmod` without the instructions that negative numbers need."""
    number, size = jnp.int32(number), jnp.int32(size)
    return lax.div(number, size), lax.rem(number, size)
