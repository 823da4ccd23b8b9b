"""Requests can get slower while each token is as quick as ever, by waiting for their turn."""

from dataclasses import replace
from typing import NamedTuple

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import RequestRow, merge_rows
from otel_opscope.report.layout import duration
from otel_opscope.report.requests import REQUEST_PARTS

# Waits are uneven, so they must add this share to a request's time, over so many requests.
_LEAST_ADDED, _LEAST_REQUESTS = 0.5, 10


class LongerWait(NamedTuple):
    slower: float
    """How much longer a request takes."""
    share: float
    """The part of that which is waiting."""
    evidence: str


def longer_wait(before: Aggregates, after: Aggregates, model: str) -> LongerWait | None:
    old, new = _requests(before, model), _requests(after, model)
    if not (old and new):
        return None
    was_ns, now_ns = old.total_ns / old.count, new.total_ns / new.count
    added_ns = (new.waiting.mean_ns or 0) - (old.waiting.mean_ns or 0)
    if not 0 < _LEAST_ADDED * was_ns <= min(added_ns, now_ns - was_ns):
        return None
    means = {part: [getattr(row, part).mean_ns for row in (old, new)] for part in REQUEST_PARTS}
    changes = (
        f"{part} went from {duration(then)} to {duration(now)}"
        for part, (then, now) in means.items()
        if None not in (then, now)
    )
    share = min(1, added_ns / (now_ns - was_ns))
    return LongerWait(now_ns / was_ns - 1, share, f"a request's {', '.join(changes)}")


def _requests(profile: Aggregates, model: str) -> RequestRow | None:
    own = (row for row in profile.requests if row.model == model)
    rows = merge_rows(replace(row, operation="", provider="", error="") for row in own)
    return next((row for row in rows if row.waiting.count >= _LEAST_REQUESTS), None)
