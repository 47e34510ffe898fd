"""Carrying delayed scaling's state from one step to the next."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.recipes import DelayedScaling, as_recipe, current_recipe
from te_cgemm._src.fp8.sets import HOOK_COLLECTION, NVTE_FP8_COLLECTION_NAME, dtype_of

# The path of a layer's variable, which may lie in a box, or of a quantizer's field.
_SCALE = re.compile(r"(.*/d?(x|kernel|grad)(?:_\d+)?[_/])scale(/value)?")


def next_fp8_state(state: Any, grads: Any, recipe: Any = None) -> Any:
    """Delayed scaling's state for the next step, from this step's and its "gradient".

    A layer that the step skipped keeps its state. The states of a layer that it used several times become one.

    Args:
        state: A Linen collection, the `Fp8Meta` variables of an NNX model, or quantizer sets.
        grads: The gradient with respect to `state`. It may be a sum over microbatches, but not scaled or averaged.
        recipe: By default that of the enclosing :func:`autocast`. Without one, a summed state is left as it is, and
            the layer makes one state of it when it is next called.

    Raises:
        ValueError: `grads` has another structure than `state`.
    """
    if (expected := _by_path(state).keys()) != (found := _by_path(grads).keys()):
        raise ValueError(f"Only one of state and grads has {min(expected ^ found)}. Pass the FP8 state's part of each.")
    return _advanced(state, grads, current_recipe() if recipe is None else as_recipe(recipe))


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """Flax variables `original`, with the collections of `new` in place of their own.

    Collections of FP8 state pass through :func:`next_fp8_state`.
    """
    states = [name for name in (NVTE_FP8_COLLECTION_NAME, HOOK_COLLECTION) if name in new and name in original]
    advanced = {name: _advanced(original[name], new[name], current_recipe()) for name in states}
    return type(original)({**original, **new, **advanced})  # type: ignore[call-arg]


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {"/" + jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _advanced(state: Any, grads: Any, recipe: Any) -> Any:
    old, new = _by_path(state), _by_path(grads)
    for found in filter(None, map(_SCALE.fullmatch, list(new))):
        paths = found[0], f"{found[1]}amax_history{found[3] or ''}"
        arrays: list[Any] = [each.get(path) for each in (old, new) for path in paths]
        # The same trees also carry shapes and shardings, or a state that is loaded in place of another.
        if all(isinstance(each, jax.Array | np.ndarray) for each in arrays) and arrays[1].shape == arrays[3].shape:
            new |= zip(
                paths, _one(recipe if isinstance(recipe, DelayedScaling) else None, found[2], *arrays), strict=True
            )
    return jax.tree.unflatten(jax.tree.structure(grads), new.values())


@partial(jax.jit, static_argnums=(0, 1))
def _one(recipe: DelayedScaling | None, role: str, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    old_scale, old_history, scale, history = arrays
    history = jnp.where(scale == 0, old_history, history)
    known = recipe or DelayedScaling()
    quantizer = Quantizer(known, dtype_of(known, role), scale, history)
    # A use that has seen only zeros hands back the old scale, so the sum of such uses is a multiple of it.
    uses = scale / old_scale
    only_zeros = (quantizer.basis(history) == 0) & jnp.isclose(uses, jnp.round(uses), atol=0)
    scale = jnp.where((scale == 0) | only_zeros, old_scale, scale)
    if recipe is None:
        return scale, history
    state = Quantizer(recipe, quantizer.q_dtype, scale, history).mended()
    return state.scale, state.amax_history  # type: ignore[return-value]
