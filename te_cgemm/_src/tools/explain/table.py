"""Printing an explanation's JSON as tables."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from te_cgemm._src.core.choice import LEFT_TO_XLA

Report = Mapping[str, Any]
_MODEL_ERROR = 0.01  # A smaller gain or loss counts as none.
_NOTABLE_EXCESS = 1.05  # Of one layer's arithmetic.


def show(report: Report, console: Console) -> None:
    """Print the first screen: the verdict, the totals, and a row for each layer."""
    _say(console, *_verdict(report))
    console.print(_totals_table(report), _layers_table(report))
    for remark in _remarks(report):
        _say(console, remark, "yellow")


def show_details(report: Report, console: Console) -> None:
    """Print every collective, each layer's choice of backend, and where the time goes."""
    console.print(_collectives_table(report))
    for layer in report["layers"]:
        call = f"{layer['op']} of {tuple(layer['tokens'])} tokens, kernel {tuple(layer['kernel'])}"
        _say(console, f"{call}: {layer['forward']} forward, {layer['backward']} backward; {layer['reason']}")
    gemms, kernels, transfers = (_us(report[f"{name}_seconds"]) for name in ("gemm", "kernel", "link"))
    _say(console, f"GEMMs take {gemms} us, other kernels {kernels} us and transfers {transfers} us.")
    _say(console, f"The GEMMs lose {_us(report['contention_seconds'])} us more to the SMs that transfers hold.")
    by_axes = [f"{axes} {_us(seconds)} us" for axes, seconds in report["exposed_seconds_by_axes"].items() if axes]
    if by_axes:
        _say(console, f"Exposed by mesh axis: {', '.join(by_axes)}.")


def _totals_table(report: Report) -> Table:
    headings = ("modelled, for one device", "time, us", "GFLOP", "link, MiB", "exposed, us", "peak, MiB")
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for title, step in (
        ("with te_cgemm", report),
        ("your baseline" if report.get("has_baseline") else "plain XLA", report.get("plain")),
    ):
        if step:
            table.add_row(
                title,
                _us(step["seconds"]),
                f"{step['flops'] / 1e9:,.1f}",
                f"{step['link_bytes'] / 2**20:,.1f}",
                _us(step["exposed_seconds"]),
                f"{step['memory']['peak_bytes'] >> 20:,}" if step["memory"] else "-",
            )
    return table


