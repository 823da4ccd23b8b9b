"""The plain summaries, over all models and kinds of step: bricks, categories and tiles."""

from collections import defaultdict
from collections.abc import Sequence

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow
from otel_opscope.report.layout import ABSENT, Table, as_text, boxed, percent, plural, table

_TILE_HEADER = ("tile", "samples", "avg µs", "GFLOP/s", "FLOP/byte", "elements a sample")


def summary(profile: Aggregates) -> str:
    lines = [_totals(profile)]
    for label in ("name", "category"):
        for rows in _tables(profile.bricks, label):
            lines += ["", *rows]
    return as_text(lines)


def category_table(profile: Aggregates) -> str:
    lines = [line for rows in _tables(profile.bricks, "category") for line in boxed(rows)]
    return as_text(lines or ["No bricks were timed."])


def _totals(profile: Aggregates) -> str:
    if not any(row.count for row in (*profile.steps, *profile.bricks)):
        return "No steps or bricks were timed."
    clocks = {row.clock for row in profile.bricks}
    total_ns = sum(row.total_ns for row in profile.steps) or max(
        (sum(row.total_ns for row in profile.bricks if row.clock == clock) for clock in clocks),
        default=0,
    )
    tokens = profile.tokens["output"] or sum(row.computed_tokens for row in profile.steps)
    elements = sum(row.elements or 0 for row in profile.bricks)
    if elements and total_ns and not profile.steps:  # what trueno's summary calls tokens
        rate = elements * 1e9 / total_ns
        return f"Total: {elements} elements, {total_ns / 1e3:.2f} µs, {rate:.1f} elements/s"
    if not tokens and total_ns and (items := sum(row.items for row in profile.steps)):
        rate = items * 1e9 / total_ns
        return f"Total: {plural(items, 'item')}, {total_ns / 1e3:.2f} µs, {rate:.1f} items/s"
    if not (tokens and total_ns):
        return f"Total: {total_ns / 1e3:.2f} µs"
    rate = tokens * 1e9 / total_ns
    return f"Total: {plural(tokens, 'token')}, {total_ns / 1e3:.2f} µs, {rate:.1f} tok/s"


def _tables(bricks: Sequence[BrickRow], label: str) -> list[list[str]]:
    """A table for each clock, since shares add up only within one."""
    clocks = sorted({row.clock for row in bricks})
    tables = []
    for clock in clocks:
        groups: dict[str, list[BrickRow]] = defaultdict(list)
        for row in bricks:
            if row.clock == clock:
                groups[getattr(row, label)].append(row)
        totals = {name: sum(row.total_ns for row in rows) for name, rows in groups.items()}
        whole_ns, cells = sum(totals.values()), []
        for name in sorted(totals, key=lambda name: (-totals[name], name)):
            calls = sum(row.count for row in groups[name])
            mean = f"{totals[name] / calls / 1e3:.2f}" if calls else ABSENT
            samples = str(sum(row.samples for row in groups[name]))
            cells.append((name, mean, percent(totals[name], whole_ns), samples))
        title = "brick" if label == "name" else label
        if clocks != ["host"]:
            title += f" ({clock} clock)"
        tables.append(table((title, "avg µs", "share", "samples"), cells))
    return tables


def tile_table(profile: Aggregates) -> str:
    return as_text(tile_rows(profile).lines() or ["No tiles were timed."])


def tile_rows(profile: Aggregates) -> Table:
    rows = [
        (
            row.level,
            f"{row.count:,}",
            _ratio(row.total_ns, 1e3 * row.count),
            _ratio(row.flops, max(0, row.total_ns - row.uncosted_ns)),
            _ratio(row.intensity, 1),
            _ratio(row.elements_a_call, 1, decimals=0),
        )
        for row in profile.tiles_by_level()
    ]
    return Table("Tiles", _TILE_HEADER, rows)


def _ratio(amount: float | None, per: float, decimals: int = 2) -> str:
    return ABSENT if amount is None or not per else f"{amount / per:,.{decimals}f}"
