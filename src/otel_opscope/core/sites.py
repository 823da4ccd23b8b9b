"""Sites: a timer's kind and labels, checked once and then shared by every timer that has them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from otel_opscope.core.native import recorder
from otel_opscope.data.vocabulary import (
    BOTTLENECKS,
    CLOCKS,
    TILE_LEVELS,
    as_label,
    identify_brick,
)

# The recorder subtracts nested time within the first two kinds, and sums the bricks' costs.
HOST_BRICK, THUNK, DEVICE_BRICK, PHASE, TILE, KERNEL = range(6)
BRICK_KINDS = (HOST_BRICK, DEVICE_BRICK)
KIND_NAMES = ("brick", "thunk", "brick", "phase", "tile", "kernel")
MAX_SECONDS = 1e7
_CACHED_SITES = 2048


@dataclass(frozen=True, eq=False)
class Site:
    """A timer's kind and labels. It is hashed by identity, so the recorder's look-up is cheap."""

    kind: int
    name: str
    category: str = ""
    device: str = ""
    dtype: str = ""
    bottleneck: str | None = None

    @property
    def clock(self) -> str:
        return "device" if self.kind in (DEVICE_BRICK, KERNEL) else "host"

    @property
    def place(self) -> str:
        """The device label: a brick on the host's clock ran on the CPU unless it says otherwise."""
        return self.device or ("cpu" if self.kind == HOST_BRICK else "")


class TimerOrigin(NamedTuple):
    """Where an automatic timer sits in its model."""

    module: str | None
    shape: str | None = None


class Op(NamedTuple):
    """An op that an engine times."""

    brick: str
    category: str | None = None
    module: str | None = None
    dtype: object = None
    device: str | None = "cpu"
    """None where the host only issues it, so that the host's time is a thunk."""


def op_timer(
    op: Op, cost: tuple[int | None, int | None, str | None] | None = None
) -> recorder.Timer:
    """Makes an op's timer from its FLOPs, bytes and shape. Off the CPU, it has a device clock."""
    flops, moved, shape = cost or (None, None, None)
    if op.device is None:
        site = named_site(THUNK, op.brick)
    else:
        clock = "host" if op.device == "cpu" else "device"
        site = brick_site(op.brick, op.category, op.device, op.dtype, None, clock)
    return recorder.Timer(
        site, site.kind, TimerOrigin(op.module, shape), flops, moved, None, None, None
    )


def self_ns(call: recorder.Call) -> int:
    """An ended call's time without that of the calls nested in it."""
    return max(0, call.end_ns - call.start_ns - call.nested_ns)


def is_shown(call: recorder.Call, with_kernels: bool) -> bool:
    """Whether a call becomes a span or a bar. A sampled one does only in a detailed step."""
    is_counted = call.series is not None and bool(call.weight or not call.series.sampled)
    return is_counted and (with_kernels or call.timer.kind != KERNEL)


@lru_cache(_CACHED_SITES)
def brick_site(
    name: str,
    category: str | None = None,
    device: object = None,
    dtype: object = None,
    bottleneck: str | None = None,
    clock: str = "host",
) -> Site:
    if bottleneck is not None and bottleneck not in BOTTLENECKS:
        raise ValueError(f"bottleneck must be one of {', '.join(BOTTLENECKS)}, not {bottleneck!r}")
    if clock not in CLOCKS:
        raise ValueError(f"clock must be host or device, not {clock!r}")
    name, category = identify_brick(
        as_label(name, "name", required=True),
        None if category is None else as_label(category, "category"),
    )
    kind = HOST_BRICK if clock == "host" else DEVICE_BRICK
    return Site(kind, name, category, _label(device, "device"), _label(dtype, "dtype"), bottleneck)


@lru_cache(_CACHED_SITES)
def named_site(kind: int, name: str, device: object = None) -> Site:
    name = as_label(name, "name", required=True)
    if kind == TILE and (name := name.lower()) not in TILE_LEVELS:
        raise ValueError(f"level must be one of {', '.join(TILE_LEVELS)}, not {name!r}")
    return Site(kind, name, device=_label(device, "device"))


def _label(value: object, what: str) -> str:
    if type(value).__module__ == "torch":
        value = str(value)
    return "" if value is None else as_label(value, what).removeprefix("torch.")


def to_ns(seconds: float, what: str = "seconds") -> int:
    if isinstance(seconds, bool) or not hasattr(seconds, "__float__"):
        raise TypeError(f"{what} must be a number, not {type(seconds).__name__}")
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError(f"{what} must be between 0 and {MAX_SECONDS:g}, not {seconds!r}")
    return round(float(seconds) * 1e9)


def to_count(count: int, what: str) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(count).__name__}")
    if not 0 <= count < 2**63:
        raise ValueError(f"{what} must be at least 0 and under 2**63, not {count!r}")
    return int(count)
