"""Reading what users give, be it a file or a pipe, and showing their text as text."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_piped: dict[Path, bytes] = {}


def read_bytes(path: Path, most: int) -> bytes | None:
    """None if there are more than `most`. A pipe gives its bytes only once, so they are kept."""
    if path in _piped:
        return _piped[path]
    with path.open("rb") as stream:
        if os.fstat(stream.fileno()).st_size > most or len(data := stream.read(most + 1)) > most:
            return None
    if is_stream(path):
        _piped[path] = data
    return data


def is_stream(path: Path) -> bool:
    """Whether another process, or a second read, may find something else there."""
    return path.is_fifo() or path.is_char_device() or path.parent in (Path("/dev"), Path("/dev/fd"))


def printable(text: str, keep: str = "") -> str:
    """With an escape in place of each character that a terminal would act on, or that XML forbids."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Among processes that change `path`. The lock is a file beside it, because `path` itself gets replaced."""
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
