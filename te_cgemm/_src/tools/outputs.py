"""The files that a command writes beside its report."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_cgemm._src.config.errors import UsageError


def require_writable(**files: Path | None) -> None:
    """Refuse a file that cannot be written. Call this before the work, so that its result is not lost."""
    for flag, path in files.items():
        if path is None or (os.path.exists(path) and not os.path.isdir(path) and os.access(path, os.W_OK)):
            continue
        folder = os.path.dirname(os.path.realpath(path))
        if os.path.exists(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise UsageError(f"--{flag} {path}: give a file in a folder that exists and that you can write to.")


@contextlib.contextmanager
def writing(path: Path, report: dict[str, Any]) -> Iterator[None]:
    """Note a failure to write `path` in the report, and go on, so that the report is still shown."""
    try:
        yield
    except (OSError, RuntimeError, UsageError) as error:  # XLA's profiler raises the second.
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        report.setdefault("unwritten", []).append(f"Cannot write {path}: {cause}. Make room, or give another path.")
