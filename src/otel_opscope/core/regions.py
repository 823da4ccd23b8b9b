"""Bricks, thunks and tiles: the timers that are cheap enough for an inner loop."""

from typing import Any

from otel_opscope.core.decorating import Decorating
from otel_opscope.core.device_work import COST_NAMES, cost_of, is_accelerator, stopwatch_for
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.phases import add_brick_time
from otel_opscope.core.sites import (
    DEVICE_BRICK,
    HOST_BRICK,
    THUNK,
    TILE,
    brick_site,
    named_site,
    to_ns,
)


class RegionTimer(recorder.Timer, Decorating):
    """A context manager and decorator that threads and tasks may share."""

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        """A model that keeps a timer as an attribute can still be copied and pickled."""
        return type(self), (self.site, self.kind, self.origin, *cost_of(self))

    def record(
        self,
        seconds: float,
        *,
        clock: str = "host",
        flops: float | None = None,
        bytes: float | None = None,
        elements: float | None = None,
        bytes_in: float | None = None,
        bytes_out: float | None = None,
        bottleneck: str | None = None,
    ) -> None:
        """Counts one call that was measured elsewhere. Costs default to the timer's own."""
        site = self.site
        if site.kind == HOST_BRICK:
            stated = site.bottleneck if bottleneck is None else bottleneck
            site = brick_site(site.name, site.category, site.device, site.dtype, stated, clock)
        elif bottleneck is not None:
            raise TypeError("only a brick takes a bottleneck")
        elif clock not in (("host",) if site.kind == THUNK else ("host", "device")):
            raise ValueError(f"this timer cannot take the clock {clock!r}")
        elif (bytes, bytes_in, bytes_out) != (None, None, None):
            raise TypeError("only a brick takes bytes")
        elif site.kind == THUNK and (flops, elements) != (None, None):
            raise TypeError("a thunk takes no cost; give it to the brick that the thunk issues")
        given = (flops, bytes, elements, bytes_in, bytes_out)
        cost = (own if new is None else new for new, own in zip(given, cost_of(self), strict=True))
        ns = to_ns(seconds)
        if recorder.Timer(site, site.kind, None, *cost)._add(ns) and site.kind == DEVICE_BRICK:
            add_brick_time(site.device, ns)


class AcceleratorTimer(RegionTimer):
    """A brick whose body only queues its work. That time is a thunk, and CUDA can give the rest."""

    __slots__ = ()

    def __enter__(self) -> Any:
        entry = _Issuing(self)
        if stopwatch := stopwatch_for(self.site.device):
            entry.stopwatch = stopwatch.start_brick(self)
        thunk(self.site.name).__enter__().note = entry
        return entry.costs

    def __exit__(self, *exception: object) -> None:
        call = recorder.innermost(THUNK)
        entry = call.note if call else None
        if call is None or not isinstance(entry, _Issuing) or entry.timer is not self:
            if ledger.enabled:
                ledger.drop("call", "unmatched_exit")
            return
        call.note = None
        call.end()
        if entry.stopwatch:
            entry.stopwatch.stop(entry.costs.timer)


class _Costs:
    """What `with brick(...) as call` gives on an accelerator. `timer` has its costs so far."""

    timer: recorder.Timer

    def __init__(self, timer: recorder.Timer) -> None:
        vars(self)["timer"] = timer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.timer, name)

    def __setattr__(self, name: str, value: float | None) -> None:
        if name not in COST_NAMES:
            raise AttributeError(f"a brick has no cost called {name!r}")
        timer = self.timer
        cost = (value if each == name else getattr(timer, each) for each in COST_NAMES)
        vars(self)["timer"] = recorder.Timer(timer.site, timer.kind, None, *cost)


class _Issuing:
    stopwatch: Any = None

    def __init__(self, timer: AcceleratorTimer) -> None:
        self.timer, self.costs = timer, _Costs(timer)


@recorder.Remembering
def brick(
    name: str,
    *,
    category: str | None = None,
    flops: float | None = None,
    bytes: float | None = None,
    elements: float | None = None,
    bytes_in: float | None = None,
    bytes_out: float | None = None,
    dtype: object = None,
    device: object = None,
    bottleneck: str | None = None,
) -> RegionTimer:
    """Times a named op. Give the cost of one call, leaving out any bricks nested in it."""
    site = brick_site(name, category, device, dtype, bottleneck)
    kind = AcceleratorTimer if is_accelerator(site.device) else RegionTimer
    return kind(site, HOST_BRICK, None, flops, bytes, elements, bytes_in, bytes_out)


def thunk(name: str) -> RegionTimer:
    """Times the host's work of issuing one op to a device."""
    return RegionTimer(named_site(THUNK, name), THUNK, None, None, None, None, None, None)


def tile(level: str, *, elements: float | None = None, flops: float | None = None) -> RegionTimer:
    """Times a `macro`, `midi` or `micro` block of a kernel, with the tiles inside it."""
    return RegionTimer(named_site(TILE, level), TILE, None, flops, None, elements, None, None)
