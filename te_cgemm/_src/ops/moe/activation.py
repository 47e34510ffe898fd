"""The activation of a gated expert."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from te_cgemm._src.ops.linear.activation import Activation

GatedFunction = Callable[[jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class GatedActivation:
    function: Activation | GatedFunction

    @staticmethod
    def named(argument: str, names: object) -> "GatedActivation":
        """`names` is the gate's activation, or a pair that also names the one for the other half."""
        if not isinstance(names, tuple | list):
            names = (names, "clamped_linear" if names == "clamped_silu" else "linear")
        if len(names) != 2:
            raise ValueError(f'{argument}={names!r}: pass one name, or a pair such as ("silu", "linear").')
        return GatedActivation(Activation.parse(argument, names, None))

    def __call__(self, hidden: Sequence[jax.Array]) -> jax.Array:
        """Take the gate and the other half, or one array with the two side by side. It computes in float32."""
        gate, up = hidden if len(hidden) == 2 else jnp.split(hidden[0], 2, axis=-1)
        if isinstance(self.function, Activation):
            return self.function.of_parts([gate, up])
        dtype = jnp.promote_types(gate.dtype, jnp.float32)
        return self.function(gate.astype(dtype), up.astype(dtype)).astype(gate.dtype)
