"""`share_gather`: several dense layers on one input, from one all-gather.

The one GEMM needs the weights of all layers before any has its result. So each layer, on reaching its gather, calls the
next one. The last runs the GEMM, and each returns with its own part.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat import callers
from te_cgemm._src.config import contexts
from te_cgemm._src.linear.projection import Projection

Run = Callable[[jax.Array, Sequence[Projection]], list[jax.Array]]
_REMEDY = "Each must be a dense layer that applies ALL_GATHER to x itself; cast x to their dtype first."


def share_gather(x: jax.Array, *layers: Callable[[jax.Array], Any]) -> tuple[Any, ...]:
    """`tuple(layer(x) for layer in layers)`, with one gather of x and one scatter of its gradient.

    Args:
        x: The input of Q, K and V, or of gate and up, laid out as (dp, tpsp, -).
        layers: Each is called once, and makes its first all-gather call on x, through :func:`dense`, one of our
            modules or a hook. They start in order, and what they do after that call runs from the last to the first.
            If none has a collective, they are just called. In FP8 the layers also share their scales.

    Raises:
        ValueError: A layer changes x first, or differs from the others in its layout, precision or FP8 recipe. Or
            after its gather, it builds a Linen module that has no name, and would get another layer's.
    """
    sharing = _Sharing(jnp.asarray(x), layers)
    sharing.call_the_rest()
    if sharing.results and callers.names_given() != sharing.names:
        raise ValueError(
            "A layer in share_gather builds an unnamed Linen module after its gather, so Flax would number it out of "
            "order. Give it the name that it has without share_gather, or apply it to what share_gather returns."
        )
    return tuple(sharing.outputs)


def intercept(x: jax.Array, projection: Projection, run: Run) -> jax.Array:
    """A collective call's result. In `share_gather`, that of a layer's first gather is its part of the whole."""
    sharing = _sharing.get()
    if sharing is None or sharing.results or not projection.settings.op.is_all_gather:
        return run(x, [projection])[0]
    return sharing.join(x, projection, run)


class _Sharing:
    def __init__(self, x: jax.Array, layers: Sequence[Callable[[jax.Array], Any]]) -> None:
        self.x, self.layers, self.waiting = x, layers, iter(enumerate(layers))
        self.outputs: list[Any] = [None] * len(layers)
        self.projections: list[Projection] = []
        self.results: list[jax.Array] = []
        self.names: dict[str, int] | None = None  # Those given out when the last layer has ended.
        self.settings, self.surroundings = contexts.current_settings(), callers.surroundings()

    def call_the_rest(self) -> None:
        token = _sharing.set(self)
        try:
            for index, layer in self.waiting:
                with self.settings(), self.surroundings():
                    self.outputs[index] = layer(self.x)
                    self.names = callers.names_given() if index == len(self.layers) - 1 else self.names
        finally:
            _sharing.reset(token)

    def join(self, x: jax.Array, projection: Projection, run: Run) -> jax.Array:
        if x is not self.x:
            raise ValueError(f"A layer in share_gather cannot share. {_REMEDY}")
        index = len(self.projections)
        self.projections.append(projection)
        self.call_the_rest()
        if not self.results:
            kinds = {(each.settings, jax.tree.structure(each.quantizers)) for each in self.projections}
            if len(self.projections) != len(self.layers) or len(kinds) > 1:
                counts = f"{len(self.layers)} layers, whose {len(self.projections)} gathers"
                raise ValueError(f"share_gather got {counts} differ. {_REMEDY}")
            with self.surroundings():
                self.results = run(x, self.projections)
        return self.results[index]


_sharing: contextvars.ContextVar[_Sharing | None] = contextvars.ContextVar("sharing", default=None)
