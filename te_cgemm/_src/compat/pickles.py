"""A pickle names each class by its module. New ones name public modules, and those of earlier releases still open."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

# The modules that earlier releases wrote into users' files and that are gone, each with its classes' public home.
_MOVED = {
    "collectives": "te_cgemm",
    "flax.modules": "te_cgemm.flax",
    "nnx.modules": "te_cgemm.nnx",
    "ops": "te_cgemm",
    "ops.hook": "te_cgemm",
    "quantization": "te_cgemm.jax.quantize",
    "quantization.quantizer": "te_cgemm.jax.quantize",
    "quantization.sets": "te_cgemm.jax.quantize",
    "_src.config.hardware": "te_cgemm",
    "_src.modules.linen_mixture": "te_cgemm.flax",
    "_src.ops.einsum": "te_cgemm",
    "_src.ops.hook": "te_cgemm",
    "_src.partition": "te_cgemm",
    "_src.partition.collectives": "te_cgemm",
}


def public_in(module: str) -> Callable[[_Class], _Class]:
    """Return a decorator for a class that users may pickle, and that this public module exports."""

    def decorate(cls: _Class) -> _Class:
        cls.__module__ = module
        return cls

    return decorate


class _OldPath(types.ModuleType):
    """A stand-in for a module of `_MOVED`, which finds its classes in their public home."""

    def __getattr__(self, name: str) -> Any:
        if not name[:1].isupper():  # Tools that look through all modules must not make this one import JAX.
            raise AttributeError(name)
        home = _MOVED[self.__name__.partition(".")[2]]
        return getattr(importlib.import_module(home), name)


def serve_old_paths() -> None:
    sys.modules.update({f"te_cgemm.{path}": _OldPath(f"te_cgemm.{path}") for path in _MOVED})
