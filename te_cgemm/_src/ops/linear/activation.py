"""Transformer Engine's activations. With several, as in ("silu", "linear"), their results are multiplied."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.ops.linear.elementwise import is_elementwise

Function = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Clamp:
    """The parameters of "clamped_silu" and "clamped_linear"."""

    limit: float = 7.0
    alpha: float = 1.702
    glu_linear_offset: float = 1.0


def _swish(x: jax.Array, slope: float) -> jax.Array:
    return x * jax.nn.sigmoid(slope * x)


_FUNCTIONS: dict[str, Callable[[jax.Array, Clamp], jax.Array]] = {
    "linear": lambda x, _: x,
    "gelu": lambda x, _: jax.nn.gelu(x, approximate=True),
    "silu": lambda x, _: jax.nn.silu(x),
    "relu": lambda x, _: jax.nn.relu(x),
    "sigmoid": lambda x, _: jax.nn.sigmoid(x),
    "quick_gelu": lambda x, _: _swish(x, 1.702),
    "squared_relu": lambda x, _: jnp.square(jax.nn.relu(x)),
    "clamped_silu": lambda x, clamp: _swish(jnp.minimum(x, clamp.limit), clamp.alpha),
    "clamped_linear": lambda x, clamp: jnp.clip(x, -clamp.limit, clamp.limit) + clamp.glu_linear_offset,
}
# Other names that Transformer Engine finds in jax.nn. Only elementwise ones give the same result on a shard.
_ELEMENTWISE_IN_JAX = ("swish", "tanh", "elu", "selu", "celu", "leaky_relu", "softplus", "mish", "relu6", "hard_swish")


@dataclass(frozen=True)
class Activation:
    functions: tuple[str | Function, ...]
    clamp: Clamp

    @staticmethod
    def parse(argument: str, functions: Sequence[str | Function], params: Mapping[str, Any] | None) -> "Activation":
        if not isinstance(functions, tuple | list) or not functions:
            raise TypeError(f'{argument}={functions!r}: pass a tuple, such as ("gelu",) or ("silu", "linear").')
        for function in functions:
            if not callable(function) and function not in (*_FUNCTIONS, *_ELEMENTWISE_IN_JAX):
                raise ValueError(
                    f"{argument}={functions!r}: unknown activation {function!r}. "
                    f"Use one of {', '.join(_FUNCTIONS)}, or a function."
                )
        known = [field.name for field in fields(Clamp)]
        if params and not set(params) <= set(known):
            raise ValueError(f"activation_params={params!r}: use only the keys {', '.join(known)}.")
        return Activation(tuple(functions), Clamp(**(params or {})))

    @property
    def is_elementwise(self) -> bool:
        return all(isinstance(function, str) or is_elementwise(function) for function in self.functions)

    def __call__(self, stacked: jax.Array) -> jax.Array:
        """Map [..., len(functions) * features] to [..., features], computing in float32."""
        if any(map(callable, self.functions)):  # A user's function may hold parameters, which a custom rule would miss.
            return jax.checkpoint(self.without_remat)(stacked)
        return _recomputed(self, stacked)

    def of_stacked_dim(self, stacked: jax.Array) -> jax.Array:
        """Map [..., len(functions), features] to [..., features]. A sharded last dim stays sharded."""
        return jax.checkpoint(lambda value: self.of_parts(jnp.unstack(value, axis=-2)))(stacked)

    def without_remat(self, stacked: jax.Array) -> jax.Array:
        return self.of_parts(jnp.split(stacked, len(self.functions), axis=-1))

    def of_parts(self, inputs: Sequence[jax.Array]) -> jax.Array:
        dtype = jnp.promote_types(inputs[0].dtype, jnp.float32)
        pairs = zip(self.functions, inputs, strict=True)
        first, *rest = (self._apply(function, x.astype(dtype)) for function, x in pairs)
        return jnp.asarray(math.prod(rest, start=first), inputs[0].dtype)

    def _apply(self, function: str | Function, x: jax.Array) -> jax.Array:
        if callable(function):
            return function(x)
        if function in _FUNCTIONS:
            return _FUNCTIONS[function](x, self.clamp)
        return getattr(jax.nn, function)(x)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recomputed(activation: Activation, x: jax.Array) -> jax.Array:
    return activation.without_remat(x)


def _recompute(activation: Activation, x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    """Return the gradient, from an activation that is computed again.

    As in remat, a fence keeps XLA from reusing the forward pass's values. It holds a factor of one in place of `x`,
    which XLA then need not copy. `jax.checkpoint` can do that too, but then fails under a remat that saves `x`.
    """
    one, cotangent = jax.lax.optimization_barrier((jnp.ones((), x.dtype), cotangent))
    return jax.vjp(lambda x: activation.without_remat(x * one), x)[1](cotangent)


_recomputed.defvjp(lambda activation, x: (activation.without_remat(x), x), _recompute)
