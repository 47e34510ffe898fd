"""A pytest process that is one rank of a job."""

import contextlib
import json
import os
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.launch.placement import Placement
from te_cgemm._src.tools.pytest_plugin import marks, reports


class _Rank:
    def __init__(
        self, config: pytest.Config, placement: Placement, device_ids: Sequence[int] | None, reporting: bool
    ) -> None:
        from te_cgemm._src.launch import join

        self.config = config
        self.placement = placement
        self.in_step = False  # Whether all ranks are at the same point, so that this one may leave.
        if not reporting:
            config.option.xmlpath = None
            config.option.basetemp = None
        if config.getoption("--share-gpus"):
            Variable.SHARE_GPUS.write("1")
        join.end_on_sigterm()
        join.initialize(
            config.getoption("--coordinator-address"),
            placement.size,
            placement.rank,
            device_ids,
            timeout=config.getoption("--ranks-timeout"),
        )
        self.guard = join.current_guard()

    def run(self, item: pytest.Item, following: pytest.Item | None) -> reports.Reports:
        import jax

        self._set_deadline(marks.timeout(item), f"Timed out after {marks.timeout(item):g} s in {item.nodeid}")
        own = runtestprotocol(item, log=False, nextitem=following)
        if reports.outcome(own) == "passed":
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # A test may keep a failed array on purpose.
                jax.block_until_ready(jax.live_arrays())  # So that no collective of its spills into the next.
        self._set_deadline(None)
        return own

    def _set_deadline(self, seconds: float | None, text: str = "", kind: str = "timeout") -> None:
        if self.guard:
            self.guard.set_deadline(seconds, text, kind)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self.guard and not self.in_step:
            self.guard.fail("left the test run early: it was interrupted, or could not collect its tests.")
        if self.guard:
            self.guard.leave()


class Worker(_Rank):
    """A rank that a `Controller` has started. The controller says what to run and does the reporting."""

    def __init__(self, config: pytest.Config, placement: Placement, device_ids: Sequence[int] | None) -> None:
        self.files = set(json.loads(Path(str(Variable.TEST_FILES.write(None))).read_text(encoding="utf-8")))
        self.pipe = Connection(int(str(Variable.RANK_FD.write(None))))
        # The controller has already chosen the tests, and owns the cache.
        for name in ("lf", "failedfirst", "stepwise", "cacheclear", "usepdb", "numprocesses"):
            setattr(config.option, name, False)
        super().__init__(config, placement, device_ids, reporting=False)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return True if collection_path.is_file() and str(collection_path) not in self.files else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        with contextlib.suppress(EOFError):
            while True:
                wanted, following = json.loads(self.pipe.recv_bytes())
                if wanted not in items and self.guard:
                    self.guard.fail(f"did not collect {wanted}. Tests and their ids must not depend on the rank.")
                own = self.run(items[wanted], items.get(following))
                self.pipe.send_bytes(json.dumps(reports.serialize(self.config, own), default=str).encode())
        self.in_step = True
        return True


class LaunchedRank(_Rank):
    """A rank that the user's launcher has started. The ranks move in step, and rank 0 reports for all."""

    def __init__(self, config: pytest.Config, placement: Placement, device_ids: Sequence[int] | None) -> None:
        super().__init__(config, placement, device_ids, reporting=placement.rank == 0)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self.placement.rank > 0 and (terminal := self.config.pluginmanager.get_plugin("terminalreporter")):
            terminal._tw._file = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """An unmarked test expects a process of its own, so here it is left out."""
        if self.placement.size == 1:
            return
        self.config.hook.pytest_deselected(items=[item for item in items if not marks.is_marked(item)])
        items[:] = filter(marks.is_marked, items)
        for item in items:
            if (count := marks.rank_count(item)) not in (None, self.placement.size):
                item.add_marker(pytest.mark.skip(f"needs {count} ranks, and this job has {self.placement.size}"))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        from te_cgemm._src.hardware.exchange import all_gather

        collected = all_gather("pytest", [*(item.nodeid for item in session.items), f"{session.testsfailed} errors"])
        self.in_step = True
        for rank, theirs in enumerate(collected):
            if theirs != collected[0]:
                difference = ", ".join(sorted(set(theirs) ^ set(collected[0]))[:5]) or "their order"
                raise session.Interrupted(f"Ranks 0 and {rank} collected different tests: {difference}")
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        from te_cgemm._src.hardware.exchange import all_gather

        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self.in_step = False
        own = self.run(item, nextitem)
        if reports.outcome(own) != "passed":
            text = f"left {item.nodeid}, and the others did not.\n{reports.describe(self.placement.rank, own)}"
            self._set_deadline(marks.STRAGGLER_LIMIT_S, text, kind="raised")
        everyone = all_gather("pytest", json.loads(json.dumps(reports.serialize(self.config, own), default=str)))
        self._set_deadline(None)
        self.in_step = True
        by_rank = {rank: reports.deserialize(self.config, serialized) for rank, serialized in enumerate(everyone)}
        reports.publish(item, reports.merge(item, by_rank))
        return True
