"""Polls a running process within a share of its time, and keeps its last minute of figures."""

import time
from collections import deque
from dataclasses import dataclass, replace

from otel_opscope.data.difference import since
from otel_opscope.data.profile import Aggregates
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.saved import reader
from otel_opscope.formats.text.streams import plain_stream
from otel_opscope.formats.text.urls import open_url

WINDOW_NS = 60 * 10**9
HOST_SHARE = 0.0025
"""Of the host's time, the most that polls may take: half of the default budget."""
_TIMEOUT_SECONDS, _RETRY_SECONDS = 5, 1
_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class PollResult:
    """All that is known of the process after a poll. Times are by `time.monotonic`."""

    total: Aggregates | None = None
    recent: Aggregates | None = None
    """What was added in the last `recent_ns`. None until two polls can be compared."""
    recent_ns: int = 0
    taken_at: float = 0.0
    restarted_at: float | None = None
    trouble: str | None = None
    wait_seconds: float = 0.0


class Watch:
    """Fetches a process's profile again and again, and keeps the newest result in `reading`."""

    def __init__(self, url: str, options: ReadOptions, least_seconds: float) -> None:
        self.url, self._options, self._least_seconds = url, options, least_seconds
        self._brief_url = url if "?" in url else f"{url}?brief"  # no layers, shapes or timelines
        self.reading = PollResult()
        self._history: deque[tuple[float, Aggregates]] = deque()

    def run(self) -> None:
        while True:
            time.sleep(self.poll().wait_seconds)

    def poll(self) -> PollResult:
        start, own_start = time.monotonic(), time.thread_time()
        last, trip_seconds = self.reading, float("inf")
        try:
            content = self._fetch()
            trip_seconds = time.monotonic() - start
            total = reader.read(plain_stream(iter([content])), self._options)
        except (OSError, ValueError) as error:
            # Whatever answers next may be another process, with larger sums than this one's.
            self._history.clear()
            wait = max(_RETRY_SECONDS, self._least_seconds)
            trouble = str(error).removeprefix(f"{self._brief_url}: ")
            self.reading = replace(last, trouble=trouble, wait_seconds=wait)
            return self.reading
        # Answering took the host no longer than the round trip. That may be mostly waiting, so it
        # is capped by twice our own work, which grows with the profile as the host's does.
        overhead_seconds = min(trip_seconds, 2 * (time.thread_time() - own_start))
        if last.total is None:  # our own imports were timed too, and a second poll gives a rate
            overhead_seconds = 0
        return self.add(total, start, max(self._least_seconds, overhead_seconds / HOST_SHARE))

    def add(self, total: Aggregates, now: float, wait_seconds: float) -> PollResult:
        """Takes in a poll's totals. Sums that have fallen mean a restart, and a new minute."""
        history, last = self._history, self.reading
        restarted_at = last.restarted_at
        if last.total and since(total, last.total) is total:
            history.clear()
            restarted_at = now
        while len(history) > 1 and (now - history[1][0]) * 1e9 >= WINDOW_NS:
            history.popleft()
        recent = since(total, history[0][1]) if history else None
        history.append((now, total))
        recent_ns = round((now - history[0][0]) * 1e9)
        self.reading = PollResult(total, recent, recent_ns, now, restarted_at, None, wait_seconds)
        return self.reading

    def _fetch(self) -> bytes:
        content = b""
        with open_url(self._brief_url, _TIMEOUT_SECONDS) as chunks:
            for chunk in chunks:
                content += chunk
                if len(content) > _MAX_BYTES:
                    raise ValueError(f"its answer is larger than {_MAX_BYTES >> 20} MiB")
        return content
