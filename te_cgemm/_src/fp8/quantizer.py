"""How one tensor is scaled into FP8. The arithmetic gives the same values and scales as Transformer Engine's."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.fp8.recipes import DelayedScaling, MXFP8BlockScaling, Recipe

BLOCK = 32
_MANTISSA_BITS = 23


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantizer:
    """With delayed scaling it holds state, and its "gradient" is the state for the next step."""

    recipe: Recipe = field(metadata={"static": True})
    q_dtype: Any = field(metadata={"static": True})
    scale: jax.Array | None = None
    amax_history: jax.Array | None = None

    @property
    def by_block(self) -> bool:
        return isinstance(self.recipe, MXFP8BlockScaling)

    def scale_for(self, amax: jax.Array) -> jax.Array:
        """The factor that a whole tensor is multiplied by."""
        return self._fitting_scale(amax, 0, jnp.float32(1)) if self.scale is None else self.scale.reshape(())

    def cast(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return jnp.clip(x.astype(jnp.float32) * scale, -self._largest, self._largest).astype(self.q_dtype)

    def cast_blocks(self, x: jax.Array, dim: int) -> tuple[jax.Array, jax.Array]:
        """The FP8 values, and the biased exponent of the inverse scale of each block along `dim`."""
        blocks = _blocked(x.astype(jnp.float32), dim)
        bits = (jnp.abs(blocks).max(dim + 1, keepdims=True) / self._largest).view(jnp.uint32)
        exponent = jnp.minimum((bits + ((1 << _MANTISSA_BITS) - 1)) >> _MANTISSA_BITS, 255).astype(
            jnp.uint8
        )  # Rounded up.
        # The smallest scale is subnormal, and dividing by it would turn a block of zeros into NaN.
        values = self.cast(blocks / _power_of_two(jnp.maximum(exponent, 1)), jnp.float32(1))
        return values.reshape(x.shape), exponent.squeeze(dim + 1)

    def round_trip(self, x: jax.Array, dim: int, amax: jax.Array) -> jax.Array:
        """What a GEMM that contracts `dim` sees of x, in float32."""
        if not self.by_block:
            scale = self.scale_for(amax)
            return self.cast(x, scale).astype(jnp.float32) * (1 / scale)
        return expand_blocks(*self.cast_blocks(x, dim), dim)

    def after(self, amax: jax.Array) -> "Quantizer":
        """The state once a tensor with this largest magnitude has been seen."""
        if not isinstance(self.recipe, DelayedScaling) or self.amax_history is None or self.scale is None:
            return self
        window = jnp.concatenate([amax[None], self.amax_history[1:]])
        basis = window.max() if self.recipe.amax_compute_algo == "max" else amax
        scale = self._fitting_scale(basis, self.recipe.margin, self.scale)
        return dataclasses.replace(self, scale=scale, amax_history=jnp.roll(window, -1).at[0].set(0))

    def _fitting_scale(self, amax: jax.Array, margin: int, otherwise: jax.Array) -> jax.Array:
        return jnp.where((amax > 0) & jnp.isfinite(amax), self._largest / amax / 2**margin, otherwise)

    @property
    def _largest(self) -> float:
        return float(jnp.finfo(self.q_dtype).max)


def largest_magnitude(tree: Any, axes: frozenset[str] = frozenset()) -> jax.Array:
    """Over all arrays of `tree`, on all devices along `axes`. NaN if there is one."""
    local = jnp.stack([jnp.abs(leaf).max().astype(jnp.float32) for leaf in jax.tree.leaves(tree)]).max()
    # As integers NaN is above infinity. A collective's floating-point maximum may drop it.
    return jax.lax.pmax(jnp.abs(local).view(jnp.int32), tuple(sorted(axes))).view(jnp.float32)


def expand_blocks(values: jax.Array, exponents: jax.Array, dim: int) -> jax.Array:
    scales = jnp.expand_dims(_power_of_two(exponents), dim + 1)
    return (_blocked(values.astype(jnp.float32), dim) * scales).reshape(values.shape)


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return (biased_exponent.astype(jnp.uint32) << _MANTISSA_BITS).view(jnp.float32)


def _blocked(x: jax.Array, dim: int) -> jax.Array:
    return x.reshape(*x.shape[:dim], x.shape[dim] // BLOCK, BLOCK, *x.shape[dim + 1 :])
