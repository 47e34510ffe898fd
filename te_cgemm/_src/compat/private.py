"""JAX's private names are looked up when they are used, so that one that goes away breaks only what needs it."""

import pkgutil
from typing import Any

CONCRETE_MESH, LEGACY_MESH = "mesh:get_concrete_mesh", "mesh:thread_resources"
LOWERED_FOR_DEVICES = "dispatch:prim_requires_devices_during_lowering"


def private(name: str) -> Any:
    """`name` is "module:attribute", under `jax._src`."""
    return pkgutil.resolve_name(f"jax._src.{name}")


def exists(name: str) -> bool:
    try:
        private(name)
    except (ImportError, AttributeError):
        return False
    return True
