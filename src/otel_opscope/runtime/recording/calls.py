"""One process's part in a recording: it has more steps detailed, and keeps their calls.

Each step is encoded as it ends. So that overhead is paced with the rest, and what is kept gives the
host's garbage collector nothing to visit. Work outside any step is in the profile only.
"""

import os
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.step_records import span_count, step_record
from otel_opscope.core.steps import Step
from otel_opscope.data.vocabulary import as_label
from otel_opscope.formats.chrome_trace import ProcessEvents

MAX_CALLS = 200_000


class RecordedStep(NamedTuple):
    calls: int
    """The step itself is one of them."""
    events: bytes


class Recording:
    """The calls kept so far. It ends by this process's own clock, so it is never left running."""

    def __init__(self, began_unix_ns: int) -> None:
        self.began_unix_ns = began_unix_ns
        self.until_ns = self._from_ns = recorder.now()
        self._offset_ns = max(0, time.time_ns() - began_unix_ns) - self._from_ns
        program = as_label(os.path.basename(sys.argv[0]) if sys.argv else "", "program")
        self._events = ProcessEvents(os.getpid(), program or "python")
        self._steps: list[RecordedStep] = []
        self._room = MAX_CALLS

    @property
    def seconds_left(self) -> float:
        return max(0, self.until_ns - recorder.now()) / 1e9

    def run_for(self, seconds: float) -> None:
        """Records for `seconds` from now. With 0 it ends."""
        with ledger.lock:
            self.until_ns = recorder.now() + round(seconds * 1e9)
            if seconds:
                ledger.take_recorders_overhead()
                ledger.upkeep_ns = 0  # which was not spent on recording
                ledger.governor.start_recording(self, ledger.scopes.values())

    def keep(self, step: Step) -> None:
        if step.start_ns < self._from_ns:
            return
        start_ns, kernels = recorder.now(), ledger.settings.split_kernels
        with ledger.lock:
            if step.omitted:
                ledger.drop("recorded_call", "step_full", step.omitted)
            if self._admits(calls := span_count(step, with_kernel_spans=kernels)):
                record = step_record(step, self._offset_ns, with_kernel_spans=kernels)
                self._steps.append(RecordedStep(calls, self._events.encode(record)))
            if step.device:  # it comes on the poller's thread, whose time is not upkeep
                ledger.governor.charge_recording(step.scope, recorder.now() - start_ns)

    def add(self, steps: Iterable[RecordedStep]) -> None:
        """Takes another process's steps, which share this one's limit of `MAX_CALLS`."""
        with ledger.lock:
            self._steps += (step for step in steps if self._admits(step.calls))

    def take(self) -> list[RecordedStep]:
        with ledger.lock:
            steps, self._steps = self._steps, []
        return steps

    def _admits(self, calls: int) -> bool:
        """Whether a step fits. Once one is refused all are, so the trace has no holes."""
        self._room -= calls
        if self._room < 0:
            ledger.drop("recorded_call", "cap", calls)
        return self._room >= 0
