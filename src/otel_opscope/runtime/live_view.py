"""Makes the figures for an open live page, as often as the budget allows and only when asked."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from otel_opscope.data.difference import since
from otel_opscope.data.profile import Aggregates
from otel_opscope.report.page.document import view_json
from otel_opscope.report.page.view import view
from otel_opscope.runtime.history import History
from otel_opscope.runtime.settings import Settings
from otel_opscope.runtime.threads import cpu_ns

MINUTE, LEAST_REFRESH_SECONDS = 60, 2
_BUDGET_SHARE = 0.5
# Enough to load the chart library and try each button. Past this, old answers are given again.
_BURST_SECONDS = 0.3
# Accepting a request and sending the answer, which happen outside our timing.
_REQUEST_SECONDS = 0.001
_BASELINE_SPACING_SECONDS = 4


class _Look(NamedTuple):
    """One reading. The last minute and the whole run are both made from it, so they agree."""

    at: float
    unix_seconds: float
    profile: Aggregates
    baseline: tuple[float, Aggregates] | None
    answers: dict[bool, str]


class LiveView:
    def __init__(
        self,
        read_profile: Callable[[], Aggregates],
        budget: float,
        wall_clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = lambda: cpu_ns() / 1e9,
        history: History | None = None,
    ) -> None:
        self._read_profile, self._wall_clock, self._cpu_clock = read_profile, wall_clock, cpu_clock
        self._share = _BUDGET_SHARE * (budget or Settings.budget)
        self._lock = threading.Lock()
        self._history = history
        self._baselines: deque[tuple[float, Aggregates]] = deque()
        self._look: _Look | None = None
        self._last_spent = self._refresh_seconds = 0.0
        self._began = self._repaid_at = wall_clock()

    def json(self, *, recent: bool, recording: dict[str, Any] | None = None) -> str:
        """The figures of the last minute, or of everything. All viewers share one allowance."""
        with self._lock:
            now, start = self._wall_clock(), self._cpu_clock()
            owed = (self._repaid_at - now) * self._share
            look = self._look
            if look is None or owed < _BURST_SECONDS:
                look = self._look = self._read(now)
            if recent not in look.answers:
                profile, span = self._span(look, recent)
                figures = view(profile, socket.gethostname(), look.unix_seconds)
                is_first = not look.answers
                figures |= {"span": span, "recent": recent, "history": self._changes()}
                look.answers[recent] = view_json(figures)
                spent = self._cpu_clock() - start + _REQUEST_SECONDS
                self._repaid_at = max(now, self._repaid_at) + spent / self._share
                if is_first:
                    # The lesser, so that one import or garbage collection does not stall the page.
                    self._refresh_seconds = self._period(min(self._last_spent, spent))
                    self._last_spent = spent
            # The age is by our clock, since the viewer's may be set otherwise.
            pace = {"age_seconds": now - look.at, "refresh_seconds": self._refresh_seconds}
            fresh = view_json(pace | {"recording": recording})
            return f"{fresh[:-1]},{look.answers[recent][1:]}"

    def _changes(self) -> dict[str, Any] | None:
        if self._history is None:
            return None
        rates = [each._asdict() for each in self._history.rates()]
        return {"rates": rates, "cause": asdict(self._history.latest_cause())} if rates else None

    def _period(self, spent: float) -> float:
        return max(LEAST_REFRESH_SECONDS, spent / self._share)

    def _read(self, now: float) -> _Look:
        profile = self._read_profile()
        baseline = self._remember(now, profile, 2 * MINUTE + 2 * self._period(self._last_spent))
        return _Look(now, time.time(), profile, baseline, {})

    def _span(self, look: _Look, recent: bool) -> tuple[Aggregates, str]:
        if not recent:
            return look.profile, "Everything since the start"
        # The profile's own age would not do: it stands still once a launcher's child has ended.
        if look.at - self._began <= MINUTE and 0 < look.profile.wall_ns <= MINUTE * 10**9:
            return look.profile, "Everything, since it began under a minute ago"
        return _recent(look.profile, look.baseline, look.at)

    def _remember(
        self, now: float, profile: Aggregates, longest: float
    ) -> tuple[float, Aggregates] | None:
        """Returns the earlier reading that is nearest to a minute old."""
        kept = self._baselines
        while kept and now - kept[0][0] > longest:
            kept.popleft()
        while len(kept) > 1 and (kept[0][0] + kept[1][0]) / 2 <= now - MINUTE:
            kept.popleft()
        baseline = kept[0] if kept else None
        if not kept or now - kept[-1][0] >= _BASELINE_SPACING_SECONDS:
            kept.append((now, profile))
        return baseline


def _recent(
    profile: Aggregates, baseline: tuple[float, Aggregates] | None, now: float
) -> tuple[Aggregates, str]:
    if baseline is None:
        return profile, "Everything for now: the last minute is counted from when a page opens"
    then, earlier = baseline
    added = since(profile, earlier)
    if added is profile:
        return profile, f"Everything since a reset or restart within the last {now - then:.0f} s"
    span = f"The last {now - then:.0f} s"
    if now - then < MINUTE / 2:
        span += ", since a page was opened"
    return replace(added, close_up=profile.close_up.since(earlier.close_up)), span
