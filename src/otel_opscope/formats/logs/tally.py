"""Adds up what a log holds as its lines go by, in memory that does not grow with its length."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from otel_opscope.data.distribution import BOUNDS_NS, FIRST_BUCKET, Distribution, Spread
from otel_opscope.data.profile import Aggregates, Peaks, distinct_peaks
from otel_opscope.data.rows import (
    BrickRow,
    DropRow,
    PhaseRow,
    RegionRow,
    StepRow,
    TileRow,
    combine,
    merge_rows,
)
from otel_opscope.data.vocabulary import FOLDED, OTHER_CATEGORY

Reject = Callable[[str, ValueError], None]
"""Told what a reader left out (a `line` or a `table`) and why. Reading goes on unless it raises."""

_ROWS: dict[str, Any] = {
    "steps": StepRow,
    "bricks": BrickRow,
    "thunks": RegionRow,
    "phases": PhaseRow,
    "kernels": RegionRow,
    "tiles": TileRow,
}
_FOLDED_LABELS = {"category": OTHER_CATEGORY, "device": "", "dtype": ""}
_NEVER_FOLDED = ("clock", "level")


@dataclass
class _Durations:
    count: int = 0
    total_ns: int = 0
    min_ns: int | None = None
    max_ns: int | None = None
    buckets: Counter[int] = field(default_factory=Counter)


class LoggedSums:
    """The sums of one row of a profile, as a log is read. They are named as the row's fields."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.labels = labels
        self._amounts: dict[str, Any] = {}
        self._durations: dict[str, _Durations] = {}

    def add(self, **amounts: float | str | Spread | None) -> None:
        for name, amount in amounts.items():
            if amount is not None:
                self._amounts[name] = combine(self._amounts.get(name), amount)

    def add_total(self, count: int, total_ns: int, name: str = "duration") -> _Durations:
        """Counts calls whose own durations are not known."""
        sums = self._durations.get(name) or self._durations.setdefault(name, _Durations())
        sums.count += count
        sums.total_ns += total_ns
        return sums

    def add_call(self, ns: int, name: str = "duration") -> None:
        sums = self.add_total(1, ns, name)
        sums.buckets[FIRST_BUCKET + bisect_left(BOUNDS_NS, ns)] += 1
        sums.min_ns = ns if sums.min_ns is None else min(ns, sums.min_ns)
        sums.max_ns = max(ns, sums.max_ns or 0)

    def row(self, kind: Any) -> Any:
        values = {**dict(zip(kind.LABELS, self.labels, strict=True)), **self._amounts}
        for name, sums in self._durations.items():
            buckets = tuple(sorted(sums.buckets.items()))
            values[name] = Distribution(**{**vars(sums), "buckets": buckets})
        if "floor_ns" in values:
            values["floor_ns"] = round(values["floor_ns"])
        if issubclass(kind, RegionRow):
            values["samples"] = values["duration"].count
        return kind(**values)


class Tally:
    """The rows that a log has added up to. Past `max_label_sets`, new labels share one row."""

    def __init__(self, max_label_sets: int | None = None) -> None:
        self.max_label_sets = max_label_sets
        self.peaks: set[Peaks] = set()
        self.requests_active: dict[str, int] = {}
        """By model, as of its newest step."""
        self.dropped: Counter[tuple[str, str]] = Counter()
        self._sums: dict[tuple[str, tuple[str, ...]], LoggedSums] = {}

    def sums(self, table: str, *labels: str) -> LoggedSums:
        full = self.max_label_sets is not None and len(self._sums) >= self.max_label_sets
        if full and (table, labels) not in self._sums and table != "tiles":
            self.dropped["label_set", "cap"] += 1
            labels = tuple(
                label if name in _NEVER_FOLDED else _FOLDED_LABELS.get(name, FOLDED)
                for name, label in zip(_ROWS[table].LABELS, labels, strict=True)
            )
        key = table, labels
        return self._sums.get(key) or self._sums.setdefault(key, LoggedSums(labels))

    def use_peaks(self, peaks: Peaks) -> None:
        if self.max_label_sets is None or len(self.peaks) < self.max_label_sets:
            self.peaks.add(peaks)

    def profile(self) -> Aggregates:
        rows: dict[str, list[Any]] = {table: [] for table in _ROWS}
        for (table, _), sums in self._sums.items():
            rows[table].append(sums.row(_ROWS[table]))
        rows["dropped"] = [
            DropRow(what=what, reason=why, count=n) for (what, why), n in self.dropped.items()
        ]
        tables: dict[str, Any] = {table: merge_rows(each) for table, each in rows.items()}
        wall_ns = sum(row.total_ns for row in rows["steps"])
        return Aggregates(**tables, peaks=distinct_peaks(self.peaks), wall_ns=wall_ns)
