"""A choice of backends, as a value that can be hashed, shown and saved. This imports no JAX."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

AUTO = "auto"
OFF = "off"  # No backend at all: the call is plain JAX operations.
PLAIN = "xla"  # Whole collectives that hide nothing. It is what the other backends must beat.
PIPELINE = "pipeline"  # It runs on any device, and is what `auto` takes on a CPU.
PASSES: tuple[str, ...] = ("forward", "backward")
FORWARD, BACKWARD = range(2)
LEFT_TO_XLA = "left to XLA"  # The reason begins with this for a call that gets no backend at all.

Tuning = tuple[tuple[str, int], ...]  # A backend's settings, sorted by name. If it is empty, the op picks them.
Slot = tuple[int, int]  # The index of a product, and that of a pass.


class BackendConfig(NamedTuple):
    """A backend with its settings."""

    name: str
    tuning: Tuning = ()


Choice = tuple[tuple[BackendConfig, ...], ...]  # For each product, the forward config and the backward one.


class Knob(NamedTuple):
    """The settings that are worth trying in some slots, which must all have the same."""

    slots: tuple[Slot, ...]
    tunings: Sequence[Tuning]  # The usual one comes first.


def everywhere(name: str, products: int, tuning: Tuning = ()) -> Choice:
    """Return the choice that runs both passes of every product on one backend."""
    config = BackendConfig(name, tuning)
    return ((config, config),) * products


def names_in(choice: Choice) -> list[str]:
    return list(dict.fromkeys(config.name for pair in choice for config in pair))


def turns_off(choice: Choice | None) -> bool:
    return choice is not None and names_in(choice) == [OFF]


def with_tuning(choice: Choice, slots: Sequence[Slot], tuning: Tuning) -> Choice:
    pairs = [list(pair) for pair in choice]
    for product, direction in slots:
        pairs[product][direction] = pairs[product][direction]._replace(tuning=tuning)
    return tuple(map(tuple, pairs))


def label(choice: Choice) -> str:
    """Return one name if that says all. Otherwise it is forward/backward, with a comma between products that differ."""
    return ", ".join(dict.fromkeys("/".join(names_in((pair,))) for pair in choice))


def choice_to_json(choice: Choice) -> dict[str, Any]:
    """Return the fields that a report or a saved winner has for a choice."""
    fields: dict[str, Any] = {"backends": [[config.name for config in pair] for pair in choice]}
    if any(config.tuning for pair in choice for config in pair):
        fields["tunings"] = [[dict(config.tuning) for config in pair] for pair in choice]
    return fields


def choice_from_json(fields: Mapping[str, Any]) -> Choice:
    tunings = fields.get("tunings", [[{}, {}]] * len(fields["backends"]))
    return tuple(
        tuple(BackendConfig(name, tuple(sorted(tuning.items()))) for name, tuning in zip(names, pair, strict=True))
        for names, pair in zip(fields["backends"], tunings, strict=True)
    )
