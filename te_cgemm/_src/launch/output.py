"""Passing a rank's output on, line by line, with its label."""

import contextlib
import os
import re
import selectors
import threading
from typing import IO

from te_cgemm._src.config.files import printable

# Each device's thread prints this banner piece by piece, so the pieces of several can mix on any of their lines.
_GLOO_START = b"[Gloo] Rank "
_GLOO_PIECES = re.compile(
    rb"(?:\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : |\d)*\n"
)
_BLOCK = 1 << 20  # All that a pipe can hold.
_LONGEST_LINE = 1 << 22  # A command's JSON report is one line, and must not be cut.
_ENDS = (b"\n", b"\r")  # A carriage return too, so that progress bars move.
_writing = threading.Lock()


def say(message: str) -> None:
    _write(2, printable(f"te-cgemm: {message}\n", keep="\n\t").encode())


def forward(source: IO[bytes], label: bytes, target: int | None, log: IO[bytes] | None, over: threading.Event) -> None:
    """Copy until `source` ends, or has been emptied once the job is `over`. A daemon may hold it open for ever."""
    pending = b""
    banners_open = 0
    is_last = False
    while not is_last:
        is_last = over.is_set()
        ready = _wait(source.fileno(), selectors.EVENT_READ, 0.2)
        block = os.read(source.fileno(), _BLOCK) if ready else b""
        if ready and not block:
            is_last = True
        log = add_to_log(log, block)
        lines = (pending + block).splitlines(keepends=True)
        is_prompt = not ready and os.isatty(0) and _GLOO_START not in pending  # A debugger's prompt has no line end.
        is_unfinished = lines and not lines[-1].endswith(_ENDS) and len(lines[-1]) < _LONGEST_LINE
        pending = lines.pop() if is_unfinished and not (is_last or is_prompt) else b""
        shown = []
        for line in lines:
            banners_begun = banners_open + line.count(_GLOO_START)
            if banners_begun and _GLOO_PIECES.fullmatch(line):
                banners_open = banners_begun - 1
            elif line.endswith(_ENDS):
                shown.append(label + line)
            else:
                shown.append(label + line + b"\n")
        if target is not None and shown:
            with _writing:
                _write(target, b"".join(shown))
    source.close()


def add_to_log(log: IO[bytes] | None, text: bytes) -> IO[bytes] | None:
    """Append `text` to the log. Return the log, or None once it cannot be written to."""
    try:
        while log and text:
            written = log.write(text)
            text = text[written:]
    except OSError as error:
        say(f"WARNING: {log and log.name} ends here: {error.strerror}. The job goes on.")
        return None
    return log


def _write(fd: int, text: bytes) -> None:
    with contextlib.suppress(OSError):  # A closed pipe, as after `| head`, or a full disk must not end the job.
        while text:
            try:
                written = os.write(fd, text)
                text = text[written:]
            except BlockingIOError:
                _wait(fd, selectors.EVENT_WRITE, None)


def _wait(fd: int, event: int, seconds: float | None) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(fd, event)
        return bool(selector.select(seconds))
