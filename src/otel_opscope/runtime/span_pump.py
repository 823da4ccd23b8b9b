"""The thread that turns traced steps and requests into spans, a little at a time.

Under the GIL a background thread hides nothing, so it works in short slices with rests between,
and hurries only for a flush or a backlog.

Spans go to the application's tracer provider, and our count of losses ends when one is handed to
it. Without one, we send them ourselves. The queue takes a step whole or not at all, so a Collector
that is down means only counted drops.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator

from opentelemetry import metrics, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from otel_opscope.core import device_poller
from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.data.step import RequestRecord, StepRecord
from otel_opscope.export import otlp
from otel_opscope.export.sender import Sender, spare_hosts_random
from otel_opscope.export.spans import SpanWriter, is_request, our_tracer
from otel_opscope.runtime import threads
from otel_opscope.runtime.flush import Flush, Inbox
from otel_opscope.runtime.fork_gate import fork_gate
from otel_opscope.runtime.overhead import counted_as_overhead
from otel_opscope.runtime.tree.address import HubAddress
from otel_opscope.runtime.tree.span_relay import RelaySender, can_relay

MAX_QUEUED_SPANS = 32_768
# A queued step also keeps its kernels and requests, which need not become spans.
MAX_QUEUED_RECORDS = 65_536
_SPANS_A_MESSAGE = 128
_SLICE_NS = 1_000_000
_REST_SECONDS = 0.01
_LINGER_SECONDS = 5.0  # one send takes as long as ten spans
_CATCH_UP_SECONDS = 0.1
# Busier than this, the thread is held up by its own work and not by a slow Collector.
_BUSY_SHARE = 1 / 3
# A server often ends a request inside its last step, which the request's span has yet to link to.
_REQUEST_DELAY_SECONDS = 1.0
# The application's batch processor drops what passes 2,048 queued spans, without a count.
_SPANS_BETWEEN_FLUSHES = 1024
# The application's exporter, or the hub's, encodes where we cannot time it: twice our part again.
_ENCODED_ELSEWHERE_FACTOR = 2.75

Work = RequestRecord | Callable[[], StepRecord]
_log = logging.getLogger("otel_opscope")


class _Outbox(SpanProcessor):
    """Gathers our private provider's finished spans into the next message."""

    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []
        self.send_by = 0.0
        self._linger_seconds = otlp.number("OTEL_BSP_SCHEDULE_DELAY", _LINGER_SECONDS * 1000) / 1000

    def on_end(self, span: ReadableSpan) -> None:
        if span.context and span.context.trace_flags.sampled:
            if not self.spans:  # a short wait lets small traces share a message
                self.send_by = time.monotonic() + self._linger_seconds
            self.spans.append(span)


