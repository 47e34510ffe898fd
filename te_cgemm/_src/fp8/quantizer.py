"""How one tensor is scaled into FP8. Finite tensors get the same values and scales as in Transformer Engine."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import varying_axes
from te_cgemm._src.fp8.recipes import DelayedScaling, MXFP8BlockScaling, Recipe

BLOCK = 32
_MANTISSA_BITS = 23
_LARGEST_SCALE = 2.0**126  # Its inverse is the smallest normal float32.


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
        scale = self.mended().scale
        return self._fitting_scale(amax, 0, jnp.float32(1)) if scale is None else scale.reshape(())

    def cast(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        """A finite value saturates. An infinite one becomes NaN, so that a loss scaler still sees the overflow."""
        x = x.astype(jnp.float32)
        return jnp.where(jnp.isinf(x), jnp.nan, jnp.clip(x * scale, -self._largest, self._largest)).astype(self.q_dtype)

    def cast_blocks(self, x: jax.Array, dim: int) -> tuple[jax.Array, jax.Array]:
        """The FP8 values, and the biased exponent of the inverse scale of each block along `dim`."""
        blocks = _blocked(x.astype(jnp.float32), dim)
        bits = (jnp.abs(blocks).max(dim + 1, keepdims=True) / self._largest).view(jnp.uint32)
        rounded_up = (bits + ((1 << _MANTISSA_BITS) - 1)) >> _MANTISSA_BITS
        exponent = jnp.minimum(rounded_up, 255).astype(jnp.uint8)
        # The smallest scale is subnormal, and dividing by it would turn a block of zeros into NaN.
        values = self.cast(blocks / _power_of_two(jnp.maximum(exponent, 1)), jnp.float32(1))
        return values.reshape(x.shape), exponent.squeeze(dim + 1)

    def after(self, amax: jax.Array) -> "Quantizer":
        """The state once a tensor with this largest magnitude has been seen."""
        state = self.mended()
        if state.amax_history is None or state.scale is None:
            return self
        # An overflow is not remembered: it would freeze the scale for as long as it stayed in the history.
        window = jnp.concatenate([state.amax_history[1:], _finite(amax)[None]])
        scale = self._fitting_scale(self.basis(window), self._margin, state.scale)
        # The first entry is never read, and TE clears it. A history of one keeps it, for `mended`.
        return dataclasses.replace(self, scale=scale, amax_history=window.at[0].set(0) if window.size > 1 else window)

    def mended(self) -> "Quantizer":
        """The state that this one stands for. A sound one stays as it is. It may be stacked along leading dims.

        JAX adds up the "gradients" of a layer's n uses. The scale and the older entries are then n times too large,
        which shows because that scale would clip the history. The newest entry is the sum of the n largest magnitudes.
        It stays, because it is the closest bound on their maximum that is left. With no use at all, the state is zero.
        """
        if self.amax_history is None or self.scale is None:
            return self
        history, scale = _finite(self.amax_history), jnp.where(_finite(self.scale) > 0, self.scale, 1)
        excess = scale * self.basis(history) * (2**self._margin / self._largest)
        uses = jnp.maximum(jnp.ceil(jnp.sqrt(excess) - 0.01), 1)
        history = jnp.concatenate([history[..., :-1] / uses, history[..., -1:]], axis=-1)
        scale = jnp.where(uses > 1, self._fitting_scale(self.basis(history), self._margin, scale), scale)
        return dataclasses.replace(self, scale=jnp.minimum(scale, _LARGEST_SCALE), amax_history=history)

    def basis(self, history: jax.Array) -> jax.Array:
        """The magnitude that delayed scaling fits its scale to."""
        follows_max = isinstance(self.recipe, DelayedScaling) and self.recipe.amax_compute_algo == "max"
        return history.max(-1, keepdims=True) if follows_max else history[..., -1:]

    def _fitting_scale(self, amax: jax.Array, margin: float, otherwise: jax.Array) -> jax.Array:
        return jnp.where(_finite(amax) > 0, jnp.minimum(self._largest / amax / 2**margin, _LARGEST_SCALE), otherwise)

    @property
    def _margin(self) -> float:
        return self.recipe.margin if isinstance(self.recipe, DelayedScaling) else 0

    @property
    def _largest(self) -> float:
        return float(jnp.finfo(self.q_dtype).max)


def largest_magnitude(tree: Any, at_once: bool = False) -> jax.Array:
    """Over the arrays of `tree` on this device. NaN if there is one.

    `at_once` reads a ring's chunks in one kernel, which saves launches but must wait for the last of them.
    """
    groups: dict[Any, jax.Array] = {}
    for number, leaf in enumerate(map(jnp.abs, jax.tree.leaves(tree))):
        key = leaf.shape if at_once else number
        groups[key] = jnp.maximum(groups[key], leaf) if key in groups else leaf
    return jnp.stack([each.max(initial=0).astype(jnp.float32) for each in groups.values()]).max()


def on_all_devices(magnitudes: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Inside `shard_map`, the largest of each over the devices on which they differ, from one collective."""
    # As integers NaN is above infinity. A collective's floating-point maximum may drop it.
    bits = jnp.abs(jnp.stack(list(magnitudes.values()))).view(jnp.int32)
    return dict(zip(magnitudes, jax.lax.pmax(bits, tuple(sorted(varying_axes(bits)))).view(jnp.float32), strict=True))


def sums_dtype(result: Any) -> Any:
    """For a product of two FP8 tensors before it is unscaled. It would overflow float16."""
    return jnp.dtype(jnp.float32 if jnp.dtype(result).itemsize > 2 else jnp.bfloat16)


def unscaled(sums: jax.Array, a_scale: jax.Array, b_scale: jax.Array) -> jax.Array:
    """A product of two FP8 tensors, in float32. The scales' own product may lie outside its range, but not its root."""
    root = jax.lax.rsqrt(a_scale) * jax.lax.rsqrt(b_scale)
    return sums.astype(jnp.float32) * root * root


def expand_blocks(values: jax.Array, exponents: jax.Array, dim: int) -> jax.Array:
    scales = jnp.expand_dims(_power_of_two(exponents), dim + 1)
    return (_blocked(values.astype(jnp.float32), dim) * scales).reshape(values.shape)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return (biased_exponent.astype(jnp.uint32) << _MANTISSA_BITS).view(jnp.float32)


def _blocked(x: jax.Array, dim: int) -> jax.Array:
    return x.reshape(*x.shape[:dim], x.shape[dim] // BLOCK, BLOCK, *x.shape[dim + 1 :])
