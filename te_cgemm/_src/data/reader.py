"""Reading a loader so that no batch is lost: one that has been read stays with its loader until it is taken."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

END = object()


class _Failure(NamedTuple):
    """A loader's error, queued like a batch. Otherwise a later pass would take a dead loader for one that ended."""

    error: BaseException


class _Backlog:
    """The batches that have been read from one iterator and not taken. All readers of that iterator share it."""

    def __init__(self, loader: Iterator[Any]) -> None:
        self.loader = loader
        self.batches: deque[Any] = deque()
        self.reading = threading.Lock()
        self.changed = threading.Condition()
        self._held_only_here = object()

    def can_be_resumed(self) -> bool:
        # Python's own iterators take no weak references, so only the count shows whether the user still has this one.
        return bool(self.batches) and sys.getrefcount(self.loader) > sys.getrefcount(self._held_only_here)


_backlogs: weakref.WeakValueDictionary[int, _Backlog] = weakref.WeakValueDictionary()
_kept_for_later: set[_Backlog] = set()


class Reader:
    """One pass over a loader. With a `depth` above zero, a thread keeps that many batches ready."""

    def __init__(self, batches: Iterable[Any], depth: int) -> None:
        self._depth = depth
        self._stopped = False
        failure = None
        try:
            self._loader = iter(batches)
        except Exception as error:
            self._loader = iter([])
            failure = _Failure(error)
        self._backlog = _backlogs.setdefault(id(self._loader), _Backlog(self._loader))
        if failure:
            self._add(failure)
        if depth:
            threading.Thread(target=self._read_ahead, name="te_cgemm-prefetch", daemon=True).start()

    def peek(self) -> Any:
        """Return the next batch or `END`, or raise what the loader raised at this point."""
        backlog = self._backlog
        if not (self._depth or backlog.batches or self._stopped):
            self._read_one()
        with backlog.changed:
            backlog.changed.wait_for(lambda: backlog.batches or self._stopped)
            batch = backlog.batches[0] if backlog.batches else END
        if isinstance(batch, _Failure):
            self.take()
            raise batch.error
        return batch

    def take(self) -> None:
        """Remove the batch that `peek` returned."""
        with self._backlog.changed:
            self._backlog.batches.popleft()
            self._backlog.changed.notify_all()

    def close(self) -> None:
        self._stop()
        _keep_for_later(self._backlog)

    def _add(self, batch: Any) -> None:
        with self._backlog.changed:
            self._backlog.batches.append(batch)
            self._backlog.changed.notify_all()

    def _stop(self) -> None:
        with self._backlog.changed:
            self._stopped = True
            self._backlog.changed.notify_all()

    def _read_one(self) -> None:
        with self._backlog.reading:
            try:
                batch = next(self._loader)
                # The loader may refill its buffers, and JAX reads a host array after the call that places it returns.
                self._add(jax.tree.map(lambda leaf: np.asarray(leaf).copy(), batch))
            except StopIteration:
                self._stop()
            except BaseException as error:
                self._add(_Failure(error))
                self._stop()

    def _read_ahead(self) -> None:
        backlog = self._backlog
        while True:
            with backlog.changed:
                backlog.changed.wait_for(lambda: self._stopped or len(backlog.batches) < self._depth)
            if self._stopped:
                break
            self._read_one()
        _keep_for_later(backlog)


def _keep_for_later(backlog: _Backlog) -> None:
    """Hold `backlog` for the next reader of its loader, and let go of those that can have none."""
    _kept_for_later.add(backlog)
    for kept in _kept_for_later.copy():
        if not kept.can_be_resumed():
            _kept_for_later.discard(kept)
