"""Times a user's own bricks and phases on a CUDA device, by two events on the current stream.

The time between the events includes any moment when the stream waited for the host. Bricks on
several streams of one device are added up, even if they overlap.
"""

from typing import Any

from otel_opscope.engines.device_interface import (
    DeviceCall,
    Phase,
    count_outside_steps,
    defer,
    is_in_device_phase,
    spend,
    thunk_weight,
    timer_on_device,
)
from otel_opscope.engines.interface import Timer, drop, now, open_step
from otel_opscope.engines.torch.cuda import watching
from otel_opscope.engines.torch.cuda.detailed import timing_of
from otel_opscope.engines.torch.cuda.driver import Stream
from otel_opscope.engines.torch.cuda.parts import BrickCall
from otel_opscope.engines.torch.cuda.recording import Recording, open_recording
from otel_opscope.engines.torch.cuda.state import gpu, open_brick
from otel_opscope.ops.formulas import Cost


def start_brick(timer: Timer) -> Any:
    """Starts to time a user's brick, and gives what to `stop`. None if it is only a thunk."""
    if gpu.level != "off":
        with gpu:
            if not _exists(timer.site.device):
                return None
            if (recording := open_recording()) and recording.takes_bricks:
                return _BrickAsPart(recording, timer)
            # Inside an instrumented model, it is timed only when the model is.
            if (weight := thunk_weight()) != 0 and (stream := _stream(timer.site.device)):
                return _DeviceBrick(stream, weight)
    return None


def start_phase(device: str) -> Any:
    if gpu.level != "off":
        with gpu:
            if _exists(device) and (stream := _stream(device)):
                return _DevicePhase(stream)
    return None


def _stream(device: str) -> Stream | None:
    watching.start()  # our thread must know of captures before it asks about events
    return None if gpu.is_capturing else gpu.driver.stream(device)


def _exists(device: str) -> bool:
    return device == "cuda" or device in map("cuda:{}".format, range(gpu.driver.device_count()))


class _BrickAsPart:
    """A user's brick inside a capture or detailed step, timed as a model's own are."""

    def __init__(self, recording: Recording, timer: Timer) -> None:
        self._recording, site = recording, timer.site
        self._part = BrickCall(site.name, site.category, dtype=site.dtype or None)
        recording.enter(self._part, site.device)

    def stop(self, timer: Timer) -> None:
        self._recording.leave(self._part)
        self._part.cost = Cost(timer.flops, timer.bytes)  # type: ignore[arg-type]


class _EventPair:
    """Two events, and the step that waits for the time between them."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._step, self._start_ns = stream, open_step(), now()
        self._start = gpu.driver.mark(stream)
        spend(now() - self._start_ns)

    def _ask(self) -> None:
        start_ns, end = now(), None
        if self._step is not None and self._step.ended:
            self._step = None
        if self._step is not None:
            self._step.expect_answer(with_bricks=isinstance(self, _DeviceBrick))
        with gpu:
            if not (gpu.failed or gpu.is_capturing):
                end = self._end = gpu.driver.mark(self._stream)
        if end is None:
            self.abandon("interrupted")
        else:
            defer(self)
        spend(now() - start_ns)

    def settle(self, patient: bool) -> bool:
        found = None
        if not gpu.failed:
            with gpu:
                found = gpu.between_ns([(self._start, self._end)], self._end)
        if gpu.failed:
            self.abandon("error")
        elif found:
            self._count(found[0])
        return gpu.failed or bool(found)

    def abandon(self, reason: str) -> None:
        drop("device_time", reason)
        if self._step is not None:
            self._step.answered(lost=True)

    def _count(self, ns: int) -> None:
        raise NotImplementedError


class _DeviceBrick(_EventPair):
    """A user's brick, timed by two events."""

    def __init__(self, stream: Stream, weight: int | None) -> None:
        super().__init__(stream)
        self._weight, self._outer = weight, open_brick.get()
        self._inner: list[_DeviceBrick] = []
        self._ns: int | None = None
        """With the bricks inside it, once it is known; 0 if it was lost."""
        # An open timeline counts its work towards the step's GPU time already.
        is_covered = (timing := timing_of(self._step)) and timing.timeline.stream == stream
        self._is_loose = weight is None and not (is_in_device_phase() or is_covered)
        if self._is_loose and self._step is not None:
            self._step.device_work().lies_across_phases = True
        open_brick.set(self)

    def stop(self, timer: Timer) -> None:
        open_brick.set(self._outer)
        if self._outer and self._outer._stream == self._stream:
            self._outer._inner.append(self)
        self._timer, self._outer = timer, None
        self._ask()

    def settle(self, patient: bool) -> bool:
        return all(each._ns is not None for each in self._inner) and super().settle(patient)

    def abandon(self, reason: str) -> None:
        self._ns = 0
        super().abandon(reason)

    def _count(self, ns: int) -> None:
        self._ns, own_ns = ns, max(0, ns - sum(each._ns or 0 for each in self._inner))
        timer = timer_on_device(self._timer, f"cuda:{self._stream.device}")
        calls = [DeviceCall(timer, own_ns, self._start_ns, self._weight)]
        if self._step is None:
            count_outside_steps(calls)
        else:
            self._step.answered(calls, is_loose=self._is_loose)


class _DevicePhase(_EventPair):
    """A user's phase, timed by two events or by its step's timeline."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._disturbances = gpu.disturbances
        if timing := timing_of(self._step):
            timing.timeline.divide()

    def stop(self, phase: Phase) -> None:
        self._phase, timing = phase, timing_of(self._step)
        if phase.gpu_ns is not None:  # its owner has given one
            return
        if timing and timing.timeline.gated:
            end_ns = now()
            timing.timeline.divide()
            timing.phases.append((phase, self._start_ns, end_ns))
        elif gpu.disturbances == self._disturbances:
            self._ask()

    def _count(self, ns: int) -> None:
        self._phase.answer(ns)
        if self._step is not None:
            self._step.answered()
