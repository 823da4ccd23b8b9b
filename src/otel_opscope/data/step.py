"""One finished step or request, in full."""

from dataclasses import dataclass
from typing import NamedTuple

_ROUNDING_NS = 100


class Region(NamedTuple):
    """One timed call, which becomes one span. A tuple, since a step has hundreds."""

    kind: str
    name: str
    start_ns: int
    """From the start of the step."""
    duration_ns: int
    self_ns: int
    parent: int
    """The position of the enclosing region, which comes earlier, or -1 for the step."""
    bottleneck: str
    label_set: tuple[str, ...] = ()
    """The histogram that counted it, for exemplars."""
    category: str | None = None
    clock: str | None = None
    flops: int | None = None
    bytes: int | None = None
    elements: int | None = None
    bytes_in: int | None = None
    bytes_out: int | None = None
    floor_ns: float | None = None
    gpu_ns: int | None = None
    module: str | None = None
    shape: str | None = None
    start_unknown: bool | None = None
    """True where a file gave only the duration, so that `start_ns` shows no more than order."""

    @property
    def gap_ns(self) -> int | None:
        """Its wall time less its GPU time. A step's leaves out the delay that we caused."""
        wall_ns = self.self_ns if self.kind == "step" else self.duration_ns
        return None if self.gpu_ns is None else max(0, wall_ns - self.gpu_ns)


@dataclass(frozen=True)
class PhaseRecord:
    name: str
    wall_seconds: float
    gpu_seconds: float | None
    nested: bool = False
    """Whether another phase holds it, so that its time is already in that one's."""

    @property
    def gap_seconds(self) -> float | None:
        return None if self.gpu_seconds is None else max(0.0, self.wall_seconds - self.gpu_seconds)


def is_accounted_for(gpu_ns: int | None, parts_ns: int | None) -> bool:
    """Whether its parts explain a whole's GPU time, so that a part that states none used none."""
    return (gpu_ns or 0) <= (parts_ns or 0) + _ROUNDING_NS


@dataclass(frozen=True)
class KernelRecord:
    name: str
    gpu_seconds: float | None


@dataclass(frozen=True)
class ThunkTotal:
    name: str
    count: int
    total_ns: int


@dataclass(frozen=True)
class RequestStart:
    """What is known of a request when it begins; its traced steps refer to it."""

    id: int
    operation: str
    provider: str
    model: str
    start_unix_ns: int
    context: object
    """The trace context that was current. Only the span exporter looks inside."""


class RequestTimes(NamedTuple):
    """The parts of a request's time, which add up to its duration. None is unknown."""

    waiting_ns: int | None = None
    prefill_ns: int | None = None
    decode_ns: int | None = None
    other_prefill_ns: int | None = None


@dataclass(frozen=True)
class RequestRecord:
    start: RequestStart
    duration_ns: int
    input_tokens: int | None
    output_tokens: int | None
    error: str
    times: RequestTimes = RequestTimes()  # noqa: RUF009 (a tuple)
    response_id: str | None = None
    finish_reasons: tuple[str, ...] = ()
    cached_tokens: int | None = None
    first_token_ns: int | None = None
    per_output_token_ns: int | None = None
    """These two are what the request added to its histograms, if anything."""
    phases: tuple[Region, ...] = ()


@dataclass(frozen=True)
class StepRecord:
    model: str
    kind: str
    start_unix_ns: int
    wall_ns: int
    whole: Region
    """The step itself, with the sums of its bricks' costs."""
    sequences: int | None = None
    context_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str = ""
    phases: tuple[PhaseRecord, ...] = ()
    kernels: tuple[KernelRecord, ...] = ()
    thunks: tuple[ThunkTotal, ...] = ()
    regions: tuple[Region, ...] = ()
    context: object = None
    requests: tuple[RequestStart, ...] = ()

    @property
    def wall_seconds(self) -> float:
        return self.wall_ns / 1e9

    @property
    def gpu_seconds(self) -> float | None:
        return None if self.whole.gpu_ns is None else self.whole.gpu_ns / 1e9

    @property
    def gap_seconds(self) -> float | None:
        return None if self.whole.gap_ns is None else self.whole.gap_ns / 1e9

    @property
    def bottleneck(self) -> str:
        return self.whole.bottleneck
