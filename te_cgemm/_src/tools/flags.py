"""Flags are declared once, as the fields of a dataclass. They keep the spellings of Transformer Engine's tests."""

import dataclasses
import enum
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from te_cgemm._src.core.choice import AUTO
from te_cgemm._src.core.registry import backend_names, layer_names
from te_cgemm._src.hardware.specs import TARGETS

if TYPE_CHECKING:
    Backend = str
    Dtype = str
    Layer = str
    Target = str
else:

    def _choices(names: Iterable[str]) -> type:  # Typer cannot repeat a flag whose type is a Literal.
        return enum.StrEnum("Choice", {name: name for name in names})

    Backend = _choices((AUTO, *backend_names()))
    Dtype = _choices(("bfloat16", "float16", "float32"))
    Layer = _choices(layer_names())
    Target = _choices(TARGETS)


def flag(text: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def size(text: str) -> Any:
    return flag(text, panel="Sizes", min=1)


def spelled(flags: Any) -> dict[str, Any]:
    """Return the values in a dataclass of flags, by their names on the command line."""
    given = dataclasses.asdict(flags)
    values = {name: str(value) if isinstance(value, Path) else value for name, value in given.items()}
    return {f"--{name.replace('_', '-')}": value for name, value in values.items()}


Json = Annotated[bool, flag("Print one JSON document instead of a table.", "--json")]
Timeout = Annotated[float, flag("Seconds for the ranks to join, and for each case.", panel="Job", min=0.001)]
