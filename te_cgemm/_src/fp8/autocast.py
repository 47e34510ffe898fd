"""The block that turns FP8 on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from te_cgemm._src.config import contexts
from te_cgemm._src.config.contexts import MeshResource
from te_cgemm._src.fp8.recipes import LEFT_OUT, Recipe, as_recipe


@contextmanager
def autocast(enabled: bool = False, recipe: Any = None, mesh_resource: MeshResource | None = None) -> Iterator[None]:
    """Choose the FP8 recipe and the mesh axes of the layers that are called inside.

    Args:
        enabled: Whether Flax layers, and quantizer sets that are made inside, use FP8.
        recipe: One from :mod:`te_cgemm.recipe`, or Transformer Engine's of the same name. None is current scaling,
            and layers then also keep the variables of TE's default, delayed scaling, without using them.
        mesh_resource: As for :func:`global_shard_guard`.

    Raises:
        NotImplementedError: The recipe, or one of its options, is not supported.
    """
    chosen: Recipe | str | None = None
    if enabled:
        chosen = LEFT_OUT if recipe is None else as_recipe(recipe)
    with contexts.recipe(chosen), contexts.global_shard_guard(mesh_resource):
        yield


@contextmanager
def fp8_autocast(
    enabled: bool = False, fp8_recipe: Any = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Transformer Engine's older name for :func:`autocast`.

    Args:
        enabled, fp8_recipe, mesh_resource: The three arguments of :func:`autocast`.
    """
    with autocast(enabled, fp8_recipe, mesh_resource):
        yield
