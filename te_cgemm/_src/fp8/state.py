"""Carrying delayed scaling's state from one step to the next."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.recipes import DelayedScaling, Recipe, as_recipe
from te_cgemm._src.fp8.sets import HOOK_COLLECTION, NVTE_FP8_COLLECTION_NAME, dtype_of

# The path of a layer's scale. The variable may lie in a box, which adds "/value".
_SCALE_PATH = re.compile(r"(?P<prefix>.*/(?P<role>x|kernel|grad)(?:_\d+)?_)scale(?P<box>/value)?")


class _TensorState(NamedTuple):
    """Where one tensor's state lies in a tree, and how it is scaled."""

    scale_path: str
    history_path: str
    recipe: DelayedScaling | None  # None if it is not known.
    dtype: DTypeLike


def next_fp8_state(state: Any, grads: Any, recipe: Any = None) -> Any:
    """Return delayed scaling's state for the next step, from this step's and its "gradient".

    A layer that the step skipped keeps its state. The states of a layer that it used several times become one.

    Args:
        state: A Linen collection, the `Fp8Meta` variables of an NNX model, or quantizer sets.
        grads: The gradient with respect to `state`. It may be a sum over microbatches, but not scaled or averaged.
        recipe: The layers' recipe. A quantizer set knows its own. Without it, variables keep a summed state,
            and the layer makes one state of that when it is next called, with the same results.

    Raises:
        ValueError: `grads` has another structure than `state`.
    """
    unmatched = _by_path(state).keys() ^ _by_path(grads).keys()
    if unmatched:
        raise ValueError(f"Only one of state and grads has {min(unmatched)}. Pass the FP8 state's part of each.")
    return _advanced(state, grads, None if recipe is None else as_recipe(recipe))


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """Return the Flax variables `original`, with the collections of `new` in place of their own.

    Collections of FP8 state pass through :func:`next_fp8_state`.
    """
    states = [name for name in (NVTE_FP8_COLLECTION_NAME, HOOK_COLLECTION) if name in new and name in original]
    advanced = {name: _advanced(original[name], new[name], None) for name in states}
    return type(original)({**original, **new, **advanced})  # type: ignore[call-arg]


def _by_path(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Return the leaves in order, under paths such as "/layer/x_scale"."""
    leaves = {}
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        path = "".join(f"/{jax.tree_util.keystr((key,), simple=True)}" for key in keys)
        leaves[path] = leaf
    return leaves


def _states_in(tree: Any, recipe: Recipe | None) -> Iterator[_TensorState]:
    delayed = recipe if isinstance(recipe, DelayedScaling) else None
    for path, leaf in _by_path(tree, lambda node: isinstance(node, Quantizer)).items():
        if isinstance(leaf, Quantizer) and isinstance(leaf.recipe, DelayedScaling):
            yield _TensorState(f"{path}/scale", f"{path}/amax_history", leaf.recipe, leaf.q_dtype)
        elif match := _SCALE_PATH.fullmatch(path):
            history_path = f"{match['prefix']}amax_history{match['box'] or ''}"
            yield _TensorState(path, history_path, delayed, dtype_of(delayed or DelayedScaling(), match["role"]))


def _advanced(state: Any, grads: Any, recipe: Recipe | None) -> Any:
    old = _by_path(state)
    new = _by_path(grads)
    for scale_path, history_path, tensor_recipe, dtype in _states_in(grads, recipe):
        arrays = [old.get(scale_path), old.get(history_path), new.get(scale_path), new.get(history_path)]
        # The same trees also carry shapes and shardings, or a state that is loaded in place of another.
        are_arrays = all(isinstance(array, jax.Array | np.ndarray) for array in arrays)
        if are_arrays and old[history_path].shape == new[history_path].shape:
            new[scale_path], new[history_path] = _advance_one(tensor_recipe, dtype, *arrays)
    return jax.tree.unflatten(jax.tree.structure(grads), new.values())


@partial(jax.jit, static_argnums=(0, 1))
def _advance_one(
    recipe: DelayedScaling | None,
    dtype: DTypeLike,
    old_scale: jax.Array,
    old_history: jax.Array,
    scale: jax.Array,
    history: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return one tensor's next scale and history. A "gradient" of zero means that the step skipped its layer."""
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
