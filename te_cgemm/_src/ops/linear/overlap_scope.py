"""Ordering the backward passes of neighbouring layers, so that one's GEMM hides another's transfer.

Attention's projections have transfers that are longer than their own GEMMs. But nothing waits for a wgrad, so a later
layer's can be put off to run beside them. XLA's scheduler does that only by chance. So within `overlap_with`, each
layer hands the next a `ScheduleToken`. It is dead code in the forward pass, and its gradient, which travels the other
way, tells the layer before when to make its transfers.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from te_cgemm._src.compat import vmaps
from te_cgemm._src.compat.variance import vary_over
from te_cgemm._src.config import contexts
from te_cgemm._src.core.layout import reduced_axes
from te_cgemm._src.core.mesh import AnyMesh, Axes


class ScheduleToken(NamedTuple):
    """One number for each device, which nothing reads. In a gradient, only the time at which it is ready matters."""

    wgrad_done: jax.Array  # It is ready once a wgrad that was put off has been computed.
    link_free: jax.Array  # It is ready once the later layer has made its transfers.

    @staticmethod
    def new(axes: Iterable[str]) -> "ScheduleToken":
        """Return the first token of a scope. Call this inside `shard_map`."""
        zero = vary_over(jnp.zeros(1), axes)
        return ScheduleToken(zero, zero)

    def handed_on_with(self, result: Any) -> "ScheduleToken":
        """Return the token tied to `result`, because under `vmap` JAX needs it to be batched whenever that is."""
        entry = jax.tree.leaves(result)[0].ravel()[:1]
        return ScheduleToken(*(value + entry.astype(value.dtype) for value in self))


@dataclass
class OverlapScope:
    """The layers that are called under `running` take part, unless a transformation lies between."""

    token: ScheduleToken | None = None
    token_axes: Axes | None = None  # The mesh axes over which the token differs, once there is one.
    _trace: Any = field(default_factory=get_opaque_trace_state)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous = _current.set(self)
        try:
            yield
        finally:
            _current.reset(previous)


def current_scope() -> OverlapScope | None:
    scope = _current.get()
    return scope if scope is not None and scope._trace == get_opaque_trace_state() else None


def admits(operands: Any, mesh: AnyMesh, token_axes: Axes) -> bool:
    """Return whether a call joins the current scope. Its operands must vary over the mesh just as the token does."""
    scope = current_scope()
    if scope is None or contexts.interleaved.value:
        return False
    if mesh.manual_axes or vmaps.mapped_axes() or scope.token_axes not in (None, token_axes):
        return False
    return all(reduced_axes(operand) <= set(token_axes) for operand in jax.tree.leaves(operands))


_current: contextvars.ContextVar[OverlapScope | None] = contextvars.ContextVar("overlap_scope", default=None)
