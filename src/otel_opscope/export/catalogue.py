"""Defines every metric and span attribute, once. Both exporters and the reference follow it.

What is unknown is absent, never 0. A description is also the metric's help text, so it must make
sense alone.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from otel_opscope.data.distribution import (
    ADVISED_SECONDS,
    BOUNDS_NS,
    FIRST_BUCKET,
    Distribution,
    bound_seconds,
)
from otel_opscope.data.gauges import Gauges
from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow
from otel_opscope.data.version import VERSION

# Bucket numbers, from 2^-20 s (0.95 µs) to 2^7 s (128 s): each octave, or each half of one.
COARSE = tuple(range(-80, 29, 4))
FINE = tuple(range(-80, 29, 2))


class Exemplar(NamedTuple):
    """A sampled span that a histogram's bucket links to."""

    seconds: float
    unix_ns: int
    trace_id: int
    span_id: int


Labels = tuple[str, ...]
Point = tuple[Labels, float | Distribution]
# (`exemplars_of`, label set) -> position among the histogram's buckets -> the newest exemplar
Exemplars = dict[tuple[str, Labels], dict[int, Exemplar]]


@dataclass(frozen=True)
class Reading:
    """All that one scrape or push shows. A file has no gauges."""

    profile: Aggregates
    gauges: Gauges | None = None
    exemplars: Exemplars = field(default_factory=dict)
    application: dict[str, Any] = field(default_factory=dict)
    """The attributes of the application's own resource, where it has one."""
    measured: tuple[BrickRow, ...] = ()
    """The sampled bricks as they were timed, where those of `profile` follow the steps."""


@dataclass(frozen=True, eq=False)
class Metric:
    """One metric: its OTLP name and unit, and how to read its points from a `Reading`.

    A histogram shows the buckets in `bounds`, and those that the GenAI conventions have `advised`.
    Every count is exact, so a profile that was saved without the advised bounds is exported without
    them.
    """

    name: str
    unit: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: Labels
    points: Callable[[Reading], Iterable[Point]]
    description: str
    bounds: tuple[int, ...] = COARSE
    exemplars_of: str = ""
    advised: tuple[float, ...] = ()

    @cached_property
    def edges(self) -> dict[float, int]:
        """All of a histogram's bounds in rising order: in seconds, and in whole nanoseconds."""
        own = {bound_seconds(k): BOUNDS_NS[k - FIRST_BUCKET] for k in self.bounds}
        return dict(sorted((own | {each: round(each * 1e9) for each in self.advised}).items()))

    @cached_property
    def _layout(self) -> tuple[tuple[float, ...], tuple[float, ...], list[int]]:
        own = tuple(map(bound_seconds, self.bounds))
        return tuple(self.edges), own, [ns for s, ns in self.edges.items() if s not in own]

    def histogram(self, value: Distribution) -> tuple[tuple[float, ...], list[int]]:
        """The bounds at which a value's counts are known, and how many lie at or below each."""
        every, own, advised_ns = self._layout
        if not value.is_bucketed:
            return (), []
        counts = value.cumulative(self.bounds)
        if not (advised_ns and value.has_advised):
            return own, counts
        # Counts never fall as bounds rise, so sorting puts each beside its bound.
        return every, sorted(counts + value.cumulative_advised(advised_ns))

    @cached_property
    def prometheus_name(self) -> str:
        """What a Collector makes of the OTLP name and unit, less a counter's `_total`."""
        per_second = "_per_second" if self.unit.endswith("/s") else ""
        return self.name.replace(".", "_") + ("_seconds" if self.unit == "s" else per_second)

    def attributes(self, labels: Labels) -> dict[str, str]:
        # The GenAI conventions want `error.type` absent on success.
        pairs = zip(self.labels, labels, strict=True)
        return {key: value for key, value in pairs if value or key != "error.type"}


def _column(
    table: str, column: str, *, needs: str | None = None
) -> Callable[[Reading], Iterator[Point]]:
    """Reads one field of each row where it is known, and `needs` is not 0. Times become seconds."""

    def points(reading: Reading) -> Iterator[Point]:
        for row in reading.measured if table == "measured" else getattr(reading.profile, table):
            value = getattr(row, column)
            if value is None or (isinstance(value, Distribution) and not value.count):
                continue
            if needs is None or getattr(row, needs):
                yield row.labels, value / 1e9 if column.endswith("_ns") else value

    return points


