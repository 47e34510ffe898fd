"""Settings that Transformer Engine's own blocks make too, since a model may hold layers of both libraries."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax


class Followed:
    """A setting like a user context of JAX, except that the innermost block of either library sets its value."""

    def __init__(self, module: str, name: str, convert: Callable[[Any], Any] = lambda value: value) -> None:
        self._module = f"transformer_engine.jax.{module}"
        self._name = name
        self._convert = convert
        # It holds our value, and the identity of TE's value when ours was set.
        self._own = jax.make_user_context((None, id(None)))

    def __call__(self, value: Any) -> AbstractContextManager[None]:
        return self._own((value, id(self.theirs())))

    @property
    def value(self) -> Any:
        own, their_id_when_set = self._own.value
        theirs = self.theirs()
        return own if id(theirs) == their_id_when_set else self._convert(theirs)

    def theirs(self) -> Any:
        """Return TE's value, or None if TE has not been imported."""
        return getattr(sys.modules.get(self._module), self._name, None)
