"""The thread that pushes metrics over OTLP, every `OTEL_METRIC_EXPORT_INTERVAL` and at a flush.

What a failed push held goes with the next. So with deltas, a push that arrived but was never
answered counts twice.
"""

import logging
import time
from collections.abc import Callable

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.export import otlp
from otel_opscope.export.catalogue import Reading
from otel_opscope.export.otlp_metrics import Deltas, metric_messages
from otel_opscope.export.resource import Identity
from otel_opscope.export.sender import Sender
from otel_opscope.runtime import threads
from otel_opscope.runtime.flush import Flush, Inbox
from otel_opscope.runtime.fork_gate import fork_gate
from otel_opscope.runtime.overhead import counted_as_overhead

_log = logging.getLogger("otel_opscope")


class MetricPusher:
    def __init__(
        self,
        read: Callable[[], Reading],
        identity: Identity,
        exporters: dict[str, Deltas] | None = None,
    ) -> None:
        """`exporters` names each one to use, with what its receiver already has."""
        self._read, self._identity = read, identity
        self._routes = [
            (Sender("metrics", name), deltas)
            for name, deltas in (exporters or {"otlp": Deltas()}).items()
        ]
        self._interval_seconds = otlp.number("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000
        # The totals include what was timed before `start()`.
        self._start_unix_ns = time.time_ns() - max(0, recorder.now() - ledger.since_ns)
        self._last_flush: Flush | None = None
        self._inbox = Inbox()
        self._thread = threads.background(self._run, "opscope-metrics")

    def start(self) -> None:
        self._thread.start()

    def flush(self) -> Flush:
        self._last_flush = flush = self._inbox.ask_for_flush()
        return flush

    def stop(self, deadline: float) -> None:
        self._inbox.close()
        for route, _ in self._routes:
            route.shutdown()
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._last_flush and not self._last_flush.wait(deadline):
            _log.warning("The last metrics had not been pushed at shutdown")

    def _run(self) -> None:
        while not self._inbox.closed:
            flush, delivered = self._inbox.wait(self._interval_seconds), False
            if not self._inbox.closed:
                with guarded, counted_as_overhead():
                    delivered = self._push()
            if flush:
                flush.answer(delivered)

    def _push(self) -> bool:
        times = (self._start_unix_ns, max(self._start_unix_ns, time.time_ns()))
        reading, lost = self._read(), 0
        resource = self._identity.resource(reading.application)
        for route, deltas in self._routes:
            rejected: int | None = 0
            for message, points in metric_messages(reading, resource, *times, deltas):
                # After one failure the rest would only wait as long; the next push has their sums.
                if rejected is not None:
                    with fork_gate.exporting():
                        rejected = route.send(message, points, threads.off_loop)
                if rejected is not None:
                    deltas.acknowledge()
                missing = points if rejected is None else rejected
                if missing and (rejected or not self._inbox.closed):
                    ledger.drop(
                        "metric_point", "rejected" if rejected else "export_failed", missing
                    )
                lost += missing
        return not lost
