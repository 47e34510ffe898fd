"""A pickle names each class by its module. These are the modules that earlier releases wrote into users' files."""

import importlib
import sys
import types
from typing import Any

_MOVED = {
    "collectives": "partition.collectives",
    "flax.modules": "modules.linen",
    "nnx.modules": "modules.nnx",
    "ops": "ops",
    "ops.hook": "ops.hook",
    "quantization": "fp8",
    "quantization.quantizer": "fp8.quantizer",
    "quantization.sets": "fp8.sets",
}


class _OldPath(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name[:1].isupper():  # Tools that look through all modules must not make this one import JAX.
            raise AttributeError(name)
        return getattr(importlib.import_module(f"te_cgemm._src.{_MOVED[self.__name__.partition('.')[2]]}"), name)


def serve_old_paths() -> None:
    sys.modules.update({f"te_cgemm.{path}": _OldPath(f"te_cgemm.{path}") for path in _MOVED})
