"""Holding XLA's scheduler to an order."""

from typing import Any

import jax


def after(value: Any, event: Any) -> Any:
    """Return `value`, but not before `event` is ready."""
    if event is None:
        return value
    # It takes two barriers, because XLA drops from a lone one what is not read after it.
    for _ in range(2):
        value, _ = jax.lax.optimization_barrier((value, event))
    return value
