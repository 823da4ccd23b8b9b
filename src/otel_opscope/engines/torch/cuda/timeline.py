"""The events that divide one detailed step's work among its parts, and their reading.

The time between two events includes any wait for the host. So a stretch counts in full only if the
device had not yet reached its start when the host had issued its end. A *gated* timeline sees to
that, with spin kernels that keep the device a little behind. Any other only records events, and
learns the step's GPU time where the device is behind by itself.

Runs of empty kernels show what an event adds and how long the GPU pauses before a kernel, and both
are taken off. A brick of many small kernels that work in place reads high, since kernels are
counted by the tensors that they make.
"""

import math
from dataclasses import dataclass
from typing import Any

from otel_opscope.engines.interface import now
from otel_opscope.engines.torch.cuda.driver import DeviceEvent, Stream
from otel_opscope.engines.torch.cuda.graphs import TwinRun
from otel_opscope.engines.torch.cuda.parts import WHOLE_GRAPH, BrickCall
from otel_opscope.engines.torch.cuda.readings import DeviceReading, StreamBias
from otel_opscope.engines.torch.cuda.recording import Recording
from otel_opscope.engines.torch.cuda.state import gpu

MAX_STRETCHES = 16_384
_LEAD_NS, _SPIN_NS = 1_000_000, 2_000_000
_UNGATED_STRETCH_NS = 500_000
_EMPTY_RUNS = (1, 5) * 4
_EMPTY = BrickCall("an empty kernel")
_SPIN = BrickCall("a spin kernel")


@dataclass
class _TimedStretch:
    """The work that one brick call issued between two neighbouring events."""

    part: BrickCall
    stream: Stream
    start: DeviceEvent
    issued_ns: int
    end: DeviceEvent = None  # type: ignore[assignment]
    most_idle_ns: int | None = None
    """If the device may have idled in it, for how long at most: while the host was issuing it."""
    run: TwinRun | None = None
    kernels: int = 1
    """Only CUPTI can count them, so each new tensor stands for one: most ops make one of each."""
    allocations_before: int = 0
    raw_ns = 0


@dataclass
class TimelineResult:
    """What a timeline's events showed, and the overhead of recording them."""

    readings: list[DeviceReading]
    doubtful_ns: float
    """An upper bound on the work that was left out."""
    delay_ns: int
    """An upper bound on how long we held the device up."""
    follow_up_ns: int = 0
    """The overhead that its twins put on the plain replays after them."""


