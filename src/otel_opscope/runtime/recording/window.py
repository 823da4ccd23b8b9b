"""Runs one recording at a time for the whole tree, and keeps the latest for a while."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_opscope.core.guard import guarded
from otel_opscope.data.difference import since
from otel_opscope.data.profile import Aggregates
from otel_opscope.formats.chrome_trace import chrome_trace
from otel_opscope.runtime.overhead import counted_as_overhead
from otel_opscope.runtime.recording.calls import Recording
from otel_opscope.runtime.threads import background

if TYPE_CHECKING:
    from otel_opscope.runtime.tree.hub import Hub

DEFAULT_SECONDS, LEAST_SECONDS, MOST_SECONDS = 10, 0.1, 300
KEPT_SECONDS = 600


class Window(NamedTuple):
    """What a recording found."""

    profile: Aggregates
    trace: bytes
    calls: int


@dataclass
class _Run:
    recording: Recording
    seconds: float
    window: Window | None = None
    stopped: threading.Event = field(default_factory=lambda: threading.Event())
    forgotten: threading.Event = field(default_factory=lambda: threading.Event())


class Recordings:
    def __init__(self, read_profile: Callable[[], Aggregates], hub: "Hub | None") -> None:
        self._read_profile, self._hub = read_profile, hub
        self._starting = threading.Lock()
        self._run: _Run | None = None

    @property
    def window(self) -> Window | None:
        return run.window if (run := self._run) else None

    def status(self) -> dict[str, Any] | None:
        if (run := self._run) is None:
            return None
        window = run.window
        return {
            "began_unix_seconds": run.recording.began_unix_ns / 1e9,
            "seconds": run.seconds,
            "seconds_left": None if window else run.recording.seconds_left,
            "calls": window and window.calls,
        }

    def start(self, seconds: float) -> bool:
        """Starts a recording, or returns False if one is running."""
        with self._starting:
            if self._run and not self._run.window:
                return False
            self.forget()
            before = self._read_profile()
            run = self._run = _Run(Recording(time.time_ns()), seconds)
            try:
                self._run_for(run.recording, seconds)
                background(lambda: self._see_through(run, before), "opscope-record").start()
            except Exception:  # no thread could be started, so none will end it
                self._run = None
                self._run_for(run.recording, 0)
                raise
            return True

    def stop(self) -> None:
        """Ends it early. What it has found is kept."""
        if run := self._run:
            run.stopped.set()

    def forget(self) -> None:
        run, self._run = self._run, None
        if run:
            run.forgotten.set()
            run.stopped.set()

    def _run_for(self, recording: Recording, seconds: float) -> None:
        recording.run_for(seconds)
        if self._hub:
            self._hub.record(recording)

    def _see_through(self, run: _Run, before: Aggregates) -> None:
        """Waits for a recording's end, makes its result, and keeps that for `KEPT_SECONDS`."""
        run.stopped.wait(run.seconds)
        with guarded, counted_as_overhead():
            run.seconds -= run.recording.seconds_left if run.stopped.is_set() else 0
            self._run_for(run.recording, 0)
            run.window = self._window(run.recording, before)
        if run.window:
            run.forgotten.wait(KEPT_SECONDS)
        with self._starting:
            if self._run is run:
                self._run = None

    def _window(self, recording: Recording, before: Aggregates) -> Window:
        after = self._read_profile()  # which also has the members hand over their last calls
        if self._hub:
            self._hub.record(None)
        steps = recording.take()
        profile = replace(since(after, before), close_up=after.close_up.since(before.close_up))
        trace = chrome_trace(step.events for step in steps)
        return Window(profile, trace, sum(step.calls for step in steps))
