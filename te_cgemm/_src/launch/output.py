"""Passing a rank's output on, line by line, with its label."""

import contextlib
import os
import re
import threading
from typing import IO

# Each device's thread prints this banner piece by piece, so the pieces of several can mix on any of their lines.
_GLOO_START = b"[Gloo] Rank "
_GLOO_PIECES = re.compile(
    rb"(?:\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is : |\d)*\n"
)
_BLOCK = 1 << 16
_LONGEST_LINE = 1 << 22  # A command's JSON report is one line, and must not be cut.
_writing = threading.Lock()


def forward(source: IO[bytes], label: bytes, target_fd: int | None, log: IO[bytes] | None) -> None:
    """Copy until `source` ends. A carriage return ends a line too, so that progress bars move."""
    pending, banners_open = b"", 0
    with source:
        while True:
            block = os.read(source.fileno(), _BLOCK)
            if log:
                log.write(block)
            lines = (pending + block).splitlines(keepends=True)
            is_open = (
                bool(block and lines) and not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE
            )
            pending = lines.pop() if is_open else b""
            shown = []
            for line in lines:
                if (begun := banners_open + line.count(_GLOO_START)) and _GLOO_PIECES.fullmatch(line):
                    banners_open = begun - 1
                else:
                    shown.append(line)
            if target_fd is not None and shown:
                _write(
                    target_fd, b"".join(label + line + b"\n" * (not line.endswith((b"\n", b"\r"))) for line in shown)
                )
            if not block:
                return


def _write(fd: int, text: bytes) -> None:
    with _writing, contextlib.suppress(OSError):  # A closed pipe, as after `| head`, must not block the ranks.
        while text:
            text = text[os.write(fd, text) :]