def _layers_table(report: Report) -> Table:
    headings = ("layer", "x", "backend", "GFLOP", "link, us", "exposed, us", "in plain XLA", "note")
    table = Table(*headings, box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for row in report["by_layer"]:
        note = _note_on_flops(report, row["flops"], row.get("plain_flops", 0))
        cells = (
            row["name"],
            str(row["count"]),
            ", ".join(row["backends"]) or "-",
            f"{row['flops'] / 1e9:,.1f}",
            _us(row["link_seconds"]),
            _us(row["exposed_seconds"]),
            _us(row["plain_exposed_seconds"]) if "plain_exposed_seconds" in row else "-",
            note,
        )
        table.add_row(*map(Text, cells), style="bold red" if note else None)
    return table


def _note_on_flops(report: Report, ours: int, plain: int) -> str:
    if report["repeats_work"] and 0 < _NOTABLE_EXCESS * plain <= ours:
        return f"{ours / plain:.1f} TIMES THE FLOPS"
    if report.get("plain_repeats_work") and 0 < _NOTABLE_EXCESS * ours <= plain:
        return f"{plain / ours:.1f} TIMES THE FLOPS IN PLAIN XLA"
    return ""


def _collectives_table(report: Report) -> Table:
    headings = ("layer", "pass", "collective", "axis", "x", "MiB", "hidden behind", "us", "exposed", "note")
    table = Table(*headings, box=box.SIMPLE_HEAD, title="Modelled times, for one of x repeats", title_justify="left")
    for transfer in report["collectives"]:
        gemms = transfer["hidden_behind"]
        hidden_behind = gemms[0] if gemms else "nothing"
        if len(gemms) > 1:
            hidden_behind += f" +{len(gemms) - 1}"
        cells = (
            transfer["layer"] or "-",
            transfer["phase"],
            transfer["kind"],
            "+".join(transfer["axes"]) or "-",
            str(transfer["repeats"]),
            f"{transfer['bytes'] / 2**20:.1f}",
            hidden_behind,
            f"{transfer['seconds'] * 1e6:.0f}",
            f"{transfer['exposed_seconds'] * 1e6:.0f}",
            transfer["note"].upper(),
        )
        style = None
        if transfer["note"]:
            style = "bold red"
        elif not gemms:
            style = "yellow"
        table.add_row(*map(Text, cells), style=style)
    return table


def _verdict(report: Report) -> tuple[str, str]:
    """Return the first line and its style."""
    against = "your baseline" if report.get("has_baseline") else "plain XLA, which is this step with our layers off"
    if report["repeats_work"]:
        excess = report["flops"] / max(1, report["plain"]["flops"])
        return f"REPEATED WORK: each device does {excess:.2f} times the arithmetic of {against}.", "bold red"
    if report.get("plain_repeats_work") and not report["has_baseline"]:
        excess = report["plain"]["flops"] / max(1, report["flops"])
        cause = f"with our layers off, each device does {excess:.2f} times the arithmetic, so that step is no yardstick"
        return f"NO VERDICT: {cause}. Pass your model without te_cgemm as baseline=.", "bold"
    speedup = report.get("speedup")
    if speedup is None:
        return f"{report['exposed_fraction']:.1%} of the step waits for the link (modelled).", "bold"
    should_overlap = any(transfer["is_meant_to_hide"] for transfer in report["collectives"])
    if should_overlap and not _overlaps(report):
        return "NO VERDICT: nothing in this schedule overlaps, so its times say little.", "bold"
    speed = f"{speedup:.2f} times the speed of {against} (modelled)."
    if abs(speedup - 1) < _MODEL_ERROR:
        return f"NO GAIN: {speed}", "bold"
    if speedup > 1:
        return f"FASTER: {speed}", "bold green"
    return f"SLOWER: {speed}", "bold red"


def _remarks(report: Report) -> Iterator[str]:
    for reason in dict.fromkeys(layer["reason"] for layer in report["layers"]):
        if reason.startswith(LEFT_TO_XLA):
            yield f"A layer is {reason}"
    if report.get("plain_repeats_work") and report["has_baseline"]:
        excess = report["plain"]["flops"] / max(1, report["flops"])
        yield f"REPEATED WORK in your baseline: each device does {excess:.2f} times the arithmetic of this step."
    if report.get("has_whole_residual"):
        yield (
            "Nothing splits the residual by sequence, and most of the gain needs that. Constrain it to (dp, tpsp, -) "
            "between the layers."
        )
    notes = Counter(transfer["note"] for transfer in report["collectives"] if transfer["note"])
    for note, count in notes.items():
        yield f"{note.upper()}: {count} collective(s). The details list them."
    for what, count in report["unpriced"].items():
        yield f"Not priced, beyond its memory traffic: {count} x {what}"
    if report["collectives"] and not _overlaps(report):
        yield "No collective runs beside a GEMM. On CPU none ever does: compile for GPUs, or use --target h100."
    plain = report.get("plain", {})
    if added := plain.get("added_options"):
        yield f"The plain step was fastest with {' '.join(f'--{name}={value}' for name, value in added.items())}"
    for assumption in report["assumptions"]:
        yield f"Assumed: {assumption}"
    for warning in report["warnings"]:
        yield f"WARNING: {warning}"
    if plain.get("warnings"):
        yield "WARNING: Plain XLA's step does not fit, so the comparison says little."


def _overlaps(report: Report) -> bool:
    return any(transfer["hidden_behind"] for transfer in report["collectives"])


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}"


def _say(console: Console, line: str, style: str | None = None) -> None:
    console.print(line, style=style, soft_wrap=True, markup=False, highlight=False)
