"""One case of `te-cgemm check`, as JSON."""

import math
from typing import Any

from te_cgemm._src.core.choice import Choice, choice_to_json, label
from te_cgemm._src.tools.check.compare import Comparison

Report = dict[str, Any]


def case_report(name: str, choice: Choice, limit: float, comparisons: list[Comparison], problems: list[str]) -> Report:
    failures = problems + [each.describe() for each in comparisons if not each.ok]
    tensors = sorted(dict.fromkeys(each.tensor for each in comparisons), key=lambda tensor: tensor != "output")
    by_tensor = {tensor: [each for each in comparisons if each.tensor == tensor] for tensor in tensors}
    return {
        "name": name,
        "backend": label(choice),
        **choice_to_json(choice),
        "ok": not failures,
        "limit": limit,
        "errors": {name: _number(max(each.error for each in group)) for name, group in by_tensor.items()},
        "failures": failures,
        "comparisons": [_as_json(each) for group in by_tensor.values() for each in group],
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
    """JSON has no infinity."""
    return float(f"{error:.3g}") if math.isfinite(error) else None
