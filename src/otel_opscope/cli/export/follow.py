"""`opscope export --follow`: gives a program in any language the metrics of a live process."""

import argparse
import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from prometheus_client import CollectorRegistry

from otel_opscope.cli.diagnostics import tell
from otel_opscope.cli.export.delivery import tell_delivery
from otel_opscope.cli.options import given_settings, port_of
from otel_opscope.data.gauges import Gauges
from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import DropRow
from otel_opscope.data.step import StepRecord
from otel_opscope.export import otlp
from otel_opscope.export.catalogue import Reading
from otel_opscope.export.prometheus import CatalogueCollector
from otel_opscope.export.resource import Identity
from otel_opscope.formats.following.follower import Follower
from otel_opscope.results import source_name
from otel_opscope.runtime.metric_pusher import MetricPusher
from otel_opscope.runtime.server import MetricsServer
from otel_opscope.runtime.settings import Settings, read_options
from otel_opscope.runtime.span_sender import SpanSender

_EXIT_SECONDS = 3.0


class _Session:
    """Follows one source, serves its metrics, and sends its spans."""

    def __init__(self, source: str, settings: Settings, *, sends: bool) -> None:
        self._name, self._started_ns = source_name(source), time.monotonic_ns()
        self._steps: list[StepRecord] = []
        for complaint in otlp.complaints() if sends else ():
            tell(complaint)
        identity = Identity()
        resource = identity.resource({})
        self._sender = SpanSender(resource) if sends and otlp.wants_otlp("traces") else None
        options = replace(
            read_options(settings),
            on_step=self._steps.append if self._sender else None,
            warn=lambda warning: tell(f"{self._name}: {warning}"),
        )
        self._follower = Follower(source, options, settings.max_label_sets)
        self._server = self._listen(settings)
        pushes = sends and otlp.wants_otlp(
            "metrics", only_if_named=True, push=settings.push_metrics
        )
        self._pusher = MetricPusher(self._read, identity) if pushes else None

    def _listen(self, settings: Settings) -> MetricsServer:
        registry = CollectorRegistry()
        registry.register(CatalogueCollector(self._read))
        address = settings.host, port_of(settings)
        try:
            return MetricsServer(address, registry, self._profile, budget=0)
        except OSError as error:
            raise ValueError(f"cannot serve on {address[0]} port {address[1]}: {error}") from None

    def _profile(self) -> Aggregates:
        profile, lost = self._follower.profile(), self._sender.lost if self._sender else 0
        rejected = self._sender.rejected if self._sender else 0
        counts = {"export_failed": lost - rejected, "rejected": rejected}
        drops = tuple(
            DropRow(what="span", reason=why, count=n) for why, n in counts.items() if n > 0
        )
        return Aggregates.merge([profile, Aggregates(dropped=drops)])

    def _read(self) -> Reading:
        profile, uptime_ns = self._profile(), time.monotonic_ns() - self._started_ns
        active = self._follower.requests_active()
        gauges = Gauges({}, active, {}, profile.peaks, uptime_ns, recorder="python")
        return Reading(profile, gauges, self._sender.writer.exemplars if self._sender else {})

    def follow(self, is_stopped: Callable[[], bool]) -> None:
        follower = self._follower
        self._server.start()
        if self._pusher:
            self._pusher.start()
        tell(f"Following {self._name}; serving {self._server.url}/metrics")
        try:
            while not (follower.ended or is_stopped()):
                self._advance()
            # What was written before the signal still counts.
            deadline = time.monotonic() + _EXIT_SECONDS
            while not follower.ended and time.monotonic() < deadline:
                self._advance()
                if follower.is_idle:
                    break
            if not (follower.is_idle or follower.ended):
                tell(f"{self._name}: Stopped before its end")
            follower.finish()
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None

    def _advance(self) -> None:
        self._follower.advance()
        # Sent outside the follower's lock, so that a slow receiver cannot hold up a scrape.
        for step in self._steps:
            if self._sender:
                self._sender.send(step)
        self._steps.clear()

    def close(self) -> int:
        sender, sent, pushed = self._sender, True, True
        if sender:
            sender.close(None if self._follower.ended else _EXIT_SECONDS)
            sent = tell_delivery(sender)
        if self._pusher:
            pushed = self._pusher.flush().wait(time.monotonic() + _EXIT_SECONDS)
            self._pusher.stop(time.monotonic())
        self._server.stop(time.monotonic())
        return 0 if sent and pushed else 1


def run(chosen: argparse.Namespace) -> int:
    with _until_signalled() as is_stopped:
        session = _Session(chosen.source, given_settings(chosen), sends=not chosen.prometheus)
        session.follow(is_stopped)
        return session.close()


@contextlib.contextmanager
def _until_signalled() -> Iterator[Callable[[], bool]]:
    """Gives a test for whether SIGINT or SIGTERM has come. A second signal acts as usual."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        received.append(number)
        restore()

    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in usual:
        signal.signal(number, note)
    try:
        yield lambda: bool(received)
    finally:
        restore()
