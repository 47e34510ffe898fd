"""Carrying delayed scaling's state from one step to the next."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.recipes import DelayedScaling, as_recipe
from te_cgemm._src.fp8.sets import HOOK_COLLECTION, NVTE_FP8_COLLECTION_NAME, dtype_of

# The path of a layer's variable, which may lie in a box.
_SCALE = re.compile(r"(.*/(x|kernel|grad)(?:_\d+)?_)scale(/value)?")


def next_fp8_state(state: Any, grads: Any, recipe: Any = None) -> Any:
    """Delayed scaling's state for the next step, from this step's and its "gradient".

    A layer that the step skipped keeps its state. The states of a layer that it used several times become one.

    Args:
        state: A Linen collection, the `Fp8Meta` variables of an NNX model, or quantizer sets.
        grads: The gradient with respect to `state`. It may be a sum over microbatches, but not scaled or averaged.
        recipe: The one that the layers use. A quantizer set knows its own. Without it, variables keep a summed state,
            and the layer makes one state of that when it is next called, with the same results.

    Raises:
        ValueError: `grads` has another structure than `state`.
    """
    if (expected := _by_path(state).keys()) != (found := _by_path(grads).keys()):
        raise ValueError(f"Only one of state and grads has {min(expected ^ found)}. Pass the FP8 state's part of each.")
    return _advanced(state, grads, None if recipe is None else as_recipe(recipe))


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """Flax variables `original`, with the collections of `new` in place of their own.

    Collections of FP8 state pass through :func:`next_fp8_state`.
    """
    states = [name for name in (NVTE_FP8_COLLECTION_NAME, HOOK_COLLECTION) if name in new and name in original]
    advanced = {name: _advanced(original[name], new[name], None) for name in states}
    return type(original)({**original, **new, **advanced})  # type: ignore[call-arg]


def _by_path(tree: Any, is_leaf: Any = None) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return {"".join(f"/{jax.tree_util.keystr((key,), simple=True)}" for key in path): leaf for path, leaf in leaves}


def _states_in(tree: Any, recipe: Any) -> Iterator[tuple[str, str, DelayedScaling | None, Any]]:
    """Yield the paths of each tensor's scale and history, its recipe if that is known, and its FP8 dtype."""
    given = recipe if isinstance(recipe, DelayedScaling) else None
    for path, leaf in _by_path(tree, lambda node: isinstance(node, Quantizer)).items():
        if isinstance(leaf, Quantizer) and isinstance(leaf.recipe, DelayedScaling):
            yield f"{path}/scale", f"{path}/amax_history", leaf.recipe, leaf.q_dtype
        elif found := _SCALE.fullmatch(path):
            yield path, f"{found[1]}amax_history{found[3] or ''}", given, dtype_of(given or DelayedScaling(), found[2])


def _advanced(state: Any, grads: Any, recipe: Any) -> Any:
    old, new = _by_path(state), _by_path(grads)
    for scale, history, own_recipe, dtype in _states_in(grads, recipe):
        arrays: list[Any] = [old.get(scale), old.get(history), new.get(scale), new.get(history)]
        # The same trees also carry shapes and shardings, or a state that is loaded in place of another.
        if all(isinstance(array, jax.Array | np.ndarray) for array in arrays) and arrays[1].shape == arrays[3].shape:
            new[scale], new[history] = _advance_one(own_recipe, dtype, *arrays)
    return jax.tree.unflatten(jax.tree.structure(grads), new.values())


@partial(jax.jit, static_argnums=(0, 1))
def _advance_one(recipe: DelayedScaling | None, dtype: Any, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    old_scale, old_history, scale, history = arrays
    history = jnp.where(scale == 0, old_history, history)
    quantizer = Quantizer(recipe or DelayedScaling(), dtype, scale, history)
    # A use that has seen only zeros hands back the old scale, so the sum of such uses is a multiple of it.
    uses = scale / old_scale
    only_zeros = (quantizer.basis(history) == 0) & jnp.isclose(uses, jnp.round(uses), atol=0)
    scale = jnp.where((scale == 0) | only_zeros, old_scale, scale)
    if recipe is None:
        return scale, history
    state = Quantizer(recipe, dtype, scale, history).mended()
    return state.scale, state.amax_history  # type: ignore[return-value]
