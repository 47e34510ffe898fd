"""Which of Flax's mutable state a piece of the user's code changes."""

import functools
import gc
import inspect
import sys
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

from te_cgemm._src.compat.callers import running_linen_module

Entry = tuple[Hashable, str, list[Any]]  # A key, a name for messages, and the objects that make up the value.


class Watcher:
    """A record of the running Linen module's variables, keys and names, and of the NNX variables of `layers`."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._linen_module = running_linen_module()
        self._nnx_objects = list(_nnx_objects_in(layers, {})) if "flax.nnx" in sys.modules else []
        self._values = {key: value for key, _, value in self._entries()}

    def changes(self) -> dict[Hashable, str]:
        """Return the name of each entry that has changed since the last call, by its key."""
        changed = {}
        for key, name, value in self._entries():
            before = self._values.get(key, [])
            if len(before) != len(value) or not all(map(_is_same, before, value)):
                changed[key] = name
            self._values[key] = value
        return changed

    def _entries(self) -> Iterator[Entry]:
        if self._linen_module is not None and self._linen_module.scope is not None:
            root = self._linen_module.scope.root
            for kind, count in self._linen_module._state.autoname_cursor.items():
                yield ("name", kind), f"the numbering of unnamed {kind} modules", [count]
            for path, count in flattened(root.rng_counters):
                yield ("keys", path), f"the stream of keys {path[-1]!r}", [count] if count else []
            for path, value in flattened(root.variables()):
                yield ("variable", path), f"the variable {'/'.join(map(str, path))}", [value]
        for node in self._nnx_objects:
            nnx = sys.modules["flax.nnx"]
            for path, value in nnx.iter_graph(node):
                if isinstance(value, nnx.Variable):
                    yield id(value), f"the variable {'/'.join(map(str, path))}", [value, *jax.tree.leaves(value)]


def _is_same(before: Any, after: Any) -> bool:
    return before == after if isinstance(before, int) and isinstance(after, int) else before is after


def flattened(tree: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):  # A collection that is frozen cannot change.
            yield from flattened(value, (*path, key))
        else:
            yield (*path, key), value


def _nnx_objects_in(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Yield the NNX objects in `value`, also those that its functions have bound or refer to.

    `seen` keeps its objects alive, so that no id is reused.
    """
    if id(value) in seen:
        return
    seen[id(value)] = value
    nnx = sys.modules["flax.nnx"]
    inside: Sequence[Any] = ()
    if isinstance(value, nnx.Pytree | nnx.Variable):
        yield value
    elif isinstance(value, list | tuple):
        inside = value
    elif isinstance(value, dict):
        inside = list(value.values())
    elif isinstance(value, functools.partial):
        inside = value.func, value.args, value.keywords
    elif inspect.ismethod(value):
        inside = value.__self__, value.__func__
    elif inspect.isfunction(value):
        # Other globals could lead through a whole data set, or through all of a library.
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        near = [item for item in named if isinstance(item, nnx.Pytree) or _is_function_of(item, value.__globals__)]
        inside = value.__defaults__, value.__closure__, near
    elif isinstance(value, types.CellType):
        inside = gc.get_referents(value)  # An empty cell has none.
    for item in inside:
        yield from _nnx_objects_in(item, seen)


def _is_function_of(value: Any, namespace: dict[str, Any]) -> bool:
    return inspect.isfunction(value) and value.__globals__ is namespace
