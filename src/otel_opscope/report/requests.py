"""Tables of requests: their mean times, their phases, and cached and drafted tokens."""

from collections import defaultdict
from dataclasses import replace

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import (
    MODEL_PHASE,
    POSTPROCESS,
    PREPROCESS,
    REQUEST,
    PhaseRow,
    RequestRow,
    merge_rows,
)
from otel_opscope.report.layout import ABSENT, Table, duration, percent, printable

REQUEST_PARTS = ("waiting", "prefill", "decode")
_PLACES = {PREPROCESS: 0, MODEL_PHASE: 1, POSTPROCESS: 2}


def request_table(profile: Aggregates) -> Table:
    counted = [row for row in profile.requests if row.count]
    parts = [part for part in REQUEST_PARTS if any(getattr(row, part).count for row in counted)]
    rows = [
        (
            row.model,
            _operation(row),
            f"{row.count:,}",
            *(duration(getattr(row, each).mean_ns) for each in ("duration", "first_token", *parts)),
        )
        for row in counted
    ]
    header = ("model", "operation", "requests", "mean", "mean to first token", *parts)
    return Table("Requests", header, rows, left=(0, 1))


def spared_table(profile: Aggregates) -> Table:
    """Cached prompt tokens and accepted drafts, for each model whose engine knows of either."""
    rows = []
    for row in merge_rows(replace(each, step="") for each in profile.steps):
        drafts = (row.accepted_drafts or 0) + (row.rejected_drafts or 0)
        shares = (row.cached_tokens, row.input_tokens or 0), (row.accepted_drafts or 0, drafts)
        cells = [
            (f"{part:,} ({percent(part, whole)})", f"{whole - part:,}")
            if whole and part is not None
            else (ABSENT, ABSENT)
            for part, whole in shares
        ]
        if any(pair[0] != ABSENT for pair in cells):
            rows.append((row.model, *cells[0], *cells[1]))
    header = ("model", "prompt tokens cached", "computed", "drafts accepted", "rejected")
    return Table("Cached and drafted tokens", header, rows)


def request_phase_table(profile: Aggregates) -> Table:
    rows = [
        (model, row.name, f"{row.count:,}", duration(row.total_ns), _share(row, phases))
        for model, phases in request_phases(profile).items()
        for row in phases
    ]
    header = ("requests of", "phase", "calls", "time", "share")
    return Table("Phases of requests", header, rows, left=(0, 1))


def request_phase_lines(profile: Aggregates) -> list[str]:
    return [
        printable(f"Requests of {model}: " + "  ".join(f"{x.name} {_share(x, rows)}" for x in rows))
        for model, rows in request_phases(profile).items()
    ]


def request_phases(profile: Aggregates) -> dict[str, list[PhaseRow]]:
    """The phases of each model's requests, in the order in which they run.

    Their step label is `request`. A model that has real steps of that name is left out.
    """
    found = defaultdict(list)
    users = {row.model for row in profile.steps if row.step == REQUEST}
    for row in sorted(profile.phases, key=lambda row: _PLACES.get(row.name, len(_PLACES))):
        if row.step == REQUEST and row.model not in users:
            found[row.model].append(row)
    return dict(sorted(found.items()))


def _share(row: PhaseRow, phases: list[PhaseRow]) -> str:
    return percent(row.total_ns, sum(each.total_ns for each in phases))


def _operation(row: RequestRow) -> str:
    return f"{row.operation} (failed: {row.error})" if row.error else row.operation
