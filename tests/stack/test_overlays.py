"""The Collector's overlays, on the real Collector and Jaeger."""

import pytest
from commands import samples_in
from live import (
    PATIENCE,
    eventually,
    get,
    query,
    recording_provider,
    send,
    span_ids_by_trace,
    span_ids_in_jaeger,
)
from prometheus_client import CollectorRegistry
from tiny_models import exactly, ids, tiny

import otel_opscope as opscope
from collector.local.services import Stack

GATEWAYS = ("gateway-1", "gateway-2")


def overlay(name):
    return f"--config=/etc/opscope/overlays/{name}.yml"


@pytest.fixture
def stack(program, tmp_path):
    program("otelcol")
    program("jaeger")
    with Stack(tmp_path) as stack:
        yield stack


def requests_to_a_model(count):
    """The spans of that many traces: an application's span, with a generation inside it."""
    provider, kept = recording_provider()
    opscope.start(provider, CollectorRegistry(), trace_every=1)
    model = opscope.instrument(tiny(), name="tiny")
    for _ in range(count):
        with provider.get_tracer("application").start_as_current_span("POST /chat"):
            model.generate(ids(1, 5), **exactly(2))
    assert opscope.flush(PATIENCE)
    opscope.uninstrument(model)
    opscope.shutdown()
    return kept.get_finished_spans()


def wait_until_whole(stack, traces):
    for trace, sent in traces.items():
        eventually(lambda: span_ids_in_jaeger(stack, trace) == sent, f"trace {trace}")  # noqa: B023


def test_the_persistent_queue_loses_no_accepted_span_when_the_collector_is_killed(stack):
    spans = requests_to_a_model(10)
    stack.start("collector", overlay("persistent-queue"))
    send(stack, "collector", spans[::2])
    eventually(lambda: "Will retry" in stack.log("collector"), "a send to fail")
    send(stack, "collector", spans[1::2])
    stack.kill("collector")

    stack.start("jaeger")
    stack.start("collector", overlay("persistent-queue"))
    traces = span_ids_by_trace(spans)
    assert len(traces) == 10
    wait_until_whole(stack, traces)


def test_through_two_gateways_every_trace_stays_whole(stack):
    spans = requests_to_a_model(24)
    provider, kept = recording_provider()
    tracer = provider.get_tracer("application")
    for _ in range(200):
        with tracer.start_as_current_span("GET /health"), tracer.start_as_current_span("check"):
            pass
    others = kept.get_finished_spans()
    stack.start("jaeger")
    sooner = "--set=processors.tail_sampling.decision_wait=2s"
    for name in GATEWAYS:
        stack.start(name, overlay("gateway"), sooner, kind="collector")
    for name in ("agent-1", "agent-2"):
        stack.start(name, overlay("agent"), kind="collector")

    # Only the steps earn a trace its place. Its outer span comes late, and by another agent.
    inner = [span for span in [*spans, *others] if span.parent]
    send(stack, "agent-1", inner)
    traces = span_ids_by_trace(spans)
    eventually(lambda: all(span_ids_in_jaeger(stack, each) for each in traces), "the decisions")
    send(stack, "agent-2", [span for span in [*spans, *others] if not span.parent])
    wait_until_whole(stack, traces)

    def sampled_whole():
        found = [
            (span_ids_in_jaeger(stack, t), sent) for t, sent in span_ids_by_trace(others).items()
        ]
        return all(got in (set(), sent) for got, sent in found) and sum(
            bool(got) for got, _ in found
        )

    assert eventually(sampled_whole, "the other traces") < 60  # a tenth of 200 is expected
    for name in GATEWAYS:
        own_metrics = get(f"{stack.url(name, 8888)}/metrics").text
        assert sum(samples_in(own_metrics, "otelcol_exporter_sent_spans_total")) > 0


def test_an_agent_writes_metrics_to_prometheus_under_the_same_names(stack, program, monkeypatch):
    program("prometheus")
    stack.start("prometheus")
    stack.start("agent", overlay("agent"), kind="collector")
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", f"{stack.url('agent', 4318)}/v1/metrics"
    )
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=chat,service.instance.id=one")
    opscope.start(registry=CollectorRegistry())
    with opscope.step("decode", model="tiny", sequences=3) as step:
        step.add_tokens(output=3)
    assert opscope.flush(PATIENCE)
    found = eventually(lambda: query(stack, 'opscope_tokens_total{type="output"}'), "the tokens")
    labels = {"job": "chat", "instance": "one", "model": "tiny", "step": "decode", "type": "output"}
    assert found == [({"__name__": "opscope_tokens_total", **labels}, 3)]
