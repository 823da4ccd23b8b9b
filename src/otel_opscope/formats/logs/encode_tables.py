"""Reads the encode tables that rlx-metal, or our own `encode_profile`, prints among a log's lines.

rlx-metal prints one for each step under `RLX_METAL_ENCODE_PROFILE=1`. Their rows are added up as
thunks. Times have two decimals of a millisecond, so a row that says `0.00` adds only its count. A
log has no wall or GPU time, so it gives no steps.

A table whose rows fall short of its total is a warning, or an error if it is the last. Rows that
exceed the total are counted, with a warning. Another line that ends in three numbers is taken for a
row only if it fits in the total, or keeps the table's columns.
"""

import re
from dataclasses import dataclass

from otel_opscope.data.vocabulary import NO_STEP, as_label
from otel_opscope.formats.logs.tally import Reject, Tally
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.text.log_noise import prefix_pattern, writer_of

_TITLE = re.compile(
    r"ENCODE\s+profile\s+\((?:CPU encode time,\s*(\S+)\s+ms total\)|CPU|C?P?\s*$)", re.IGNORECASE
)
_SIGN = re.compile(_TITLE.pattern.encode(), re.IGNORECASE)
_RUNTIME = re.compile(r"\[(rlx-metal|opscope)\]\s*$", re.IGNORECASE)
_HEADER = re.compile(r"thunk\s+count\s+ms\s+pct\s*$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|nan|inf)%?", re.IGNORECASE)
_DECIMAL = re.compile(r"\d{1,15}(\.\d+)?", re.ASCII)
_HALF_A_DIGIT_MS, _HALF_A_DIGIT_PERCENT = 0.00501, 0.0501
_MAX_WRITERS = 256
_LONGEST_PREFIX = 512


def recognises(head: bytes) -> bool:
    return bool(_SIGN.search(head))


@dataclass
class _Table:
    """How much of one table has been read, to check its rows against its stated total."""

    line: int
    total_ms: float
    prefix: re.Pattern[str] | None = None
    """Learned from the header, and None before it."""
    prefix_words: int = 0
    rows: int = 0
    ms: float = 0
    percent: float = 0
    interrupted: bool = False
    """Whether another line has come since its last row."""
    is_over: bool = False
    """Whether its rows have passed its total."""
    has_ended: bool = False

    @property
    def is_whole(self) -> bool:
        by_time = self.ms >= self.total_ms - _HALF_A_DIGIT_MS * (self.rows + 1)
        by_share = self.percent >= 100 - _HALF_A_DIGIT_PERCENT * self.rows
        return self.rows > 0 and (by_time or by_share)

    def has_room(self, ms: float, percent: float) -> bool:
        by_time = self.ms + ms <= self.total_ms + _HALF_A_DIGIT_MS * (self.rows + 2)
        return by_time and self.percent + percent <= 100 + _HALF_A_DIGIT_PERCENT * (self.rows + 1)

    def name(self, text: str) -> str:
        """A row's name, which may hold spaces, less the log prefix that the header had."""
        if self.prefix and (prefix := self.prefix.match(text)):
            return text[prefix.end() :].strip()
        return text.split(None, self.prefix_words)[-1].strip()


