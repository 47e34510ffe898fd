"""An explanation's JSON, for people."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def show(report: Mapping[str, Any], console: Console) -> None:
    def say(line: str, style: str | None = None) -> None:
        console.print(line, style=style, soft_wrap=True, markup=False, highlight=False)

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
        say(f"{call}: {layer['forward']} forward, {layer['backward']} backward; {layer['reason']}")
    us = {name: f"{report[f'{name}_seconds'] * 1e6:,.0f}" for name in ("gemm", "kernel", "link", "exposed")}
    say(
        f"Modelled step: {report['seconds'] * 1e6:,.0f} us. GEMMs {us['gemm']}, other kernels {us['kernel']}, "
        f"link {us['link']}, of which exposed {us['exposed']} ({report['exposed_fraction']:.1%} of the step).",
        "bold",
    )
    if by_axes := [
        f"{axes} {seconds * 1e6:,.0f} us" for axes, seconds in report["exposed_seconds_by_axes"].items() if axes
    ]:
        say(f"Exposed by mesh axis: {', '.join(by_axes)}.")
    if memory := report["memory"]:
        say(f"Memory: peak {memory['peak_bytes'] >> 20:,} MiB, temporary {memory['temporary_bytes'] >> 20:,} MiB.")
    for what, count in report["unpriced"].items():
        say(f"Not priced, beyond its memory traffic: {count} x {what}", "yellow")
    if report["collectives"] and not any(each["hidden_behind"] for each in report["collectives"]):
        say(
            "No collective runs beside a GEMM. On CPU none ever does: compile for GPUs, or use --target h100.", "yellow"
        )
    for assumption in report["assumptions"]:
        say(f"Assumed: {assumption}", "yellow")
    for warning in report["warnings"]:
        say(f"WARNING: {warning}", "bold yellow")
