"""Timelines as an SVG picture or as a trace for Perfetto, and timings as bars."""

import html
import json
from collections.abc import Mapping, Sequence
from typing import Any

Spans = Sequence[Mapping[str, Any]]
_LANES = ("compute", "link", "network")
_COLOURS = {"gemm": "#2b6cb0", "kernel": "#a0aec0", "loop": "#6b46c1", "link": "#dd6b20"}
_LEGEND = {"gemm": "GEMM", "kernel": "other kernel", "link": "transfer", "loop": "rest of a loop"}
_BOLD = 'font-weight="bold"'
# In pixels.
_LEFT = 80
_WIDTH = 1000
_ROW = 26
_BETWEEN_PANELS = 44


def panels(ours: Mapping[str, Any], plain: Mapping[str, Any] | None) -> dict[str, Spans]:
    """Return the spans of each panel by its title, from the JSON of one or two explanations."""
    reports = {"te_cgemm": ours, "plain XLA": plain}
    return {title: report["spans"] for title, report in reports.items() if report}


def _lanes_of(timelines: Mapping[str, Spans]) -> tuple[str, ...]:
    uses_network = any(span["lane"] == "network" for spans in timelines.values() for span in spans)
    return _LANES if uses_network else ("compute", "link")


def to_trace(timelines: Mapping[str, Spans]) -> str:
    events: list[dict[str, Any]] = []
    for pid, (title, spans) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"{title} (modelled)"}})
        for tid, lane in enumerate(_lanes_of(timelines), 1):
            events.append({"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": lane}})
        for span in spans:
            place = {"pid": pid, "tid": _LANES.index(span["lane"]) + 1, "ts": span["start"] * 1e6}
            events.append({"ph": "X", "name": span["name"], "cat": span["kind"], "dur": span["seconds"] * 1e6, **place})
    return json.dumps({"traceEvents": events})


def to_svg(timelines: Mapping[str, Spans]) -> str:
    ends = {
        title: max((span["start"] + span["seconds"] for span in spans), default=0) for title, spans in timelines.items()
    }
    lanes = _lanes_of(timelines)
    pitch = _ROW * len(lanes) + _BETWEEN_PANELS
    scale = _WIDTH / (max(ends.values()) or 1)
    height = pitch * len(timelines) + 30
    parts = []
    for panel, (title, spans) in enumerate(timelines.items()):
        top = 30 + panel * pitch
        parts.append(_text(_LEFT, top - 8, f"{title}: {ends[title] * 1e6:,.0f} us, modelled", _BOLD))
        parts += [_text(10, top + row * _ROW + 16, lane) for row, lane in enumerate(lanes)]
        for span in spans:
            x = _LEFT + span["start"] * scale
            y = top + _LANES.index(span["lane"]) * _ROW
            tip = f"{span['name']}: {span['seconds'] * 1e6:.0f} us"
            parts.append(_box(x, y, span["seconds"] * scale, _ROW - 4, span["kind"], tip))
    for column, (kind, label) in enumerate(_LEGEND.items()):
        x = _LEFT + 130 * column
        parts += [_box(x, height - 24, 12, 12, kind, label), _text(x + 18, height - 13, label)]
    return _svg(parts, height)


def bars_to_svg(heading: str, groups: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    """Return a chart with a bar for each row that has a "name" and "seconds"."""
    y = 20
    parts = [_text(10, y, heading, _BOLD)]
    for title, rows in groups.items():
        y += _ROW
        parts.append(_text(10, y, title, _BOLD))
        timed = {row["name"]: row["seconds"] for row in rows if "seconds" in row}
        for name, seconds in timed.items():
            y += _ROW
            width = 800 * seconds / max(timed.values())
            parts += [_text(30, y, name), _box(160, y - 13, width, 16, "gemm", name)]
            parts.append(_text(166 + round(width), y, f"{seconds * 1e6:,.0f} us"))
    return _svg(parts, y + _ROW)


def _svg(parts: Sequence[str], height: int) -> str:
    frame = f'viewBox="0 0 {_LEFT + _WIDTH + 20} {height}" font-family="sans-serif" font-size="13"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([start, *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, kind: str, tip: str) -> str:
    place = f'x="{x:.2f}" y="{y}" width="{width:.2f}" height="{height}" stroke="white" stroke-width="0.5"'
    return f'<rect {place} fill="{_COLOURS.get(kind, _COLOURS["link"])}"><title>{html.escape(tip)}</title></rect>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{html.escape(words)}</text>'
