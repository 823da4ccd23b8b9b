"""Timers, and the calls that entering them makes."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from otel_opscope.core.native.reference.series import COST_NAMES, StepBuffer
from otel_opscope.core.native.reference.state import current_step, own_lane, shared

_HOST_BRICK, _THUNK, _DEVICE_BRICK = range(3)
_MAX_DEPTH = 1024
_MAX_CALLS = 4096

Maker = TypeVar("Maker", bound=Callable[..., Any])


def innermost(kind: int) -> "Call | None":
    stack = own_lane().stack
    return _nearest(stack, len(stack), kind)


def Remembering(make_timer: Maker) -> Maker:
    """Wraps `make_timer` so that C skips it for labels that it has seen, and only sets the cost."""
    return make_timer


def _parse_cost(value: Any, name: str) -> int | None:
    if value is None:
        return None
    is_whole = hasattr(type(value), "__index__")
    if isinstance(value, bool) or not (is_whole or hasattr(type(value), "__float__")):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    amount = operator.index(value) if is_whole else float(value)
    if not 0 <= amount < 2**63:
        raise ValueError(f"{name} must be at least 0 and under 2**63, not {value!r}")
    return round(amount)


class _LateCost:
    def __set_name__(self, owner: type, name: str) -> None:
        self._which = COST_NAMES.index(name)

    def __get__(self, call: "Call", owner: type) -> int | None:
        return call._cost[self._which]

    def __set__(self, call: "Call", value: float | None) -> None:
        name = COST_NAMES[self._which]
        if call.ended:
            raise ValueError(f"{name} must be set before the timer ends")
        call._cost[self._which] = _parse_cost(value, name)


class Call:
    """One entry of a timer. Its cost may be set until it ends."""

    __slots__ = (
        *("timer", "series", "note", "start_ns", "end_ns", "nested_ns", "weight", "parent"),
        *("ended", "_cost", "_step", "_position", "_automatic", "_wraps_automatic"),
    )
    flops = _LateCost()
    bytes = _LateCost()
    elements = _LateCost()
    bytes_in = _LateCost()
    bytes_out = _LateCost()

    def __init__(self, timer: "Timer") -> None:
        self.timer = timer
        self.series: Any = None
        self.note: Any = None
        self.start_ns = self.end_ns = self.nested_ns = 0
        # Inside an instrumented model, how many times its step counts (maybe 0); else -1.
        self.weight = -1
        self.parent = self._position = -1
        self.ended = self._automatic = self._wraps_automatic = False
        self._cost = list(timer._cost)
        self._step: StepBuffer | None = None

    def end(self) -> "Call | None":
        return pop(self, shared.clock())

    def _count_as(self, timer: "Timer | None") -> None:
        """Counts an engine's open call as another op, or with None, not at all."""
        if timer is None:
            self.weight = 0
        elif isinstance(timer, Timer):
            self.timer = timer
        else:
            raise TypeError("_count_as takes a Timer or None")

    def _count(self) -> None:
        step, site = self._step, self.timer.site
        series = (shared.no_step_table if step is None else step.table).get(site)
        if series is None:
            series = shared.resolve(shared.no_step_scope if step is None else step.scope, site)
        self.series = series
        # A user's timer round automatic ones knows its self time only on detailed steps.
        if self.weight >= 0 and (self._automatic or self._wraps_automatic):
            series.sampled = True
        weight = self.weight if self.weight >= 0 and series.sampled else 1
        if weight:
            ns = max(0, self.end_ns - self.start_ns - self.nested_ns)
            with shared.lock:
                if step is None or step.is_sealed:
                    series.sums.add_call(series, self._cost, ns, weight)
                else:
                    is_brick = self.timer.kind in (_HOST_BRICK, _DEVICE_BRICK)
                    step.cell(series, weight, is_brick).add_call(series, self._cost, ns, 1)


class _FixedCost:
    def __set_name__(self, owner: type, name: str) -> None:
        self._which = COST_NAMES.index(name)

    def __get__(self, timer: "Timer", owner: type) -> int | None:
        return timer._cost[self._which]


