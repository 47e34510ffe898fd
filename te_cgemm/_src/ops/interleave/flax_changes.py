"""Bringing out what a function changes in Flax's modules, when it is traced apart from its caller."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from te_cgemm._src.compat.callers import running_linen_module
from te_cgemm._src.compat.flax_state import flattened
from te_cgemm._src.ops.interleave.arguments import is_nnx_object, leaves_of, with_replaced

_REMEDY = "Pass the module to the interleaved function as an argument, or interleave the module or one of its methods."


def is_initializing() -> bool:
    module = running_linen_module()
    return module is not None and module.scope is not None and module.is_initializing()


class ChangedVariables:
    """Call `run` inside the trace. It returns the changes as arrays, to be passed to `store` outside."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        module = running_linen_module()
        self._scope: Any = module.scope.root if module is not None and module.scope is not None else None
        self._nnx: Any = sys.modules.get("flax.nnx")
        is_method = inspect.ismethod(function)
        self._parts = [function.__func__, function.__self__, *args] if is_method else [function, *args]
        self._kwargs = kwargs
        self._objects = list(filter(is_nnx_object, leaves_of((self._parts, kwargs))))

    def run(self, new_by_id: Mapping[int, Any]) -> tuple[Any, Any]:
        """Call the function with some leaves of its arguments replaced, and return its result and the changes."""
        # NNX lets only the trace that made a module change it, so the function gets copies.
        copies = self._nnx.clone(self._objects) if self._objects else []
        new_by_id = {**new_by_id, **dict(zip(map(id, self._objects), copies, strict=True))}
        function, *args = (with_replaced(part, new_by_id) for part in self._parts)
        kwargs = {name: with_replaced(value, new_by_id) for name, value in self._kwargs.items()}
        of_linen = self._linen_variables()
        of_nnx = {path: jax.tree.leaves(variable) for path, variable in self._nnx_variables(copies).items()}
        structure = copies and self._nnx.graphdef(copies)
        try:
            result = function(*args, **kwargs)
        except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
            raise TypeError(f"The interleaved function changes an NNX module that it closes over. {_REMEDY}") from error
        variables = self._nnx_variables(copies)
        if copies and variables.keys() <= of_nnx.keys() and self._nnx.graphdef(copies) != structure:
            raise TypeError(
                "The interleaved function changes a plain attribute of an NNX module, or removes a variable. Do that "
                "outside it, or keep the value in an nnx.Variable."
            )
        return result, (
            {path: value for path, value in self._linen_variables().items() if of_linen.get(path) is not value},
            {path: variable for path, variable in variables.items() if not _holds(variable, of_nnx.get(path))},
        )

    def store(self, changes: Any) -> None:
        of_linen, of_nnx = changes
        for (collection, name, *inner), value in of_linen.items():
            for key in reversed(inner):
                value = {key: value}
            self._scope.put_variable(collection, name, value)
        if of_nnx:
            self._nnx.update(self._objects, self._nnx.from_flat_state(of_nnx))

    def _linen_variables(self) -> Mapping[tuple[str, ...], Any]:
        return dict(flattened(self._scope.variables())) if self._scope else {}

    def _nnx_variables(self, objects: Sequence[Any]) -> Mapping[tuple[Any, ...], Any]:
        return dict(self._nnx.to_flat_state(self._nnx.state(objects))) if objects else {}


def _holds(variable: Any, arrays: Sequence[Any] | None) -> bool:
    return arrays is not None and list(map(id, jax.tree.leaves(variable))) == list(map(id, arrays))
