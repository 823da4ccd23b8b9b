"""The small records that a trace's events are kept as: millions, so outside Python's collector."""

from dataclasses import dataclass

from msgspec import Struct

from otel_opscope.ops.formulas import Cost


@dataclass(eq=False, slots=True)
class Kind:
    """What all calls of one op with the same arguments share, or all runs of one kernel."""

    source: str
    """Its name in the trace."""
    name: str
    category: str = ""
    whole: bool = False
    """Whether the ops nested in it count as parts of it."""
    cost: Cost | None = None
    dtype: str = ""


class TracedOp(Struct, gc=False, eq=False):
    """An op, or a call of the device's runtime. Times are the trace's, in microseconds."""

    start: float
    dur: float
    kind: Kind
    id: int | None
    """An op's external id, or a runtime call's correlation."""
    is_runtime: bool = False
    parent: "TracedOp | None" = None
    absorbed: bool = False
    """Whether it is only a part of its parent."""
    call: "TracedCall | None" = None


class TracedCall(Struct, gc=False, eq=False):
    """One call of a brick. It holds no op or work, since nothing here would free a cycle."""

    kind: Kind
    device: int | None
    """None on the host's clock."""
    issued: float
    """When the host began it, which decides its step."""
    start: float
    end: float
    self_ns: int
    parent: "TracedCall | None" = None


class Work(Struct, gc=False, eq=False):
    """A kernel, memset or copy on a device."""

    start: float
    dur: float
    kind: Kind
    device: int
    correlation: int | None
    external: int | None
    issued: float
    bytes: int | None = None
    call: TracedCall | None = None


def nanoseconds(microseconds: float) -> int:
    return round(microseconds * 1000)
