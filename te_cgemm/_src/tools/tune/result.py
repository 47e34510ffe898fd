"""What `tune` returns."""

import contextlib
import copy
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rich.console import Console

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core import winners
from te_cgemm._src.core.choice import AUTO, Choice
from te_cgemm._src.core.dispatch import use_backend, use_winners
from te_cgemm._src.tools.tune import table


class TuneResult:
    """The fastest way that :func:`tune` has found to run a step. Times are in seconds.

    `str` gives the verdict and the tables. In a `with` block on the result, the layers follow its choices.
    """

    def __init__(self, choices: Mapping[str, Choice], report: Mapping[str, Any]) -> None:
        self._choices = choices
        self._report = report
        self._blocks: list[contextlib.ExitStack] = []

    @property
    def speedup(self) -> float | None:
        """The baseline's measured time divided by the answer's, or None if one of them has not run."""
        return self._report["speedup"]

    @property
    def spread(self) -> float | None:
        """The interquartile range of `speedup` over the rounds."""
        return self._report["spread"]

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The options that the answer needs in `jax.jit(step, compiler_options=...)`, beyond the step's own."""
        return dict(self._report["compiler_options"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Add the choices to the saved winners at `path`, which `TE_CGEMM_WINNERS` can then name.

        The file's entries for other layers are kept. Every rank that calls this writes the same entries, so that
        hosts need no common file system.

        Raises:
            UsageError: The file holds something else, or its folder does not exist. The result can still be saved.
        """
        path = Path(path)
        if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
            raise UsageError(f"Cannot save to {path}. Give a regular file in a folder that exists.")
        details = {"compiler_options": self.compiler_options} if self.compiler_options else {}
        winners.save(path, [winners.entry_for(key, choice, **details) for key, choice in self._choices.items()])

    def to_json(self) -> dict[str, Any]:
        """Return all that was measured, in a form that `json.dump` takes."""
        return copy.deepcopy(dict(self._report))

    def __enter__(self) -> Self:
        block = contextlib.ExitStack()
        block.enter_context(use_backend(AUTO))
        block.enter_context(use_winners(self._choices))
        self._blocks.append(block)
        return self

    def __exit__(self, *error: object) -> None:
        self._blocks.pop().close()

    def __str__(self) -> str:
        text = io.StringIO()
        table.show(self._report, Console(file=text, width=140, emoji=False, markup=False, highlight=False))
        return text.getvalue()

    __repr__ = __str__