class SpanPump:
    def __init__(
        self,
        provider: trace.TracerProvider | None,
        resource: Callable[[], Resource],
        settle: Callable[[int, int, float], None],
        hub: HubAddress | None = None,
    ) -> None:
        """`settle(planned, made, ns)` hears what each traced step came to."""
        self.writer = SpanWriter()
        # A proxy stands for the global provider, but cannot be flushed.
        self._given = None if isinstance(provider, trace.ProxyTracerProvider) else provider
        self._resource, self._settle = resource, settle
        self._disabled = otlp.sdk_disabled()
        self._outbox = _Outbox()
        self._senders: dict[str, Sender | RelaySender] = {}
        self._spans_a_message, self._stated_queue_size = _SPANS_A_MESSAGE, 0.0
        self._private: TracerProvider | None = None
        if self.provider() is None and (names := otlp.exporter_names("traces")):
            self._make_private(names, hub)
        self._tracer: tuple[trace.TracerProvider, object, trace.Tracer] | None = None
        self._steps: deque[tuple[Callable[[], StepRecord], int, int]] = deque()
        self._requests: deque[tuple[RequestRecord, float]] = deque()
        # Accepted and not yet made. The ledger's lock guards them.
        self._queued_spans = self._queued_records = 0
        self._unflushed_spans = self._slice_start_ns = 0
        self._flushing = self._lost_since_flush = self._written_off = False
        self._last_send_failed = False
        self._requests_are_awaited = False  # so the next need not wake the thread
        self._inbox = Inbox()
        self._thread = threads.background(self._run, "opscope-spans")

    def start(self) -> None:
        self._thread.start()

    def provider(self) -> trace.TracerProvider | None:
        """The provider to use now. The application may set its own after we have started."""
        if self._disabled:
            return None
        if self._given is not None:
            return self._given
        current = trace.get_tracer_provider()
        return self._private if isinstance(current, trace.ProxyTracerProvider) else current

    def applications_provider(self) -> trace.TracerProvider | None:
        provider = self.provider()
        return None if provider is self._private else provider

    def submit_step(self, record: Callable[[], StepRecord], spans: int, records: int) -> None:
        self._replace_orphan()
        if self._admit(spans, records):
            self._steps.append((record, spans, records))
            self._inbox.ring()

    def submit_request(self, request: RequestRecord) -> None:
        self._replace_orphan()
        if self._admit(1 + len(request.phases), 0):
            self._requests.append((request, time.monotonic() + _REQUEST_DELAY_SECONDS))
            if not self._requests_are_awaited:
                self._inbox.ring()

    def flush(self) -> Flush:
        """Asks for a flush, which is answered once all that is queued has reached the exporter."""
        device_poller.collect()
        return self._inbox.ask_for_flush()

    def catch_up(self, flush: Flush, patience: float) -> float:
        """Waits for a flush. Only time without headway uses up patience, and that is returned."""
        idle_seconds = 0.0
        while not flush.answered and idle_seconds < patience:
            start, start_ns = time.monotonic(), self._slice_start_ns
            flush.wait(start + _CATCH_UP_SECONDS)
            busy_seconds = (self._slice_start_ns - start_ns) / 1e9
            if self._last_send_failed or busy_seconds < _BUSY_SHARE * _CATCH_UP_SECONDS:
                idle_seconds += time.monotonic() - start
        return idle_seconds

    def stop(self, deadline: float) -> None:
        self._inbox.close()
        for sender in self._senders.values():
            sender.shutdown()
        self._thread.join(max(0.0, deadline - time.monotonic()))
        # The thread may still be waiting for a Collector, so what it holds is counted for it.
        with ledger.lock:
            left = self._queued_spans + len(self._outbox.spans)
            self._lose(left, "shutdown")
            self._written_off = True
        if left:
            _log.warning("Spans that had not been exported at shutdown are lost: %d", left)

    def _make_private(self, exporters: list[str], hub: HubAddress | None) -> None:
        try:
            self._senders = {
                name: RelaySender(hub)
                if name == "otlp" and hub and can_relay(hub)
                else Sender("traces", name)
                for name in exporters
            }
            private = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False)
        except Exception as error:  # a bad variable; the application may yet set a provider
            _log.warning("Spans are not sent over OTLP: %s", error)
            return
        private.add_span_processor(self._outbox)
        self._private = private
        most = otlp.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", _SPANS_A_MESSAGE)
        self._spans_a_message = min(int(most), _SPANS_A_MESSAGE)
        self._stated_queue_size = otlp.number("OTEL_BSP_MAX_QUEUE_SIZE", 0)

    def _replace_orphan(self) -> None:
        """Loads our own exporter once the launcher has gone.

        This runs on the host's thread, where an import races with none.
        """
        if isinstance(relay := self._senders.get("otlp"), RelaySender) and relay.is_orphaned:
            relay.is_orphaned = False
            with guarded:
                self._senders["otlp"] = Sender("traces")

    @property
    def _max_queued_spans(self) -> float:
        return self._stated_queue_size or MAX_QUEUED_SPANS

    def _admit(self, spans: int, records: int) -> bool:
        with ledger.lock:
            if (
                self._inbox.closed
                or self._queued_spans + spans > self._max_queued_spans
                or self._queued_records + records > MAX_QUEUED_RECORDS
            ):
                self._lose(spans, "shutdown" if self._inbox.closed else "queue_full")
                return False
            self._queued_spans += spans
            self._queued_records += records
            return True

    def _run(self) -> None:
        while not self._inbox.closed:
            flush = self._inbox.wait(self._idle_seconds())
            self._flushing = flush is not None
            with counted_as_overhead():
                self._serve()
            if flush:
                with ledger.lock:
                    lost, self._lost_since_flush = self._lost_since_flush, False
                flush.answer(not (lost or self._inbox.closed))

    def _idle_seconds(self) -> float | None:
        due = [self._outbox.send_by] if self._outbox.spans else []
        self._requests_are_awaited = False
        if self._requests:
            self._requests_are_awaited = True
            due.append(self._requests[0][1])
        return min(due) - time.monotonic() if due else None

    def _serve(self) -> None:
        self._slice_start_ns = threads.cpu_ns()
        # Counted first, so that every step that ended before these requests is written first.
        requests, now = len(self._requests), time.monotonic()
        for _ in range(len(self._steps)):
            record, spans, records = self._steps.popleft()
            self._write(record, spans)
            with ledger.lock:
                self._queued_records -= records
        for _ in range(requests):
            if self._requests[0][1] > now and not self._flushing:
                break
            request = self._requests.popleft()[0]
            self._write(request, 1 + len(request.phases))
        if self._flushing or time.monotonic() >= self._outbox.send_by:
            self._send_rest()
        if self._flushing:
            self._flush_application()

    def _write(self, work: Work, planned: int) -> None:
        start_ns, made, provider = threads.cpu_ns(), 0, None
        try:
            if not self._inbox.closed and (provider := self.provider()) is not None:
                for _ in self._spans(provider, work):
                    made += 1
                    self._dequeue(1)
                    self._after_span(provider)
                    if self._inbox.closed:
                        break
        except Exception as error:
            ledger.fault(error)
            self._lose(planned - made, "internal_error")
        if self.writer.dropped_links:
            ledger.drop("link", "limit", self.writer.dropped_links)
            self.writer.dropped_links = 0
        if self._inbox.closed:
            return
        self._dequeue(planned - made)
        if not isinstance(work, RequestRecord):
            is_relayed = isinstance(self._senders.get("otlp"), RelaySender)
            encodes = provider is self._private and not is_relayed
            factor = 1 if encodes else _ENCODED_ELSEWHERE_FACTOR
            self._settle(planned, made, (threads.cpu_ns() - start_ns) * factor)

    def _spans(self, provider: trace.TracerProvider, work: Work) -> Iterator[None]:
        # The application's resource is fixed, but it may be a meter provider's, and come later.
        source = metrics.get_meter_provider()
        if self._tracer is None or self._tracer[:2] != (provider, source):
            spare_hosts_random()  # its exporter now has our spans to send
            self._tracer = provider, source, our_tracer(provider, self._resource())
        if isinstance(work, RequestRecord):
            return self.writer.write_request(self._tracer[2], work)
        return self.writer.write_step(self._tracer[2], work())

    def _dequeue(self, spans: int) -> None:
        with ledger.lock:
            self._queued_spans -= spans

    def _after_span(self, provider: trace.TracerProvider) -> None:
        if provider is not self._private:
            self._unflushed_spans += 1
            if self._unflushed_spans >= _SPANS_BETWEEN_FLUSHES:
                self._flush_application()
        elif len(self._outbox.spans) >= self._spans_a_message:
            self._send()
        if threads.cpu_ns() - self._slice_start_ns > _SLICE_NS:
            behind = (
                2 * self._queued_spans > self._max_queued_spans
                or 2 * self._queued_records > MAX_QUEUED_RECORDS
            )
            if not (behind or self._flushing or self._inbox.next_flush):
                time.sleep(_REST_SECONDS)
            self._slice_start_ns = threads.cpu_ns()

    def _send_rest(self) -> None:
        """Sends a part-filled message, and charges it: it is most of a small trace's overhead."""
        spans, start_ns = self._outbox.spans, threads.cpu_ns()
        self._send()
        if of_steps := sum(not is_request(span) for span in spans):
            self._settle(0, 0, (threads.cpu_ns() - start_ns) * of_steps / len(spans))

    def _send(self) -> None:
        spans = self._outbox.spans
        if not spans or self._inbox.closed:
            return
        answers = [self._send_through(sender, spans) for sender in self._senders.values()]
        if self._inbox.closed and None in answers:
            return  # `stop` cut it short, and counts it
        with ledger.lock:
            self._outbox.spans, self._last_send_failed = [], None in answers
            if self._last_send_failed:
                self._lose(len(spans), "export_failed")
            else:
                self._lose(sum(filter(None, answers)), "rejected")

    @staticmethod
    def _send_through(sender: Sender | RelaySender, spans: list[ReadableSpan]) -> int | None:
        with guarded, fork_gate.exporting():
            return sender.send(spans, len(spans), threads.off_loop)
        return None

    def _flush_application(self) -> None:
        unflushed, self._unflushed_spans = self._unflushed_spans, 0
        with guarded:
            force_flush = getattr(self.provider(), "force_flush", None)
            if unflushed and force_flush and force_flush() is False:
                self._lost_since_flush = True

    def _lose(self, spans: int, reason: str) -> None:
        if spans > 0 and not self._written_off:
            self._lost_since_flush = True
            ledger.drop("span", reason, spans)
