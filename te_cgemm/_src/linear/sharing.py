"""`share_gather`: several dense layers on one input, from one all-gather."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.linear.projection import Projection

_REMEDY = "Each must be a dense layer that applies ALL_GATHER to x itself; cast x to their dtype first."


@dataclass
class _Sharing:
    x: jax.Array
    calls: list[Any] = field(default_factory=list)
    results: list[jax.Array] | None = None


_sharing: contextvars.ContextVar[_Sharing | None] = contextvars.ContextVar("sharing", default=None)


def share_gather(x: jax.Array, *layers: Callable[[jax.Array], Any]) -> tuple[Any, ...]:
    """`tuple(layer(x) for layer in layers)`, with one gather of x and one scatter of its gradient.

    Args:
        x: The input of Q, K and V, or of gate and up, laid out as (dp, tpsp, -).
        layers: Each makes one all-gather call on x, through :func:`dense`, one of our modules or the hook. Each is
            called twice, first to learn its kernel. Layers without a collective are just called. In FP8 the layers
            also share their scales.

    Raises:
        ValueError: A layer changes x first, or differs from the others in its layout, precision or FP8 recipe.
    """
    sharing = _Sharing(jnp.asarray(x))
    token = _sharing.set(sharing)
    try:
        outputs = tuple(layer(sharing.x) for layer in layers)
        if not sharing.calls:
            return outputs
        runs, projections = zip(*sharing.calls, strict=True)
        kinds = {(each.settings, jax.tree.structure(each.quantizers)) for each in projections}
        if len(projections) != len(layers) or len(kinds) > 1:
            raise ValueError(
                f"share_gather got {len(layers)} layers, whose {len(projections)} gathers differ. {_REMEDY}"
            )
        sharing.results = runs[0](projections)
        return tuple(layer(sharing.x) for layer in layers)
    finally:
        _sharing.reset(token)


def intercept(x: jax.Array, projection: Projection, run: Callable[[Any], list[jax.Array]]) -> jax.Array:
    """A collective call's result. In `share_gather`, a gather's is first a placeholder, then its part of the whole."""
    sharing = _sharing.get()
    if sharing is None or not projection.settings.op.is_all_gather:
        return run([projection])[0]
    if x is not sharing.x:
        raise ValueError(f"A layer in share_gather cannot share. {_REMEDY}")
    if sharing.results is not None:
        return sharing.results.pop(0)
    sharing.calls.append((run, projection))
    return jnp.zeros_like(jax.eval_shape(lambda: run([projection])[0]))