def _live(read: Callable[[Gauges], Iterable[Point]]) -> Callable[[Reading], Iterable[Point]]:
    return lambda reading: read(reading.gauges) if reading.gauges else ()


def _by_model(counts: dict[str, int]) -> list[Point]:
    return [((model,), count) for model, count in counts.items()]


def _tokens(reading: Reading) -> Iterator[Point]:
    for row in reading.profile.steps:
        for kind, count in (("input", row.input_tokens), ("output", row.output_tokens)):
            if count is not None:
                yield (*row.labels, kind), count


def _by_model_of_steps(
    columns: dict[Labels, str],
) -> Callable[[Reading], Iterable[Point]]:
    """Reads fields, added up over a model's kinds of step. Their keys are their further labels."""

    def points(reading: Reading) -> Iterable[Point]:
        sums: Counter[Labels] = Counter()
        for row in reading.profile.steps:
            for labels, column in columns.items():
                if (count := getattr(row, column)) is not None:
                    sums[(row.model, *labels)] += count
        return sums.items()

    return points


def _host(columns: dict[Labels, str]) -> Callable[[Reading], Iterator[Point]]:
    def points(reading: Reading) -> Iterator[Point]:
        for labels, column in columns.items():
            if (ns := getattr(reading.profile.host, column)) is not None:
                yield labels, ns / 1e9

    return points


def _peak_flops(reading: Reading) -> Iterable[Point]:
    return {
        (each.device, each.name, each.flops_source, each.dtype): each.flops_per_second
        for each in (reading.gauges or reading.profile).peaks
        if each.flops_per_second
    }.items()


def _peak_bytes(reading: Reading) -> Iterable[Point]:
    return {
        (each.device, each.name, each.bytes_source): each.bytes_per_second
        for each in (reading.gauges or reading.profile).peaks
        if each.bytes_per_second
    }.items()


_STEP = ("model", "step")
_BRICK = (*_STEP, "brick", "category", "clock", "device", "dtype")
_PHASE = (*_STEP, "phase")
_DEVICE = ("device", "name", "source")
_REQUEST = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model", "error.type")

