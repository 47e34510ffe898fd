"""Starting this host's ranks as child processes, and making sure that none outlives the launcher."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

from te_cgemm._src.config import environment
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.launch import output
from te_cgemm._src.launch.guard import helper_command
from te_cgemm._src.launch.placement import Address

_TERMINATE_LIMIT_S = 1.5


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


class Ranks:
    """A context manager. `folder` is private to the job, and gone afterwards."""

    def __init__(self, launch: Launch, inherited_fds: Sequence[int] = ()) -> None:
        """The i-th of `inherited_fds`, if any, stays open in the i-th rank as TE_CGEMM_RANK_FD."""
        self.launch, self._inherited_fds = launch, inherited_fds
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._cleared: set[int] = set()
        self._pumps: list[threading.Thread] = []

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="te_cgemm-"))
        command = helper_command("te_cgemm._src.launch.reaper", self.folder)
        self._reaper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        try:
            for local_rank in range(self.launch.count):
                self._start(local_rank)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._reaper.communicate()

    def statuses(self) -> dict[int, int]:
        """The return codes of the ranks that have ended. What they started is killed with them."""
        ended = {rank: code for rank, process in self.processes.items() if (code := process.poll()) is not None}
        for rank in ended.keys() - self._cleared:
            self._signal(rank, signal.SIGKILL)
            self._cleared.add(rank)
            self._tell_reaper(f"-{self.processes[rank].pid}")
        return ended

    def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            for rank in self.processes.keys() - self._cleared:
                self._signal(rank, number)
            limit = time.monotonic() + _TERMINATE_LIMIT_S
            while len(self.statuses()) < len(self.processes) and time.monotonic() < limit:
                time.sleep(0.01)
        limit = time.monotonic() + _TERMINATE_LIMIT_S  # A daemon that a rank left may hold its pipe for ever.
        for pump in self._pumps:
            pump.join(max(0, limit - time.monotonic()))

    def _start(self, local_rank: int) -> None:
        launch = self.launch
        rank, fds = launch.node_rank * launch.count + local_rank, self._inherited_fds[local_rank : local_rank + 1]
        log = self._open_log(rank)
        try:
            process = self.processes[rank] = subprocess.Popen(
                launch.command,
                env=self._environment(rank, local_rank) | ({Variable.RANK_FD: str(fds[0])} if fds else {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=fds,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"Cannot start {launch.command[0]}: {error.strerror}.") from None
        self._tell_reaper(f"+{process.pid}")
        for pipe, target in ((process.stdout, launch.stdout_fd), (process.stderr, launch.stderr_fd)):
            pump = threading.Thread(target=output.forward, args=(pipe, b"[rank %d] " % rank, target, log), daemon=True)
            pump.start()
            self._pumps.append(pump)

    def _environment(self, rank: int, local_rank: int) -> dict[str, str]:
        launch, size = self.launch, self.launch.nodes * self.launch.count
        env = {"PYTHONUNBUFFERED": "1", **environment.whole(), **launch.env}
        for inherited in (Variable.JOINED_PID, Variable.DEADLINE, Variable.COORDINATOR_ADDRESS):
            env.pop(inherited, None)
        numbers = {Variable.RANK: rank, Variable.SIZE: size, "RANK": rank, "WORLD_SIZE": size}
        numbers |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": launch.count}
        env |= {name: str(number) for name, number in numbers.items()} | {Variable.JOB_DIR: str(self.folder)}
        if launch.address:
            env[Variable.COORDINATOR_ADDRESS] = str(launch.address)
        if launch.timeout:
            env[Variable.DEADLINE] = f"{time.time() + launch.timeout}/{launch.timeout}"
        return env

    def _open_log(self, rank: int) -> IO[bytes] | None:
        if (folder := self.launch.log_dir) is None:
            return None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return (folder / f"rank-{rank}.log").open("ab", buffering=0)
        except OSError as error:
            raise UsageError(f"--log-dir {folder}: {error.strerror}. Give a folder that you can write to.") from None

    def _signal(self, rank: int, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.processes[rank].pid, number)

    def _tell_reaper(self, line: str) -> None:
        with contextlib.suppress(OSError):
            if self._reaper.stdin:
                self._reaper.stdin.write(line.encode() + b"\n")
