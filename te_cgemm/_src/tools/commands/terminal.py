"""Standard output holds the result and nothing else. Everything else goes to standard error."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from rich.console import Console

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.launch.output import say as say

_json_requested = False
_result_fd = 1


def request_json(requested: bool) -> None:
    global _json_requested
    _json_requested = requested


def json_fd() -> int | None:
    return _result_fd if _json_requested else None


def reserve_stdout() -> None:
    """Keep what native libraries print, such as gloo's and NCCL's banners, out of the result."""
    global _result_fd
    sys.stdout.flush()
    _result_fd = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = open(_result_fd, "w", buffering=1, encoding=sys.stdout.encoding, errors="replace")  # noqa: SIM115


def show_progress(done: int, total: int) -> None:
    """Draw a bar of plain text, which survives the pipe from a rank to its launcher."""
    if sys.stderr.isatty() or Variable.INTERACTIVE.is_on():
        bar = f"[{'#' * (30 * done // total):30}] {done}/{total}"
        print(bar, end="\r" if done < total else "\n", file=sys.stderr, flush=True)


def show(report: Any, table: Callable[[Any, Console], None]) -> None:
    if _json_requested:
        return print_json(report)
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, 160)
    return table(report, console)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False), flush=True)


def fail(message: str, status: int) -> int:
    say(message)
    if _json_requested:
        print_json({"ok": False, "error": message})
    return status
