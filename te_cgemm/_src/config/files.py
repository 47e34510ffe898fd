"""Reading what users give, be it a file or a pipe, and showing their text as text."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_piped: dict[Path, bytes] = {}


def read_bytes(path: Path, most: int) -> bytes | None:
    """Return the file's bytes, or None if it has more than `most`. A pipe gives its bytes only once, so keep them."""
    if path in _piped:
        return _piped[path]
    with path.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > most:
            return None
        data = stream.read(most + 1)
        if len(data) > most:
            return None
    if is_stream(path):
        _piped[path] = data
    return data


def is_stream(path: Path) -> bool:
    """Return whether another process, or a second read, may find something else at `path`."""
    return path.is_fifo() or path.is_char_device() or path.parent in (Path("/dev"), Path("/dev/fd"))


def printable(text: str, keep: str = "") -> str:
    """Return `text` with an escape in place of each character that a terminal would act on, or that XML forbids."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock out other processes that change `path`. The lock is a file beside it, because `path` gets replaced."""
    lock = path.with_name(f".{path.name}.lock")
    while True:
        with lock.open("a") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(held.fileno()), lock.stat())
            except FileNotFoundError:  # The last holder has removed it.
                continue
            if is_current:
                try:
                    yield
                finally:
                    lock.unlink()
                return