# fmt: off
METRICS = (
    Metric("opscope.step.duration", "s", "histogram", _STEP, _column("steps", "duration"),
           "Wall time of every step", FINE, exemplars_of="step"),
    Metric("opscope.step.sequences", "{sequence}", "counter", _STEP, _column("steps", "sequences"),
           "Sequences in a step, added up over steps"),
    Metric("opscope.step.context_tokens", "{token}", "counter", _STEP,
           _column("steps", "context_tokens"),
           "Tokens in the context of a step's sequences, added up over steps"),
    Metric("opscope.step.flops", "{FLOP}", "counter", _STEP, _column("steps", "flops"),
           "Floating-point operations of steps, detailed or not"),
    Metric("opscope.step.bytes", "By", "counter", _STEP, _column("steps", "bytes"),
           "Least memory traffic of steps, detailed or not"),
    Metric("opscope.step.costed", "s", "counter", _STEP,
           _column("steps", "costed_ns", needs="costed_ns"),
           "Wall time of the steps whose FLOPs and bytes are known"),
    Metric("opscope.step.floor", "s", "counter", _STEP, _column("steps", "floor_ns"),
           "Least time that the device's peaks allow for steps, detailed or not"),
    Metric("opscope.step.floored", "s", "counter", _STEP,
           _column("steps", "floored_ns", needs="floored_ns"),
           "Wall time of the steps that have a floor"),
    Metric("opscope.step.compute_floor", "s", "counter", _STEP, _column("steps", "computing_ns"),
           "Time that the FLOPs of the steps that have a floor would take at the compute roof"),
    Metric("opscope.step.memory_floor", "s", "counter", _STEP, _column("steps", "moving_ns"),
           "Time that the bytes of the steps that have a floor would take at the memory roof"),
    Metric("opscope.steps.detailed", "{step}", "counter", _STEP, _column("steps", "detailed"),
           "Steps whose bricks were timed"),
    Metric("opscope.step.gpu_known", "s", "counter", _STEP,
           _column("steps", "gpu_wall_ns", needs="gpu_steps"),
           "Wall time of the steps whose GPU time is known"),
    Metric("opscope.step.gap", "s", "counter", _STEP, _column("steps", "gap_ns", needs="gpu_steps"),
           "Wall time less GPU time, of the steps whose GPU time is known"),
    Metric("opscope.step.encode", "s", "counter", _STEP,
           _column("steps", "gpu_thunk_ns", needs="gpu_thunk_ns"),
           "Host time spent issuing ops, in the steps whose GPU time is known"),
    Metric("opscope.step.running", "s", "gauge", _STEP,
           _live(lambda now: [(labels, ns / 1e9) for labels, ns in now.running_ns.items()]),
           "Age of the oldest open step, or 0"),
    Metric("opscope.between_steps", "s", "counter", ("model",),
           _column("models", "between_steps_ns", needs="between_steps_ns"),
           "Time with requests active and no step open"),
    Metric("opscope.tokens", "{token}", "counter", (*_STEP, "type"), _tokens,
           "Prompt tokens without padding, and output tokens that the caller gets"),
    Metric("opscope.cached_tokens", "{token}", "counter", _STEP, _column("steps", "cached_tokens"),
           "Input tokens that came from a cache. The other input tokens were computed"),
    Metric("opscope.draft_tokens", "{token}", "counter", ("model", "outcome"),
           _by_model_of_steps({("accepted",): "accepted_drafts", ("rejected",): "rejected_drafts"}),
           "Tokens drafted in speculative decoding, `accepted` or `rejected`"),
    Metric("opscope.padding_tokens", "{token}", "counter", ("model",),
           _by_model_of_steps({(): "padding_tokens"}), "Positions computed for padding"),
    Metric("opscope.requests.active", "{request}", "gauge", ("model",),
           _live(lambda now: _by_model(now.requests_active)), "Requests in flight"),
    Metric("opscope.requests.waiting", "{request}", "gauge", ("model",),
           _live(lambda now: _by_model(now.requests_waiting)),
           "Requests in flight that no step has served yet"),
    Metric("opscope.request.waiting", "s", "histogram", _REQUEST, _column("requests", "waiting"),
           "Time until a request's first step, where the server has a queue", FINE),
    Metric("opscope.request.prefill", "s", "histogram", _REQUEST, _column("requests", "prefill"),
           "Time from a request's first step to its first token, with other requests' steps", FINE),
    Metric("opscope.request.decode", "s", "histogram", _REQUEST, _column("requests", "decode"),
           "Time from a request's first token to its end, with other requests' steps", FINE),
    Metric("opscope.cache.used_ratio", "", "gauge", ("model",),
           _live(lambda now: [((m,), sum(each) / len(each)) for m, each in now.cache_used.items()]),
           "Share of the key-value cache in use, as the mean over engines"),
    Metric("opscope.preemptions", "{request}", "counter", ("model",),
           _column("models", "preemptions"), "Times that an engine evicted a running request"),
    Metric("opscope.brick.duration", "s", "histogram", _BRICK, _column("bricks", "duration"),
           "Self time of a brick's calls", exemplars_of="brick"),
    Metric("opscope.brick.flops", "{FLOP}", "counter", _BRICK, _column("bricks", "flops"),
           "Floating-point operations of a brick's calls"),
    Metric("opscope.brick.bytes", "By", "counter", _BRICK, _column("bricks", "bytes"),
           "Least memory traffic of a brick's calls"),
    Metric("opscope.brick.floor", "s", "counter", _BRICK, _column("bricks", "floor_ns"),
           "Least time that the device's peaks allow for a brick's calls"),
    Metric("opscope.brick.costed", "s", "counter", _BRICK,
           _column("bricks", "costed_ns", needs="costed_ns"),
           "Self time of a brick's calls whose FLOPs and bytes are known"),
    Metric("opscope.brick.measured", "s", "counter", _BRICK, _column("measured", "total_ns"),
           "A brick's self time as timed in detailed steps, each weighted by the steps that it "
           "stands for"),
    Metric("opscope.brick.measured_calls", "{call}", "counter", _BRICK,
           _column("measured", "count"),
           "A brick's calls in detailed steps, weighted like its time"),
    Metric("opscope.brick.measured_floor", "s", "counter", _BRICK, _column("measured", "floor_ns"),
           "A brick's floor in detailed steps, weighted like its time"),
    Metric("opscope.brick.elements", "{element}", "counter", _BRICK, _column("bricks", "elements"),
           "Elements that a brick processed, where its timer gave them"),
    Metric("opscope.brick.input_bytes", "By", "counter", _BRICK, _column("bricks", "bytes_in"),
           "Bytes that a brick took in, where its timer gave them"),
    Metric("opscope.brick.output_bytes", "By", "counter", _BRICK, _column("bricks", "bytes_out"),
           "Bytes that a brick put out, where its timer gave them"),
    Metric("opscope.thunk.encode.duration", "s", "histogram", (*_STEP, "thunk"),
           _column("thunks", "duration"), "Host time spent issuing an op to a device"),
    Metric("opscope.phase.duration", "s", "histogram", _PHASE, _column("phases", "duration"),
           "Wall time of a phase"),
    Metric("opscope.phase.gpu", "s", "histogram", _PHASE, _column("phases", "gpu"),
           "GPU time of a phase, where known"),
    Metric("opscope.phase.gap", "s", "histogram", _PHASE, _column("phases", "gap"),
           "Wall time less GPU time of a phase, where known"),
    Metric("opscope.tile.duration", "s", "histogram", ("level",), _column("tiles", "duration"),
           "Time of a tile, with the tiles inside it"),
    Metric("opscope.tile.flops", "{FLOP}", "counter", ("level",), _column("tiles", "flops"),
           "Floating-point operations in tiles"),
    Metric("opscope.tile.elements", "{element}", "counter", ("level",),
           _column("tiles", "elements"), "Elements in tiles"),
    Metric("opscope.device.peak.flops", "{FLOP}/s", "gauge", (*_DEVICE, "dtype"), _peak_flops,
           "The compute roof"),
    Metric("opscope.device.peak.bytes", "By/s", "gauge", _DEVICE, _peak_bytes, "The memory roof"),
    Metric("opscope.host", "s", "counter", ("state",),
           _host({("running",): "running_ns", ("waiting_for_cpu",): "waiting_ns",
                  ("throttled",): "throttled_ns", ("gc",): "gc_ns"}),
           "Time of the threads that run steps: `running`, `waiting_for_cpu`, `throttled` or `gc`. "
           "The last two overlap the others"),
    Metric("opscope.host.stolen", "s", "counter", (), _host({(): "stolen_ns"}),
           "Time that a hypervisor withheld from the threads that run steps"),
    Metric("opscope.host.other_threads", "s", "counter", ("threads", "state"),
           _host({("native", "running"): "native_running_ns",
                  ("native", "waiting_for_cpu"): "native_waiting_ns",
                  ("python", "running"): "python_running_ns"}),
           "Time of the process's other threads, `native` (such as OpenMP's) or `python`"),
    Metric("opscope.host.op_thread", "s", "counter", (), _host({(): "op_thread_ns"}),
           "Threads that torch gives an op, added up each second"),
    Metric("opscope.host.core", "s", "counter", (), _host({(): "core_ns"}),
           "Cores that the process may run on, added up each second"),
    Metric("opscope.dropped", "{item}", "counter", ("what", "reason"), _column("dropped", "count"),
           "Items that were lost, or folded into `_other` at the cap on label sets"),
    Metric("opscope.overhead", "s", "counter", (),
           lambda reading: [((), reading.profile.overhead_ns / 1e9)]
           if reading.gauges or reading.profile.overhead_ns else [],
           "Time spent measuring and exporting, on all threads"),
    Metric("opscope.recording", "s", "counter", _STEP,
           _column("steps", "recording_ns", needs="recording_ns"),
           "The part of the overhead that went to `opscope record`"),
    Metric("opscope.uptime", "s", "gauge", (), _live(lambda now: [((), now.uptime_ns / 1e9)]),
           "Time since the exporters started"),
    Metric("opscope.info", "", "gauge", ("version", "recorder"),
           _live(lambda now: [((VERSION, now.recorder), 1)]), "Always 1. See its labels"),
    Metric("gen_ai.server.request.duration", "s", "histogram", _REQUEST,
           _column("requests", "duration"), "Time from a request's start to its end", FINE,
           "request", ADVISED_SECONDS["duration"]),
    Metric("gen_ai.server.time_to_first_token", "s", "histogram", _REQUEST,
           _column("requests", "first_token"), "Time to a request's first output token", FINE,
           "first_token", ADVISED_SECONDS["first_token"]),
    Metric("gen_ai.server.time_per_output_token", "s", "histogram", _REQUEST,
           _column("requests", "per_output_token"),
           "Mean time of a request's output tokens after the first", FINE,
           "per_output_token", ADVISED_SECONDS["per_output_token"]),
)
# fmt: on


