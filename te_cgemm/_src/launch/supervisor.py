"""Waiting for started ranks, and saying why they failed."""

import contextlib
import json
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from te_cgemm._src.config.errors import BROKEN, PASSED
from te_cgemm._src.launch.ranks import Ranks
from te_cgemm._src.launch.wire import SILENCE_LIMIT_S, VANISHED

POLL_S = 0.02
_WATCHDOG_HEAD_START_S = 3.0  # Watchdogs can say more, so they get the first word.
_VERDICT_WAIT_S = 0.5


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    rank: int | None = None


class Supervisor:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._began = ranks, time.monotonic()
        self._polls_stopped = dict.fromkeys(ranks.processes, 0)

    def wait(self) -> Outcome:
        with _noting_signals() as received:
            while not received:
                if outcome := self.poll():
                    return outcome
                time.sleep(POLL_S)
            self.ranks.stop()
        return Outcome(128 + received[0], f"Stopped by {signal.Signals(received[0]).name}.")

    def poll(self) -> Outcome | None:
        """The job's outcome, once there is one."""
        statuses, running = self.ranks.statuses(), self.ranks.processes.keys()
        if any(statuses.values()):
            return self._failure(statuses)
        if statuses.keys() == running:
            return Outcome(PASSED)
        joining = {rank for rank in running if (self.ranks.folder / f"joining-{rank}").exists()}
        if joining and (absent := statuses.keys() - joining):
            return Outcome(
                BROKEN, f"Rank {min(absent)} exited without joining the job that the others wait in.", min(absent)
            )
        for rank in running - statuses.keys() - joining:
            stopped = psutil.Process(self.ranks.processes[rank].pid).status() == psutil.STATUS_STOPPED
            self._polls_stopped[rank] = self._polls_stopped[rank] + 1 if stopped else 0
            if self._polls_stopped[rank] * POLL_S > SILENCE_LIMIT_S:
                return Outcome(
                    BROKEN, f"Rank {rank} was stopped by a signal, and not continued in {SILENCE_LIMIT_S:g} s.", rank
                )
        timeout = self.ranks.launch.timeout
        if timeout and time.monotonic() - self._began > timeout + _WATCHDOG_HEAD_START_S * bool(joining):
            return Outcome(
                BROKEN, f"Timed out after {timeout:g} s, with ranks {sorted(running - statuses.keys())} running."
            )
        return None

    def _failure(self, statuses: dict[int, int]) -> Outcome:
        first = min(statuses, key=lambda rank: (statuses[rank] == 0, statuses[rank] == -signal.SIGABRT, rank))
        path, limit = self.ranks.folder / "verdict", time.monotonic() + _VERDICT_WAIT_S
        while (self.ranks.folder / f"joining-{first}").exists() and not path.exists() and time.monotonic() < limit:
            time.sleep(POLL_S)
        if not path.exists():
            return _describe_exit(first, statuses[first])
        verdict = json.loads(path.read_text(encoding="utf-8"))
        rank, code = verdict["rank"], self.ranks.statuses().get(verdict["rank"])
        # A watchdog sees that its rank is gone. Only the parent sees how.
        return (
            _describe_exit(rank, code)
            if VANISHED in verdict["message"] and code
            else Outcome(verdict["status"], verdict["message"], rank)
        )


def _describe_exit(rank: int, code: int) -> Outcome:
    if code > 0:
        return Outcome(code, f"Rank {rank} exited with status {code}.", rank)
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " The kernel sends that when memory runs out." if -code == signal.SIGKILL else ""
    return Outcome(128 - code, f"Rank {rank} was killed by {name}.{hint}", rank)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
