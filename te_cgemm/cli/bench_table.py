"""The benchmark's report, for people."""

import html
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from te_cgemm import winners

Report = dict[str, Any]
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("median us", lambda value: f"{value * 1e6:,.0f}"),
    "spread": ("IQR", lambda value: f"{value * 1e6:,.0f}"),
    "tokens_per_second": ("tokens/s", "{:,.0f}".format),
    "tflops_per_device": ("TFLOP/s", "{:.4g}".format),
    "utilization": ("of peak", "{:.1%}".format),
    "speedup": ("speed-up", "{:.2f}x".format),
    "cost": ("cost", "{:.3f}x".format),
    "link_seconds": ("link us", lambda value: f"{value * 1e6:,.0f}"),
    "over_limit": ("over limit", "{:.3f}x".format),
    "overlap_efficiency": ("overlap", "{:.0%}".format),
    "temporary_bytes": ("temp MiB", lambda value: f"{value / 2**20:,.1f}"),
    "peak_bytes": ("peak MiB", lambda value: f"{value / 2**20:,.1f}"),
}


def show(report: Report) -> None:
    console = Console(highlight=False, markup=False)
    console.width = max(console.width, 120)
    mesh = " x ".join(f"{axis} {size}" for axis, size in report["mesh"].items())
    scope = (
        "one rank's share, with no other rank" if report["transfers_left_out"] else f"{report['processes']} process(es)"
    )
    console.print(f"Measured on {report['device']}, {scope}, {mesh}, JAX {report['jax']}")
    for case in report["cases"]:
        keys = [key for key in _COLUMNS if any(row.get(key) is not None for row in case["candidates"])]
        console.print(f"\n{_title(case)}", style="bold")
        table = Table("", *(_COLUMNS[key][0] for key in keys), box=box.SIMPLE_HEAD, show_edge=False)
        for row in case["candidates"]:
            table.add_row(row["name"], *("" if row.get(key) is None else _COLUMNS[key][1](row[key]) for key in keys))
        console.print(table)
        for row in case["candidates"]:
            if "skipped" in row:
                console.print(f"{row['name']} {row['skipped']}", soft_wrap=True)
            if "tunings" in row:
                console.print(f"{row['name']} is tuned, forward and backward, to {row['tunings']}", soft_wrap=True)
    if "saved" in report:
        console.print(f"\nSaved. For auto to follow it, set {winners.VARIABLE}={report['saved']} on every rank.")
    for label, lines, style in (
        ("FAILED", report["failures"], "bold red"),
        ("WARNING", report["warnings"], "bold yellow"),
    ):
        for line in lines:
            console.print(f"{label}: {line}", style=style, soft_wrap=True)


def to_svg(report: Report) -> str:
    lines = [(f"Measured on {report['device']}. {' '.join(report['warnings'])}", 0.0, 0.0)]
    for case in report["cases"]:
        timed = [row for row in case["candidates"] if "seconds" in row]
        longest = max(row["seconds"] for row in timed)
        lines += [
            (_title(case), 0.0, 0.0),
            *((row["name"], row["seconds"], 600 * row["seconds"] / longest) for row in timed),
        ]
    parts = []
    for number, (label, seconds, width) in enumerate(lines):
        y, weight = 22 * number + 20, "normal" if seconds else "bold"
        parts.append(f'<text x="{30 if seconds else 10}" y="{y}" font-weight="{weight}">{html.escape(label)}</text>')
        if seconds:
            parts.append(f'<rect x="160" y="{y - 13}" width="{width:.1f}" height="16" fill="#2b6cb0"/>')
            parts.append(f'<text x="{166 + width:.1f}" y="{y}">{seconds * 1e6:,.0f} us</text>')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="900" height="{22 * len(lines) + 10}"'
    frame += ' font-family="sans-serif" font-size="13"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _title(case: Report) -> str:
    return f"{case['name']}, {case['pass']}: {', '.join(f'{name} {size}' for name, size in case['sizes'].items())}"