class Timeline(Recording):
    """Records an event wherever one brick's work ends and another's begins."""

    def __init__(self, stream: Stream, *, gated: bool) -> None:
        super().__init__()
        self.gated = self.takes_bricks = gated
        self.is_spoilt = self.has_bricks = False
        self.stream = stream
        self._followed = {stream}
        """The streams whose work has had an event ahead of it."""
        self._open: _TimedStretch | None = None
        self._stretches: list[_TimedStretch] = []
        self._busy_until_ns: dict[Stream, int] = {}

    def cut(self, device: Any) -> None:
        stream = gpu.driver.stream(self.stream.device if device is None else device)
        self.stream = stream or self.stream
        self._open_stretch(self.stack[-1])

    def follow_current_stream(self) -> None:
        """Moves to the current stream, to which none of the step's work has been issued yet."""
        if self.is_mine and (stream := gpu.driver.stream(self.stream.device)):
            self._followed.add(stream)
            if not (self.gated or self._stretches):
                self._open = None  # the host was getting the batch ready, which is gap
            self.divide()

    def before_replay(self, stream: Stream) -> None:
        self.stream = stream
        self._followed.add(stream)
        leading = None if self.gated or self._stretches else self._open
        self._open_stretch(BrickCall(WHOLE_GRAPH))
        if leading and leading.most_idle_ns is not None:
            self._stretches.remove(leading)  # the host was getting the replay ready, which is gap

    def pass_by(self) -> None:
        if self._open and now() - self._open.issued_ns >= _UNGATED_STRETCH_NS:
            self.divide()

    def rest(self) -> None:
        """Closes the open stretch. Nothing is issued until the next cut, so the device may idle."""
        self._close_stretch(self.stream)

    def after_replay(self, run: TwinRun | None) -> tuple[DeviceEvent, DeviceEvent] | None:
        """Closes a replay's stretch, and gives the two events round it."""
        if (replay := self._open) is None:
            return None
        replay.run = run
        self.cut(None)
        replay.most_idle_ns = None  # it is issued all at once
        if run:
            run.end = replay.end
        return None if self.is_spoilt else (replay.start, replay.end)

    def close(self) -> None:
        """Ends the timeline. Nothing that is issued after this is timed."""
        if self._open and not gpu.failed:
            self.rest()
        self.is_open = False

    def spoil(self) -> None:
        """Gives the timeline up, as when a capture begins inside its step."""
        self.is_open, self.is_spoilt, self._open = False, True, None

    def read(self, patient: bool) -> TimelineResult | None:
        """Reads every stretch; None until the device has answered."""
        by_stream: dict[Stream, list[_TimedStretch]] = {}
        for stretch in self._stretches:
            by_stream.setdefault(stretch.stream, []).append(stretch)
        if not all(gpu.is_done(own[-1].end) for own in by_stream.values()):
            return None
        if not all(each.run.is_ready(patient) for each in self._stretches if each.run):
            return None
        for stream, own in by_stream.items():
            raw = gpu.between_ns([(each.start, each.end) for each in own], own[-1].end)
            if raw is None:  # a capture has just begun
                return None
            empty_ns: dict[int, list[int]] = {}
            for stretch, ns in zip(own, raw, strict=True):
                stretch.raw_ns = ns
                if stretch.part is _EMPTY and stretch.most_idle_ns is None:
                    empty_ns.setdefault(stretch.kernels, []).append(ns)
            if len(empty_ns) > 1:
                gpu.stream_bias[stream.device] = StreamBias.measured(empty_ns)
        # Unless each brick is timed, a stream that we came to late may hold any amount of work.
        has_all = self.gated or by_stream.keys() <= self._followed
        outcome = TimelineResult([], 0 if has_all else math.inf, 0)
        for stretch in self._stretches:
            _add(stretch, outcome)
        return outcome

    def _open_stretch(self, part: BrickCall) -> None:
        start = self._close_stretch(self.stream)
        if self.is_open:
            self.has_bricks |= part is not self.root
            start = self._keep_behind(self.stream, start)
            self._open = _TimedStretch(part, self.stream, start, now())
            self._open.allocations_before = self._allocations(self.stream)

    def _allocations(self, stream: Stream) -> int:
        return gpu.driver.allocations(stream.device) if self.gated else 0

    def _close_stretch(self, next_stream: Stream) -> DeviceEvent | None:
        """Ends the open stretch, and gives its end if that can start one on `next_stream`."""
        if gpu.is_capturing or len(self._stretches) >= MAX_STRETCHES:
            self.spoil()
        if (stretch := self._open) is None:
            return None
        self._open, stretch.end = None, gpu.driver.mark(stretch.stream)
        stretch.kernels = max(1, self._allocations(stretch.stream) - stretch.allocations_before)
        self._stretches.append(stretch)
        if gpu.is_done(stretch.start):
            stretch.most_idle_ns = now() - stretch.issued_ns
            self._busy_until_ns.pop(stretch.stream, None)
        return stretch.end if stretch.stream == next_stream else None

    def _keep_behind(self, stream: Stream, start: DeviceEvent | None) -> DeviceEvent:
        """Issues a spin kernel if the device is about to catch up, and gives the event after it."""
        start, now_ns = start or gpu.driver.mark(stream), now()
        busy_until_ns = max(now_ns, self._busy_until_ns.get(stream, 0))
        if not self.gated or busy_until_ns - now_ns >= _LEAD_NS:
            return start
        is_first = not any(
            each.part is _EMPTY and each.stream == stream for each in self._stretches
        )
        self._busy_until_ns[stream] = busy_until_ns + _SPIN_NS
        for part, kernels in ((_SPIN, 1), *((_EMPTY, each) for each in _EMPTY_RUNS * is_first)):
            gpu.driver.spin(stream, _SPIN_NS if part is _SPIN else 0, kernels)
            ours = _TimedStretch(
                part, stream, start, now_ns, gpu.driver.mark(stream), kernels=kernels
            )
            ours.most_idle_ns = 0 if part is _EMPTY and gpu.is_done(start) else None
            self._stretches.append(ours)
            start = ours.end
        return start


def _add(stretch: _TimedStretch, outcome: TimelineResult) -> None:
    """Adds a stretch's readings to the outcome, or what is in doubt about it."""
    part, device, raw_ns = stretch.part, stretch.stream.device, stretch.raw_ns
    ns: int | None = None
    if part in (_SPIN, _EMPTY):
        outcome.delay_ns += raw_ns
        return
    if run := stretch.run:
        outcome.follow_up_ns += run.follow_up_ns
        if (times := run.times_ns()) is not None:
            outcome.delay_ns += max(0, raw_ns - sum(times))
            outcome.readings += (
                DeviceReading(group.part, device, stretch.issued_ns, ns, group.kernel)
                for group, ns in zip(run.groups, times, strict=True)
            )
            return
        outcome.doubtful_ns = math.inf
    elif stretch.most_idle_ns is not None:
        outcome.doubtful_ns += min(raw_ns, stretch.most_idle_ns)
        if raw_ns > stretch.most_idle_ns:
            sure_ns = raw_ns - stretch.most_idle_ns
            outcome.readings.append(DeviceReading(part, device, stretch.issued_ns, sure_ns))
    else:
        ns = gpu.stream_bias.get(device, StreamBias()).taken_off(raw_ns, stretch.kernels)
        outcome.delay_ns += raw_ns - ns
    outcome.readings.append(DeviceReading(part, device, stretch.issued_ns, ns))
