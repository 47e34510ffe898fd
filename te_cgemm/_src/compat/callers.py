"""What surrounds a layer's call in the user's code: the modules that are running, and their names."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

# Linen keeps the modules that are running in private state.
_LINEN = "flax.linen.module"


def surroundings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a block that brings back the name stack, the precision, Flax's axis rules and Linen's running modules."""
    from flax.core import spmd  # Flax is slow to import.

    names = source_info_util.current_name_stack()
    precision = jax.config.jax_default_matmul_precision
    rules = spmd.get_logical_axis_rules()
    modules = list(_running_modules())

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        running = _running_modules()
        previous = list(running)
        running[:] = modules
        try:
            with (
                source_info_util.set_name_stack(names),
                jax.default_matmul_precision(precision),
                spmd.logical_axis_rules(rules),
            ):
                yield
        finally:
            running[:] = previous

    return restored


def running_linen_module() -> Any:
    return _running_modules()[-1]


def module_path() -> str:
    """Return the attributes that lead to the innermost running module of NNX or Equinox.

    Unlike Linen, those libraries name no scopes.
    """
    selves = (frame.f_locals.get("self") for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))))
    modules = [instance for instance in selves if any(map(_is_nameless_module, type(instance).__mro__))]
    paths: dict[int, str] = {}
    for module in modules:
        for place, child in _children(module):
            paths.setdefault(id(child), f"{paths.get(id(module), '')}/{place}".lstrip("/"))
    return next((paths[id(module)] for module in reversed(modules) if id(module) in paths), "")


def _is_nameless_module(kind: type) -> bool:
    return kind.__name__ == "Module" and kind.__module__.startswith(("flax.nnx", "equinox"))


def _children(module: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        yield name, value
        if isinstance(value, Sequence | Mapping) and not isinstance(value, str):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}_{key}", child) for key, child in items)


def _running_modules() -> list:
    return sys.modules[_LINEN]._context.module_stack if _LINEN in sys.modules else [None]