class Attribute(NamedTuple):
    """One attribute of a span, and how to read it from a record."""

    name: str
    read: Callable[[Any], object]
    """Gives None where the attribute is to be absent."""
    description: str


def _seconds(ns: float | None) -> float | None:
    return None if ns is None else ns / 1e9


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


# fmt: off
REGION_ATTRIBUTES = (
    Attribute("opscope.kind", lambda region: region.kind,
              "`step`, `brick`, `thunk`, `phase`, `tile`, `kernel` or `request`"),
    Attribute("opscope.bottleneck", lambda region: region.bottleneck,
              "`compute`, `memory`, `encode`, `host` or `unknown`"),
    Attribute("opscope.category", lambda region: region.category, "A brick's category"),
    Attribute("opscope.clock", lambda region: region.clock,
              "`host` or `device`, on bricks and kernels"),
    Attribute("opscope.flops", lambda region: region.flops,
              "FLOPs, without those of nested bricks; on a step, the sum"),
    Attribute("opscope.bytes", lambda region: region.bytes, "Memory traffic, counted likewise"),
    Attribute("opscope.elements", lambda region: region.elements, "Elements, counted likewise"),
    Attribute("opscope.bytes_in", lambda region: region.bytes_in, "Bytes in, counted likewise"),
    Attribute("opscope.bytes_out", lambda region: region.bytes_out, "Bytes out, counted likewise"),
    Attribute("opscope.arithmetic_intensity", lambda region: _ratio(region.flops, region.bytes),
              "FLOPs for each byte"),
    Attribute("opscope.roof_fraction", lambda region: _ratio(region.floor_ns, region.self_ns),
              "Floor over self time; above 1 when data was in cache"),
    Attribute("opscope.gpu_seconds", lambda region: _seconds(region.gpu_ns),
              "GPU time of a phase or step"),
    Attribute("opscope.gap_seconds",
              lambda region: _seconds(region.gap_ns), "Wall time less GPU time"),
    Attribute("opscope.module", lambda region: region.module,
              "An automatic brick's module, such as `model.layers.3.mlp.up_proj`"),
    Attribute("opscope.shape", lambda region: region.shape, "`MxKxN` of a product"),
    Attribute("opscope.start_unknown", lambda region: region.start_unknown,
              "True where a file gave a duration and no start; the span shows only its order"),
)
STEP_ATTRIBUTES = (
    Attribute("opscope.model", lambda step: step.model or None, "A step's model"),
    Attribute("opscope.sequences", lambda step: step.sequences, "A step's sequences"),
    Attribute("opscope.context_tokens", lambda step: step.context_tokens, "A step's context"),
    Attribute("opscope.input_tokens", lambda step: step.input_tokens, "A step's prompt tokens"),
    Attribute("opscope.output_tokens", lambda step: step.output_tokens, "A step's new tokens"),
)
REQUEST_START_ATTRIBUTES = (
    Attribute("gen_ai.operation.name", lambda start: start.operation, "A request's operation"),
    Attribute("gen_ai.provider.name", lambda start: start.provider, "A request's provider"),
    Attribute("gen_ai.request.model", lambda start: start.model or None, "A request's model"),
)
REQUEST_END_ATTRIBUTES = (
    Attribute("gen_ai.usage.input_tokens", lambda request: request.input_tokens,
              "A request's prompt tokens"),
    Attribute("gen_ai.usage.output_tokens", lambda request: request.output_tokens,
              "A request's output tokens"),
    Attribute("gen_ai.usage.cache_read.input_tokens", lambda request: request.cached_tokens,
              "Those of its prompt tokens that came from a cache, where the server knows"),
    Attribute("gen_ai.response.id", lambda request: request.response_id,
              "The id that the server gave its response"),
    Attribute("gen_ai.response.finish_reasons", lambda request: request.finish_reasons or None,
              "Why each of its samples ended, in the server's words"),
    Attribute("opscope.waiting_seconds", lambda request: _seconds(request.times.waiting_ns),
              "A request's time before its first step"),
    Attribute("opscope.prefill_seconds", lambda request: _seconds(request.times.prefill_ns),
              "Time from its first step to its first token, less other requests' prefill"),
    Attribute("opscope.decode_seconds", lambda request: _seconds(request.times.decode_ns),
              "Time from its first token to its end, less other requests' prefill"),
    Attribute("opscope.other_prefill_seconds",
              lambda request: _seconds(request.times.other_prefill_ns),
              "The time that other requests' prompts held it up, once it had begun"),
)
# fmt: on


def attribute_values(attributes: Iterable[Attribute], subject: object) -> dict[str, Any]:
    return {name: value for name, read, _ in attributes if (value := read(subject)) is not None}
