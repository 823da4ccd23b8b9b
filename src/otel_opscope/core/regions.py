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
    """What `brick`, `thunk` and `tile` return: a context manager and decorator.

    Threads and tasks may share one. Nesting is kept for each, up to 1,024 deep, and a new task
    inherits the step but not the open brick. Outside a step, calls count under the step `none` and
    make no spans.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[object, ...]:
        """Lets a model that keeps a timer as an attribute be copied and pickled."""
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
        """Counts one call that was measured elsewhere.

        Args:
            seconds: How long it took.
            clock: `host`, or `device` for a duration that a GPU measured. A thunk is the host's.
            flops, bytes, elements, bytes_in, bytes_out, bottleneck: As for `brick`, and by default
                the timer's own. A tile takes only `flops` and `elements`, and a thunk none.
        """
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
    """A brick on a GPU. Its body only queues work, so that time is a thunk; CUDA gives the rest."""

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
    """One open call of an `AcceleratorTimer`."""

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
    """Times a named op: `with brick("Scan", flops=n):`, or `@brick("Scan")` on a function.

    Its time in the sums leaves out the bricks nested in it on the same clock, so give its cost
    without theirs. Its span covers the whole. A cost may also be set until the block ends, as in
    `with brick("Scan") as call: call.flops = n`.

    Every call is counted. The exception is a brick inside an instrumented model that holds that
    model's own bricks: it is sampled as they are.

    Args:
        name: Cut at 256 characters. Known names, such as `RmsNorm`, match in any letter case and
            have a category; `data/vocabulary.py` lists them.
        category: Its group in reports. By default a known name's own, or else `Other`.
        flops: The arithmetic of one call. A multiply-add is 2.
        bytes: The least that one call reads and writes. These two give its floor.
        elements: How many elements one call handles.
        bytes_in: The size of its input, for an op that compresses or converts.
        bytes_out: The size of its output.
        dtype: What it computes in, as text or a `torch.dtype`. That chooses the peak FLOP/s.
        device: Where it runs, as text or a `torch.device`; by default the CPU. On an accelerator
            the host's time counts as a thunk, and on CUDA two events time the brick itself.
        bottleneck: `compute`, `memory`, `encode`, `host` or `unknown`, in place of our verdict.
    """
    site = brick_site(name, category, device, dtype, bottleneck)
    kind = AcceleratorTimer if is_accelerator(site.device) else RegionTimer
    return kind(site, HOST_BRICK, None, flops, bytes, elements, bytes_in, bytes_out)


def thunk(name: str) -> RegionTimer:
    """Times the host's work of issuing one op to a device, apart from the device's own time.

    Args:
        name: The op's name.
    """
    return RegionTimer(named_site(THUNK, name), THUNK, None, None, None, None, None, None)


def tile(level: str, *, elements: float | None = None, flops: float | None = None) -> RegionTimer:
    """Times one block of a kernel that works in blocks. Its time includes the tiles inside it.

    Args:
        level: `macro`, `midi` or `micro`, from the largest to the smallest.
        elements: How many elements one block has.
        flops: The arithmetic of one block.
    """
    return RegionTimer(named_site(TILE, level), TILE, None, flops, None, elements, None, None)
