"""What the end-to-end tests share: asking the stack's services, and making spans for it."""

import time

import httpx
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

PATIENCE = 180
_CLIENT = httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"})


def eventually(read, what, meanwhile=lambda: time.sleep(0.2)):
    deadline = time.monotonic() + PATIENCE
    while not (found := read()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        meanwhile()
    return found


def get(url, **parameters):
    return _CLIENT.get(url, params=parameters)


def ask(stack, path, **parameters):
    answer = get(f"{stack.url('prometheus')}/api/v1/{path}", **parameters).json()
    assert answer["status"] == "success", answer
    return answer["data"]


def query(stack, expression):
    """Each series' labels and value."""
    found = ask(stack, "query", query=expression)["result"]
    return [(each["metric"], float(each["value"][1])) for each in found]


def spans_in_jaeger(stack, trace_id):
    found = get(f"{stack.url('jaeger')}/api/traces/{trace_id}").json()["data"]
    return found[0]["spans"] if found else []


def span_ids_in_jaeger(stack, trace_id):
    return {int(span["spanID"], 16) for span in spans_in_jaeger(stack, trace_id)}


def recording_provider():
    provider, kept = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(kept))
    return provider, kept


def span_ids_by_trace(spans):
    traces = {}
    for span in spans:
        traces.setdefault(f"{span.context.trace_id:032x}", set()).add(span.context.span_id)
    return traces


def send(stack, name, spans):
    """Returns once that Collector has accepted them."""
    exporter = OTLPSpanExporter(f"{stack.url(name, 4318)}/v1/traces", timeout=PATIENCE)
    assert exporter.export(spans) is SpanExportResult.SUCCESS
