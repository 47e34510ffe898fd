"""`share_gather`: several dense layers on one input, from one all-gather.

The one GEMM needs the weights of all layers before any has its result. So each layer runs as a coroutine: all run up to
their gather in order, then comes the GEMM, and then all run to their end in order.
"""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from te_cgemm._src.compat import callers, flax_state, interception
from te_cgemm._src.config import contexts
from te_cgemm._src.core.dispatch import is_off
from te_cgemm._src.ops.linear.projection import Projection

Run = Callable[[jax.Array, Sequence[Projection]], list[jax.Array]]
_REMEDY = "Each must be a dense layer that applies ALL_GATHER to x itself; cast x to their dtype first."


def share_gather(x: jax.Array, *layers: Callable[[jax.Array], Any]) -> tuple[Any, ...]:
    """Return `tuple(layer(x) for layer in layers)`, with one gather of x and one scatter of its gradient.

    Dropout masks, sown values and the names of modules are those that the layers would have one after another.

    Args:
        x: The input of Q, K and V, or of gate and up, laid out as (dp, tpsp, -).
        layers: Each is called once, and makes its first all-gather call on x, through :func:`dense`, one of our
            modules or a hook. All run up to that call in order, and then all finish in order. If none has a
            collective, they are just called. In FP8 the layers also share their scales.

    Raises:
        ValueError: A layer changes x first, or differs from the others in its layout, precision or FP8 recipe. Or
            before its gather it changes Flax state, such as a stream of keys, that an earlier layer changes after its
            own.
    """
    x = jnp.asarray(x)
    if interception.interceptor() or is_off():  # An interceptor must see each layer's own dot.
        return tuple(layer(x) for layer in layers)
    calls = [_Call(layer, x) for layer in layers]
    state = flax_state.Watcher(layers)
    try:
        changed_early = []
        for call in calls:
            call.resume()
            changed_early.append(state.changes())
        for index, result in enumerate(_gather_once(x, calls)):
            calls[index].resume(result)
            _require_no_race(state.changes(), changed_early[index + 1 :])
    finally:
        for call in reversed(calls):
            call.unwind()
    return tuple(call.output for call in calls)


def intercept(x: jax.Array, projection: Projection, run: Run) -> jax.Array:
    """Return a collective call's result. In `share_gather`, that of a layer's first gather is its part of the whole."""
    call = _before_its_gather.get()
    if call is None or not projection.settings.op.is_all_gather:
        return run(x, [projection])[0]
    return call.wait_for_the_gather(x, projection, run)


class _Call:
    """A layer that can pause at its gather. The `with` blocks that it has open then hold for no other layer."""

    def __init__(self, layer: Callable[[jax.Array], Any], x: jax.Array) -> None:
        from greenlet import greenlet  # The package must also load where only JAX and Flax can be installed.

        self.output: Any = None
        self.gather: tuple[Projection, Run] | None = None
        self.settings = contexts.current_settings()
        self._surroundings = callers.surroundings()
        self._fixed = _fixed_surroundings()
        self._layer = layer
        self._x = x
        self._coroutine = greenlet(self._run)
        self._coroutine.gr_context = contextvars.copy_context()

    def resume(self, *result: jax.Array) -> None:
        with self.settings(), self._surroundings():
            self._coroutine.switch(*result)

    def unwind(self) -> None:
        """Leave the layer's blocks, if an error has left it waiting."""
        if self._coroutine:
            with self.settings(), self._surroundings():
                self._coroutine.throw()

    def wait_for_the_gather(self, x: jax.Array, projection: Projection, run: Run) -> jax.Array:
        if x is not self._x:
            raise ValueError(f"A layer in share_gather cannot share. {_REMEDY}")
        if _fixed_surroundings() != self._fixed:
            raise ValueError(
                "A layer in share_gather gathers inside a transformation, or a block that changes the mesh or an "
                "option of JAX or Transformer Engine. Put that around share_gather."
            )
        _before_its_gather.set(None)
        self.gather = projection, run
        self.settings = contexts.current_settings()
        self._surroundings = callers.surroundings()
        assert self._coroutine.parent is not None
        return self._coroutine.parent.switch()

    def _run(self) -> None:
        _before_its_gather.set(self)
        self.output = self._layer(self._x)


def _fixed_surroundings() -> tuple[Any, ...]:
    """Return what a layer must not change around its gather, because it could not be set aside for the others."""
    options = {name: value for name, value in jax.config.values.items() if name != "jax_default_matmul_precision"}
    of_te = id(contexts.recipe.theirs()), id(contexts.mesh_resource.theirs())
    return get_opaque_trace_state(), jax.sharding.get_abstract_mesh(), options, of_te


def _gather_once(x: jax.Array, calls: Sequence[_Call]) -> list[jax.Array]:
    gathers = [call.gather for call in calls if call.gather]
    if not gathers:
        return []
    kinds = {(projection.settings, jax.tree.structure(projection.quantizers)) for projection, _ in gathers}
    if len(gathers) != len(calls) or len(kinds) > 1:
        raise ValueError(f"share_gather got {len(calls)} layers, whose {len(gathers)} gathers differ. {_REMEDY}")
    _, run = gathers[-1]
    with calls[-1].settings():
        return run(x, [projection for projection, _ in gathers])


def _require_no_race(changed_late: dict[Hashable, str], changed_early: Sequence[dict[Hashable, str]]) -> None:
    """Refuse state that this layer changed after its gather, if a later layer has changed it before its own."""
    for key, name in changed_late.items():
        if any(key in changes for changes in changed_early):
            raise ValueError(
                f"A layer in share_gather changes {name} after its gather, and a later layer changes it before its "
                "own, so their order would change. Do that part on what share_gather returns."
            )


_before_its_gather: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("share_gather", default=None)
