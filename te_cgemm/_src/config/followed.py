"""Settings that Transformer Engine's own blocks make too, since a model may hold layers of both libraries."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax


class Followed:
    """Like a user context of JAX, except that the innermost block of either library sets the value."""

    def __init__(self, module: str, name: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
        self._module, self._name, self._convert = f"transformer_engine.jax.{module}", name, convert
        self._own = jax.make_user_context((None, id(None)))  # With the identity of TE's value when it was set.

    def __call__(self, value: Any) -> AbstractContextManager[None]:
        return self._own((value, id(self.theirs())))

    @property
    def value(self) -> Any:
        (own, theirs_then), theirs = self._own.value, self.theirs()
        return own if id(theirs) == theirs_then else self._convert(theirs)

    def theirs(self) -> Any:
        return getattr(sys.modules.get(self._module), self._name, None)
