"""A diff as JSON, for programs.

`sections` has an entry for each kind of step, the one that lost most time first, and that one's
keys are repeated at the top level. Each time is for one `unit`. What is unknown is null.
"""

import json
from typing import Any

from otel_opscope.report.diff import wording
from otel_opscope.report.diff.change import Change, Comparison, Side
from otel_opscope.report.diff.profiles import Diff

FORMAT, VERSION = "opscope-diff", 1
_TIMES = [f"{name}_seconds" for name in ("before", "after", "change", "load", "noise")]
_NO_SECTION: dict[str, Any] = {
    **dict.fromkeys(("summary", "unit", "before", "after", "verdict", "real_change_percent")),
    **dict.fromkeys(_TIMES),
    **{"bricks": [], "categories": [], "differences": [], "notes": []},
}


def diff_json(diff: Diff) -> str:
    sections = [_section(each) for each in diff.comparisons]
    first, cause = sections[0] if sections else _NO_SECTION, diff.cause
    document = {
        "format": FORMAT,
        "version": VERSION,
        "cause": {key: getattr(cause, key) for key in ("kind", "name", "share", "evidence")},
        "slowdown": {
            "model": cause.model,
            "percent": None if cause.slower is None else 100 * cause.slower,
            "since_unix_seconds": cause.since_unix_seconds,
            "until_unix_seconds": cause.until_unix_seconds,
        },
        "sources": diff.sources,
        "parts": diff.parts,
        **first,
        "differences": [*diff.differences, *first["differences"]],
        "notes": [*filter(None, [diff.remark]), *first["notes"]],
        "sections": sections,
    }
    return json.dumps(document, indent=2) + "\n"


def _section(comparison: Comparison) -> dict[str, Any]:
    whole = comparison.whole
    total = _figures(whole) if whole else dict.fromkeys((*_TIMES, "verdict"))
    return {
        "summary": wording.headline(comparison),
        "unit": comparison.unit,
        "before": _side(comparison.before),
        "after": _side(comparison.after),
        **total,
        "real_change_percent": comparison.real_percent,
        "bricks": [
            {
                "name": part.name,
                "category": part.category or None,
                **_figures(part),
                "work_seconds": _seconds(part.work_ns),
                "efficiency_seconds": _seconds(part.efficiency_ns),
            }
            for part in comparison.parts
        ],
        "categories": [{"name": x.name, **_figures(x)} for x in comparison.categories],
        "differences": list(wording.differences(comparison)),
        "notes": list(wording.notes(comparison)),
    }


def _figures(change: Change) -> dict[str, Any]:
    times = change.before_ns, change.after_ns, change.ns, change.load_ns, change.noise_ns
    return {**dict(zip(_TIMES, map(_seconds, times), strict=True)), "verdict": change.verdict}


def _side(side: Side) -> dict[str, Any]:
    counts = {key: getattr(side, key) for key in ("model", "step", "steps", "detailed", "tokens")}
    counts["engine"] = side.engine
    return {**counts, **vars(side.load), "set_aside_seconds": _seconds(side.set_aside_ns)}


def _seconds(ns: float | None) -> float | None:
    return None if ns is None else ns / 1e9
