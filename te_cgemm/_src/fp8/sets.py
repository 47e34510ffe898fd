"""The three quantizers of a dense layer."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.recipes import DelayedScaling, Format, Recipe

NVTE_FP8_COLLECTION_NAME = "fp8_metas"
HOOK_COLLECTION = "_overwrite_with_gradient"  # Flax's name, which TE uses for the state of its hook.
# It takes a variable's name and its initial value, and returns the value to use.
StateStore = Callable[[str, jax.Array], jax.Array]


@public_in("te_cgemm.jax.quantize")
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """The quantizers of the input, the kernel and the output's gradient."""

    x: Quantizer | None = None
    kernel: Quantizer | None = None
    dgrad: Quantizer | None = None

    def all(self) -> tuple[Quantizer, Quantizer, Quantizer]:
        if self.x is None or self.kernel is None or self.dgrad is None:
            raise ValueError(f"{self} lacks a quantizer. Make sets with te_cgemm.QuantizerFactory.create_set.")
        return self.x, self.kernel, self.dgrad

    def __bool__(self) -> bool:
        return any(quantizer is not None for quantizer in (self.x, self.kernel, self.dgrad))


noop_quantizer_set = QuantizerSet()


def make_set(recipe: Recipe | None, store: StateStore, postfix: str = "") -> QuantizerSet:
    """Return a set for the recipe. Delayed scaling's state comes from `store`, under Transformer Engine's names."""
    if recipe is None:
        return noop_quantizer_set

    def make(role: str) -> Quantizer:
        dtype = dtype_of(recipe, role)
        if not isinstance(recipe, DelayedScaling):
            return Quantizer(recipe, dtype)
        scale = store(f"{role}{postfix}_scale", jnp.ones(1, jnp.float32))
        history = store(f"{role}{postfix}_amax_history", jnp.zeros(recipe.amax_history_len, jnp.float32))
        return Quantizer(recipe, dtype, scale, history)

    return QuantizerSet(make("x"), make("kernel"), make("grad"))


def dtype_of(recipe: Recipe, role: str) -> DTypeLike:
    return jnp.float8_e5m2 if role == "grad" and recipe.fp8_format is Format.HYBRID else jnp.float8_e4m3fn


def require_set(argument: str, value: object) -> QuantizerSet:
    if not isinstance(value, QuantizerSet):
        raise TypeError(f"{argument} is a {type(value)}: pass one from te_cgemm.QuantizerFactory.create_set().")
    if value:
        value.all()  # It raises if a quantizer is missing.
    return value
