"""Everything that the page shows, as plain data. Amounts are for one token, or else one step."""

from typing import Any

from otel_opscope.data.close_up import CloseUp, shown_steps
from otel_opscope.data.profile import Aggregates
from otel_opscope.report import text
from otel_opscope.report.advice import advise, gain_text
from otel_opscope.report.layout import Table, printable
from otel_opscope.report.losses import Loss, Section, by_scope, sections
from otel_opscope.report.page.formulas import FORMULAS
from otel_opscope.report.page.roofline import roofline
from otel_opscope.report.pgo import pgo_tables, pgo_verdict
from otel_opscope.report.remarks import on_bricks, on_floors
from otel_opscope.report.steps import gpu_remarks


def view(profile: Aggregates, source: str, made_unix_seconds: float) -> dict[str, Any]:
    return _figures(profile) | {"source": printable(source), "made_unix_seconds": made_unix_seconds}


def _figures(profile: Aggregates) -> dict[str, Any]:
    if pgo := profile.pgo:
        return _whole(pgo_verdict(pgo), pgo_tables(pgo))
    found, close_up = sections(profile), profile.close_up
    layers, shapes = by_scope(close_up.layers), by_scope(close_up.shapes)
    steps = by_scope(close_up.steps)
    shown = []
    for section in found:
        scope = section.model, section.kind
        own = CloseUp(tuple(layers[scope]), tuple(shapes[scope]), shown_steps(steps[scope]))
        shown.append(_section(profile, section, own))
    verdict = text.verdict(found[0]) if found else text.without_sections(profile)
    return _whole(verdict, text.other_tables(profile)) | {
        "sections": shown,
        "roofline": roofline(profile),
        "formulas": FORMULAS,
        "notes": list(text.notes(profile)),
    }


def _whole(verdict: str, tables: list[Table]) -> dict[str, Any]:
    filled = [each._asdict() for each in tables if each.rows]
    return {"verdict": verdict, "tables": filled, "sections": [], "roofline": None, "notes": []}


def _section(profile: Aggregates, section: Section, close_up: CloseUp) -> dict[str, Any]:
    steps, alone = section.steps, section.detailed_alone
    is_sampled = section.timed.is_sampled
    groups = _groups(section) + (_groups(alone, " of the detailed steps") if alone else [])
    return {
        "model": section.model,
        "kind": section.kind,
        "title": printable(section.title),
        "verdict": text.verdict(section),
        "facts": text.facts(section),
        "rate": text.rate(section, section.time_ns),
        "allowed": _allowed(section),
        "on_speed": [*map(printable, on_floors(profile, section)), *gpu_remarks(section)],
        "on_bricks": list(on_bricks(section)),
        "detailed": [steps.detailed, steps.count] if steps and is_sampled else None,
        "advice": [
            each._asdict() | {"gain": gain_text(section, each)} for each in advise(profile, section)
        ],
        "groups": groups,
        "layers": close_up.layers,
        "shapes": close_up.shapes,
        "steps": close_up.steps,
    }


def _allowed(section: Section) -> dict[str, Any] | None:
    if (allowed := section.allowed) is None or not section.time_ns:
        return None
    reached = allowed.ns / section.time_ns
    return allowed._asdict() | {"rate": text.rate(section, allowed.ns), "reached": reached}


def _groups(section: Section, whose: str = "") -> list[dict[str, Any]]:
    """The bricks of each clock, and the thunks, whose shares each add up to one."""
    count, unit = section.unit
    return [
        {"of": of, "unit": unit + whose, "rows": [_row(loss.per(count)) for loss in losses]}
        for of, losses in [*section.ranked_by_clock.items(), ("thunks", section.thunks)]
        if losses
    ]


def _row(loss: Loss) -> dict[str, Any]:
    return {name.removesuffix("_ns"): value for name, value in vars(loss).items()}
