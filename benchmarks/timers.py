"""The time that one timer takes, beside prometheus_client's and the OpenTelemetry SDK's."""

import statistics

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from prometheus_client import Histogram

import otel_opscope as opscope
from benchmarks.pairing import interleave, judged, ratio
from otel_opscope.core.native import recorder

CALLS, STEPS = 4000, 10  # a small model makes about 400 calls a step
TARGETS = (
    ("reused brick", "Histogram.time()", 8),
    ("reused brick", "sampled span", 100),
    ("reused brick, in a step", "Histogram.time()", 8),
    ("reused brick, in a step", "sampled span", 100),
    ("fresh brick", "Histogram.time()", 4),
)


class _Discard(SpanExporter):
    def export(self, spans: object) -> SpanExportResult:
        return SpanExportResult.SUCCESS


def main() -> None:
    opscope.start(peak_flops_per_second=1e12, peak_bytes_per_second=1e11)
    norm = opscope.brick("RmsNorm", flops=4096, bytes=8192)
    histogram = Histogram("peer_seconds", "The peer.", registry=None)
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(_Discard()))
    tracer = provider.get_tracer("peer")

    def reused(calls: int = CALLS) -> None:
        for _ in range(calls):
            with norm:
                pass

    def fresh() -> None:
        for _ in range(CALLS):
            with opscope.brick("RmsNorm", flops=4096, bytes=8192):
                pass

    def prometheus() -> None:
        for _ in range(CALLS):
            with histogram.time():
                pass

    def span() -> None:
        for _ in range(CALLS):
            with tracer.start_as_current_span("RmsNorm", attributes={"flops": 4096, "bytes": 8192}):
                pass

    def in_a_step() -> None:
        for _ in range(STEPS):
            with opscope.step("decode"):
                reused(CALLS // STEPS)

    def empty_steps() -> None:
        for _ in range(STEPS):
            with opscope.step("empty"):  # as one kind, the full ones would all be slow steps
                pass

    arms = {
        "reused brick": reused,
        "reused brick, in a step": in_a_step,
        "empty step": empty_steps,
        "fresh brick": fresh,
        "Histogram.time()": prometheus,
        "sampled span": span,
    }
    times = interleave(arms, seconds=20)
    step_seconds = statistics.median(times.pop("empty step"))
    times["reused brick, in a step"] = [t - step_seconds for t in times["reused brick, in a step"]]
    print(f"Timers ({recorder.NAME} recorder; each time includes its loop)")
    for name, rounds in times.items():
        print(f"  {name}: {statistics.median(rounds) / CALLS * 1e9:,.0f} ns")
    print(f"  a step, which those times leave out: {step_seconds / STEPS * 1e9:,.0f} ns")
    for ours, peer, times_cheaper in TARGETS:
        verdict = judged(ratio(times[ours], times[peer], statistics.median), 1 / times_cheaper)
        cheaper = ratio(times[peer], times[ours], statistics.median)
        print(f"  {peer} / {ours}: {cheaper:.1f}; target {times_cheaper} or more: {verdict}")


if __name__ == "__main__":
    main()
