"""What all device timing in the process shares, and the switch that turns it off."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from otel_opscope.engines.device_interface import SteplessWork, follow_lifecycle, settings
from otel_opscope.engines.interface import after_fork, drop, is_enabled
from otel_opscope.engines.torch.cuda.driver import DeviceEvent, Driver
from otel_opscope.engines.torch.cuda.readings import StreamBias

_log = logging.getLogger("otel_opscope")

open_brick: ContextVar[Any] = ContextVar("opscope_device_brick", default=None)
"""A user's brick that two events are timing. Nothing inside it is timed by us."""


class Gpu:
    """Device timing's shared state. `with gpu:` hides a failure from the host and ends timing."""

    def __init__(self) -> None:
        self.driver = Driver()
        self.failed = False
        self.lock = threading.RLock()
        """Held to ask about events or free anything. Either would ruin a capture on any thread."""
        self.capturing: WeakSet[Any] = WeakSet()
        self.unfreed: deque[Callable[[], None]] = deque()
        self.twin_bias_ns: dict[int, float] = {}
        self.stream_bias: dict[int, StreamBias] = {}
        self.disturbances = 0
        """Counts what makes a plain pair of events misleading: a model's eager pass, or a delay."""
        self.read_settings()

    def read_settings(self, is_shut_down: bool = False) -> None:
        """Works out the level of timing and keeps it, since every replay asks for it."""
        self.is_shut_down = is_shut_down
        is_on = is_enabled() and not (self.failed or is_shut_down)
        self.level = settings().device_timing if is_on else "off"
        self.stepless = SteplessWork()

    @property
    def may_ask(self) -> bool:
        """Whether it is safe to ask about an event.

        After `shutdown()` we see no captures, and only `cuda-bindings` can ask during one.
        """
        return not self.is_shut_down or self.driver.api is not None

    @property
    def is_capturing(self) -> bool:
        return bool(self.capturing) or self.driver.is_capturing()

    def is_done(self, event: DeviceEvent) -> bool:
        with self.lock:
            return self.may_ask and not self.capturing and self.driver.is_done(event)

    def between_ns(
        self, pairs: list[tuple[DeviceEvent, DeviceEvent]], last: DeviceEvent
    ) -> list[int] | None:
        """Each pair's time; None until the device has passed `last`, which follows all."""
        with self.lock:
            return self.driver.between_ns(pairs, last.device) if self.is_done(last) else None

    def free_what_is_unused(self) -> None:
        with self.lock:
            while self.unfreed and not self.capturing:
                self.unfreed.popleft()()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.failed:
            self.failed, self.level = True, "off"
            drop("device_timing", "error")
            _log.warning("Device timing failed and is now off; the host runs on", exc_info=error)
        return True

    def forget_parent(self) -> None:
        self.lock = threading.RLock()


gpu = Gpu()
after_fork(gpu.forget_parent)
follow_lifecycle(gpu.read_settings, lambda: gpu.read_settings(is_shut_down=True))
