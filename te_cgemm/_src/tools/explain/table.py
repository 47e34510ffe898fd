"""An explanation's JSON, for people."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from te_cgemm._src.core.choice import LEFT_TO_XLA

Report = Mapping[str, Any]
_EVEN = 0.01  # A smaller gain or loss is within the model's error.


def show(report: Report, console: Console) -> None:
    """The first screen: the verdict, the totals, and a row for each layer."""
    _say(console, *_verdict(report))
    totals = Table(
        "modelled, for one device", "time, us", "GFLOP", "link, MiB", "exposed, us", "peak, MiB", box=box.SIMPLE_HEAD
    )
    for title, each in (("with te_cgemm", report), ("plain XLA", report.get("plain"))):
        if each:
            work = f"{each['flops'] / 1e9:,.1f}", f"{each['link_bytes'] / 2**20:,.1f}"
            peak = f"{each['memory']['peak_bytes'] >> 20:,}" if each["memory"] else "-"
            totals.add_row(title, _us(each["seconds"]), *work, _us(each["exposed_seconds"]), peak)
    layers = Table(
        "layer", "x", "backend", "GFLOP", "link, us", "exposed, us", "in plain XLA", "note", box=box.SIMPLE_HEAD
    )
    layers.columns[0].overflow = "fold"
    for row in report["by_layer"]:
        excess = row["flops"] / row["plain_flops"] if report["repeats_work"] and row["plain_flops"] else 1
        note = f"{excess:.1f} TIMES THE FLOPS" if excess >= 1.05 else ""
        times = (
            _us(row[key]) if key in row else "-" for key in ("link_seconds", "exposed_seconds", "plain_exposed_seconds")
        )
        cells = (row["name"], str(row["count"]), ", ".join(row["backends"]) or "-", f"{row['flops'] / 1e9:,.1f}")
        layers.add_row(*map(Text, (*cells, *times, note)), style="bold red" if note else None)
    console.print(totals, layers)
    for remark in _remarks(report):
        _say(console, remark, "yellow")


def show_details(report: Report, console: Console) -> None:
    headings = ("layer", "pass", "collective", "axis", "x", "MiB", "hidden behind", "us", "exposed", "note")
    table = Table(*headings, box=box.SIMPLE_HEAD, title="Modelled times, for one of x repeats", title_justify="left")
    for each in report["collectives"]:
        gemms = each["hidden_behind"]
        behind = "nothing" if not gemms else gemms[0] + f" +{len(gemms) - 1}" * (len(gemms) > 1)
        origin = (
            each["layer"] or "-",
            each["phase"],
            each["kind"],
            "+".join(each["axes"]) or "-",
            str(each["repeats"]),
        )
        times = (f"{each['seconds'] * 1e6:.0f}", f"{each['exposed_seconds'] * 1e6:.0f}")
        cells = (*origin, f"{each['bytes'] / 2**20:.1f}", behind, *times, each["note"].upper())
        table.add_row(*map(Text, cells), style="bold red" if each["note"] else None if gemms else "yellow")
    console.print(table)
    for layer in report["layers"]:
        call = f"{layer['op']} of {tuple(layer['tokens'])} tokens, kernel {tuple(layer['kernel'])}"
        _say(console, f"{call}: {layer['forward']} forward, {layer['backward']} backward; {layer['reason']}")
    busy = (_us(report[f"{name}_seconds"]) for name in ("gemm", "kernel", "link"))
    _say(console, "GEMMs take {} us, other kernels {} us and transfers {} us.".format(*busy))
    _say(console, f"The GEMMs lose {_us(report['contention_seconds'])} us more to the SMs that transfers hold.")
    if by_axes := [f"{axes} {_us(seconds)} us" for axes, seconds in report["exposed_seconds_by_axes"].items() if axes]:
        _say(console, f"Exposed by mesh axis: {', '.join(by_axes)}.")


def _verdict(report: Report) -> tuple[str, str]:
    if report["repeats_work"]:
        excess = report["flops"] / max(1, report["plain"]["flops"])
        return f"REPEATED WORK: each device does {excess:.2f} times the arithmetic of plain XLA.", "bold red"
    if (speedup := report.get("speedup")) is None:
        return f"{report['exposed_fraction']:.1%} of the step waits for the link (modelled).", "bold"
    overlaps = any(each["is_meant_to_hide"] for each in report["collectives"])
    if overlaps and not any(each["hidden_behind"] for each in report["collectives"]):
        return "NO VERDICT: nothing in this schedule overlaps, so its times say little.", "bold"
    word = "NO GAIN" if abs(speedup - 1) < _EVEN else "FASTER" if speedup > 1 else "SLOWER"
    style = {"FASTER": "bold green", "SLOWER": "bold red"}.get(word, "bold")
    return f"{word}: {speedup:.2f} times the speed of plain XLA (modelled).", style


def _remarks(report: Report) -> Iterator[str]:
    for reason in dict.fromkeys(layer["reason"] for layer in report["layers"]):
        yield from [f"A layer is {reason}"] * reason.startswith(LEFT_TO_XLA)
    for note, count in Counter(each["note"] for each in report["collectives"] if each["note"]).items():
        yield f"{note.upper()}: {count} collective(s). The details list them."
    for what, count in report["unpriced"].items():
        yield f"Not priced, beyond its memory traffic: {count} x {what}"
    if report["collectives"] and not any(each["hidden_behind"] for each in report["collectives"]):
        yield "No collective runs beside a GEMM. On CPU none ever does: compile for GPUs, or use --target h100."
    if added := report.get("plain", {}).get("added_options"):
        yield f"Plain XLA was fastest with {' '.join(f'--{name}={value}' for name, value in added.items())}"
    yield from (f"Assumed: {assumption}" for assumption in report["assumptions"])
    yield from (f"WARNING: {warning}" for warning in report["warnings"])
    if report.get("plain", {}).get("warnings"):
        yield "WARNING: Plain XLA's step does not fit, so the comparison says little."


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}"


def _say(console: Console, line: str, style: str | None = None) -> None:
    console.print(line, style=style, soft_wrap=True, markup=False, highlight=False)
