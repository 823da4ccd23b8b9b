"""Numbers and tables as plain text."""

from collections.abc import Iterable, Sequence
from math import floor, log10
from typing import NamedTuple
from unicodedata import combining, east_asian_width

ABSENT = "-"
_PREFIXES = ((1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def printable(text: str) -> str:
    """Escapes control characters, so that a user's name cannot move the cursor or break a row."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def significant(value: float | None) -> str:
    """A number with three digits or more, or two below 1, and never in exponent form."""
    if value is None:
        return ABSENT
    size = abs(value)
    if 0 < size < 0.0995:
        return f"{value:.{1 - floor(log10(size))}f}"
    return f"{value:,.{0 if size >= 99.95 or not size else 1 if size >= 9.995 else 2}f}"


def scaled(value: float | None, unit: str = "") -> str:
    if value is None:
        return ABSENT
    size, prefix = next((pair for pair in _PREFIXES if value >= pair[0] * 0.9995), (1, ""))
    return f"{significant(value / size)} {prefix}{unit}".rstrip()


def duration(ns: float | None) -> str:
    if ns is None:
        return ABSENT
    units = ((1e9, "s"), (1e6, "ms"), (1e3, "µs"))
    size, unit = next((pair for pair in units if abs(ns) >= pair[0] * 0.9995), (1, "ns"))
    return f"{significant(ns / size)} {unit}"


def percent(part: float | None, whole: float | None) -> str:
    return ABSENT if part is None or not whole else f"{100 * part / whole:.1f}%"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + " and others" * (len(names) > most)


def width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, left: Sequence[int] = (0,)
) -> list[str]:
    """Aligned lines. Columns are flush right, except those in `left`."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(width, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        space = " " * (widths[column] - width(cell))
        return cell + space if column in left else space + cell

    return ["  ".join(pad(*pair) for pair in enumerate(row)).rstrip() for row in cells]


class Table(NamedTuple):
    """A titled table, which both the text report and the page show."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int] = (0,)

    def lines(self) -> list[str]:
        return table(self.header, self.rows, left=self.left) if self.rows else []


def boxed(lines: Sequence[str]) -> list[str]:
    """A table in a frame, with a rule under its header."""
    inner = max(map(width, lines))
    rule = "─" * (inner + 2)
    head, *body = (f"│ {line}{' ' * (inner - width(line))} │" for line in lines)
    return [f"┌{rule}┐", head, f"├{rule}┤", *body, f"└{rule}┘"]


def as_text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
