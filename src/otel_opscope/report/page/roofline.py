"""The log-log roofline, plotted by pygal. No user's text goes in: the page adds the names."""

import sys
from collections.abc import Iterable
from functools import cache
from heapq import nlargest
from importlib import import_module
from math import ceil, floor, log10
from operator import attrgetter
from typing import Any
from xml.etree.ElementTree import Element

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow, StepRow
from otel_opscope.report.layout import scaled

MAX_POINTS, _MAX_ROOFS, _MAX_TICKS = 250, 4, 8
_MARGIN, _MAX_PEAK = 1.4, 1e30
_time = attrgetter("total_ns")
_DRAWN = ("g", "path", "text", "circle")
_LAYERS = ("plot", "plot overlay")
Roof = tuple[float, float]
"""FLOP/s and bytes/s. Where only the bandwidth is known, the first is 0."""


def roofline(profile: Aggregates) -> dict[str, Any] | None:
    costed = [row for row in profile.bricks if row.intensity and row.costed_ns]
    rows = nlargest(MAX_POINTS, costed, key=_time)
    steps = (row for row in profile.steps if row.flops and row.bytes and row.costed_ns)
    points = [*map(_brick_point, rows), *map(_step_point, nlargest(MAX_POINTS, steps, key=_time))]
    if not points:
        return None
    roofs = _roofs(profile, rows)
    return {
        "points": points,
        "omitted": len(costed) - len(rows),
        "roofs": [{"flops": f, "bytes": b, "names": names} for (f, b), names in roofs.items()],
        **_plot([(each["intensity"], each["rate"]) for each in points], list(roofs)),
    }


def _brick_point(row: BrickRow) -> dict[str, Any]:
    place = " ".join(filter(None, (row.device, row.dtype)))
    return _point(row) | {"name": row.name, "place": place, "bottleneck": row.bottleneck}


def _step_point(row: StepRow) -> dict[str, Any]:
    """A point for all the steps of a kind, so that a model with no bricks has a roofline too."""
    return _point(row) | {"name": "whole step", "is_step": True}


def _point(row: BrickRow | StepRow) -> dict[str, Any]:
    has_floor = row.floor_ns is not None and row.floored_ns
    return {
        "model": row.model,
        "kind": row.step,
        "intensity": (row.flops or 0) / (row.bytes or 1),
        "rate": (row.flops or 0) * 1e9 / row.costed_ns,
        "time": row.total_ns,
        "of_roof": (row.floor_ns or 0) / row.floored_ns if has_floor else None,
    }


def _roofs(profile: Aggregates, rows: list[BrickRow]) -> dict[Roof, list[str]]:
    """The roofs of the dtypes that are plotted, the busiest first."""
    ranks = {dtype: rank for rank, dtype in enumerate(dict.fromkeys(row.dtype for row in rows))}
    used = [peaks for peaks in profile.peaks if peaks.dtype in ranks] or profile.peaks
    roofs: dict[Roof, list[str]] = {}
    for peaks in sorted(used, key=lambda each: ranks.get(each.dtype, 0)):
        roof = peaks.flops_per_second or 0, peaks.bytes_per_second or 0
        # Beyond these, a float holds no axis.
        if roof[1] and all(1 <= peak <= _MAX_PEAK for peak in roof if peak):
            names = roofs.setdefault(roof, [])
            names += [peaks.dtype] if peaks.dtype and peaks.dtype not in names else []
    return dict(list(roofs.items())[:_MAX_ROOFS])


def _plot(points: list[tuple[float, float]], roofs: list[Roof]) -> dict[str, Any]:
    # A roof that is all slope has no ridge, so the chart must show it above some point.
    least = min(x for x, _ in points)
    ridges = [(flops / moved, flops) if flops else (least, least * moved) for flops, moved in roofs]
    xs, ys = zip(*points, *ridges, strict=True)
    left, right = min(xs) / _MARGIN**2, max(xs) * _MARGIN**4
    bottom, top = min(ys) / _MARGIN**2, max(ys) * _MARGIN**2
    left, right, bottom, top = *_two_decades(left, right), *_two_decades(bottom, top)
    chart = _pygal().XY(
        logarithmic=True,
        xrange=(left, right),
        range=(bottom, top),
        x_labels=_ticks(left, right),
        y_labels=_ticks(bottom, top),
        show_x_guides=True,
        show_legend=False,
        truncate_label=-1,
        css=[],
        js=[],
    )
    for (flops, moved), ridge in zip(roofs, ridges, strict=True):
        start, end = max(left, bottom / moved), min(right, top / moved)
        last = (right, flops) if flops else (end, min(top, end * moved))
        chart.add("", [(start, start * moved), ridge, last], show_dots=False)
    dots = [{"value": xy, "node": {"data-point": str(n)}} for n, xy in enumerate(points)]
    chart.add("", dots, stroke=False)
    layers = [each for each in chart.render_tree().iter() if each.get("class") in _LAYERS]
    area = layers[0][0]
    return {
        "size": [float(area.get("width")), float(area.get("height"))],
        "drawing": [node for layer in layers for node in _nodes(layer)],
    }


def _two_decades(low: float, high: float) -> tuple[float, float]:
    """Widens a range to at least two powers of ten, so that its axis can be read."""
    wider = 10 ** (max(0.0, 2 - log10(high / low)) / 2)
    return low / wider, high * wider


def _ticks(low: float, high: float) -> list[dict[str, Any]]:
    powers = range(ceil(log10(low)), floor(log10(high)) + 1)
    values = [10.0**power for power in powers[:: ceil(len(powers) / _MAX_TICKS)]]
    return [{"value": value, "label": _tick_label(value)} for value in values]


def _tick_label(value: float) -> str:
    if value < 1000:
        return f"{value:g}"
    number, prefix = scaled(value).split()
    return f"{float(number.replace(',', '')):g} {prefix}"


def _nodes(parent: Iterable[Element]) -> list[Any]:
    """SVG as lists of tag, attributes, text and children, so that the page parses no markup."""
    tags = ((each, str(each.tag).rpartition("}")[2]) for each in parent)
    return [
        [tag, dict(each.attrib), each.text, _nodes(each)] for each, tag in tags if tag in _DRAWN
    ]


@cache
def _pygal() -> Any:
    """Imports pygal without its old-style finder, which would warn on the host's failed imports."""
    is_ours = "pygal" not in sys.modules
    pygal = import_module("pygal")

    for finder in list(sys.meta_path) if is_ours else ():
        if type(finder).__module__ == "pygal":
            sys.meta_path.remove(finder)
    return pygal
