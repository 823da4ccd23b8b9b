"""Finds requests that got slower by waiting for their turn, which a model's pace does not show.

A wait is counted when its request ends, and only where the engine sees requests arrive.
"""

from collections.abc import Sequence
from typing import NamedTuple

from otel_opscope.data.profile import Aggregates
from otel_opscope.report.cause.pace import Pace, requests_of
from otel_opscope.report.layout import duration
from otel_opscope.report.requests import REQUEST_PARTS

# Waits are uneven, so they must add this share to a request's time, over so many requests.
_LEAST_ADDED, _LEAST_REQUESTS = 0.5, 10


class LongerWait(NamedTuple):
    """A rise in the time that one model's requests wait for their first step."""

    model: str
    slower: float
    """How much longer a request takes, as a share of what it took."""
    share: float
    """The part of that which is waiting."""
    evidence: str
    since_unix_seconds: float | None = None
    until_unix_seconds: float | None = None


def longer_wait(before: Aggregates, after: Aggregates, model: str) -> LongerWait | None:
    old, new = requests_of(before, model), requests_of(after, model)
    if not (old and new) or min(old.waiting.count, new.waiting.count) < _LEAST_REQUESTS:
        return None
    was_ns, now_ns = old.total_ns / old.count, new.total_ns / new.count
    added_ns = (new.waiting.mean_ns or 0) - (old.waiting.mean_ns or 0)
    if not 0 < _LEAST_ADDED * was_ns <= min(added_ns, now_ns - was_ns):
        return None
    means = {part: [getattr(row, part).mean_ns for row in (old, new)] for part in REQUEST_PARTS}
    changes = ", ".join(
        f"{part} went from {duration(then)} to {duration(now)}"
        for part, (then, now) in means.items()
        if None not in (then, now)
    )
    share = min(1, added_ns / (now_ns - was_ns))
    return LongerWait(model, now_ns / was_ns - 1, share, f"a request's {changes}")


def long_waits(paces: Sequence[Pace], start: int) -> tuple[int, int] | None:
    """The readings between which requests waited about as long as they have since `start`.

    A queue may be far older than that window, and must not be its own baseline. So it is followed
    back for as long as most requests waited at least half as long.
    """
    window = paces[start + 1 :]
    long_ns = sum(x.waiting_ns for x in window) / (2 * sum(x.requests for x in window) or 1)
    votes = [x.requests if x.waiting_ns > long_ns * x.requests else -x.requests for x in paces]
    last = next((at for at in range(len(paces) - 1, start, -1) if votes[at] > 0), None)
    if last is None:
        return None
    first, lead, most = last, 0.0, 0.0
    for at in range(last, 0, -1):
        if (lead := lead + votes[at]) > most:
            first, most = at - 1, lead
    return first, last
