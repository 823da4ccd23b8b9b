"""Makes spans from finished records, through the stock SDK, with their true times.

A step is a child of its one request, or else of the span that was current. A step that serves
several requests is a root, with a link to each, and each request links to its steps in other
traces.
"""

import random
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace import Tracer as SdkTracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Link, Span, Status, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_opscope.data.step import Region, RequestRecord, RequestStart, StepRecord
from otel_opscope.data.version import VERSION
from otel_opscope.export import catalogue, otlp
from otel_opscope.export.catalogue import Exemplar, Exemplars, Labels, attribute_values

MAX_OPEN_REQUESTS = 4096
# A request's labels reach us as they were given, before the cap on label sets has folded them.
MAX_REQUEST_LABEL_SETS = 1000
_MAX_INTEGER = 2**63 - 1
_EXEMPLAR_BOUNDS_NS = {
    metric.exemplars_of: list(metric.edges.values())
    for metric in catalogue.METRICS
    if metric.exemplars_of
}


def context_variable() -> ContextVar[Any] | None:
    """OpenTelemetry's current context, for the recorder to read directly, as the API is slow."""
    return getattr(getattr(otel_context, "_RUNTIME_CONTEXT", None), "_current_context", None)


def is_span(context: object) -> bool:
    return isinstance(context, trace.SpanContext) and context.is_valid


def has_unsampled_parent(context: object, requests: Sequence[RequestStart]) -> bool:
    """Whether a step's parent span is unsampled. One that serves several requests has none."""
    if len(requests) > 1:
        return False
    for each in (context, *(request.context for request in requests)):
        if isinstance(each, trace.SpanContext) and each.is_valid:
            return not each.trace_flags.sampled
    return False


def is_request(span: ReadableSpan) -> bool:
    return (span.attributes or {}).get("opscope.kind") == "request"


def _under(parent: object) -> Context:
    if isinstance(parent, str):  # from a file
        return TraceContextTextMapPropagator().extract({"traceparent": parent}, Context())
    if isinstance(parent, trace.SpanContext):
        parent = trace.NonRecordingSpan(parent)
    return trace.set_span_in_context(parent, Context()) if isinstance(parent, Span) else Context()


class PrivateIds(IdGenerator):
    """Makes span ids without `random`, or a seeded host's numbers would change, and ids collide."""

    def __init__(self) -> None:
        self._random = random.Random()

    def generate_span_id(self) -> int:
        return self._random.randrange(1, 2**64)

    def generate_trace_id(self) -> int:
        return self._random.randrange(1, 2**128)

    def is_trace_id_random(self) -> bool:
        return True


def our_tracer(provider: trace.TracerProvider, resource: Resource) -> Tracer:
    """The provider's sampler and processors, with ids of our own and the metrics' resource."""
    tracer = provider.get_tracer("otel_opscope", VERSION)
    if isinstance(tracer, SdkTracer):  # it is our scope's alone
        tracer.id_generator, tracer.resource = PrivateIds(), resource
    return tracer


