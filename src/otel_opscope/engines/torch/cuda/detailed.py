"""Joins a timeline to the step that it times, and counts its bricks once the device answers.

A step's GPU time is the sum of its bricks on the busiest device. What cannot be told from idling
counts as gap, and a step with too much of that has no GPU time.
"""

import time

from otel_opscope.engines.device_interface import DeviceCall, Phase, defer, spend
from otel_opscope.engines.interface import Step, drop
from otel_opscope.engines.torch.cuda.driver import Stream
from otel_opscope.engines.torch.cuda.readings import DeviceReading, StepSize, busy_ns, device_calls
from otel_opscope.engines.torch.cuda.recording import current_recording
from otel_opscope.engines.torch.cuda.state import gpu
from otel_opscope.engines.torch.cuda.timeline import Timeline, TimelineResult

# A step has a GPU time only if what was left out is under this share of its length.
_MOST_IN_DOUBT = 0.1


class PendingTimeline:
    """Counts the bricks of a closed timeline, once the device has passed its events."""

    def __init__(self, timeline: Timeline, size: StepSize, weight: int) -> None:
        self.timeline, self._size, self._weight = timeline, size, weight

    def settle(self, patient: bool) -> bool:
        start_ns, outcome = time.thread_time_ns(), None
        if not gpu.failed:
            with gpu:
                outcome = self.timeline.read(patient)
                gpu.free_what_is_unused()
        if gpu.failed:
            self.abandon("error")
        elif outcome:
            readings = outcome.readings if self.timeline.has_bricks else []
            calls, lost = device_calls(readings, self._size, self._weight)
            if lost:
                drop("device_time", "uncertain", lost)
            # Counting the calls takes about as long again as reading them.
            reading_ns = 2 * (time.thread_time_ns() - start_ns)
            self.count(outcome, calls, outcome.delay_ns + outcome.follow_up_ns + reading_ns)
        return gpu.failed or outcome is not None

    def abandon(self, reason: str) -> None:
        drop("device_time", reason)

    def count(self, outcome: TimelineResult, calls: list[DeviceCall], overhead_ns: int) -> None:
        raise NotImplementedError


class StepTiming(PendingTimeline):
    """Times one detailed step on the device, and gives it its bricks and GPU time."""

    def __init__(self, step: Step, stream: Stream, *, gated: bool) -> None:
        super().__init__(Timeline(stream, gated=gated), StepSize(step.kind), step.weight or 1)
        self._step = step
        self.is_whole = not step.has_untimed_gpu_work
        self.phases: list[tuple[Phase, int, int]] = []
        """Those that it must answer for, each with its start and end on the host's clock."""
        step.begin_timing(self, self._finish, slows=gated)
        gpu.disturbances += gated
        current_recording.set(self.timeline)

    def _finish(self) -> None:
        step, timeline = self._step, self.timeline
        with gpu:
            timeline.stop_watching_ops()
            timeline.close()
        if current_recording.get() is timeline:
            current_recording.set(None)
        step.overhead_ns += timeline.spent_ns
        step.expect_answer(with_bricks=timeline.has_bricks)
        if timeline.is_spoilt:  # it captured a graph, so it is no step like the others
            self.abandon("interrupted")
        else:
            self._size = StepSize(step.kind, step.sequences, step.context_tokens)
            defer(self)

    def settle(self, patient: bool) -> bool:
        return self._step.is_counted and super().settle(patient)

    def abandon(self, reason: str) -> None:
        super().abandon(reason)
        self._step.answered(lost=True)

    def count(self, outcome: TimelineResult, calls: list[DeviceCall], overhead_ns: int) -> None:
        step, work = self._step, self._step.device_work()
        # What it took beyond a like step has been counted as overhead already.
        excess_ns = max(0, step.wall_ns - work.usual_ns) if work.usual_ns else 0
        spend(max(0, outcome.delay_ns - excess_ns))
        gpu_ns = busy_ns(outcome.readings)
        length_ns = max(work.usual_ns or step.wall_ns, gpu_ns)
        is_known = self.is_whole and outcome.doubtful_ns <= _MOST_IN_DOUBT * length_ns
        if is_known and work.usual_ns:
            self._answer_phases(outcome.readings, work.usual_ns)
        lost = work.slowed and not is_known
        step.answered(
            calls, gpu_ns=gpu_ns if is_known else None, overhead_ns=overhead_ns, lost=lost
        )

    def _answer_phases(self, readings: list[DeviceReading], usual_ns: int) -> None:
        # Each phase is taken to have been slowed as much as its step.
        scale = min(1.0, usual_ns / max(1, self._step.wall_ns))
        for phase, start_ns, end_ns in self.phases:
            gpu_ns = busy_ns(each for each in readings if start_ns <= each.issued_ns < end_ns)
            phase.answer(gpu_ns, round((phase.wall_ns or 0) * scale))


def timing_of(step: Step | None) -> StepTiming | None:
    return step.device.timing if step and step.device else None
