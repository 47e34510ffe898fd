"""A choice of backends as a value."""

from collections.abc import Sequence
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
    """An MLP's activation treats tokens alike, so it can stay in parts if all of its backends take the same ones."""
    parts = {backend.cuts_wide_into for backend in backends_in(choice)}
    return len(choice) == 1 or len(parts) > 1 or "" in parts


def tuning_groups(choice: Choice) -> list[tuple[tuple[int, ...], int]]:
    """The products that share their settings, and in which pass. Parts flow through an MLP only if both cut alike."""
    products = tuple(range(len(choice)))
    alone = [(product,) for product in products]
    forward = alone if needs_order(choice) else [products]
    return [*((group, 0) for group in forward), *((group, 1) for group in alone)]


def with_tuning(choice: Choice, products: Sequence[int], direction: int, tuning: Tuning) -> Choice:
    pairs = [list(pair) for pair in choice]
    for product in products:
        pairs[product][direction] = pairs[product][direction]._replace(tuning=tuning)
    return tuple(map(tuple, pairs))


def label(choice: Choice) -> str:
    """One name if that says all. Otherwise forward/backward, and a comma between products that differ."""
    return ", ".join(dict.fromkeys("/".join(dict.fromkeys(pick.name for pick in pair)) for pair in choice))


def to_json(choice: Choice) -> dict[str, Any]:
    """The fields of a saved winner."""
    names = {"backends": [[pick.name for pick in pair] for pair in choice]}
    tunings = [[dict(pick.tuning) for pick in pair] for pair in choice]
    return names | ({"tunings": tunings} if any(map(any, tunings)) else {})
