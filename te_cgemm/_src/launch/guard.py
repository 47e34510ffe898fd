"""The rank's side of its watchdog."""

import atexit
import contextlib
import dataclasses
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
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import BROKEN
from te_cgemm._src.launch import exit_status
from te_cgemm._src.launch.placement import BY_HAND, OWN_LAUNCHER, Placement
from te_cgemm._src.launch.rendezvous import Meeting
from te_cgemm._src.launch.wire import Message, encode

# Schedulers use SIGUSR1 and SIGUSR2 to warn of preemption.
_STACK_SIGNAL = signal.SIGRTMAX - 2 if hasattr(signal, "SIGRTMAX") else signal.SIGXCPU
_QUIET_WAIT_S = 60


def helper_command(module: str, *arguments: object) -> list[str]:
    """Run a module of this very copy of te_cgemm, whatever the working directory holds."""
    root = str(Path(__file__).parents[3])
    path = [entry for entry in map(os.path.abspath, sys.path) if entry != os.path.abspath(sys.path[0]) or entry == root]
    path += [root] * (root not in path)
    start = f"import runpy, sys; sys.path[:] = {path!r}; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-P", "-c", start, *map(str, arguments)]


class Guard:
    """From its creation on, any failure of this rank ends the job, and any failure of the job ends this rank."""

    def __init__(
        self,
        placement: Placement,
        meeting: Meeting,
        hello: Message,
        listener: socket.socket | None,
        coordinator_port: int | None,
        json_fd: int | None,
    ) -> None:
        self._rank, self._pid, self._left = placement.rank, os.getpid(), False
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._released = threading.Event()
        self._socket, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115  (open for the life of the process)
        faulthandler.register(_STACK_SIGNAL, self._stacks)
        job_dir = Variable.JOB_DIR.read() if placement.launcher == OWN_LAUNCHER else None
        if job_dir:
            Path(job_dir, f"joining-{placement.rank}").touch()
        fds = {"stack_fd": self._stacks.fileno(), "listener_fd": listener and listener.fileno(), "json_fd": json_fd}
        self._watchdog = subprocess.Popen(
            helper_command("te_cgemm._src.launch.watchdog", theirs.fileno()),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *(fd for fd in fds.values() if isinstance(fd, int))],
            start_new_session=True,  # A signal to the rank's whole group must leave a witness.
        )
        theirs.close()
        self._send(
            "setup",
            pid=self._pid,
            launcher_pid=None if placement.launcher == BY_HAND else os.getppid(),
            meeting=dataclasses.asdict(meeting),
            hello=hello,
            coordinator_port=coordinator_port,
            job_dir=job_dir,
            stack_signal=_STACK_SIGNAL,
            **fds,
        )
        threading.Thread(target=self._listen, name="te_cgemm-guard", daemon=True).start()
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_exception
        exit_status.on_failing_exit(self._on_failing_exit)
        atexit.register(self.leave)  # Runs before JAX's handler, which was registered earlier.

    def wait_for_start(self) -> Message:
        return self._inbox.get()

    def set_deadline(self, seconds: float | None, text: str = "", kind: str = "timeout") -> None:
        """End the job with `text` and every rank's stack, unless this is called again within `seconds`."""
        self._send("deadline", seconds=seconds, text=text, kind=kind)

    def fail(self, text: str, status: int = BROKEN) -> NoReturn:
        """End the job. `text` continues the words "Rank N"."""
        _flush()
        self._send("fault", kind="raised", text=text, status=status)
        while True:
            self._inbox.get()

    def leave(self) -> None:
        """Wait until every rank is done. After that the process is free to exit as it likes."""
        if self._active:
            _flush()
            self._send("leaving")
            if not self._released.wait(_QUIET_WAIT_S):
                print(f"te-cgemm: Rank {self._rank} is done, and waits for ranks that are not.", file=sys.stderr)
                self._released.wait()
            self._left = True
            self._watchdog.wait()

    @property
    def _active(self) -> bool:
        return not self._left and os.getpid() == self._pid

    def _on_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if self._active:
            self.fail(describe_exception(error), status=1)
        self._previous_hook(kind, error, trace)

    def _on_failing_exit(self, status: int, message: str) -> None:
        if self._active:
            self.fail(f"exited with status {status}{': ' + message if message else '.'}", status)

    def _send(self, kind: str, /, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # `_listen` deals with a dead watchdog.
            self._socket.sendall(encode(kind, **fields))

    def _listen(self) -> None:
        status = BROKEN
        with contextlib.suppress(OSError):
            for line in self._socket.makefile("rb"):
                message = json.loads(line)
                if message["type"] == "verdict":
                    status = message["status"] if message["rank"] in (None, self._rank) else BROKEN
                    break
                if message["type"] == "release":
                    return self._released.set()
                self._inbox.put(message)
            else:
                print(f"te-cgemm: Rank {self._rank} lost its watchdog process.", file=sys.stderr)
        _flush()
        os._exit(status)  # The main thread may be inside a collective that will never end.


def describe_exception(error: BaseException) -> str:
    summary = str(error).strip().partition("\n")[0]
    return f"raised {type(error).__name__}: {summary}\n{''.join(traceback.format_exception(error)).rstrip()[-100_000:]}"


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
