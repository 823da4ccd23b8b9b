"""The last hour of totals, kept by the process that serves the port, for `opscope why`.

A thread reads the totals every few seconds, unless a scrape has just done so. Each reading is kept
packed, beside the few figures that say which ones are worth unpacking.
"""

import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import msgspec

from otel_opscope.core.guard import guarded
from otel_opscope.data.close_up import CloseUp
from otel_opscope.data.difference import since
from otel_opscope.data.profile import TABLES, Aggregates
from otel_opscope.data.rows import StepRow
from otel_opscope.export.catalogue import Reading
from otel_opscope.report.cause.pace import Pace, pace_of
from otel_opscope.report.cause.timeline import total
from otel_opscope.report.cause.verdict import Cause
from otel_opscope.report.cause.why import Moment, explain
from otel_opscope.report.diff.profiles import Diff
from otel_opscope.runtime.flush import Inbox
from otel_opscope.runtime.overhead import counted_as_overhead
from otel_opscope.runtime.threads import background
from otel_opscope.runtime.tree.messages import with_encoded_rows

KEPT_SECONDS, DEFAULT_LAST_SECONDS = 3600, 60
MOST_READINGS, MOST_BYTES = 720, 12_000_000
MOST_MODELS = 8
"""In each reading, only the busiest models' figures are kept."""
_SPACING_SECONDS, _LEAST_SPACING_SECONDS = 5.0, 1.0
# With cold caches, reading takes about 80 µs a row, and so under 0.1% of the time.
_SECONDS_A_ROW = 0.1
# A young process is read more often, so that it soon has a past.
_YOUNG_SHARE = 1 / 8
_UNITS = {
    "tok/s": ("output_tokens", "computed_tokens"),
    "items/s": ("sequences",),
}


class Rates(NamedTuple):
    """One model's throughput over time, for the page's chart."""

    model: str
    unit: str
    points: list[tuple[float, float | None]]
    """Unix seconds, and the rate since the point before, which is None while it was idle."""


class _Kept(NamedTuple):
    moment: Moment
    done: dict[str, int]
    """By model, the tokens, items or steps since the reading before."""
    packed: bytes