class SpanWriter:
    """Writes the spans of steps and requests, and keeps exemplars. It is for one thread's use.

    Its generators yield after each span, so that the caller can pace them.
    """

    def __init__(self) -> None:
        self.exemplars: Exemplars = {}
        self.dropped_links = 0
        """Those past the SDK's limit for one span, or of a request that never ended."""
        self._keeps_exemplars = otlp.choice("OTEL_METRICS_EXEMPLAR_FILTER") != "always_off"
        self._request_labels: set[Labels] = set()
        # A request's span stays open until its traced steps have linked to it.
        self._requests: dict[int, Span] = {}
        # A step that outlasts its request still needs the ids of that request's span.
        self._ended: OrderedDict[int, Span] = OrderedDict()

    def write_step(self, tracer: Tracer, step: StepRecord) -> Iterator[None]:
        served = [self._request_span(tracer, request) for request in step.requests]
        parent: object = step.context
        links = []
        if len(served) > 1:
            parent, links = None, [Link(span.get_span_context()) for span in served]
        elif served and not self._has_own_parent(step):
            parent = served[0]
        attributes = attribute_values(catalogue.REGION_ATTRIBUTES, step.whole)
        attributes.update(attribute_values(catalogue.STEP_ATTRIBUTES, step))
        for name, value in list(attributes.items()):
            if isinstance(value, int) and value > _MAX_INTEGER:
                del attributes[name]
        start_ns = step.start_unix_ns
        span = tracer.start_span(
            step.kind, _under(parent), attributes=attributes, links=links, start_time=start_ns
        )
        recording = span.is_recording()
        if recording:
            ids = span.get_span_context()
            for request in served:
                # Viewers take a link inside one trace for a parent, and then draw nothing.
                if request.is_recording() and request.get_span_context().trace_id != ids.trace_id:
                    request.add_link(ids)
        if links:
            self.dropped_links += getattr(span, "dropped_links", 0)
        _set_error(span, step.error)
        self._end(span, step.whole, start_ns)
        yield
        if recording:
            yield from self._write_regions(tracer, step.regions, start_ns, span)

    def write_request(self, tracer: Tracer, request: RequestRecord) -> Iterator[None]:
        start = request.start
        span = self._request_span(tracer, start)
        del self._requests[start.id]
        if len(self._ended) >= MAX_OPEN_REQUESTS:
            self._ended.popitem(last=False)
        ids, end_ns = span.get_span_context(), start.start_unix_ns + request.duration_ns
        self._ended[start.id] = trace.NonRecordingSpan(ids)
        if recorded := span.is_recording():
            span.set_attributes(attribute_values(catalogue.REQUEST_END_ATTRIBUTES, request))
            _set_error(span, request.error)
            self.dropped_links += getattr(span, "dropped_links", 0)
        span.end(end_ns)
        labels = (start.operation, start.provider, start.model, request.error)
        if len(self._request_labels) < MAX_REQUEST_LABEL_SETS:
            self._request_labels.add(labels)
        if recorded and ids.trace_flags.sampled and labels in self._request_labels:
            self._keep("request", labels, request.duration_ns, end_ns, ids)
            self._keep("first_token", labels, request.first_token_ns, end_ns, ids)
            self._keep("per_output_token", labels, request.per_output_token_ns, end_ns, ids)
        yield
        if recorded:
            yield from self._write_regions(tracer, request.phases, start.start_unix_ns, span)

    @staticmethod
    def _has_own_parent(step: StepRecord) -> bool:
        """Whether the host opened a span of its own between the request's start and this step."""
        context = step.context
        return is_span(context) and context != step.requests[0].context

    def _write_regions(
        self, tracer: Tracer, regions: Sequence[Region], start_unix_ns: int, top: Span
    ) -> Iterator[None]:
        holders = {region.parent for region in regions}
        parents = {-1: _under(top)}
        for position, region in enumerate(regions):
            span = tracer.start_span(
                region.name,
                parents[region.parent],
                attributes=attribute_values(catalogue.REGION_ATTRIBUTES, region),
                start_time=start_unix_ns + region.start_ns,
            )
            self._end(span, region, start_unix_ns)
            if position in holders:
                parents[position] = _under(span)
            yield

    def _end(self, span: Span, region: Region, step_unix_ns: int) -> None:
        end_ns = step_unix_ns + region.start_ns + region.duration_ns
        ids, recorded = span.get_span_context(), span.is_recording()
        span.end(end_ns)
        if region.kind in _EXEMPLAR_BOUNDS_NS and recorded and ids.trace_flags.sampled:
            self._keep(region.kind, region.label_set, region.self_ns, end_ns, ids)

    def _keep(
        self, kind: str, labels: Labels, ns: int | None, unix_ns: int, ids: trace.SpanContext
    ) -> None:
        if ns is not None and self._keeps_exemplars:
            exemplar = Exemplar(ns / 1e9, unix_ns, ids.trace_id, ids.span_id)
            by_bucket = self.exemplars.setdefault((kind, labels), {})
            by_bucket[bisect_left(_EXEMPLAR_BOUNDS_NS[kind], ns)] = exemplar

    def _request_span(self, tracer: Tracer, start: RequestStart) -> Span:
        span = self._requests.get(start.id) or self._ended.get(start.id)
        if span is None:
            if len(self._requests) >= MAX_OPEN_REQUESTS:
                # Its end never came. If it still does, it gets a new span without the links.
                oldest = self._requests.pop(next(iter(self._requests)))
                self.dropped_links += len(getattr(oldest, "links", ()))
            attributes = {"opscope.kind": "request", "opscope.bottleneck": "unknown"}
            attributes |= attribute_values(catalogue.REQUEST_START_ATTRIBUTES, start)
            span = self._requests[start.id] = tracer.start_span(
                f"{start.operation} {start.model}".strip(),
                _under(start.context),
                attributes=attributes,
                start_time=start.start_unix_ns,
            )
        return span


def _set_error(span: Span, error: str) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(Status(StatusCode.ERROR, error))
