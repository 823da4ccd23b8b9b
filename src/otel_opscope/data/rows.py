"""The rows of a profile. Each is some labels and sums; rows with equal labels add up exactly.

Every sum is an integer, and None where it is unknown.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

from otel_opscope.data.distribution import Distribution, Spread

_EMPTY = Distribution()
SCHEDULING = "scheduling"
"""The phase in which a server chooses a batch, and takes in its results."""
EVEN_ROUTING = "even_routing"
"""Noted of a model whose experts' bytes are an estimate."""
ENCODER = "encoder"
"""A kind of step, and a phase of a step that also runs the decoder."""
REQUEST = "request"
"""The `step` of a request's own phases. They are these four, and do not overlap."""
PREPROCESS, MODEL_PHASE, POSTPROCESS, OTHER_PHASE = "preprocess", "model", "postprocess", "other"
_TOKEN_KINDS = ("prefill", "decode", "mixed", "draft")


@dataclass(frozen=True)
class Row:
    LABELS: ClassVar[tuple[str, ...]] = ()

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(self.__getattribute__, self.LABELS))


@dataclass(frozen=True, kw_only=True)
class TimedRow(Row):
    duration: Distribution = _EMPTY

    @property
    def count(self) -> int:
        return self.duration.count

    @property
    def total_ns(self) -> int:
        return self.duration.total_ns


@dataclass(frozen=True, kw_only=True)
class StepRow(TimedRow):
    """The sums of one model's steps of one kind."""

    LABELS = ("model", "step")
    model: str
    step: str
    sequences: int | None = None
    context_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    """Those of the input tokens that came from a cache."""
    padding_tokens: int | None = None
    accepted_drafts: int | None = None
    rejected_drafts: int | None = None
    flops: int | None = None
    """Of all its steps, detailed or not, where the engine gave their cost. So are the next two."""
    bytes: int | None = None
    floor_ns: int | None = None
    costed_ns: int = 0
    """The time of the steps that have a cost."""
    floored_ns: int = 0
    """The time of the steps that have a floor, which needs a peak as well as a cost."""
    floored_steps: int = 0
    """How many those are."""
    computing_ns: int | None = None
    """What those steps' FLOPs would take at the peak rate."""
    moving_ns: int | None = None
    """What their bytes would take at the peak bandwidth. A step's floor is the larger."""
    gap_ns: int | None = None
    """Wall time less GPU time, over the steps whose GPU time was known when they ended."""
    gpu_steps: int = 0
    """How many those are. The next three are their GPU time, wall time and thunks' time."""
    gpu_ns: int | None = None
    gpu_wall_ns: int = 0
    gpu_thunk_ns: int = 0
    unknown_phases: int = 0
    """Phases that ended their step with no GPU time, and may have used the GPU."""
    nested_phase_ns: int = 0
    """The time of phases that another phase holds."""
    detailed: int = 0
    represented: int = 0
    """The steps that the detailed ones stand for: the sum of their weights."""
    represented_ns: int = 0
    """The time that they stand for, less our own."""
    represented_input_tokens: int | None = None
    represented_output_tokens: int | None = None
    represented_flops: int | None = None
    represented_bytes: int | None = None
    represented_cached_tokens: int = 0
    squared_weights: int = 0
    """Uneven weights make a sample worth fewer steps than it has. 0 where they are not known."""
    detailing_ns: int = 0
    """Our own time inside the detailed steps, not weighted."""
    recording_ns: int = 0
    """Our own time in and between its steps while `opscope record` ran."""
    first_steps: int = 0
    """Each process's first detailed step, which is often cold and stands for itself alone."""
    first_ns: int = 0
    """Their time, less our own."""
    engine: str | None = None
    """What ran the steps, such as torch or ONNX Runtime."""
    compiled: bool = False
    unbudgeted: bool = False
    """Whether the settings let no step be detailed."""

    @property
    def computed_tokens(self) -> int:
        """The input tokens that did not come from a cache."""
        return max(0, (self.input_tokens or 0) - (self.cached_tokens or 0))

    @property
    def items(self) -> int:
        """The rows of its batches, unless they are sequences that are being written."""
        return 0 if self.step in _TOKEN_KINDS else self.sequences or 0

    @property
    def items_per_second(self) -> float | None:
        return self.items * 1e9 / self.total_ns if self.items and self.total_ns else None

    @property
    def padding_share(self) -> float | None:
        """Padding's share of the positions computed. Each beam is padded, but is not input."""
        real = max(self.computed_tokens, self.context_tokens or 0)
        return self.padding_tokens and self.padding_tokens / (self.padding_tokens + real)


def gpu_sums(wall_ns: int, gpu_ns: int | None, thunk_ns: int, our_ns: int = 0) -> dict[str, Any]:
    """What one step's GPU time adds to its row: nothing, if it is unknown."""
    if gpu_ns is None:
        return {}
    return {
        "gap_ns": max(0, wall_ns - our_ns - gpu_ns),
        "gpu_steps": 1,
        "gpu_ns": gpu_ns,
        "gpu_wall_ns": wall_ns,
        "gpu_thunk_ns": thunk_ns,
    }