class History:
    def __init__(
        self, read: Callable[[], Reading], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._read, self._clock = read, clock
        self._kept = [_Kept(Moment(clock(), time.time(), {}), {}, _packed(Aggregates()))]
        """Replaced whole, so that readers need no lock."""
        self._steps = Aggregates()
        """The latest reading's steps, and its time between them."""
        self._open_ns: dict[tuple[str, str], int] = {}
        self._units: dict[str, tuple[str, str]] = {}
        self._spacing = _LEAST_SPACING_SECONDS
        self._young_since = clock()
        """Its start, and then its first step."""
        self._latest: tuple[_Kept, Cause] | None = None
        self._adding = threading.Lock()
        self._inbox = Inbox()
        self._thread = background(self._run, "opscope-history")

    def start(self) -> None:
        self._thread.start()

    def stop(self, deadline: float) -> None:
        self._inbox.close()
        if self._thread.is_alive():
            self._thread.join(max(0.0, deadline - time.monotonic()))

    def offer(self, reading: Reading) -> None:
        """Takes a reading that was made for a scrape, which spares us making our next."""
        if self._age() >= self._spacing * 3 / 4 and self._adding.acquire(blocking=False):
            try:
                with guarded:
                    self._add(reading)
            finally:
                self._adding.release()

    def read_now(self) -> None:
        with self._adding:
            self._add(self._read())

    def why(self, last_seconds: float) -> Diff:
        """Explains the last `last_seconds` against the time before, from a fresh reading."""
        self.read_now()
        return self._explain(self._kept, last_seconds)

    def latest_cause(self) -> Cause:
        """The cause of any slowdown in the last minute, as of the latest reading."""
        kept, latest = self._kept, self._latest
        if latest is None or latest[0] is not kept[-1]:
            latest = self._latest = kept[-1], self._explain(kept, DEFAULT_LAST_SECONDS).cause
        return latest[1]

    def rates(self) -> list[Rates]:
        """Each model's throughput between readings, the busiest model first."""
        kept, units = self._kept[1:], self._units  # the first may hold steps from before `start()`
        busy_ns: dict[str, float] = defaultdict(float)
        for each in kept[1:]:
            for model, pace in each.moment.paces.items():
                busy_ns[model] += pace.ns
        models = sorted(busy_ns.keys() & units, key=busy_ns.__getitem__, reverse=True)

        def rate(model: str, old: _Kept, new: _Kept) -> tuple[float, float | None]:
            done, seconds = new.done.get(model), new.moment.seconds - old.moment.seconds
            return new.moment.unix_seconds, None if done is None or not seconds else done / seconds

        return [
            Rates(model, units[model][0], [rate(model, *pair) for pair in pairwise(kept)])
            for model in models[:MOST_MODELS]
        ]

    def _explain(self, kept: list[_Kept], last_seconds: float) -> Diff:
        def profile_at(at: int) -> Aggregates:
            return msgspec.json.decode(zlib.decompress(kept[at].packed), type=Aggregates)

        return explain([each.moment for each in kept], profile_at, last_seconds, self._open_ns)

    def _age(self) -> float:
        return self._clock() - self._kept[-1].moment.seconds

    def _run(self) -> None:
        while not self._inbox.closed:
            self._inbox.wait(max(self._spacing - self._age(), _LEAST_SPACING_SECONDS / 2))
            if self._age() >= self._spacing and not self._inbox.closed:
                with guarded, counted_as_overhead():
                    self.read_now()

    def _add(self, reading: Reading) -> None:
        profile, now = reading.profile, self._clock()
        steps = Aggregates(steps=profile.steps, models=profile.models, requests=profile.requests)
        if (added := since(steps, self._steps)) is steps:  # a later reading has overtaken it
            added = Aggregates()
        if profile.steps and not self._steps.steps:
            self._young_since = now
        self._steps, self._open_ns = steps, reading.gauges.running_ns if reading.gauges else {}
        rows: dict[str, list[StepRow]] = {row.model: [] for row in added.models}
        for row in added.steps:
            rows.setdefault(row.model, []).append(row)
        self._units = _units(profile)
        paces = {
            model: pace_of([row for row in own if row.count], added, model)
            for model, own in rows.items()
        }
        busiest = _busiest(paces)
        done = {
            model: sum(getattr(row, self._units[model][1]) or 0 for row in rows[model])
            for model in busiest
        }
        kept = [*self._kept, _Kept(Moment(now, time.time(), busiest), done, _packed(profile))]
        if len(kept) > 3 and now - kept[-3].moment.seconds < _LEAST_SPACING_SECONDS:
            kept[-2:] = [_joined(*kept[-2:])]  # or frequent questions would push out the past
        self._kept = _bounded(kept)

        young = _YOUNG_SHARE * (now - self._young_since)
        size = sum(len(getattr(profile, table)) for table in TABLES)
        spacing = max(_SPACING_SECONDS, size * _SECONDS_A_ROW)
        self._spacing = min(spacing, max(young, spacing / 4))


def _units(profile: Aggregates) -> dict[str, tuple[str, str]]:
    """By model, the unit of its rate, and the field that counts it."""
    found = {row.model: ("steps/s", "count") for row in profile.models + profile.steps}
    for unit, fields in reversed(_UNITS.items()):
        for field in reversed(fields):
            found |= {row.model: (unit, field) for row in profile.steps if getattr(row, field)}
    return found


def _busiest(paces: dict[str, Pace]) -> dict[str, Pace]:
    return dict(sorted(paces.items(), key=lambda each: -each[1].ns)[:MOST_MODELS])


def _packed(profile: Aggregates) -> bytes:
    sums = with_encoded_rows(replace(profile, close_up=CloseUp()))
    return zlib.compress(msgspec.json.encode(sums), 1)


def _bounded(kept: list[_Kept]) -> list[_Kept]:
    """Keeps the history in its limits. The older half is thinned, so recent times stay sharp."""
    while len(kept) > 2 and kept[-1].moment.seconds - kept[1].moment.seconds > KEPT_SECONDS:
        del kept[0]
    while len(kept) > 5 and (
        len(kept) > MOST_READINGS or sum(len(each.packed) for each in kept) > MOST_BYTES
    ):
        half = len(kept) // 4 * 2 + 1
        kept[1:half] = map(_joined, kept[1:half:2], kept[2:half:2])
    return kept


def _joined(first: _Kept, second: _Kept) -> _Kept:
    """Makes one reading of two that follow each other."""
    both = first.moment.paces, second.moment.paces
    paces = {model: total(x[model] for x in both if model in x) for model in both[0] | both[1]}
    busiest = _busiest(paces)
    done = {model: first.done.get(model, 0) + second.done.get(model, 0) for model in busiest}
    return _Kept(second.moment._replace(paces=busiest), done, second.packed)
