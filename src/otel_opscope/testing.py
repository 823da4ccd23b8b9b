"""Helps you to test your own timers, with no Collector and no sleeping.

with capture(clock=FakeClock()) as seen:
    with opscope.step("decode"), opscope.brick("MyOp", flops=10):
        seen.clock.advance(0.002)
assert seen.brick("MyOp").total_ns == 2_000_000
assert seen.spans("MyOp")[0].attributes["opscope.flops"] == 10
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
from prometheus_client import CollectorRegistry
from prometheus_client.samples import Sample

from otel_opscope import api
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import to_ns
from otel_opscope.core.steps import take_finished
from otel_opscope.data.rows import BrickRow, merge_rows
from otel_opscope.data.vocabulary import identify_brick
from otel_opscope.results import Profile
from otel_opscope.runtime.exporters import Destinations
from otel_opscope.runtime.process import process
from otel_opscope.runtime.settings import read_settings

__all__ = ["Capture", "FakeClock", "capture"]

_FLUSH_SECONDS = 60
_clocks: list["FakeClock | None"] = [None]  # of the captures that are open, innermost last


class FakeClock:
    """A clock for `capture` that stands still until it is advanced, so durations are exact."""

    def __init__(self) -> None:
        self._ns = 10**15

    def advance(self, seconds: float) -> None:
        """Moves the clock forward by `seconds`."""
        self._ns += to_ns(seconds)

    def __call__(self) -> int:
        return self._ns


class Capture:
    """What was recorded inside `capture()`. It can be asked during the block and after it."""

    def __init__(self, clock: FakeClock | None) -> None:
        self._clock = clock
        self._exporter = InMemorySpanExporter()
        self.registry = CollectorRegistry()
        self.tracer_provider = TracerProvider(DEFAULT_ON, shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._final: tuple[Profile, list[Sample]] | None = None

    @property
    def clock(self) -> FakeClock:
        """The clock that `capture` was given. Raises `RuntimeError` if it was given none."""
        if self._clock is None:
            raise RuntimeError("this capture uses the real clock; pass clock=FakeClock()")
        return self._clock

    @property
    def profile(self) -> Profile:
        """All that has been timed in the block."""
        return self._final[0] if self._final else api.snapshot()

    def brick(self, name: str, **labels: str) -> BrickRow:
        """Returns one brick's sums, such as `count`, `total_ns` and `flops`.

        Args:
            name: The brick's name, or one of its aliases.
            **labels: Only rows with this `model`, `step`, `category`, `clock`, `device` or `dtype`
                are added up.

        Raises:
            AssertionError: No such brick was timed. The message lists those that were.
        """
        if unknown := set(labels) - set(BrickRow.LABELS):
            raise TypeError(f"a brick has no label {min(unknown)!r}")
        wanted, bricks = {"name": identify_brick(name)[0], **labels}, self.profile.bricks
        rows = [row for row in bricks if all(getattr(row, k) == v for k, v in wanted.items())]
        if not rows:
            timed = ", ".join(sorted({row.name for row in bricks})) or "nothing"
            raise AssertionError(f"no brick matches {wanted}; timed: {timed}")
        shared: dict[str, Any] = dict(zip(BrickRow.LABELS, rows[0].labels, strict=True))
        for label in BrickRow.LABELS:
            if any(getattr(row, label) != shared[label] for row in rows):
                shared[label] = ""
        return merge_rows(replace(row, **shared) for row in rows)[0]

    def spans(self, name: str | None = None) -> list[ReadableSpan]:
        """Returns the finished spans in order of their start: all, or those called `name`."""
        if not self._final:
            api.flush(_FLUSH_SECONDS)
        spans = [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]
        return sorted(spans, key=lambda span: span.start_time or 0)

    def metric(self, name: str, /, **labels: str) -> float | None:
        """Returns the sum of some Prometheus samples, or None if there are none.

        Args:
            name: The samples' name, such as `opscope_brick_flops_total`.
            **labels: Only samples with these labels are added up.
        """
        values = [
            sample.value
            for sample in (self._final[1] if self._final else self._samples())
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def _samples(self) -> list[Sample]:
        return [sample for family in self.registry.collect() for sample in family.samples]

    def _finish(self) -> None:
        api.flush(_FLUSH_SECONDS)
        self._final = api.snapshot(), self._samples()


@contextmanager
def capture(*, clock: FakeClock | None = None, **settings: Any) -> Iterator[Capture]:
    """Records a block from a clean slate, into memory only, with every step detailed and traced.

    Exporters that were running are started again afterwards, from zero.

    Args:
        clock: Stands in for the real clock inside the block.
        **settings: Those of `start()`.

    Yields:
        A `Capture` to ask, during the block or after it.
    """
    chosen = read_settings({"enabled": True, "trace_every": 1, "port": None, **settings})
    earlier = process.started and (process.started, process.settings)
    seen = Capture(clock)
    _clean_slate(clock)
    _clocks.append(clock)
    try:
        process.start(Destinations(seen.tracer_provider, seen.registry, False), chosen)
        yield seen
    finally:
        _clocks.pop()
        seen._finish()
        _clean_slate(_clocks[-1])
        if earlier:
            process.start(*earlier)


def _clean_slate(clock: FakeClock | None) -> None:
    process.shutdown()
    recorder.set_clock(clock)
    process.reset()
    take_finished()
