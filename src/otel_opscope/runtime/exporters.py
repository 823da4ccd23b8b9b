"""The exporters of one process, from `start()` to `shutdown()`.

Spans go through a `SpanPump`. Metrics are in a Prometheus registry, and may be served on a port and
pushed over OTLP. In a tree of processes, only the hub exports metrics.
"""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import TracerProvider

from otel_opscope.core.governor import Governor, Urgency
from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger, new_run_id
from otel_opscope.core.native import recorder
from otel_opscope.core.reading import read_gauges, read_profile
from otel_opscope.core.requests import Request
from otel_opscope.core.step_records import span_count, step_record, unix_offset_ns
from otel_opscope.core.steps import Step
from otel_opscope.export import otlp, spans
from otel_opscope.export.catalogue import Exemplars, Reading
from otel_opscope.export.following import Follower
from otel_opscope.export.resource import Identity, application_attributes
from otel_opscope.runtime.lifetime import Lifetime
from otel_opscope.runtime.settings import Settings
from otel_opscope.runtime.span_pump import SpanPump
from otel_opscope.runtime.tree.address import HubAddress
from otel_opscope.runtime.tree.span_relay import relay

# A member must not load prometheus_client, which reads variables that the host may yet set.
if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from otel_opscope.export.otlp_metrics import Deltas
    from otel_opscope.runtime.metric_pusher import MetricPusher
    from otel_opscope.runtime.registration import Registration
    from otel_opscope.runtime.server import MetricsServer
    from otel_opscope.runtime.tree.hub import Hub

_STOP_SECONDS = 0.1
# Spans are flushed first, so that the metrics carry their exemplars and losses. A silent Collector
# must not use up the metrics' time too.
_SPANS_SHARE = 2 / 3
_log = logging.getLogger("otel_opscope")
Part = TypeVar("Part", SpanPump, "MetricPusher", "MetricsServer")


@dataclass(frozen=True)
class Destinations:
    """Where exports go. None means the application's global one."""

    tracer_provider: TracerProvider | None = None
    registry: "CollectorRegistry | None" = None
    pushes_metrics: bool = True
    hub: "Hub | None" = None
    """Has the numbers of the processes below this one, which are exported with ours."""
    member_of: HubAddress | None = None
    """The hub that exports this process's metrics, so that we must not."""

    def __post_init__(self) -> None:
        for name, method in (("tracer_provider", "get_tracer"), ("registry", "register")):
            given = getattr(self, name)
            if given is not None and not hasattr(given, method):
                raise TypeError(f"{name} cannot be a {type(given).__name__}: it has no {method}()")


@dataclass
class _Totals:
    """What the exporters add up. Where deltas are pushed, it must outlast `shutdown()`."""

    endpoint: str
    scopes: object
    """The ledger's table at `shutdown()`. A fork or a reset since then has replaced it."""
    lifetime: Lifetime = field(default_factory=Lifetime)
    deltas: dict[str, "Deltas"] = field(default_factory=dict)
    follower: Follower = field(default_factory=Follower)


_earlier_totals: list[_Totals] = []


def _totals() -> _Totals:
    """Gives the totals to export. Deltas go on from the last `start()`, or all would be resent."""
    totals = _Totals(otlp.variable("metrics", "ENDPOINT"), ledger.scopes)
    if not otlp.wants_deltas():
        return totals
    for earlier in _earlier_totals:
        if earlier.scopes is totals.scopes and earlier.endpoint == totals.endpoint:
            return earlier
    _earlier_totals[:] = [totals]
    return totals


