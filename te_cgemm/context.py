"""Settings that a `with` block holds. Each takes part in jit's cache key, so that a change retraces."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import jax

from te_cgemm.recipe import DelayedScaling, Recipe, as_recipe

Resource = str | tuple[str, ...] | None


@dataclass(frozen=True)
class MeshResource:
    """Which mesh axis, or tuple of axes, serves each kind of parallelism."""

    dp_resource: Resource = None
    tp_resource: Resource = None
    tpsp_resource: Resource = None
    fsdp_resource: Resource = None
    pp_resource: Resource = None
    cp_resource: Resource = None
    ep_resource: Resource = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, list | tuple) and all(isinstance(axis, str) for axis in value):
                object.__setattr__(self, field.name, tuple(value))
            elif not isinstance(value, str | None):
                raise TypeError(f"MeshResource({field.name}={value!r}): pass a mesh axis name or a tuple of names.")


_mesh_resource = jax.make_user_context(None)
_recipe = jax.make_user_context(None)
_link_is_shared = jax.make_user_context(False)


@contextmanager
def global_shard_guard(resource: MeshResource | None) -> Iterator[None]:
    """Name the mesh axes for the layers called inside. None keeps the enclosing names."""
    if not isinstance(resource, MeshResource | None):
        raise TypeError(f"mesh_resource={resource!r}: pass a te_cgemm.MeshResource.")
    with _mesh_resource(resource or _mesh_resource.value):
        yield


@contextmanager
def autocast(enabled: bool = False, recipe: Any = None, mesh_resource: MeshResource | None = None) -> Iterator[None]:
    """Name the mesh axes, and if `enabled` choose the FP8 recipe of the layers and quantizer sets made inside."""
    chosen = as_recipe(DelayedScaling() if recipe is None else recipe) if enabled else None
    with _recipe(chosen), global_shard_guard(mesh_resource):
        yield


@contextmanager
def fp8_autocast(
    enabled: bool = False, fp8_recipe: Any = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Transformer Engine's older name for `autocast`."""
    with autocast(enabled, fp8_recipe, mesh_resource):
        yield


@contextmanager
def sharing_the_link() -> Iterator[None]:
    """Tell the layers called inside that they are part of a scanned layer whose FSDP transfers run beside them."""
    with _link_is_shared(True):
        yield


def link_is_shared() -> bool:
    return bool(_link_is_shared.value)


def named_mesh_resource() -> MeshResource | None:
    return _mesh_resource.value


def current_recipe() -> Recipe | None:
    return _recipe.value


def reduces_in_float32() -> bool:
    return os.environ.get("NVTE_JAX_ALL_REDUCE_IN_FP32") == "1"
