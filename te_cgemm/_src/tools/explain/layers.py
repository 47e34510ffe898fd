"""One row for each layer of a step, from its timelines with collectives on and off."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.tools.explain.timeline import Timeline, Transfer

Row = dict[str, Any]
OTHERS = "everything else"
_COLLECTIVE_LAYER = re.compile(r"(^|/)(all_gather|reduce_scatter|all_to_all)$")
_SCATTER = CollectiveOp.REDUCE_SCATTER.value
_SUMMED = ("flops", "link_bytes", "link_seconds", "exposed_seconds")


def rows_of(timeline: Timeline, plain: Timeline | None) -> list[Row]:
    """Return the table's rows. Layers whose names differ only in a number, and that do the same work, share one."""
    totals = _totals_by_layer(timeline)
    plain_totals = _totals_by_layer(plain) if plain else {}
    alike: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, total in totals.items():
        pattern = re.sub(r"\d+", "*", name)
        alike[pattern, total["flops"], total["own_bytes"], *total["backends"]].append(name)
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


def has_whole_residual(timeline: Timeline, plain: Timeline) -> bool:
    """Return whether the model keeps its residual whole along the sequence, and so gathers what the layers scatter."""
    forward = [transfer for transfer in timeline.transfers if transfer.phase == "forward"]
    written = [transfer for transfer in forward if transfer.layer.endswith(_SCATTER)]
    groups = [transfer.axes for transfer in written]
    # If XLA makes a layer's gather, that has no name either. But the plain step then scatters too, and sums nothing.
    made_whole = [
        transfer
        for transfer in forward
        if transfer.axes in groups and transfer.kind in ("all-gather", "all-reduce") and not transfer.backend
    ]
    summed = [
        transfer
        for transfer in plain.transfers
        if transfer.axes in groups and (transfer.phase, transfer.kind) == ("forward", "all-reduce")
    ]
    return min(_bytes_of(made_whole), _bytes_of(summed)) > _bytes_of(written) / 2


def _bytes_of(transfers: Sequence[Transfer]) -> int:
    return sum(transfer.bytes * transfer.repeats for transfer in transfers)


def _totals_by_layer(timeline: Timeline) -> dict[str, Row]:
    rows: defaultdict[str, Row] = defaultdict(_empty_row)
    for layer, flops in timeline.flops.items():
        rows[_row_name(layer)]["flops"] += flops
    for transfer in timeline.transfers:
        row = rows[_row_name(transfer.layer)]
        row["link_bytes"] += transfer.bytes * transfer.repeats
        if transfer.kind != "all-reduce":  # XLA merges those of different layers as it likes.
            row["own_bytes"] += transfer.bytes * transfer.repeats
        row["link_seconds"] += transfer.seconds * transfer.repeats
        row["exposed_seconds"] += transfer.exposed_seconds * transfer.repeats
        if transfer.backend and transfer.backend not in row["backends"]:
            row["backends"].append(transfer.backend)
    return rows


def _row_name(layer: str) -> str:
    return layer if _COLLECTIVE_LAYER.search(layer) else OTHERS


def _empty_row() -> Row:
    return {"flops": 0, "link_bytes": 0, "own_bytes": 0, "link_seconds": 0.0, "exposed_seconds": 0.0, "backends": []}
