"""The three quantizers of a dense layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.config import contexts
from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.recipes import DelayedScaling, Format, Recipe, as_recipe

NVTE_FP8_COLLECTION_NAME = "fp8_metas"
# From a variable's name and its initial value, the value to use.
StateStore = Callable[[str, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """For the input, the kernel and the output's gradient."""

    x: Quantizer | None = None
    kernel: Quantizer | None = None
    dgrad: Quantizer | None = None

    def all(self) -> tuple[Quantizer, Quantizer, Quantizer]:
        if self.x is None or self.kernel is None or self.dgrad is None:
            raise ValueError(f"{self} lacks a quantizer. Make sets with te_cgemm.QuantizerFactory.create_set.")
        return self.x, self.kernel, self.dgrad

    def __bool__(self) -> bool:
        return any(each is not None for each in (self.x, self.kernel, self.dgrad))


noop_quantizer_set = QuantizerSet()


class QuantizerFactory:
    """Makes the `quantizer_set` that turns FP8 on in a function such as :func:`dense`."""

    @staticmethod
    def create_set(n_quantizer_sets: int = 1, *, fp8_recipe: Any = None) -> Any:
        """A pytree with the quantizers `.x`, `.kernel` and `.dgrad`. Its gradient is delayed scaling's next state.

        Args:
            n_quantizer_sets: More than 1 gives a tuple of sets.
            fp8_recipe: By default that of the enclosing :func:`autocast`. With no recipe, the set leaves FP8 off.
        """
        recipe = contexts.recipe.value if fp8_recipe is None else as_recipe(fp8_recipe)
        sets = tuple(make_set(recipe, lambda name, initial: initial) for _ in range(n_quantizer_sets))
        return sets[0] if n_quantizer_sets == 1 else sets


def make_set(recipe: Recipe | None, store: StateStore, postfix: str = "") -> QuantizerSet:
    """Delayed scaling's state comes from `store`, under Transformer Engine's names."""
    if recipe is None:
        return noop_quantizer_set

    def make(role: str) -> Quantizer:
        dtype = jnp.float8_e5m2 if role == "grad" and recipe.fp8_format is Format.HYBRID else jnp.float8_e4m3fn
        if not isinstance(recipe, DelayedScaling):
            return Quantizer(recipe, dtype)
        scale = store(f"{role}{postfix}_scale", jnp.ones(1, jnp.float32))
        history = store(f"{role}{postfix}_amax_history", jnp.zeros(recipe.amax_history_len, jnp.float32))
        return Quantizer(recipe, dtype, scale, history)

    return QuantizerSet(make("x"), make("kernel"), make("grad"))


def require_set(argument: str, value: Any) -> QuantizerSet:
    if not isinstance(value, QuantizerSet):
        raise TypeError(f"{argument} is a {type(value)}: pass one from te_cgemm.QuantizerFactory.create_set().")
    if value:
        value.all()
    return value


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """Flax variables `original`, with the collections of `new` in place of their own."""
    return type(original)({**original, **new})  # type: ignore[call-arg]
