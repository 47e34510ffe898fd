"""A plain `pytest`: it starts the ranks once, hands them one marked test at a time, and reports."""

import contextlib
import json
import multiprocessing.connection
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pytest

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.config.peers import HOW_TO_JOIN, refuse_to_go_on_alone
from te_cgemm._src.hardware import gpus
from te_cgemm._src.launch.ranks import Launch, Ranks
from te_cgemm._src.launch.supervisor import POLL_S, Supervisor
from te_cgemm._src.tools.pytest_plugin import marks, reports

_LOG_TAIL = 4000


class Team:
    """Running pytest processes that wait for node ids."""

    def __init__(self, config: pytest.Config, count: int, files: Sequence[str]) -> None:
        self.config = config
        self.count = count
        self._held = contextlib.ExitStack()
        self._logs = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="te_cgemm-")))
        (self._logs / "files").write_text(json.dumps(files), encoding="utf-8")
        visible, _ = gpus.usable_gpus(Variable.PLATFORMS.read())
        self.on_gpus = len(visible) >= (1 if config.getoption("--share-gpus") else count)
        env: dict[str, str] = {
            Variable.TEST_FILES: str(self._logs / "files"),
            Variable.PLATFORMS: "cuda,cpu" if self.on_gpus else "cpu",
        }
        env |= {Variable.DEVICES_PER_PROCESS: "1"}
        command = [sys.executable, "-m", "pytest", *map(str, config.invocation_params.args), f"--num-processes={count}"]
        if _is_xdist_worker(config):
            command.append("--numprocesses=0")  # A rank must run the tests itself.
        launch = Launch(command, count, env, log_dir=self._logs, stdout_fd=None, stderr_fd=None)
        self._pipes, theirs = zip(*(multiprocessing.connection.Pipe() for _ in range(count)), strict=True)
        with contextlib.chdir(config.invocation_params.dir):
            self._supervisor = Supervisor(self._held.enter_context(Ranks(launch, [end.fileno() for end in theirs])))
        for end in theirs:
            end.close()

    def run(self, item: pytest.Item, following: pytest.Item | None) -> tuple[dict[int, reports.Reports], str]:
        """Return the reports of the ranks that finished, in that order, and what kept the others from it."""
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(json.dumps([item.nodeid, following and following.nodeid]).encode())
        finished: dict[int, reports.Reports] = {}
        waiting, give_up_at = dict(enumerate(self._pipes)), float("inf")
        while len(finished) < self.count:
            ready = multiprocessing.connection.wait(list(waiting.values()), POLL_S)
            for rank in [rank for rank, pipe in waiting.items() if pipe in ready]:
                with contextlib.suppress(EOFError, OSError):
                    finished[rank] = reports.deserialize(self.config, json.loads(waiting.pop(rank).recv_bytes()))
                    if reports.outcome(finished[rank]) != "passed":
                        give_up_at = min(give_up_at, time.monotonic() + marks.STRAGGLER_LIMIT_S)
            if not ready and (ended := self._supervisor.poll()):
                return finished, f"{ended.message or 'The ranks exited.'}\n{self._log_tail(ended.rank or 0)}"
            if time.monotonic() > give_up_at:
                return finished, f"Ranks {sorted(waiting)} were still in the test {marks.STRAGGLER_LIMIT_S:g} s later."
        return finished, ""

    def close(self, gently: bool) -> None:
        for pipe in self._pipes:
            pipe.close()
        limit = time.monotonic() + (marks.STRAGGLER_LIMIT_S if gently else 0)
        while time.monotonic() < limit and not self._supervisor.poll():
            time.sleep(POLL_S)
        self._held.close()

    def _log_tail(self, rank: int) -> str:
        text = (self._logs / f"rank-{rank}.log").read_text(encoding="utf-8", errors="replace").strip()
        return text and f"The end of rank {rank}'s output:\n{text[-_LOG_TAIL:]}"


class Controller:
    def __init__(self, config: pytest.Config, default_count: int | None) -> None:
        self.config = config
        self.asked_count = default_count
        self.teams: dict[int, Team] = {}
        self.platforms: set[str] = set()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self.asked_count is None and any(map(marks.is_marked, session.items)):
            try:
                refuse_to_go_on_alone(f"{HOW_TO_JOIN} To start ranks on this host, pass --num-processes.")
            except UsageError as error:
                raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not marks.is_marked(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        count = self._count(item)
        peers = [test for test in item.session.items if marks.is_marked(test) and self._count(test) == count]
        following = next(iter(peers[peers.index(item) + 1 :]), None)
        if count not in self.teams:
            self.teams[count] = Team(self.config, count, sorted({str(test.path) for test in peers}))
            self.platforms.add("GPU" if self.teams[count].on_gpus else "CPU")
        # Under xdist the following test may go to another worker, so the ranks keep their fixtures only for ours.
        is_ours = following is nextitem or not _is_xdist_worker(self.config)
        by_rank, trouble = self.teams[count].run(item, following if is_ours else None)
        merged = reports.merge(item, by_rank, trouble)
        # After an exception, a collective may be waiting that the next test's would pair up with.
        sound = reports.outcome(merged) in ("passed", "skipped")
        if not sound or following is None:
            self.teams.pop(count).close(gently=sound)
        item.session._setupstate.teardown_exact(nextitem)
        reports.publish(item, merged)
        return True

    def pytest_sessionfinish(self) -> None:
        while self.teams:
            self.teams.popitem()[1].close(gently=False)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.platforms:
            terminalreporter.write_line(
                f"te_cgemm: tests marked {marks.MARK} ran on {' and '.join(sorted(self.platforms))}"
            )

    def _count(self, item: pytest.Item) -> int:
        return marks.rank_count(item) or self.asked_count or marks.DEFAULT_RANKS


def _is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")
