"""The rank's side of its watchdog."""

import contextlib
import faulthandler
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from typing import Any, NoReturn

from te_cgemm._src.compat import runtime
from te_cgemm._src.config.errors import BROKEN
from te_cgemm._src.launch.ending import Ending, RankFailure
from te_cgemm._src.launch.output import say
from te_cgemm._src.launch.ranks import SIGNALS, helper_command
from te_cgemm._src.launch.wire import STACK_SIGNAL, Message, encode

_QUIET_WAIT_S = 60
_PEER_WAIT_S = 2  # Ranks that end alike do so within this of each other.


class Guard:
    """The rank's link to its watchdog. Once it exists, a failure of either the rank or the job ends the other."""

    def __init__(self, rank: int, setup: Message, fds: dict[str, int | None]) -> None:
        self._rank = rank
        self._pid = os.getpid()
        self._status = BROKEN
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._started = False
        self._released = threading.Event()
        self._socket, watchdog_socket = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115  (open for the life of the process)
        faulthandler.register(STACK_SIGNAL, self._stacks)
        fds = fds | {"stack_fd": self._stacks.fileno()}
        # Schedulers signal a rank's group, or all its descendants. The watchdog inherits the mask, and outlasts that.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        self._watchdog = subprocess.Popen(
            helper_command("te_cgemm._src.launch.watchdog", watchdog_socket.fileno()),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[watchdog_socket.fileno(), *(fd for fd in fds.values() if fd is not None)],
            start_new_session=True,
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        watchdog_socket.close()
        self._send("setup", pid=self._pid, **setup, **fds)
        self._ending = Ending(self._report_failure)
        threading.Thread(target=self._listen, name="te_cgemm-guard", daemon=True).start()
        runtime.before_shutdown(self.leave)

    def wait_for_start(self) -> Message:
        return self._inbox.get()

    def set_deadline(self, seconds: float | None, text: str = "", kind: str = "timeout") -> None:
        """End the job with `text` and every rank's stack, unless this is called again within `seconds`."""
        self._send("deadline", seconds=seconds, text=text, kind=kind)

    def fail(self, text: str, status: int = BROKEN) -> NoReturn:
        """End the job. `text` continues the words "Rank N"."""
        self._send("fault", kind="raised", text=text, status=status)
        self._send("leaving", orderly=False)
        self._released.wait()
        _exit(status)

    def leave(self) -> None:
        """Wait for the other ranks. This returns if all leave by themselves, and so will pass JAX's barrier."""
        if self._released.is_set() or os.getpid() != self._pid:
            return
        self._report_failure()
        _flush()
        self._send("leaving", orderly=True)
        # Only the launcher can learn an unknown status. Rank 0 must stay all the same, for it runs JAX's coordinator.
        if self._ending.is_unknown and self._rank > 0 and not self._released.wait(_PEER_WAIT_S):
            self._send("departing")
            runtime.shut_down_in_background()
        elif not self._released.wait(_QUIET_WAIT_S):
            say(f"Rank {self._rank} is done, and waits for ranks that are not.")
        self._released.wait()
        self._watchdog.wait()

    def _report_failure(self) -> None:
        if os.getpid() != self._pid:
            return
        if failure := self._ending.failure():
            self._send("fault", kind="raised", text=failure.text, status=failure.status)

    def _send(self, kind: str, /, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # `_listen` deals with a dead watchdog.
            self._socket.sendall(encode(kind, **fields), socket.MSG_NOSIGNAL)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            for message in map(json.loads, self._socket.makefile("rb")):
                if message["type"] == "start":
                    self._started = True
                    self._inbox.put(message)
                elif message["type"] == "verdict":
                    self._status = message["status"] if message["rank"] in (None, self._rank) else BROKEN
                    is_busy = self._started and self._start_cleanup(message)
                    self._send("busy" if is_busy else "leaving", orderly=False)
                elif message["orderly"]:
                    return self._released.set()
                else:
                    _exit(self._status)  # The main thread may be inside a collective that will never end.
        say(f"Rank {self._rank} lost its watchdog process.")
        _exit(BROKEN)

    def _start_cleanup(self, verdict: Message) -> bool:
        """Return whether the script is on its way out already, or has a handler for SIGTERM, which this then calls."""
        main = threading.main_thread().ident or 0
        handler = signal.getsignal(signal.SIGTERM)
        if self._ending.is_over or sys._current_exceptions().get(main) not in (None, (None, None, None)):
            return True
        running = {frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[main])}
        # When a rank is gone, the launcher sends SIGTERM. A second one would interrupt the handler with itself.
        if callable(handler) and not verdict["gone"] and getattr(handler, "__code__", None) not in running:
            signal.pthread_kill(main, signal.SIGTERM)
        return callable(handler)


def exit_on_failure(rank: int, grace: float) -> None:
    """Keep a failed rank of a job without watchdogs from staying at JAX's barrier, so its launcher sees the failure."""
    ending = Ending()
    failures: queue.SimpleQueue[RankFailure | None] = queue.SimpleQueue()

    def wait_briefly() -> None:
        if failure := failures.get():
            time.sleep(grace if failure.status > 128 else _PEER_WAIT_S)  # After a signal, the others may be saving.
            if runtime.coordination_client():
                say(f"Rank {rank} {failure.text}")
                _exit(failure.status)

    threading.Thread(target=wait_briefly, daemon=True).start()  # No thread can be started at exit.
    runtime.before_shutdown(lambda: failures.put(ending.failure()))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _exit(status: int) -> NoReturn:
    _flush()
    os._exit(status)
