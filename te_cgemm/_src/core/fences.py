"""Holding XLA's scheduler to an order."""

from typing import Any

import jax


def after(value: Any, event: Any) -> Any:
    """`value`, but not before `event` is ready. XLA drops from a lone barrier what is not read after it."""
    for _ in range(0 if event is None else 2):
        value, _ = jax.lax.optimization_barrier((value, event))
    return value
