"""Sends a file's metrics and spans over OTLP, or prints its metrics for
Prometheus. With --follow, it gives a program in any language live metrics.

OTEL_EXPORTER_OTLP_ENDPOINT and the other OTEL_* variables say where to send.
SOURCE is read to its end before anything is sent. Spans keep the file's own
times, so search for them around when it was recorded; metrics are stamped with
the present. What the receiver rejects is reported as not delivered.

--follow serves /metrics, /profile and the page until Ctrl-C, SIGTERM or the end
of standard input. It sends spans if an endpoint is set. It pushes metrics only
with OTEL_METRICS_EXPORTER=otlp or OPSCOPE_PUSH_METRICS=on, so that none are
counted twice.
  - A log or JSON Lines file is read from its start, then as it grows. It may
    be rotated, truncated, or not exist yet.
  - A file of totals is read again whenever it changes, and a process's URL
    every 5 seconds. A PyTorch trace cannot be followed.
  - Bad input is left out, and counted in opscope_dropped_total.
  - Reading slows to the pace of the spans' receiver, and through a pipe that
    slows the writer. For a fast one, set OTEL_TRACES_SAMPLER to
    parentbased_traceidratio and OTEL_TRACES_SAMPLER_ARG to 0.01.
  - No position is kept: following a file again sends its spans again.

examples:
  OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 opscope export trace.json
  opscope export steps.jsonl --prometheus > steps.prom
  ./runtime 2>&1 | opscope export - --follow

exit status: 0; 1 if some data was not delivered; 2 if SOURCE cannot be read,
no endpoint is set, or the port is taken.
"""

import argparse
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry, generate_latest

from otel_opscope.cli.diagnostics import Complaints, tell
from otel_opscope.cli.export import follow
from otel_opscope.cli.export.delivery import tell_delivery
from otel_opscope.cli.options import add_address
from otel_opscope.cli.sources import add_source, read_source
from otel_opscope.data.step import StepRecord
from otel_opscope.export import otlp
from otel_opscope.export.catalogue import Reading
from otel_opscope.export.otlp_metrics import metric_messages
from otel_opscope.export.prometheus import CatalogueCollector
from otel_opscope.export.resource import Identity
from otel_opscope.export.sender import Sender
from otel_opscope.runtime.span_sender import SpanSender


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "--follow", action="store_true", help="keep reading as SOURCE changes, and serve /metrics"
    )
    parser.add_argument(
        "--prometheus",
        action="store_true",
        help="print Prometheus text and send nothing; with --follow, only serve it",
    )
    add_address(parser.add_argument_group("with --follow"))


def run(chosen: argparse.Namespace) -> int:
    if chosen.follow:
        return follow.run(chosen)
    if chosen.host or chosen.port is not None:
        raise ValueError("--host and --port go with --follow")
    if chosen.prometheus:
        reading, registry = Reading(read_source(chosen.source)), CollectorRegistry()
        registry.register(CatalogueCollector(lambda: reading))
        sys.stdout.buffer.write(generate_latest(registry))
        return 0
    return _send(chosen.source)


def _send(source: str) -> int:
    with_spans, with_metrics = otlp.wants_otlp("traces"), otlp.wants_otlp("metrics")
    for complaint in otlp.complaints():
        tell(complaint)
    resource, sender = Identity().resource({}), None
    # Steps wait on disk, so that nothing is sent of a file that turns out to be bad.
    with tempfile.TemporaryFile() as spool, Complaints("opentelemetry.exporter") as complaints:
        profile = read_source(source, (lambda s: pickle.dump(s, spool)) if with_spans else None)
        if not (with_spans or with_metrics):
            raise ValueError(
                "OTLP export is off: set OTEL_EXPORTER_OTLP_ENDPOINT, or give --prometheus"
            )
        if spool.tell():
            sender = SpanSender(resource)
            for step in _spooled(spool):
                sender.send(step)
            sender.close()
        reading = Reading(profile, exemplars=sender.writer.exemplars if sender else {})
        points = _push(reading, resource) if with_metrics else (0, 0)
    if with_spans and not sender:
        tell("The source has no timeline, so it gives no spans")
    return 0 if tell_delivery(sender, points, complaints.first) else 1


def _spooled(spool: IO[bytes]) -> Iterator[StepRecord]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)


def _push(reading: Reading, resource: Resource) -> tuple[int, int]:
    """Sends the metrics, and counts the points that were accepted and those that were not."""
    sender, delivered, lost = Sender("metrics"), 0, 0
    rejected: int | None = 0
    now_ns = time.time_ns()
    start_ns = max(1, now_ns - reading.profile.wall_ns)
    for message, points in metric_messages(reading, resource, start_ns, now_ns):
        # After one failure the rest would only wait as long.
        if rejected is not None:
            rejected = sender.send(message, points)
        missing = points if rejected is None else rejected
        delivered, lost = delivered + points - missing, lost + missing
    sender.shutdown()
    return delivered, lost