@dataclass(frozen=True, kw_only=True)
class RegionRow(TimedRow):
    """The sums of one named thing that is timed in steps, such as a thunk or a kernel."""

    LABELS: ClassVar[tuple[str, ...]] = ("model", "step", "name")
    model: str
    step: str
    name: str
    samples: int = 0
    """The calls really timed; `count` estimates all calls."""
    sampled: bool = False
    """Whether it is timed only on detailed steps."""
    first: Spread = Spread()  # noqa: RUF009 (frozen)
    """Its time in the steps that a StepRow counts as `first_steps`."""


@dataclass(frozen=True, kw_only=True)
class BrickRow(RegionRow):
    """The sums of one brick. Its time leaves out the bricks nested in it on the same clock."""

    LABELS = ("model", "step", "name", "category", "clock", "device", "dtype")
    category: str
    clock: str
    device: str = ""
    dtype: str = ""
    flops: int | None = None
    bytes: int | None = None
    elements: int | None = None
    bytes_in: int | None = None
    bytes_out: int | None = None
    costed_ns: int = 0
    """The time of the calls that have a cost."""
    half_costed: bool = False
    """Whether a file gave some call FLOPs without bytes, or the reverse."""
    floor_ns: int | None = None
    floored_ns: int = 0
    """The time of the calls that have a floor, which needs peaks as well as a cost."""
    compute_bound_ns: int = 0
    memory_bound_ns: int = 0
    stated_bottleneck: str | None = None
    stated_name: str | None = None
    """Another tool's spelling of the name, to write back to that tool's files."""
    stated_zero_ratio: bool = False
    """Whether a pmat file's compression ratio was 0.00, from which no output size follows."""
    spread: Spread = Spread()  # noqa: RUF009 (frozen)

    @property
    def intensity(self) -> float | None:
        """Its FLOPs for each byte."""
        if self.flops is None or not self.bytes or self.half_costed:
            return None
        return self.flops / self.bytes

    @property
    def bottleneck(self) -> str:
        """The one stated by the user, or else the side of the ridge where most time was spent."""
        if self.stated_bottleneck:
            return self.stated_bottleneck
        if not (self.compute_bound_ns or self.memory_bound_ns):
            return "unknown"
        return "compute" if self.compute_bound_ns >= self.memory_bound_ns else "memory"


@dataclass(frozen=True, kw_only=True)
class PhaseRow(RegionRow):
    gpu: Distribution = _EMPTY
    gap: Distribution = _EMPTY


@dataclass(frozen=True, kw_only=True)
class TileRow(TimedRow):
    LABELS = ("level",)
    level: str
    flops: int | None = None
    elements: int | None = None
    uncosted_ns: int = 0
    """The time of the calls that have no FLOPs."""
    unsized: int = 0
    """The calls that a file gave no elements. Live timers do not count these."""
    half_costed: bool = False
    """Whether a file gave some call FLOPs without elements, or the reverse."""

    @property
    def elements_a_call(self) -> float | None:
        sized = self.count - self.unsized
        uncounted = self.flops is not None and self.uncosted_ns and not self.unsized
        return None if self.elements is None or sized <= 0 or uncounted else self.elements / sized

    @property
    def intensity(self) -> float | None:
        """FLOPs for each byte, taking an element as four bytes."""
        if self.flops is None or not self.elements or self.half_costed:
            return None
        return self.flops / (4 * self.elements)


@dataclass(frozen=True, kw_only=True)
class RequestRow(TimedRow):
    LABELS = ("operation", "provider", "model", "error")
    operation: str
    provider: str
    model: str
    error: str = ""
    first_token: Distribution = _EMPTY
    per_output_token: Distribution = _EMPTY
    waiting: Distribution = _EMPTY
    """Until its first step, where it was queued."""
    prefill: Distribution = _EMPTY
    """From its first step to its first token. `decode` is from there to its end."""
    decode: Distribution = _EMPTY


@dataclass(frozen=True, kw_only=True)
class ModelRow(Row):
    """What a model has beside its steps: time with requests but no step, and preemptions."""

    LABELS = ("model",)
    model: str
    between_steps_ns: int = 0
    preemptions: int | None = None


@dataclass(frozen=True, kw_only=True)
class DropRow(Row):
    """How much of something was lost or left out, and why."""

    LABELS = ("what", "reason")
    what: str
    reason: str
    count: int = 0


AnyRow = TypeVar("AnyRow", bound=Row)


def combine(first: Any, second: Any) -> Any:
    """Two values of one field as one. This is associative and commutative for every type."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, bool):
        return first or second
    if isinstance(first, str):
        return first if first == second else "unknown"
    return first + second


def merge_rows(rows: Iterable[AnyRow]) -> tuple[AnyRow, ...]:
    """One row for each label set, in label order."""
    merged: dict[tuple[str, ...], AnyRow] = {}
    for row in rows:
        labels = row.labels
        earlier = merged.get(labels)
        if earlier is None:
            merged[labels] = row
            continue
        sums = {
            field.name: combine(getattr(earlier, field.name), getattr(row, field.name))
            for field in fields(row)
        }
        merged[labels] = replace(row, **sums)
    return tuple(merged[labels] for labels in sorted(merged))
