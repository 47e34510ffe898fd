"""Reading an iterator ahead, on a thread."""

import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any

_END = object()


def read_ahead(items: Iterable[Any], depth: int) -> Generator[Any, None, None]:
    """The same items and the same exception, if any, in the same order."""
    if depth == 0:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(depth - 1), threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item, None))
                room.acquire()
                if closed.is_set():
                    return
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))

    threading.Thread(target=produce, name="te_cgemm-prefetch", daemon=True).start()
    try:
        while (entry := ready.get())[0] is not _END:
            room.release()
            yield entry[0]
        if entry[1] is not None:
            raise entry[1]
    finally:
        closed.set()
        room.release()
