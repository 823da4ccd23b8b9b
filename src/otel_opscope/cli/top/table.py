"""Lays out the figures of one model's kind of step, fitted to a terminal's width."""

from rich.text import Text

from otel_opscope.report.layout import ABSENT, percent, plural, printable, table, width
from otel_opscope.report.losses import Loss, Section
from otel_opscope.report.text import BRICK_COLUMNS, batch_facts, brick_cells, category_times

_FIRST_TO_GO = ("FLOP/byte", "bytes", "FLOPs", "bottleneck", "of roof", "share", "lost")
_LEAST_NAME_WIDTH = 16


def section_lines(section: Section, columns: int) -> tuple[list[str], list[str]]:
    """The lines that stay in place, which end with the table's header, and the table's rows."""
    steps, whose = section.steps, ""
    counted = f"{plural(steps.count, 'step')} ({steps.detailed:,} detailed); " if steps else ""
    counted += "".join(f"{fact}; " for fact in batch_facts(section))
    if section.detailed_alone:
        section, whose = section.detailed_alone, " of the detailed steps alone"
    (count, unit), bricks = section.unit, section.main_bricks
    if not (losses := section.ranked if bricks else section.thunks):
        return [f"{counted}no bricks were timed"], []
    clock = f", {next(iter(section.bricks))} clock" if bricks else ", spent issuing ops"
    whole_ns, categories = sum(loss.time_ns for loss in bricks), category_times(bricks)
    shares = "  ".join(f"{name} {percent(ns, whole_ns)}" for name, ns in categories.most_common())
    rows = [dict(zip(BRICK_COLUMNS, cells, strict=True)) for cells in brick_cells(losses, count)]
    header, *body = _fitted("brick" if bricks else "thunk", losses, rows, columns)
    return [f"{counted}times are {unit}{whose}{clock}", *filter(None, [shares]), header], body


def _fitted(noun: str, losses: list[Loss], rows: list[dict[str, str]], columns: int) -> list[str]:
    """A table that fits. Whole columns go before a number is cut, and long names are shortened."""
    names = [printable(loss.name) for loss in losses]
    widths = {
        column: 2 + max(map(width, (column, *(row[column] for row in rows))))
        for column in BRICK_COLUMNS
        if any(row[column] not in (ABSENT, "unknown") for row in rows)
    }
    for column in _FIRST_TO_GO:
        if columns - sum(widths.values()) < min(_LEAST_NAME_WIDTH, max(map(width, names))):
            widths.pop(column, None)
    room = max(len(noun), columns - sum(widths.values()))
    cells = [
        (_shortened(name, room), *(row[column] for column in widths))
        for name, row in zip(names, rows, strict=True)
    ]
    return table((noun, *widths), cells)


def _shortened(name: str, room: int) -> str:
    text = Text(name)
    text.truncate(room, overflow="ellipsis")
    return text.plain
