"""Turns the times between events into the times of bricks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import linear_regression, median
from typing import NamedTuple

from otel_opscope.engines.device_interface import DeviceCall
from otel_opscope.engines.interface import Op, op_timer
from otel_opscope.engines.torch.cuda.parts import BrickCall
from otel_opscope.ops.formulas import Growing
from otel_opscope.ops.table import UNNAMED

RESOLUTION_NS = 500
"""Of an event's time. A node is never said to have taken less."""
PAUSE_NS = 350
"""Taken off for each node of a twin. Events cannot tell a kernel from the pause before it, so this
is a stated bias: beside CUPTI, the pause has been anything from nothing to this."""
EMPTY_KERNEL_NS = 600
"""How long CUPTI says that a kernel which does nothing runs, on an H200."""


class StreamBias(NamedTuple):
    """What the time between two events on a stream holds, beside its kernels' own."""

    events_ns: float = 0
    each_kernel_ns: float = 0

    @classmethod
    def measured(cls, empty_ns: Mapping[int, Sequence[int]]) -> "StreamBias":
        """Fits the bias to the times of runs of empty kernels. It needs runs of two lengths."""
        line = linear_regression(list(empty_ns), [median(each) for each in empty_ns.values()])
        return cls(line.intercept, max(0, line.slope - EMPTY_KERNEL_NS))

    def taken_off(self, ns: int, kernels: int) -> int:
        return max(0, round(ns - self.events_ns - kernels * self.each_kernel_ns))


class DeviceReading(NamedTuple):
    """Some of a brick call's device time. The calls nested in it divide it into several."""

    part: BrickCall
    device: int
    issued_ns: int
    ns: int | None
    """None if the device may have idled in it."""
    kernel: str | None = None


class StepSize(NamedTuple):
    """The step's kind and size, from which attention is costed at each replay."""

    kind: str
    sequences: int | None = None
    context_tokens: int | None = None


def event_bias_ns(twin_ns: Sequence[int], plain_ns: int) -> float:
    """What each event adds: the amount that, taken off every reading, leaves the plain time."""
    ordered, left_ns = sorted(twin_ns), sum(twin_ns) - plain_ns
    for at, ns in enumerate(ordered):
        share_ns = left_ns / (len(ordered) - at)
        if share_ns <= ns - RESOLUTION_NS:
            return max(0.0, share_ns)
        left_ns -= ns - RESOLUTION_NS  # this one has no more to give
    return float(max(ordered, default=0))


def unbiased(twin_ns: Iterable[int], nodes: Iterable[int], bias_ns: float) -> list[int]:
    """The time that each group, of so many nodes, kept the device busy."""
    groups = zip(twin_ns, nodes, strict=True)
    return [max(RESOLUTION_NS, round(ns - bias_ns - PAUSE_NS * size)) for ns, size in groups]


def busy_ns(readings: Iterable[DeviceReading]) -> int:
    """Sums the readings of the busiest device, which stands for all: they work side by side."""
    by_device: Counter[int] = Counter()
    for reading in readings:
        by_device[reading.device] += reading.ns or 0
    return max(by_device.values(), default=0)


def device_calls(
    readings: Iterable[DeviceReading], size: StepSize, weight: int
) -> tuple[list[DeviceCall], int]:
    """Makes one call for each part and device, and counts those left out for a doubtful reading."""
    grouped: dict[tuple[BrickCall, int], list[DeviceReading]] = {}
    for reading in readings:
        grouped.setdefault((reading.part, reading.device), []).append(reading)
    calls, lost, costed = [], 0, set()
    for (part, device), own in grouped.items():
        if part.brick != UNNAMED and any(reading.ns is None for reading in own):
            lost += 1
        elif ns := sum(reading.ns or 0 for reading in own):
            cost = None if part in costed else part.cost
            costed.add(part)
            op = Op(part.brick, part.category, part.path, part.dtype, f"cuda:{device}")
            timer = op_timer(op, cost.at(*size) if isinstance(cost, Growing) else cost)
            kernels = tuple((each.kernel, each.ns) for each in own if each.kernel and each.ns)
            calls.append(DeviceCall(timer, ns, own[0].issued_ns, weight, kernels))
    return calls, lost