class EncodeTables:
    """Adds up a log's encode tables. A row counts as it arrives, since nothing marks a table's end.

    Processes that share a log may interleave their lines, so each has its own latest table.
    """

    def __init__(self, tally: Tally, options: ReadOptions, reject: Reject) -> None:
        self.tally, self._options, self._reject = tally, options, reject
        self._tables: dict[str, _Table] = {}  # by writer, the newest last

    def take(self, number: int, line: str) -> None:
        try:
            if "(" in line and (title := _TITLE.search(line)):
                self._take_title(number, title)
            elif not self._tables:
                return
            elif header := _HEADER.search(line):
                self._take_header(line[: header.start()])
            else:
                self._take_row(self._table_of(line), number, line)
        except ValueError as error:
            self._reject("line", error)

    def finish(self) -> None:
        if self._tables:
            _, last = self._tables.popitem()
            for table in self._tables.values():
                self._end(table)
            if not (last.has_ended or last.is_whole):
                self._reject("table", ValueError(f"the {_shortfall(last)}"))
        self._tables.clear()

    def _table_of(self, line: str) -> _Table:
        """The table of the line's writer, or else the newest table."""
        writer = next(reversed(self._tables))
        if len(self._tables) > 1:
            start = writer_of(line[:_LONGEST_PREFIX])
            writer = max(filter(start.startswith, self._tables), key=len, default=writer)
        return self._tables[writer]

    def _take_title(self, number: int, title: re.Match[str]) -> None:
        writer = writer_of(_RUNTIME.sub("", title.string[: title.start()]))
        if writer in self._tables:
            self._end(self._tables.pop(writer))
        elif len(self._tables) >= _MAX_WRITERS:
            self._end(self._tables.pop(next(iter(self._tables))))
        if title[1] is None:
            raise ValueError(f"line {number}: the encode table's title is cut short")
        self._tables[writer] = _Table(number, _decimal(title[1], number, "the total"))

    def _take_header(self, prefix: str) -> None:
        if writer_of(prefix) not in self._tables:  # these prefixes do not tell writers apart
            for writer in list(self._tables)[:-1]:
                self._end(self._tables.pop(writer))
        table = self._table_of(prefix)
        if table.prefix:  # the runtime prints its GPU times under the same header
            self._end(table)
        else:
            table.prefix, table.prefix_words = prefix_pattern(prefix), len(prefix.split())

    def _take_row(self, table: _Table, number: int, line: str) -> None:
        if table.has_ended or not table.prefix:
            return
        cells = line.rsplit(None, 3)
        if not _is_row(table, cells, line):
            table.interrupted = table.rows > 0
            return
        numbers = [*cells[1:3], cells[3][:-1]]
        count, ms, percent = map(_decimal, numbers, [number] * 3, ("count", "ms", "pct"))
        if not (count and count.is_integer()):
            raise ValueError(
                f"line {number}: count must be a whole number from 1 up, not {cells[1]}"
            )
        if not (table.is_over or table.has_room(ms, percent)):
            table.is_over = True
            self._options.warn(
                f"The rows of the encode table at line {table.line} exceed its total"
            )
        table.rows, table.ms, table.percent = table.rows + 1, table.ms + ms, table.percent + percent
        table.interrupted = False
        name = as_label(table.name(cells[0]), "name")
        self.tally.sums("thunks", "", NO_STEP, name).add_total(int(count), round(ms * 1e6))

    def _end(self, table: _Table) -> None:
        if not (table.has_ended or table.is_whole):
            self.tally.dropped["table", "bad_input"] += 1
            self._options.warn(f"The {_shortfall(table)}")
        table.has_ended = True


def _is_row(table: _Table, cells: list[str], line: str) -> bool:
    """Whether a line that ends in numbers is a row: it fits in the total, or keeps the columns."""
    if len(cells) < 4 or cells[3][-1] != "%" or not all(map(_NUMBER.fullmatch, cells[1:])):
        return False
    count, ms, percent = cells[1:]
    keeps_columns = line.rstrip().endswith(f" {count:>6} {ms:>10} {percent:>7}")
    if keeps_columns and not (table.interrupted and table.is_whole):
        return True
    if not all(map(_DECIMAL.fullmatch, (count, ms, percent[:-1]))):
        return not table.is_whole  # a damaged one
    return table.has_room(float(ms), float(percent[:-1]))


def _shortfall(table: _Table) -> str:
    rows = f"its rows hold {table.ms:.2f} of {table.total_ms:.2f} ms"
    return f"encode table at line {table.line} is cut short: {rows}"


def _decimal(text: str, line: int, what: str) -> float:
    if not _DECIMAL.fullmatch(text):
        raise ValueError(f"line {line}: {what} must be a number from 0 up, not {text!r:.40}")
    return float(text)
