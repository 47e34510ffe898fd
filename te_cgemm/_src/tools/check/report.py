"""One case of `te-cgemm check`, as JSON."""

import math
from collections import defaultdict
from typing import Any

from te_cgemm._src.core.choice import Choice, choice_to_json, label
from te_cgemm._src.tools.check.compare import Comparison

Report = dict[str, Any]


def case_report(name: str, choice: Choice, limit: float, comparisons: list[Comparison], problems: list[str]) -> Report:
    failures = problems + [comparison.describe() for comparison in comparisons if not comparison.ok]
    by_tensor: defaultdict[str, list[Comparison]] = defaultdict(list)
    for comparison in sorted(comparisons, key=lambda comparison: comparison.tensor != "output"):  # The output is first.
        by_tensor[comparison.tensor].append(comparison)
    errors = {tensor: _number(max(comparison.error for comparison in group)) for tensor, group in by_tensor.items()}
    return {
        "name": name,
        "backend": label(choice),
        **choice_to_json(choice),
        "ok": not failures,
        "limit": limit,
        "errors": errors,
        "failures": failures,
        "comparisons": [_as_json(comparison) for group in by_tensor.values() for comparison in group],
    }


def _as_json(comparison: Comparison) -> Report:
    return {
        "tensor": comparison.tensor,
        "subject": comparison.subject.removeprefix("the "),
        "against": comparison.against,
        "ok": comparison.ok,
        "limit": comparison.limit,
        "error": _number(comparison.error),
        "overall_error": _number(comparison.overall),
        "worst_rank": comparison.worst_shard.rank,
        "worst_shard": comparison.worst_shard.where,
        "wrong_ranks": list(comparison.wrong_ranks),
    }


def _number(error: float) -> float | None:
    """Return the error to three digits, or None if it is not finite, because JSON has no infinity."""
    return float(f"{error:.3g}") if math.isfinite(error) else None
