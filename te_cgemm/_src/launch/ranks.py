"""Starting this host's ranks as child processes, and making sure that none outlives the launcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

from te_cgemm._src.config import environment
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.launch import output
from te_cgemm._src.launch.placement import Address
from te_cgemm._src.launch.rendezvous import family, loopback

GRACE_S = 30.0  # The same as torchrun's and Slurm's.
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)  # Schedulers warn with these, and the job goes on.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, *NOTICES)
# It outlives the launcher, however that ends, to kill the process groups on the last line and remove the folder.
_REAPER = """trap '' INT TERM HUP QUIT USR1 USR2; while read -r line; do groups=$line; done
kill -s KILL -- $groups 2>/dev/null; rm -rf -- "$0" """


def helper_command(module: str, *arguments: object) -> list[str]:
    """Return a command that runs a module of this very copy of te_cgemm, whatever the working directory holds."""
    root = str(Path(__file__).parents[3])
    path = [entry for entry in map(os.path.abspath, sys.path) if entry != os.path.abspath(sys.path[0]) or entry == root]
    if root not in path:
        path.append(root)
    start = f"import runpy, sys; sys.path[:] = {path!r}; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-P", "-c", start, *map(str, arguments)]


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    count: int
    env: Mapping[str, str] = field(default_factory=dict)
    nodes: int = 1
    node_rank: int = 0
    address: Address | None = None
    timeout: float | None = None
    log_dir: Path | None = None
    stdout_fd: int | None = 1
    stderr_fd: int | None = 2
    grace: float = 1.5  # The seconds between a signal that ends the job and SIGKILL.


class Ranks:
    """This host's rank processes, which run inside a `with` block.

    `folder` is private to the job, and gone afterwards. The i-th of `inherited_fds`, if any, stays open in the i-th
    rank as TE_CGEMM_RANK_FD.
    """

    def __init__(self, launch: Launch, inherited_fds: Sequence[int] = ()) -> None:
        self.launch = launch
        self._inherited_fds = inherited_fds
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.logs: dict[int, IO[bytes] | None] = {}
        self._running: set[int] = set()
        self._pumps: list[threading.Thread] = []
        self._over = threading.Event()

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="te_cgemm-"))
        command = ["/bin/sh", "-c", _REAPER, str(self.folder)]
        host = loopback()
        with socket.create_server((host, 0), family=family(host)) as probe:
            self._master = self.launch.address or Address(host, probe.getsockname()[1])
        self._reaper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        try:
            for local_rank in range(self.launch.count):
                self._start(local_rank)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        self.wait(lambda: 10)
        self._over.set()
        self._reaper.communicate()
        for pump in self._pumps:
            pump.join()

    def statuses(self) -> dict[int, int]:
        """Return the exit codes of the ranks that have ended, and kill whatever those had started."""
        codes = {rank: process.poll() for rank, process in self.processes.items()}
        ended = {rank: code for rank, code in codes.items() if code is not None}
        if newly_ended := ended.keys() & self._running:
            self.send(signal.SIGKILL, newly_ended)
            self._set_running(self._running - newly_ended)
        return ended

    def send(self, signum: int, ranks: set[int] | None = None) -> None:
        """Signal the ranks' process groups. A notice goes to the ranks alone, because it would kill their children."""
        kill = os.kill if signum in NOTICES else os.killpg
        for rank in ranks or self._running:
            with contextlib.suppress(OSError):
                kill(self.processes[rank].pid, signum)

    def wait(self, seconds: Callable[[], float]) -> None:
        """Wait until all ranks have ended, or for at most `seconds()`, which may change meanwhile."""
        began = time.monotonic()
        while len(self.statuses()) < len(self.processes) and time.monotonic() - began < seconds():
            time.sleep(0.01)

    def _start(self, local_rank: int) -> None:
        launch = self.launch
        rank = launch.node_rank * launch.count + local_rank
        fds = self._inherited_fds[local_rank : local_rank + 1]
        self.logs[rank] = self._open_log(rank)
        env = self._environment(rank, local_rank)
        if fds:
            env[Variable.RANK_FD] = str(fds[0])
        try:
            self.processes[rank] = subprocess.Popen(
                launch.command,
                env=env,
                stdin=subprocess.DEVNULL if launch.stdout_fd is None else None,  # A debugger needs it.
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=fds,
                close_fds=bool(fds),  # An argument such as <(zcat text.gz) names one of the launcher's.
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"Cannot start {launch.command[0]}: {error.strerror}.") from None
        self._set_running(self._running | {rank})
        process = self.processes[rank]
        for pipe, target in ((process.stdout, launch.stdout_fd), (process.stderr, launch.stderr_fd)):
            arguments = (pipe, b"[rank %d] " % rank, target, self.logs[rank], self._over)
            self._pumps.append(threading.Thread(target=output.forward, args=arguments, daemon=True))
            self._pumps[-1].start()

    def _environment(self, rank: int, local_rank: int) -> dict[str, str]:
        launch = self.launch
        size = launch.nodes * launch.count
        env = {"PYTHONUNBUFFERED": "1", **environment.whole(), **launch.env}
        for inherited in (Variable.JOINED_PID, Variable.DEADLINE, Variable.COORDINATOR_ADDRESS):
            env.pop(inherited, None)
        own = {Variable.RANK: rank, Variable.SIZE: size, Variable.JOB_DIR: self.folder, Variable.GRACE: launch.grace}
        like_torchrun = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": launch.count}
        master = {"MASTER_ADDR": self._master.host, "MASTER_PORT": self._master.port}
        for variables in (own, like_torchrun, master):
            env |= {name: str(value) for name, value in variables.items()}
        if launch.address:
            env[Variable.COORDINATOR_ADDRESS] = str(launch.address)
        if launch.timeout:
            env[Variable.DEADLINE] = f"{time.time() + launch.timeout}/{launch.timeout}"
        return env

    def _open_log(self, rank: int) -> IO[bytes] | None:
        folder = self.launch.log_dir
        if folder is None:
            return None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return (folder / f"rank-{rank}.log").open("ab", buffering=0)
        except OSError as error:
            raise UsageError(f"--log-dir {folder}: {error.strerror}. Give a folder that you can write to.") from None

    def _set_running(self, ranks: set[int]) -> None:
        """Record which ranks run, and tell the reaper their process groups."""
        self._running = ranks
        with contextlib.suppress(OSError):
            if self._reaper.stdin:
                self._reaper.stdin.write(b" ".join(b"-%d" % self.processes[rank].pid for rank in ranks) + b"\n")
