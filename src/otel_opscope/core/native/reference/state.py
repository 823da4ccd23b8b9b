"""What the whole recorder shares: its clock, lock and hooks, and each thread's or task's lane."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any

current_step: ContextVar[Any] = ContextVar("opscope_step", default=None)
"""The open step of this context. One that has ended is as good as None."""
current_request: ContextVar[Any] = ContextVar("opscope_request", default=None)
_current_lane: ContextVar["Lane | None"] = ContextVar("opscope_lane", default=None)


class RecorderState:
    """What `connect` was given, and the totals from which our overhead is worked out."""

    bounds_ns: tuple[int, ...]
    no_step_scope: object
    no_step_table: dict[Any, Any]
    resolve: Callable[[Any, Any], Any]
    drop: Callable[[str, str], None]
    fault: Callable[[Exception], None]
    clock: Callable[[], int]
    trace_variable: ContextVar[Any] | None = None
    enabled = True
    user_calls = steps = upkeep_ns = upkeep_taken_ns = 0
    # Re-entrant, because a finalizer or signal handler may leave a timer while we hold it.
    lock = threading.RLock()


shared = RecorderState()
shared.clock = time.perf_counter_ns


def connect(
    bounds_ns: tuple[int, ...],
    no_step_scope: object,
    no_step_table: dict[Any, Any],
    resolve: Callable[[Any, Any], Any],
    drop: Callable[[str, str], None],
    fault: Callable[[Exception], None],
) -> None:
    """Gives the recorder its histogram's bounds, and its hooks into the core.

    `resolve(scope, site)` is asked for a series whenever a scope's table lacks the site.
    """
    shared.bounds_ns = bounds_ns
    shared.no_step_scope, shared.no_step_table = no_step_scope, no_step_table
    shared.resolve, shared.drop, shared.fault = resolve, drop, fault


def now() -> int:
    return shared.clock()


def set_clock(clock: Callable[[], int] | None) -> None:
    shared.clock = clock or time.perf_counter_ns


def set_enabled(enabled: bool) -> None:
    shared.enabled = enabled


def set_trace_variable(variable: ContextVar[Any] | None) -> None:
    """Names the variable that holds the host's trace context, which steps note as they begin."""
    shared.trace_variable = variable


def renew_lock() -> None:
    shared.lock = threading.RLock()


def host_now() -> int:
    """A clock that stands still during our upkeep, which is the work that no sampling spares."""
    return shared.clock() - shared.upkeep_ns


def add_upkeep(since_ns: int) -> None:
    """Counts all the time since that reading of `host_now` as upkeep, but none of it twice."""
    shared.upkeep_ns = max(shared.upkeep_ns, shared.clock() - since_ns)


def spare_upkeep(ns: int) -> None:
    """Keeps `add_upkeep` from counting so much time, which has been counted elsewhere."""
    shared.upkeep_ns += ns
    shared.upkeep_taken_ns += ns


def take_overheads() -> tuple[int, int, int]:
    """Gives the calls timed (other than probes'), the upkeep and the steps since it last did."""
    calls, steps, taken_ns = shared.user_calls, shared.steps, shared.upkeep_taken_ns
    shared.user_calls, shared.steps, shared.upkeep_taken_ns = 0, 0, shared.upkeep_ns
    return calls, shared.upkeep_taken_ns - taken_ns, steps


def swap_finished(step: Any) -> Any:
    """Keeps this thread's or task's last finished step, and returns the one before."""
    lane = own_lane()
    earlier, lane.finished = lane.finished, step
    if earlier is lane.plain:
        lane.plain = None
    return earlier


class Lane:
    """The open calls and the last finished step of one thread or task. A new task has its own."""

    token: Token["Lane | None"]

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.finished: object = None
        self.plain: Any = None
        """Its latest plain step. A context variable would take as long to set as all the rest."""


class _Claim(threading.local):
    lane: Lane | None = None


_claim = _Claim()


def own_lane() -> Lane:
    # A finalizer may interrupt us. Before Python 3.12, setting a variable inside a set is a crash.
    if lane := _claim.lane:
        return lane
    try:
        lane = _claim.lane = _current_lane.get() or Lane()
        try:
            # A new task copies its parent's variables; only the owner can use the token.
            _current_lane.reset(lane.token)
        except (ValueError, RuntimeError, AttributeError):
            lane = _claim.lane = Lane()
            _current_lane.set(None)  # or the token would keep the parent's lane alive
            step = current_step.get()
            while hasattr(step, "outer"):
                if step._is_open:
                    step.scope.spans_contexts = True
                step = step.outer
        lane.token = _current_lane.set(lane)
        return lane
    finally:
        _claim.lane = None
