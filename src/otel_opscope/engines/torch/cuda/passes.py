"""The device's side of a pass of an instrumented model."""

from typing import Any

from torch import nn

from otel_opscope.engines.interface import Step
from otel_opscope.engines.torch.compiled.passes import CompiledCode
from otel_opscope.engines.torch.cuda.detailed import StepTiming, timing_of
from otel_opscope.engines.torch.cuda.parts import BrickCall
from otel_opscope.engines.torch.cuda.state import gpu, open_brick
from otel_opscope.engines.torch.cuda.timeline import Timeline
from otel_opscope.engines.torch.cuda.weights import weights_of

# A compiled model's first calls compile it, capture it, and show that its graph is safe.
_WARM_UP_STEPS = 3


def why_untimed() -> str:
    """Why a compiled model that is not on the CPU has no bricks; empty if it may get some."""
    if gpu.level == "full":
        return ""
    return "the model is compiled for a GPU. On one of NVIDIA's, set OPSCOPE_DEVICE_TIMING=full"


class DevicePass:
    """Times a model's pass on the GPU, when its inputs or weights are not on the host."""

    _timeline: Timeline | None = None
    _sampling: BrickCall | None = None

    def __init__(self, step: Step, model: nn.Module, compiled: CompiledCode | None) -> None:
        """`compiled` is None if the pass runs eagerly."""
        self._step, self._model, self._compiled = step, model, compiled
        self._stream: Any = None

    def plan(self) -> int:
        """Decides the weight of a step that has none yet; 0 if it is not to be detailed."""
        step = self._step
        if step.pass_over():
            return 0
        if self._can_time():
            warm_up = _WARM_UP_STEPS if self._compiled else 0
            return step.plan_on_device(warm_up=warm_up, slows=gpu.level == "full")
        return 0 if self._compiled else step.plan()

    def begin(self) -> None:
        step, timing = self._step, timing_of(self._step)
        if step.weight and self._can_time():
            with gpu:
                timing = timing or StepTiming(step, self._stream, gated=gpu.level == "full")
                self._timeline = timing.timeline
                self.forward_again()
        elif timing and not self._compiled:
            timing.is_whole = False
        if not (self._compiled or (self._timeline and self._timeline.gated)):
            gpu.disturbances += 1
            step.has_untimed_gpu_work = True

    def forward_again(self) -> None:
        if (timeline := self._timeline) and timeline.is_mine:
            self._end_sampling(timeline)
            with gpu:
                if self._compiled and timeline.gated:
                    timeline.weight = self._step.weight or 0
                    timeline.watch_ops(weights_of([self._compiled]))
            timeline.divide()

    def follow_current_stream(self) -> None:
        """Moves to the current stream, as when a server has prepared its batch on another."""
        if self._timeline:
            with gpu:
                self._timeline.follow_current_stream()

    def forward_returned(self, samples: bool) -> None:
        if timeline := self._timeline:
            with gpu:
                timeline.stop_watching_ops()
            if not timeline.gated:
                timeline.divide()
            elif samples and not self._sampling:
                self._sampling = BrickCall("Sampling")
                timeline.enter(self._sampling)

    def end(self, owns_step: bool) -> None:
        """Closes the open stretch, which would be in doubt if the host then waited for the GPU."""
        if self._timeline:
            with gpu:
                self._timeline.stop_watching_ops()
        if timing := timing_of(self._step):
            with gpu:
                if owns_step:
                    timing.timeline.close()
                elif not timing.timeline.gated:
                    timing.timeline.divide()
            self._end_sampling(timing.timeline)
        else:
            self._step.has_untimed_gpu_work = True

    def _end_sampling(self, timeline: Timeline) -> None:
        if sampling := self._sampling:
            self._sampling = None
            timeline.leave(sampling)

    def _can_time(self) -> bool:
        if gpu.level == "off" or open_brick.get() is not None:
            return False
        with gpu:
            if self._stream is None:
                weight = next(self._model.parameters(), None)
                stream = gpu.driver.stream(None if weight is None else weight.device)
                self._stream = None if stream is None or gpu.is_capturing else stream
        return self._stream is not None
