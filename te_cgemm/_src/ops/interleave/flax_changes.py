"""Bringing out what a function changes in Flax's modules, when it is traced apart from its caller."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax

from te_cgemm._src.compat.callers import running_linen_module
from te_cgemm._src.compat.flax_state import flattened

_REMEDY = "Pass the module to the interleaved function as an argument, or interleave the module or one of its methods."


def is_initializing() -> bool:
    module = running_linen_module()
    return module is not None and module.scope is not None and module.is_initializing()


class ChangedVariables:
    """Call `run` inside the trace. It returns the changes as arrays, to be passed to `store` outside."""

    def __init__(self) -> None:
        module = running_linen_module()
        self._scope = module.scope.root if module is not None and module.scope is not None else None
        self._nnx = sys.modules.get("flax.nnx")
        self._nodes: list[Any] = []

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        before = self._linen_variables()
        result, of_nnx = self._on_copies(function, args, kwargs) if self._nnx else (function(*args, **kwargs), {})
        after = self._linen_variables()
        return result, ({path: value for path, value in after.items() if before.get(path) is not value}, of_nnx)

    def store(self, changes: Any) -> None:
        of_linen, of_nnx = changes
        for (collection, name, *inner), value in of_linen.items():
            for key in reversed(inner):
                value = {key: value}
            self._scope.put_variable(collection, name, value)
        if of_nnx:
            self._nnx.update(self._nodes, self._nnx.from_flat_state(of_nnx))

    def _linen_variables(self) -> Mapping[tuple[str, ...], Any]:
        return dict(flattened(self._scope.variables())) if self._scope else {}

    def _on_copies(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """NNX lets only the trace that made a module change it, so the function gets copies."""
        nnx: Any = self._nnx

        def is_node(value: Any) -> bool:
            return isinstance(value, nnx.Pytree | nnx.Variable)

        if inspect.ismethod(function):
            function, args = function.__func__, (function.__self__, *args)
        leaves, tree = jax.tree.flatten((function, args, kwargs), is_node)
        self._nodes = list(filter(is_node, leaves))
        copies = nnx.clone(self._nodes)
        structure = nnx.graphdef(copies)
        before = {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(nnx.state(copies))}
        remaining = iter(copies)
        function, args, kwargs = tree.unflatten([next(remaining) if is_node(leaf) else leaf for leaf in leaves])
        try:
            result = function(*args, **kwargs)
        except sys.modules["flax.errors"].TraceContextError as error:
            raise TypeError(f"The interleaved function changes an NNX module that it closes over. {_REMEDY}") from error
        after = dict(nnx.to_flat_state(nnx.state(copies)))
        if after.keys() <= before.keys() and nnx.graphdef(copies) != structure:
            raise TypeError(
                "The interleaved function changes a plain attribute of an NNX module, or removes a variable. Do that "
                "outside it, or keep the value in an nnx.Variable."
            )
        return result, {
            path: variable
            for path, variable in after.items()
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, [None])))
        }
