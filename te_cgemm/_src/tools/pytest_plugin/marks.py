"""What the `ranks` mark says."""

import pytest

MARK = "ranks"
DEFAULT_RANKS = 4
DEFAULT_TIMEOUT_S = 600.0
# Once a rank has failed or skipped, the others may be in a collective that it will never join.
STRAGGLER_LIMIT_S = 10.0


def is_marked(item: pytest.Item) -> bool:
    return item.get_closest_marker(MARK) is not None


def rank_count(item: pytest.Item) -> int | None:
    mark = item.get_closest_marker(MARK)
    count = mark and (mark.args[0] if mark.args else mark.kwargs.get("count"))
    if count is not None and (not isinstance(count, int) or count < 1):
        raise pytest.UsageError(f"{item.nodeid} is marked {MARK}({count!r}): give a number of ranks, 1 or more.")
    return count


def timeout(item: pytest.Item) -> float:
    mark = item.get_closest_marker(MARK)
    return float((mark and mark.kwargs.get("timeout")) or item.config.getoption("--ranks-timeout"))
