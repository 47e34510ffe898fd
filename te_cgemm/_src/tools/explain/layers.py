"""One row for each layer of a step, from its timelines with collectives on and off."""

import re
from collections import defaultdict
from typing import Any

from te_cgemm._src.tools.explain.timeline import Timeline

Row = dict[str, Any]
OTHERS = "everything else"
_OURS = re.compile(r"(^|/)(all_gather|reduce_scatter|all_to_all)$")


def rows_of(timeline: Timeline, plain: Timeline | None) -> list[Row]:
    """Layers whose names differ only in a number, and that do the same work, share a row."""
    ours, theirs = _by_layer(timeline), _by_layer(plain) if plain else {}
    alike: defaultdict[Any, list[str]] = defaultdict(list)
    for name, row in ours.items():
        alike[re.sub(r"\d+", "*", name), row["flops"], row["link_bytes"], *row["backends"]].append(name)
    rows = []
    for (pattern, *_), names in alike.items():
        row = {"name": pattern if len(names) > 1 else names[0], "count": len(names)}
        row |= {key: sum(ours[name][key] for name in names) for key in _nothing() if key != "backends"}
        for key in ("flops", "exposed_seconds") if plain else ():
            row[f"plain_{key}"] = sum(theirs.get(name, _nothing())[key] for name in names)
        rows.append(row | {"backends": ours[names[0]]["backends"]})
    return sorted(rows, key=lambda row: row["name"] == OTHERS)


def _by_layer(timeline: Timeline) -> dict[str, Row]:
    rows: defaultdict[str, Row] = defaultdict(_nothing)
    for layer, flops in timeline.flops.items():
        rows[_row_name(layer)]["flops"] += flops
    for each in timeline.transfers:
        row = rows[_row_name(each.layer)]
        row["link_bytes"] += each.bytes * each.repeats
        row["link_seconds"] += each.seconds * each.repeats
        row["exposed_seconds"] += each.exposed_seconds * each.repeats
        row["backends"] += [each.backend] * (each.backend not in ("", *row["backends"]))
    return rows


def _row_name(layer: str) -> str:
    return layer if _OURS.search(layer) else OTHERS


def _nothing() -> Row:
    return {"flops": 0, "link_bytes": 0, "link_seconds": 0.0, "exposed_seconds": 0.0, "backends": []}
