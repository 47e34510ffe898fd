"""Waiting for started ranks, and saying why they failed."""

import json
import signal
import time
from dataclasses import dataclass

from te_cgemm._src.config.errors import BROKEN, PASSED
from te_cgemm._src.launch.output import say
from te_cgemm._src.launch.ranks import NOTICES, SIGNALS, Ranks

POLL_S = 0.02
_WATCHDOG_HEAD_START_S = 3.0  # Watchdogs can say more, so they get the first word.


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    rank: int | None = None


class Supervisor:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self._began = ranks, time.monotonic()
        self._verdict = ranks.folder / "verdict"
        self._received: list[int] = []

    def wait(self) -> Outcome:
        handled = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
        previous = {number: signal.signal(number, self._pass_on) for number in handled}
        try:
            while not self._received:
                if (outcome := self.poll()) and not self._received:
                    return outcome
                time.sleep(POLL_S)
            name, grace = signal.Signals(self._received[0]).name, self.ranks.launch.grace
            self.ranks.wait(lambda: min(grace, 2))
            if grace > 2 and len(self.ranks.statuses()) < len(self.ranks.processes):
                say(f"The ranks got {name}, and have {grace:g} s to end (--grace-period). Ctrl-C kills them now.")
                self.ranks.wait(lambda: grace - 2)
            return Outcome(128 + self._received[0], f"Stopped by {name}.")
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _pass_on(self, number: int, _: object) -> None:
        self.ranks.send(signal.SIGKILL if self._received and number == signal.SIGINT else number)
        self._received += [number] * (number not in NOTICES)

    def poll(self) -> Outcome | None:
        """The job's outcome, once there is one. The ranks have then had their time to end."""
        statuses, ranks, timeout = self.ranks.statuses(), self.ranks.processes.keys(), self.ranks.launch.timeout
        joining = {rank for rank in ranks if (self.ranks.folder / f"joining-{rank}").exists()}
        if any(statuses.values()):
            first = min(statuses, key=lambda rank: (statuses[rank] == 0, statuses[rank] == -signal.SIGABRT, rank))
            outcome = _describe_exit(first, statuses[first])
        elif statuses.keys() == ranks:
            return Outcome(PASSED)
        elif joining and (absent := statuses.keys() - joining):
            text = f"Rank {min(absent)} exited without joining the job that the others wait in."
            outcome = Outcome(BROKEN, text, min(absent))
        elif timeout and time.monotonic() - self._began > timeout + _WATCHDOG_HEAD_START_S * bool(joining):
            running = sorted(ranks - statuses.keys())
            outcome = Outcome(BROKEN, f"Timed out after {timeout:g} s, with ranks {running} running.")
        else:
            return None
        return self._end(outcome, is_watched=bool(joining), is_foreseen=bool(joining & statuses.keys()) or not statuses)

    def _end(self, outcome: Outcome, is_watched: bool, is_foreseen: bool) -> Outcome:
        """Ranks in a job swallow SIGTERM. Their watchdogs end them, and know which ones need the grace period."""
        if not self._verdict.exists() or json.loads(self._verdict.read_bytes())["gone"]:
            self.ranks.send(signal.SIGTERM)
        grace = self.ranks.launch.grace
        self.ranks.wait(lambda: grace if self._verdict.exists() or not is_watched else min(grace, 1.5))
        if not (is_foreseen and self._verdict.exists()):
            return outcome
        verdict = json.loads(self._verdict.read_bytes())
        if verdict["gone"] and (code := self.ranks.statuses().get(verdict["rank"])):  # Only its parent sees how.
            return outcome if code == -signal.SIGTERM else _describe_exit(verdict["rank"], code)
        return Outcome(verdict["status"], verdict["message"], verdict["rank"])


def _describe_exit(rank: int, code: int) -> Outcome:
    if code > 0:
        return Outcome(code, f"Rank {rank} exited with status {code}.", rank)
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " The kernel sends that when memory runs out." if -code == signal.SIGKILL else ""
    return Outcome(128 - code, f"Rank {rank} was killed by {name}.{hint}", rank)
