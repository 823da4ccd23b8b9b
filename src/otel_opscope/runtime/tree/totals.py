"""Adds up the processes of a tree. One that has gone keeps its sums, and loses its gauges."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from otel_opscope.data.gauges import Gauges
from otel_opscope.data.profile import TABLES, Aggregates, distinct_peaks
from otel_opscope.data.rows import DropRow
from otel_opscope.data.vocabulary import FOLDED
from otel_opscope.export.catalogue import Exemplars, Reading
from otel_opscope.runtime.tree.messages import Handover

# Each process has its own cap, but workers that are replaced for ever could bring new names.
_CAPS_A_TREE = 10
_NEVER_FOLDED = ("clock", "level", "what", "reason")


@dataclass(frozen=True)
class Totals:
    profile: Aggregates = field(default_factory=Aggregates)
    warm_up: Aggregates = field(default_factory=Aggregates)
    exemplars: Exemplars = field(default_factory=dict)
    served: frozenset[str] = frozenset()
    """The models that have had requests. Their gauges read 0 once their processes have gone."""
    application: dict[str, Any] = field(default_factory=dict)
    """The resource of the first process that has one of its own."""
    living: tuple[Handover, ...] = ()

    def with_gone(self, last: Handover, max_label_sets: int) -> "Totals":
        """Adds an ended process. Past ten times `max_label_sets`, its new names are folded."""
        if _label_sets(self.profile) < _CAPS_A_TREE * max_label_sets:
            return self._with([last])
        return replace(self, profile=_with_no_new_names(self.profile, last.profile))

    def with_living(self, latest: Iterable[Handover]) -> "Totals":
        living = tuple(latest)
        return replace(self._with(living), living=living)

    def added_to(self, own: Reading) -> Reading:
        # The hub's own wall time would dilute each share, unless it too runs a model.
        has_work = any(getattr(own.profile, table) for table in TABLES if table != "dropped")
        profile = own.profile if has_work else replace(own.profile, wall_ns=0)
        return Reading(
            Aggregates.merge([self.profile, profile]),
            own.gauges and self._gauges(own.gauges, has_work),
            _newest([self.exemplars, own.exemplars]),
            self.application,
        )

    def _with(self, more: Iterable[Handover]) -> "Totals":
        more = list(more)
        exemplars = ({(k, labels): found for k, labels, found in each.exemplars} for each in more)
        return Totals(
            Aggregates.merge([self.profile, *(each.profile for each in more)]),
            Aggregates.merge([self.warm_up, *(each.warm_up for each in more if each.warm_up)]),
            _newest([self.exemplars, *exemplars]),
            self.served.union(*(each.requests_active for each in more)),
            self.application or next((each.application for each in more if each.application), {}),
        )

    def _gauges(self, own: Gauges, has_work: bool) -> Gauges:
        running = {(row.model, row.step): 0 for row in self.profile.steps} | own.running_ns
        active, waiting = (Counter(dict.fromkeys(self.served, 0)) for _ in range(2))
        cache_used: dict[str, list[float]] = {}
        parts: list[Handover | Gauges] = [*self.living, own]
        for part in parts:
            active.update(part.requests_active)
            waiting.update(part.requests_waiting)
            for model, shares in part.cache_used.items():
                cache_used.setdefault(model, []).extend(shares)
        for member in self.living:
            for model, kind, ns in member.running_ns:
                running[model, kind] = max(ns, running.get((model, kind), 0))
        workers = parts if has_work or not self.living else self.living
        return replace(
            own,
            running_ns=running,
            requests_active=dict(active),
            requests_waiting=dict(waiting),
            cache_used=cache_used,
            peaks=distinct_peaks([*self.profile.peaks, *(p for w in workers for p in w.peaks)]),
            recorder=max(each.recorder for each in workers),  # "python", if any uses that one
        )


def _newest(parts: Iterable[Exemplars]) -> Exemplars:
    newest: Exemplars = {}
    for part in parts:
        for key, found in part.copy().items():
            kept = newest.setdefault(key, {})
            for bucket, exemplar in found.copy().items():
                if bucket not in kept or kept[bucket].unix_ns < exemplar.unix_ns:
                    kept[bucket] = exemplar
    return newest


def _label_sets(profile: Aggregates) -> int:
    return sum(len(getattr(profile, table)) for table in TABLES)


def _with_no_new_names(known: Aggregates, added: Aggregates) -> Aggregates:
    tables: dict[str, Any] = {}
    folded = 0
    for table in TABLES:
        labels = {row.labels for row in getattr(known, table)}
        rows = []
        for row in getattr(added, table):
            names = [name for name in row.LABELS if name not in _NEVER_FOLDED]
            if names and row.labels not in labels:
                folded += 1
                row = replace(row, **{name: getattr(row, name) and FOLDED for name in names})
            rows.append(row)
        tables[table] = tuple(rows)
    if folded:
        tables["dropped"] += (DropRow(what="label_set", reason="cap", count=folded),)
    return Aggregates.merge([known, replace(added, **tables)])
