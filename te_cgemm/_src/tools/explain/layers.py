"""One row for each layer of a step, from its timelines with collectives on and off."""

import re
from collections import defaultdict
from typing import Any

from te_cgemm._src.tools.explain.timeline import Timeline

Row = dict[str, Any]
OTHERS = "everything else"
_COLLECTIVE_LAYER = re.compile(r"(^|/)(all_gather|reduce_scatter|all_to_all)$")
_SUMMED = ("flops", "link_bytes", "link_seconds", "exposed_seconds")


def rows_of(timeline: Timeline, plain: Timeline | None) -> list[Row]:
    """Return the table's rows. Layers whose names differ only in a number, and that do the same work, share one."""
    totals = _totals_by_layer(timeline)
    plain_totals = _totals_by_layer(plain) if plain else {}
    alike: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, total in totals.items():
        pattern = re.sub(r"\d+", "*", name)
        alike[pattern, total["flops"], total["link_bytes"], *total["backends"]].append(name)
    rows = []
    for (pattern, *_), names in alike.items():
        row: Row = {"name": pattern if len(names) > 1 else names[0], "count": len(names)}
        for key in _SUMMED:
            row[key] = sum(totals[name][key] for name in names)
        if plain:
            for key in ("flops", "exposed_seconds"):
                row[f"plain_{key}"] = sum(plain_totals.get(name, _empty_row())[key] for name in names)
        row["backends"] = totals[names[0]]["backends"]
        rows.append(row)
    return sorted(rows, key=lambda row: row["name"] == OTHERS)


def _totals_by_layer(timeline: Timeline) -> dict[str, Row]:
    rows: defaultdict[str, Row] = defaultdict(_empty_row)
    for layer, flops in timeline.flops.items():
        rows[_row_name(layer)]["flops"] += flops
    for transfer in timeline.transfers:
        row = rows[_row_name(transfer.layer)]
        row["link_bytes"] += transfer.bytes * transfer.repeats
        row["link_seconds"] += transfer.seconds * transfer.repeats
        row["exposed_seconds"] += transfer.exposed_seconds * transfer.repeats
        if transfer.backend and transfer.backend not in row["backends"]:
            row["backends"].append(transfer.backend)
    return rows


def _row_name(layer: str) -> str:
    return layer if _COLLECTIVE_LAYER.search(layer) else OTHERS


def _empty_row() -> Row:
    return {"flops": 0, "link_bytes": 0, "link_seconds": 0.0, "exposed_seconds": 0.0, "backends": []}
