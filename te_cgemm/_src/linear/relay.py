"""Ordering the backward passes of neighbouring layers, so that one's GEMM hides another's transfer.

Attention's projections have transfers that are longer than their own GEMMs. But nothing waits for a weights' gradient,
so a later layer's can be put off to run beside them. XLA's scheduler does that only by chance. So within
`overlap_with`, each layer hands the next a baton. It is dead code in the forward pass, and its gradient, which travels
the other way, tells the layer before when to make its transfers.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from te_cgemm._src.compat.variance import vary_over
from te_cgemm._src.partition.layout import axes_in, reduced_axes
from te_cgemm._src.partition.mesh import Axes
from te_cgemm._src.partition.plan import Plan


class Baton(NamedTuple):
    """One number for each device, which nothing reads. In a gradient, only the time at which it is ready matters."""

    cover: jax.Array  # Ready once a weights' gradient that was put off has been computed.
    link_free: jax.Array  # Ready once the later layer has made its transfers.

    @staticmethod
    def new(axes: Iterable[str]) -> "Baton":
        """Inside `shard_map`."""
        return Baton(*[vary_over(jnp.zeros(1), axes)] * 2)

    def handed_on_with(self, result: Any) -> "Baton":
        """Under `vmap`, JAX needs it to be batched whenever the layer's result is."""
        entry = jax.tree.leaves(result)[0].ravel()[:1]
        return Baton(*(each + entry.astype(each.dtype) for each in self))


@dataclass
class Relay:
    """The layers that are called under `running` take part, unless a transformation lies between."""

    baton: Baton | None = None
    _axes: Axes | None = None
    _trace: Any = field(default_factory=get_opaque_trace_state)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def relay_for(plan: Plan, operands: Any) -> Relay | None:
    """The relay that this call joins, if any. Its operands must differ between devices just as the baton does."""
    relay, axes = _current.get(), axes_in(plan.narrow_tokens)
    if relay is None or relay._trace != get_opaque_trace_state() or plan.mesh.manual_axes or plan.vmapped_axes:
        return None
    if relay._axes not in (None, axes) or any(reduced_axes(each) - set(axes) for each in jax.tree.leaves(operands)):
        return None
    relay._axes = axes
    return relay


_current: contextvars.ContextVar[Relay | None] = contextvars.ContextVar("relay", default=None)
