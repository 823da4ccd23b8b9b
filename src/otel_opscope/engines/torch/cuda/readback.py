"""Reads a few numbers from a GPU without waiting for it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from otel_opscope.engines.device_interface import defer
from otel_opscope.engines.interface import Step, drop
from otel_opscope.engines.torch.cuda.driver import DeviceEvent
from otel_opscope.engines.torch.cuda.state import gpu


class Readback:
    """A few numbers on their way from the GPU to the host."""

    def __init__(self, event: DeviceEvent) -> None:
        self._event: DeviceEvent | None = event
        self._values: Any = None

    def values(self) -> Any:
        """The numbers as lists; None until the device has sent them."""
        with gpu, gpu.lock:  # letting go of pinned memory calls CUDA too
            if self._event and not gpu.failed and gpu.is_done(self._event):
                self._values, self._event = self._event.copied.tolist(), None
        return self._values

    def after(self, step: Step, count: Callable[[Any], None]) -> None:
        """Gives `count` the values once the step has been counted. Its spans wait for that."""
        step.expect_answer()
        defer(_PendingReadback(self, step, count))


def read_back(tensor: Tensor) -> Readback | None:
    """Starts to copy a tensor to the host. None where it can only be read by waiting."""
    with gpu:
        if gpu.may_ask and not gpu.failed and (stream := gpu.driver.stream(tensor.device)):
            return Readback(gpu.driver.copy_to_host(tensor, stream))
    return None


class _PendingReadback:
    """Hands a readback to `count` from our own thread, once it has arrived."""

    def __init__(self, readback: Readback, step: Step, count: Callable[[Any], None]) -> None:
        self._readback, self._step, self._count = readback, step, count

    def settle(self, patient: bool) -> bool:
        if self._step.is_counted and (values := self._readback.values()) is not None:
            try:
                self._count(values)
            finally:
                self._step.answered()
        elif gpu.failed:
            self.abandon("error")
        else:
            return False
        return True

    def abandon(self, reason: str) -> None:
        drop("tokens", reason)
        self._step.answered()
