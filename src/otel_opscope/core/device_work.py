"""What a step did on a device. Most of it is known only after the step has ended."""

import contextvars
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from otel_opscope.core.label_sets import Scope
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import DEVICE_BRICK, KERNEL, THUNK, Site, brick_site, named_site

COST_NAMES = ("flops", "bytes", "elements", "bytes_in", "bytes_out")
NO_COST = (None,) * len(COST_NAMES)
cost_of = attrgetter(*COST_NAMES)
_OURS = recorder.Timer(Site(THUNK, "ours"), THUNK, None, *NO_COST)
_UNTIL_ANSWERED_NS = 1e9
# An autotuner times a few runs of each candidate. Slowing one could change the host's kernels.
_TUNING_RUNS = 32

stopwatches: dict[str, Callable[[], Any]] = {}
"""By kind of device, what gives the object that times a user's own work there, or else None."""


class DeviceCall(NamedTuple):
    """One call of a brick, timed on the device's clock."""

    timer: recorder.Timer
    ns: int
    issued_ns: int
    """When the host began to issue it, or the graph that holds it."""
    weight: int | None = None
    """How many times it counts, if it is timed only on detailed steps."""
    kernels: tuple[tuple[str, int], ...] = ()


class DeviceWork:
    """What is known so far of one step's work on devices. The ledger's lock guards it."""

    def __init__(self) -> None:
        self.awaited = 0
        """Answers still to come. The step's spans wait for them."""
        self.awaits_bricks = False
        self.represented: dict[str, int | None] = {}
        """What the step stands for, kept from readers until its bricks can join it."""
        self.timing: Any = None
        """The engine's own object, while it is timing this step. `before_end` stops it."""
        self.before_end: Callable[[], None] | None = None
        self.uncounted: list[DeviceCall] = []
        self.calls: list[DeviceCall] = []
        self.totals: list[tuple[Any, int, int]] = []
        self.sums: tuple[Any, ...] = (*NO_COST, None)
        """Its bricks' five costs, and their floor."""
        self.measured_ns: int | None = None
        """The GPU time of all that an instrumented model or a graph did in the step."""
        self.bricks_ns: Counter[str] = Counter()
        """By device, that of the user's own bricks outside phases."""
        self.is_partial = False
        """Whether a reading was lost, so that a sum of the rest would show as a gap."""
        self.lies_across_phases = False
        """Whether a phase that names no device may hold some of it."""
        self.slowed = False
        self.usual_ns: int | None = None
        """For a step that we slowed, the wall time of a like one that we did not."""


class SteplessWork:
    """Chooses which of a device's work outside any step to time, so that it keeps the budget."""

    _due_ns = 0.0

    def is_due(self, untimed: int) -> bool:
        """Whether to time this piece, the `untimed`th of its kind since one was timed."""
        governor = ledger.governor
        if every := governor.trace_every:
            return untimed >= every
        return untimed >= _TUNING_RUNS and recorder.now() >= self._due_ns and governor.details

    def begin(self) -> None:
        self._due_ns = recorder.now() + _UNTIL_ANSWERED_NS

    def answered(self, calls: Iterable[DeviceCall], overhead_ns: int) -> None:
        count_outside_steps(calls)
        self._due_ns = recorder.now() + ledger.governor.rest_ns(overhead_ns)


def count_outside_steps(calls: Iterable[DeviceCall]) -> None:
    with ledger.lock:
        count_calls(ledger.no_step, calls)


def timer_on_device(timer: recorder.Timer, device: str) -> recorder.Timer:
    """Copies a user's brick timer, with its cost, onto that device's clock."""
    own = timer.site
    site = brick_site(own.name, own.category, device, own.dtype, own.bottleneck, "device")
    return recorder.Timer(site, DEVICE_BRICK, None, *cost_of(timer))


def begin_own_time() -> recorder.Call:
    """Opens a stretch of our own work, which is taken out of the open thunk and counted nowhere."""
    outside = recorder.current_step.set(None)
    ours = _OURS._begin(0)
    recorder.current_step.reset(outside)
    return ours


def thunk_weight() -> int | None:
    """How many times the open thunk counts. None outside an instrumented model."""
    around = recorder.innermost(THUNK)
    return None if around is None or around.weight < 0 else around.weight


def count_calls(scope: Scope, calls: Iterable[DeviceCall]) -> tuple[Any, ...]:
    """Adds one step's bricks to their series. Returns what `StepBuffer.seal` does."""
    return contextvars.Context().run(_count_calls, scope, calls)


def _count_calls(scope: Scope, calls: Iterable[DeviceCall]) -> tuple[Any, ...]:
    buffer = recorder.StepBuffer(scope, scope.table)
    # An open call gives its weight to those inside it. These are never ended, so never counted.
    holder, weight = recorder.Timer(Site(DEVICE_BRICK, ""), DEVICE_BRICK, None, *NO_COST), None
    for call in calls:
        if call.weight != weight:
            recorder.current_step.set(None)
            holder._begin(-1 if (weight := call.weight) is None else weight)
        recorder.current_step.set(buffer)
        timed = [(call.timer, call.ns)]
        for name, ns in call.kernels:
            timed.append((recorder.Timer(named_site(KERNEL, name), KERNEL, None, *NO_COST), ns))
        for timer, ns in timed:
            if weight is not None:
                (scope.table.get(timer.site) or ledger.resolve(scope, timer.site)).sampled = True
            timer._add(ns)
    recorder.current_step.set(None)
    return buffer.seal()


def is_accelerator(device: str) -> bool:
    """Whether torch only queues work there, so that the host's time is not the work's."""
    return device.partition(":")[0] in ("cuda", "mps", "xpu", "hpu", "mtia", "npu", "xla")


def stopwatch_for(device: str) -> Any:
    """Gives what times work on a device, by `start_brick` and `start_phase`, or else None."""
    try:
        find = stopwatches.get(device.partition(":")[0])
        return find() if find and ledger.enabled else None
    except Exception as error:
        ledger.fault(error)
        return None
