"""Sends a file's steps as spans over OTLP, and knows how many were acknowledged.

No model waits on it, so unlike the live pump it slows its caller to the receiver's pace.
Only while the receiver is failing does it drop spans.
"""

import logging
import threading
from collections import deque

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from otel_opscope.data.step import StepRecord
from otel_opscope.export.sender import Sender
from otel_opscope.export.spans import SpanWriter, our_tracer

_SPANS_A_MESSAGE = 512
_MAX_QUEUED_SPANS = 32 * _SPANS_A_MESSAGE


class SpanSender(SpanProcessor):
    def __init__(self, resource: Resource) -> None:
        self.writer = SpanWriter()
        self.delivered = self.lost = self.untimed_steps = 0
        self.rejected = 0
        """Those of the lost that the receiver took, and said that it did not keep."""
        self._sender = Sender("traces")
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(self)
        self._tracer = our_tracer(provider, resource)
        self._queue: deque[ReadableSpan] = deque()
        self._changed = threading.Condition()
        self._in_flight = 0
        self._failing = self._flushing = self._closed = False
        threading.Thread(target=self._run, name="opscope-spans", daemon=True).start()

    def send(self, step: StepRecord) -> None:
        """Queues a step's spans. A step with no start time can have none, and is only counted."""
        if not step.start_unix_ns:
            self.untimed_steps += 1
            return
        for _ in self.writer.write_step(self._tracer, step):
            pass

    def on_end(self, span: ReadableSpan) -> None:
        if not (span.context and span.context.trace_flags.sampled):
            return
        with self._changed:
            self._changed.wait_for(lambda: self._failing or len(self._queue) < _MAX_QUEUED_SPANS)
            if len(self._queue) >= _MAX_QUEUED_SPANS:
                self.lost += 1
                return
            self._queue.append(span)
            if len(self._queue) == _SPANS_A_MESSAGE:
                self._changed.notify_all()

    def close(self, timeout: float | None = None) -> None:
        """Waits for what is queued, unless the receiver is failing. What is left is lost."""
        with self._changed:
            self._flushing = True
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._failing or not (self._queue or self._in_flight), timeout
            )
            self.lost += len(self._queue) + self._in_flight
            self._closed = True
            self._changed.notify_all()
        self._sender.shutdown()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._has_work, timeout=0.5)
                if self._closed:
                    return
                self._in_flight = size = min(len(self._queue), _SPANS_A_MESSAGE)
                message = [self._queue.popleft() for _ in range(size)]
            if message:
                self._settle(self._export(message))

    def _has_work(self) -> bool:
        return self._closed or len(self._queue) >= (1 if self._flushing else _SPANS_A_MESSAGE)

    def _export(self, message: list[ReadableSpan]) -> int | None:
        try:
            return self._sender.send(message, len(message))
        except Exception as error:  # were this thread to die, the caller would wait for ever
            logging.getLogger("otel_opscope").warning("Spans could not be sent: %s", error)
            return None

    def _settle(self, rejected: int | None) -> None:
        with self._changed:
            if not self._closed:
                lost = self._in_flight if rejected is None else rejected
                self.delivered += self._in_flight - lost
                self.lost += lost
                self.rejected += rejected or 0
            self._failing, self._in_flight = rejected is None, 0
            self._changed.notify_all()
