"""Runs each replay of a graph: as it is, between two events, or by its twin."""

from collections.abc import Callable
from typing import Any

from otel_opscope.engines.device_interface import DeviceCall, defer, settings, spend
from otel_opscope.engines.interface import Step, add_upkeep, guarded, host_now, now, open_step
from otel_opscope.engines.torch.cuda.detailed import PendingTimeline, StepTiming, timing_of
from otel_opscope.engines.torch.cuda.driver import DeviceEvent, Stream
from otel_opscope.engines.torch.cuda.graphs import CapturedGraph, Twin, TwinRun
from otel_opscope.engines.torch.cuda.readings import StepSize
from otel_opscope.engines.torch.cuda.recording import issuing, remove_idle_watcher
from otel_opscope.engines.torch.cuda.state import gpu, open_brick
from otel_opscope.engines.torch.cuda.timeline import Timeline, TimelineResult

LAUNCH_THUNK = "GraphLaunch"
_LAUNCH_NS = 300_000


class _SteplessReplay(PendingTimeline):
    """Times a replay outside any step. It counts for its graph's replays since the last timed."""

    def count(self, outcome: TimelineResult, calls: list[DeviceCall], overhead_ns: int) -> None:
        spend(outcome.delay_ns)
        gpu.stepless.answered(calls, overhead_ns + self.timeline.spent_ns)


def replay(graph: CapturedGraph, original: Callable[[Any], None], owner: Any) -> None:
    """Runs one replay of a graph. Whatever fails on our side, its work is issued exactly once.

    The GPU may be idle until it is, so as little as can be comes before a replay that is not timed.
    """
    step = open_step()
    if open_brick.get() is not None:  # the user's own brick has its time
        is_untimed = True
    elif step is not None:
        is_untimed = step.pass_over() and not step.weight
    else:
        graph.unsampled += 1
        is_untimed = not gpu.stepless.is_due(graph.unsampled)
    if is_untimed and (graph.has_replayed or not graph.blueprint) and not graph.needs_plain:
        if step is not None:
            step.has_untimed_gpu_work = True
        original(owner)
    else:
        _replay_watched(graph, step, original, owner)
    if step is not None and graph.charges:
        with guarded:
            since_ns = host_now()
            for charge in graph.charges:
                charge(step)
            add_upkeep(since_ns)


def _replay_watched(
    graph: CapturedGraph, step: Step | None, original: Callable[[Any], None], owner: Any
) -> None:
    start_ns, timing, stream, weight = now(), None, None, 0
    with gpu:
        if (weight := _weight(graph, step)) or graph.needs_plain or not graph.is_ready:
            stream = None if gpu.is_capturing else gpu.driver.stream(graph.device)
        if weight and stream:
            timing = _timing(graph, step, stream, weight)
    if step is not None and timing is None:
        step.has_untimed_gpu_work = True
    if stream is None:
        spend(now() - start_ns)
        original(owner)
        return
    launch = _Launch(graph, stream, timing.timeline if timing else None)
    with gpu:
        launch.prepare()
    ours_ns = now() - start_ns
    thunk = issuing(LAUNCH_THUNK, weight) if timing else None
    try:
        if not launch.run_twin():
            original(owner)
    finally:
        if thunk:
            thunk.end()
    start_ns = now()
    with gpu:
        launch.finish(ours_ns)
        if isinstance(timing, _SteplessReplay):
            timing.timeline.close()
    ours_ns += now() - start_ns
    if timing:
        timing.timeline.spent_ns += ours_ns
    if not isinstance(timing, StepTiming):
        spend(ours_ns)
    if isinstance(timing, _SteplessReplay) and not timing.timeline.is_spoilt:
        defer(timing)


def _weight(graph: CapturedGraph, step: Step | None) -> int:
    """How many times this replay's bricks are to count; 0 if it is not to be timed."""
    if open_brick.get() is not None:
        return 0
    if step is not None:
        return step.plan_on_device(is_ready=graph.is_ready, slows=gpu.level == "full")
    is_ready = graph.is_ready and not graph.needs_plain
    return graph.unsampled if is_ready and gpu.stepless.is_due(graph.unsampled) else 0


def _timing(
    graph: CapturedGraph, step: Step | None, stream: Stream, weight: int
) -> PendingTimeline | None:
    gated = gpu.level == "full"
    if step is not None:
        timing = timing_of(step) or StepTiming(step, stream, gated=gated)
        return timing if timing.timeline.is_mine else None
    graph.unsampled = 0
    gpu.stepless.begin()
    gpu.disturbances += gated
    return _SteplessReplay(Timeline(stream, gated=False), StepSize(""), weight)


class _Launch:
    """Launches one watched replay, or the twin in its place, with the events round it."""

    def __init__(self, graph: CapturedGraph, stream: Stream, timeline: Timeline | None) -> None:
        self._graph, self._stream, self._timeline = graph, stream, timeline
        self._twin: Twin | None = None
        self._run: TwinRun | None = None
        self._start: DeviceEvent | None = None
        self._offset: int | None = None
        self._spun_ns = 0

    def prepare(self) -> None:
        graph, stream, timeline = self._graph, self._stream, self._timeline
        if not graph.is_ready:
            self._offset = gpu.driver.random_offset(stream.device)
        if timeline:
            if gpu.level == "full":
                timeline.rest()  # making a twin takes long enough for the device to idle
                self._twin = graph.twin_for(stream, settings().split_kernels)
            timeline.before_replay(stream)
        elif graph.needs_plain:
            with gpu.lock:
                is_idle = not gpu.capturing and gpu.driver.is_idle(stream)
            if is_idle:  # the plain time would hold the launch, and every brick would read high
                gpu.driver.spin(stream, _LAUNCH_NS)
                gpu.disturbances += 1
                self._spun_ns = _LAUNCH_NS
                (step.add_overhead if (step := open_step()) else spend)(_LAUNCH_NS)
            self._start = gpu.driver.mark(stream)

    def run_twin(self) -> bool:
        if self._twin and self._timeline and self._timeline.is_mine:
            with gpu:
                gpu.driver.launch(self._twin.runnable, self._stream)
                self._run = TwinRun(self._twin)
        return self._run is not None

    def finish(self, preparing_ns: int) -> None:
        graph, run, events = self._graph, self._run, None
        if gpu.failed:
            return
        if self._timeline:
            events = self._timeline.after_replay(run)
        elif self._start:
            events = self._start, gpu.driver.mark(self._stream)
        if earlier := graph.needs_plain:
            # A detailed step pays for its own events.
            overhead_ns = 0 if self._timeline else self._spun_ns + 2 * preparing_ns
            earlier.follow(None if run else events, overhead_ns)
        graph.needs_plain = run if events else None
        graph.last_run = graph.needs_plain or graph.last_run
        if self._offset is not None:
            # torch moves the generator on for each replay, and a twin would repeat its numbers.
            if self._offset != gpu.driver.random_offset(self._stream.device):
                graph.refuse("random")
            graph.has_replayed = True
            remove_idle_watcher()  # its capture may have ended where that could not be done
