"""What was added between two cumulative profiles of one process."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

from otel_opscope.data.distribution import Distribution
from otel_opscope.data.profile import TABLES, Aggregates, AnyProfile
from otel_opscope.data.rows import AnyRow


class _StartedAfresh(Exception):
    """A sum fell, so the later profile does not hold the earlier one."""


def since(later: AnyProfile, earlier: Aggregates) -> AnyProfile:
    """Gives the rows that grew, by how much. After a reset or a restart, it gives `later` itself.

    A restart shows only while some sum, such as the wall time, is below the old process's.
    """
    try:
        tables: dict[str, Any] = {
            table: tuple(_grown(getattr(later, table), getattr(earlier, table))) for table in TABLES
        }
        wall_ns = _less(later.wall_ns, earlier.wall_ns)
    except _StartedAfresh:
        return later
    overhead_ns = max(0, later.overhead_ns - earlier.overhead_ns)
    host = later.host.since(earlier.host)
    return replace(later, **tables, wall_ns=wall_ns, overhead_ns=overhead_ns, host=host, run_id="")


def _grown(later: Iterable[AnyRow], earlier: Iterable[AnyRow]) -> Iterator[AnyRow]:
    unmatched = {row.labels: row for row in earlier}
    for row in later:
        old = unmatched.pop(row.labels, None)
        if old != row:
            yield row if old is None else _record_less(row, old)
    if unmatched:
        raise _StartedAfresh


def _record_less(later: Any, earlier: Any) -> Any:
    values = {}
    for field in fields(later):
        old = getattr(earlier, field.name)
        added = _less(getattr(later, field.name), old)
        # An optional sum stands still both when 0 is added and when the amount is unknown.
        values[field.name] = None if field.default is None and old and added == 0 else added
    return replace(later, **values)


def _less(later: Any, earlier: Any) -> Any:
    if isinstance(later, Distribution):
        if (added := later.since(earlier)) is None:
            raise _StartedAfresh
        return added
    if earlier is None or isinstance(earlier, str | bool | tuple):
        return later
    if is_dataclass(later):
        return _record_less(later, earlier)
    if later is None or later < earlier:
        raise _StartedAfresh
    return later - earlier
