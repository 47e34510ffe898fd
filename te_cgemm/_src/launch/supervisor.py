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
_QUIET_GRACE_S = 2  # Ranks that take longer to end after a signal are mentioned to the user.
_VERDICT_WAIT_S = 1.5  # Ranks that have watchdogs get the whole grace period only if a verdict comes within this.


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    rank: int | None = None


class Supervisor:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._began = time.monotonic()
        self._verdict = ranks.folder / "verdict"
        self._received: list[int] = []

    def wait(self) -> Outcome:
        # A signal that is ignored, as under nohup, stays ignored.
        handled = [signum for signum in SIGNALS if signal.getsignal(signum) != signal.SIG_IGN]
        previous = {signum: signal.signal(signum, self._forward_signal) for signum in handled}
        try:
            while not self._received:
                outcome = self.poll()
                if outcome and not self._received:
                    return outcome
                time.sleep(POLL_S)
            name = signal.Signals(self._received[0]).name
            grace = self.ranks.launch.grace
            self.ranks.wait(lambda: min(grace, _QUIET_GRACE_S))
            if grace > _QUIET_GRACE_S and len(self.ranks.statuses()) < len(self.ranks.processes):
                say(f"The ranks got {name}, and have {grace:g} s to end (--grace-period). Ctrl-C kills them now.")
                self.ranks.wait(lambda: grace - _QUIET_GRACE_S)
            return Outcome(128 + self._received[0], f"Stopped by {name}.")
        finally:
            for signum, handler in previous.items():
                signal.signal(signum, handler)

    def _forward_signal(self, signum: int, _: object) -> None:
        self.ranks.send(signal.SIGKILL if self._received and signum == signal.SIGINT else signum)
        if signum not in NOTICES:
            self._received.append(signum)

    def poll(self) -> Outcome | None:
        """Return the job's outcome, once there is one. The ranks have then had their time to end."""
        statuses = self.ranks.statuses()
        ranks = self.ranks.processes.keys()
        timeout = self.ranks.launch.timeout
        joining = {rank for rank in ranks if (self.ranks.folder / f"joining-{rank}").exists()}
        absent = statuses.keys() - joining
        head_start = _WATCHDOG_HEAD_START_S if joining else 0.0
        if any(statuses.values()):
            # Blame the lowest rank that failed, and one that aborted only if no other failed.
            first = min(statuses, key=lambda rank: (statuses[rank] == 0, statuses[rank] == -signal.SIGABRT, rank))
            outcome = _describe_exit(first, statuses[first])
        elif statuses.keys() == ranks:
            return Outcome(PASSED)
        elif joining and absent:
            text = f"Rank {min(absent)} exited without joining the job that the others wait in."
            outcome = Outcome(BROKEN, text, min(absent))
        elif timeout and time.monotonic() - self._began > timeout + head_start:
            running = sorted(ranks - statuses.keys())
            outcome = Outcome(BROKEN, f"Timed out after {timeout:g} s, with ranks {running} running.")
        else:
            return None
        trusts_verdict = bool(joining & statuses.keys()) or not statuses
        return self._end(outcome, is_watched=bool(joining), trusts_verdict=trusts_verdict)

    def _end(self, outcome: Outcome, is_watched: bool, trusts_verdict: bool) -> Outcome:
        """Give the ranks their time to end, and return `outcome` unless the watchdogs' verdict says more.

        Ranks in a job swallow SIGTERM. Their watchdogs end them, and know which ones need the grace period.
        """
        if not self._verdict.exists() or json.loads(self._verdict.read_bytes())["gone"]:
            self.ranks.send(signal.SIGTERM)
        grace = self.ranks.launch.grace
        self.ranks.wait(lambda: grace if self._verdict.exists() or not is_watched else min(grace, _VERDICT_WAIT_S))
        if not (trusts_verdict and self._verdict.exists()):
            return outcome
        verdict = json.loads(self._verdict.read_bytes())
        if verdict["gone"]:
            code = self.ranks.statuses().get(verdict["rank"])  # Only a process's parent sees how it ended.
            if code:
                return outcome if code == -signal.SIGTERM else _describe_exit(verdict["rank"], code)
        return Outcome(verdict["status"], verdict["message"], verdict["rank"])


def _describe_exit(rank: int, code: int) -> Outcome:
    if code > 0:
        return Outcome(code, f"Rank {rank} exited with status {code}.", rank)
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " The kernel sends that when memory runs out." if -code == signal.SIGKILL else ""
    return Outcome(128 - code, f"Rank {rank} was killed by {name}.{hint}", rank)
