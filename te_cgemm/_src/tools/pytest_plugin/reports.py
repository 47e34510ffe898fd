"""One test's reports from many ranks, made into one."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

Serialized = list[dict[str, Any]]
Reports = Sequence[pytest.TestReport]


def serialize(config: pytest.Config, reports: Reports) -> Serialized:
    return [config.hook.pytest_report_to_serializable(config=config, report=report) for report in reports]


def deserialize(config: pytest.Config, serialized: Serialized) -> Reports:
    reports = [config.hook.pytest_report_from_serializable(config=config, data=data) for data in serialized]
    for report in reports:
        if isinstance(report.longrepr, list):  # JSON has no tuples, and pytest knows a skip by one.
            report.longrepr = tuple(report.longrepr)
    return reports


def outcome(reports: Reports) -> str:
    if any(report.failed for report in reports):
        return "failed"
    skipped = [report for report in reports if report.skipped]
    if not skipped:
        return "passed"
    return "xfailed" if hasattr(skipped[0], "wasxfail") else "skipped"


def describe(rank: int, reports: Reports) -> str:
    details = "\n".join(report.longreprtext for report in reports if not report.passed)
    return f"Rank {rank} {outcome(reports)}:\n{details}"


def merge(item: pytest.Item, by_rank: Mapping[int, Reports], trouble: str = "") -> Reports:
    """Return rank 0's reports if all ranks passed or all skipped, else one failure.

    `trouble` is what broke the job.
    """
    outcomes = {rank: outcome(reports) for rank, reports in by_rank.items()}
    if not trouble and len(set(outcomes.values())) == 1 and "failed" not in outcomes.values():
        return by_rank[min(by_rank)]
    shown = [rank for rank, result in outcomes.items() if result != "passed"][:4]
    summary = ", ".join(f"rank {rank} {result}" for rank, result in sorted(outcomes.items()))
    parts = [summary, *(describe(rank, by_rank[rank]) for rank in shown), trouble]
    sections = [(f"{title} (rank {rank})", text) for rank in shown for title, text in by_rank[rank][-1].sections]
    duration = max((sum(report.duration for report in reports) for reports in by_rank.values()), default=0)
    where: tuple[str, Any, Any] = (item.nodeid, item.location, dict.fromkeys(item.keywords, 1))
    return [
        pytest.TestReport(*where, "passed", None, "setup"),
        pytest.TestReport(*where, "failed", "\n\n".join(filter(None, parts)), "call", sections, duration),
        pytest.TestReport(*where, "passed", None, "teardown"),
    ]


def publish(item: pytest.Item, reports: Reports) -> None:
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