class Timer:
    """Times calls of one site. Threads share it, so its cost is fixed: set a late one on a call."""

    __slots__ = ("_cost", "kind", "origin", "site")
    flops = _FixedCost()
    bytes = _FixedCost()
    elements = _FixedCost()
    bytes_in = _FixedCost()
    bytes_out = _FixedCost()

    def __init__(self, site: Any, kind: int, origin: Any, *cost: float | None) -> None:
        self.site, self.kind, self.origin = site, kind, origin
        self._cost = tuple(map(_parse_cost, cost, COST_NAMES))

    def __enter__(self) -> Call:
        if not shared.enabled:
            return Call(self)
        call = push(own_lane().stack, self)
        shared.user_calls += 1
        call.start_ns = shared.clock()
        return call

    def __exit__(self, *exception: object) -> None:
        pop(self, shared.clock())

    def _leave(self) -> Call | None:
        return pop(self, shared.clock())

    def _begin(self, weight: int) -> Call:
        """Enters an instrumented model: probes inside count `weight` times."""
        call = self.__enter__()
        call.weight, call._automatic = weight, True
        return call

    def _add(self, ns: int) -> Call | None:
        """Counts a call that has just ended after `ns`."""
        if not shared.enabled:
            return None
        call = self.__enter__()
        end_ns = call.start_ns
        call.start_ns -= ns
        return pop(call, end_ns)

    def _add_timed(self, weight: int, start_ns: int, ns: int) -> Call | None:
        """Counts an op of a detailed step that the engine's library has timed by itself."""
        if not shared.enabled:
            return None
        call = push(own_lane().stack, self)
        call.start_ns, call.weight, call._automatic = start_ns, weight, True
        return pop(call, start_ns + ns)


def _nearest(stack: list[Call], below: int, kind: int) -> Call | None:
    for at in range(below - 1, -1, -1):
        if stack[at].timer.kind == kind:
            return stack[at]
    return None


def push(stack: list[Call], timer: Timer) -> Call:
    """Opens a call in the open step. The caller reads the clock after it, so it is not timed."""
    call, step = Call(timer), current_step.get()
    if stack:
        call.weight = stack[-1].weight
    if step is None or step.is_sealed:
        step = own_lane().plain
    if step is not None and not step.is_sealed:
        call._step, calls = step, step.calls
        if stack and stack[-1]._step is step:
            call.parent = stack[-1]._position
        elif step.calls_weight >= 0:
            call.weight = step.calls_weight
        with shared.lock:
            if len(calls) >= _MAX_CALLS:
                step.omitted += 1
            else:
                call._position = len(calls)
                calls.append(call)
    if len(stack) == _MAX_DEPTH:
        del stack[0]  # calls that were never left must not block the lane
    stack.append(call)
    return call


def pop(wanted: Call | Timer, end_ns: int, probe_ns: int | None = None) -> Call | None:
    """Ends and counts the newest open call that is `wanted`, or was made by that timer.

    Its time is taken off the call that holds it. `probe_ns` is when a probe began its own work.
    """
    stack = own_lane().stack
    at = len(stack) - 1
    while at >= 0 and stack[at] is not wanted and stack[at].timer is not wanted:
        at -= 1
    if at < 0:
        if shared.enabled:
            shared.drop("call", "unmatched_exit")
        return None
    call: Call = stack.pop(at)
    holder = _nearest(stack, at, call.timer.kind) if call.timer.kind <= _THUNK else None
    call.end_ns, call.ended = end_ns, True
    if call.weight or not call._automatic:
        call._count()
    spent_ns = end_ns - call.start_ns
    if probe_ns is not None:
        whole_ns = shared.clock() - probe_ns
        if call._step is not None:
            call._step.overhead_ns += whole_ns - spent_ns
        spent_ns = whole_ns
    if holder is not None:
        holder.nested_ns += spent_ns
        holder._wraps_automatic |= call._automatic
    call._step = None
    return call
