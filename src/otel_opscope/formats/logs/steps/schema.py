"""The keys of a step in our JSON Lines format. A step is checked whole before any is counted.

Unknown keys are ignored, keys may be in any letter case, and a null is the same as no key. Numbers
are never negative. Each list has an entry for each call.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from otel_opscope.data.vocabulary import BOTTLENECKS, CLOCKS, TILE_LEVELS
from otel_opscope.formats.validation import checked, choice, tidied

VERSION = 1
_Name = Annotated[str, Meta(min_length=1)]
_Seconds = Annotated[float, Meta(lt=1e9)]
_Int64 = Annotated[int, Meta(le=2**63 - 1)]  # the most that OTLP carries


class ListEntry(Struct, kw_only=True):
    """One call in one of a step's lists. A thunk has only these keys."""

    name: _Name
    seconds: _Seconds
    start_seconds: _Seconds | None = None
    """From the step's start. Without it, the call's span follows the previous one of its list."""


class PhaseEntry(ListEntry, kw_only=True):
    seconds: _Seconds = field(name="wall_seconds")
    gpu_seconds: _Seconds | None = None
    """Without it the phase is CPU-only, unless the step has GPU time that no phase explains."""


class KernelEntry(ListEntry, kw_only=True):
    seconds: _Seconds = field(name="gpu_seconds")


class TileEntry(ListEntry, kw_only=True):
    name: _Name = field(name="level")
    flops: _Int64 | None = None
    elements: _Int64 | None = None

    def __post_init__(self) -> None:
        self.name = choice(self.name, TILE_LEVELS, "level")


class BrickEntry(ListEntry, kw_only=True):
    """One call of a brick. Its `seconds` are self time."""

    flops: _Int64 | None = None
    bytes: _Int64 | None = None
    elements: _Int64 | None = None
    bytes_in: _Int64 | None = None
    bytes_out: _Int64 | None = None
    category: str = ""
    dtype: str = ""
    clock: str = "host"
    bottleneck: str | None = None

    def __post_init__(self) -> None:
        self.clock = choice(self.clock, CLOCKS, "clock")
        if self.bottleneck is not None:
            self.bottleneck = choice(self.bottleneck, BOTTLENECKS, "bottleneck")


class StepTokens(Struct):
    input: int | None = None
    output: int | None = None


class StepDevice(Struct):
    """Its peaks yield to the user's settings, and win over the data sheet with its name."""

    name: str = ""
    peak_flops_per_second: float | None = None
    peak_bytes_per_second: float | None = None

    def __post_init__(self) -> None:
        for key in ("peak_flops_per_second", "peak_bytes_per_second"):
            if 0 < (getattr(self, key) or 0) < 1:
                raise ValueError(f"{key} must be a number from 1 up")


class _Versioned(Struct):
    opscope: float


class StepLine(_Versioned):
    wall_seconds: _Seconds
    model: str = ""
    kind: str = ""
    start_unix_ns: _Int64 = 0
    """Without it the step is counted, and gets no spans."""
    traceparent: str = ""
    tokens: StepTokens = field(default_factory=StepTokens)
    sequences: int | None = None
    context_tokens: int | None = None
    requests_active: int | None = None
    """A gauge under `--follow`. It holds until the next line that has it."""
    gpu_seconds: _Seconds | None = None
    """The GPU's busy time. The default is the sum of the phases', or else of the kernels'."""
    error: str = ""
    device: StepDevice = field(default_factory=StepDevice)
    bricks: tuple[BrickEntry, ...] | None = None
    """None if the step was not detailed. A runtime may time bricks on only some steps."""
    phases: tuple[PhaseEntry, ...] = ()
    kernels: tuple[KernelEntry, ...] = ()
    thunks: tuple[ListEntry, ...] = ()
    tiles: tuple[TileEntry, ...] = ()


def parse_step(found: dict[str, Any]) -> StepLine:
    source = tidied(found, 3)
    if (version := checked(source, _Versioned).opscope) != VERSION:
        raise ValueError(f"its format version is {version:g}; this release reads {VERSION}")
    return checked(source, StepLine)