class Exporters:
    def __init__(
        self, to: Destinations, settings: Settings, governor: Governor, parent: "Exporters | None"
    ) -> None:
        """Starts them. `parent` is what ran in the process that this one was forked from."""
        self.destinations = to
        self._settings, self._governor = settings, governor
        self._started_ns, self._tree_run_id = recorder.now(), new_run_id()
        self._totals = totals = _totals()
        self.lifetime = totals.lifetime
        self._seen_provider: object = None
        self.on_new_provider: Callable[[], None] | None = None
        self._pump: SpanPump | None = None
        self._server: MetricsServer | None = None
        # A member inherits the hub's port, and serves only another that its code names.
        is_hubs = to.member_of and str(settings.port) == os.environ.get("OPSCOPE_PORT", "").strip()
        port = None if parent or is_hubs else settings.port
        self._registration: Registration | None = None
        if to.registry or port is not None or not to.member_of:
            self._registration = self._register()
        is_served, push = settings.port is not None, settings.push_metrics
        pushes = to.pushes_metrics and not to.member_of
        names = otlp.exporter_names("metrics", only_if_named=is_served, push=push) if pushes else []
        tree = to.member_of or (to.hub and to.hub.address)
        self._identity: Identity = Identity(
            parent._identity if parent else None,
            tree.instance if tree else "",
            pushes="otlp" in names,
        )
        self._pump = _started(
            "Spans are not exported",
            SpanPump,
            *(to.tracer_provider, self._resource, self._settle, to.member_of),
        )
        ledger.follow_traces(spans.context_variable())
        self._pusher = self._start_pusher(names) if names else None
        if self._registration:
            self._registration.may_double = bool(self._pusher) and "otlp" in names and push is None
        if pushes and not parent:  # the rest have the same variables, and would only repeat it
            has_provider = bool(self._pump and self._pump.applications_provider())
            for complaint in otlp.complaints(has_provider=has_provider):
                _log.warning("%s", complaint)
            if otlp.holds_back_metrics(is_served=is_served, push=push):
                _log.warning(otlp.NOT_PUSHED)
        self._server = None if port is None else self._start_server(port)
        if to.hub and to.hub.address.span_route:
            to.hub.take_spans(relay())

    @property
    def url(self) -> str | None:
        return self._server.url if self._server else None

    @property
    def exemplars(self) -> Exemplars:
        return self._pump.writer.exemplars if self._pump else {}

    def read(self, *, close_up: bool = False, counts_late: bool = True) -> Reading:
        """Reads the totals of the whole tree, with what resets took out of them."""
        if hub := self.destinations.hub:
            hub.ask(close_up=close_up, counts_late=counts_late)
        profile = self.lifetime.read(close_up=close_up)
        own = Reading(profile, read_gauges(self._started_ns), self.exemplars)
        whole = hub.added_to(own) if hub else own
        if hub:  # its sums go on through any process's reset
            whole = replace(whole, profile=replace(whole.profile, run_id=self._tree_run_id))
        return replace(whole, application=self.application() or whole.application)

    def read_metrics(self) -> Reading:
        """As `read`, with sampled bricks that follow the steps."""
        reading = self.read()
        if self._server:
            self._server.history.offer(reading)
        return self._totals.follower.follow(reading)

    def application(self) -> dict[str, Any]:
        """The attributes of the application's own resource, if it has one by now."""
        return application_attributes(self._pump and self._pump.applications_provider())

    def trace_step(self, step: Step, urgency: Urgency) -> bool:
        """Has a step's spans made, if the budget allows. False if there is nowhere to send them."""
        if (pump := self._tracing_pump()) is None:
            return False
        if not self._governor.affords(urgency) or spans.has_unsampled_parent(
            step.context, [each.record for each in step.requests]
        ):
            return True
        for request in step.requests:
            request.has_traced_step = True
        kernels = self._settings.split_kernels
        planned = span_count(step, with_kernel_spans=kernels)
        with ledger.lock:
            self._governor.charge_trace(planned)
        if step.omitted:
            ledger.drop("span", "step_full", step.omitted)
        record = partial(step_record, step, unix_offset_ns(step), with_kernel_spans=kernels)
        held = len(step.contents.calls) + len(step.kernels) + len(step.phases) + len(step.requests)
        pump.submit_step(record, planned, held)
        return True

    def trace_request(self, request: Request) -> None:
        if (pump := self._tracing_pump()) is None:
            return
        is_optional = request.is_automatic and not (request.error or request.has_traced_step)
        if is_optional and not (request.may_have_parent and spans.is_span(request.record.context)):
            with ledger.lock:
                if not self._governor.affords_request(request.end_ns, 1 + len(request.phases)):
                    ledger.drop("request_span", "sampled")
                    return
        pump.submit_request(request.finished_record())

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        spans_done = self._pump.flush() if self._pump else None
        if spans_done:
            spans_done.wait(deadline - timeout * (1 - _SPANS_SHARE))
        pushed = self._pusher.flush().wait(deadline) if self._pusher else True
        return (spans_done.wait(deadline) if spans_done else True) and pushed

    def flush_for_exit(self, timeout: float) -> None:
        """Flushes at exit. `timeout` bounds the wait for a Collector, not the making of spans."""
        flushes = []
        if self._pump:
            flushes.append(self._pump.flush())
            timeout -= self._pump.catch_up(flushes[0], timeout * _SPANS_SHARE)
        if self._pusher:
            flushes.append(self._pusher.flush())
        deadline = time.monotonic() + timeout
        for flush in flushes:
            flush.wait(deadline)

    def stop(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        for part in (self._pump, self._pusher, self._server):
            if part:
                with guarded:
                    part.stop(deadline)
        self._totals.scopes = ledger.scopes
        self._unregister()

    def abandon(self) -> None:
        """Lets go in a forked child, whose threads are gone and whose sockets are shared."""
        if self._server:
            self._server.release_port()
        if self._registration:
            self._registration.forked()
        self._unregister()

    def _register(self) -> "Registration":
        from prometheus_client import CollectorRegistry

        from otel_opscope.runtime.registration import Registration

        to = self.destinations
        return Registration(
            self.read_metrics, to.registry or (to.member_of and CollectorRegistry())
        )

    def _start_pusher(self, names: list[str]) -> "MetricPusher | None":
        from otel_opscope.export.otlp_metrics import Deltas
        from otel_opscope.runtime.metric_pusher import MetricPusher

        self._resource()  # claims a stated instance id now, and not only at the first push
        routes = {name: self._totals.deltas.setdefault(name, Deltas()) for name in names}
        return _started(
            "Metrics are not pushed", MetricPusher, self.read_metrics, self._identity, routes
        )

    def _start_server(self, port: int) -> "MetricsServer | None":
        from otel_opscope.runtime.server import MetricsServer

        return _started(
            f"Metrics are not served on {self._settings.host} port {port}",
            partial(MetricsServer, read=partial(self.read, counts_late=False)),
            (self._settings.host, port),
            self._registration and self._registration.registry,
            (lambda: self.read(close_up=True).profile) if self.destinations.hub else read_profile,
            self._settings.budget,
            self.destinations.hub,
        )

    def _resource(self) -> Resource:
        return self._identity.resource(self.application())

    def _unregister(self) -> None:
        self._identity.release()
        ledger.follow_traces(None)
        if self._registration:
            self._registration.end()

    def _tracing_pump(self) -> SpanPump | None:
        provider = self._pump.provider() if self._pump else None
        if provider is not self._seen_provider:
            self._seen_provider = provider
            if self.on_new_provider:
                self.on_new_provider()
        return None if provider is None else self._pump

    def _settle(self, planned: int, made: int, spent_ns: float) -> None:
        with ledger.lock:
            self._governor.settle_trace(planned, made, spent_ns)


def _started(otherwise: str, make: Callable[..., Part], *arguments: object) -> Part | None:
    """Starts one exporter. A taken port or a bad `OTEL_*` variable stops only that one."""
    try:
        part = make(*arguments)
        part.start()
    except Exception as error:
        _log.warning("%s: %s", otherwise, error)
        return None
    return part
