"""A choice of backends as a value."""

from typing import Any, NamedTuple

from te_cgemm._src import backends
from te_cgemm._src.backends.base import Backend, Tuning


class Pick(NamedTuple):
    name: str
    tuning: Tuning = ()

    @property
    def backend(self) -> type[Backend]:
        return backends.named(self.name)


Choice = tuple[tuple[Pick, ...], ...]  # For each product, the forward pick and the backward one.


def everywhere(name: str, products: int, tuning: Tuning = ()) -> Choice:
    return ((Pick(name, tuning),) * 2,) * products


def backends_in(choice: Choice) -> list[type[Backend]]:
    return list(dict.fromkeys(pick.backend for pair in choice for pick in pair))


def needs_order(choice: Choice) -> bool:
    """An MLP's activation treats tokens alike, so between two rings it can stay in chunks."""
    return len(choice) == 1 or any(each.needs_order for each in backends_in(choice))


def label(choice: Choice) -> str:
    """One name if that says all. Otherwise forward/backward, and a comma between products that differ."""
    return ", ".join(dict.fromkeys("/".join(dict.fromkeys(pick.name for pick in pair)) for pair in choice))


def to_json(choice: Choice) -> dict[str, Any]:
    """The fields of a saved winner."""
    names = {"backends": [[pick.name for pick in pair] for pair in choice]}
    tunings = [[dict(pick.tuning) for pick in pair] for pair in choice]
    return names | ({"tunings": tunings} if any(map(any, tunings)) else {})
