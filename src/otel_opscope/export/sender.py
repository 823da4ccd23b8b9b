"""Sends through a stock exporter, and hears what the receiver says that it did not keep.

The stock OTLP exporters throw that answer away, so we listen on their connection.
"""

import contextlib
import importlib
import logging
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import context

from otel_opscope.export import otlp
from otel_opscope.export.otlp import Signal

_STOCK_EXPORTERS = "opentelemetry.exporter.otlp."
_NAMES = {"traces": ("trace", "Span"), "metrics": ("metric", "Metric")}
_ANSWERS = {
    "traces": ("trace.v1.trace_service_pb2", "ExportTraceServiceResponse", "rejected_spans"),
    "metrics": (
        "metrics.v1.metrics_service_pb2",
        "ExportMetricsServiceResponse",
        "rejected_data_points",
    ),
}
_OURS = context.create_key("opscope_export")
_log = logging.getLogger("otel_opscope")


class _RetryDelays:
    """Stands in for `random` in the stock exporters, which draw on it at every export.

    From a background thread that would change a seeded host's numbers. What the host exports on
    its own threads draws on `random` as it always did.
    """

    def __getattr__(self, name: str) -> Any:
        is_the_hosts = not (
            context.get_value(_OURS)
            or threading.current_thread().name.startswith(("opscope", "OtelBatch"))
        )
        return getattr(random if is_the_hosts else random.SystemRandom(), name)


def spare_hosts_random() -> None:
    """Keeps the stock exporters from drawing on the host's `random`: see `_RetryDelays`."""
    # Only `copy` is atomic: a collection during `list(...items())` lets another thread import.
    for name, module in sys.modules.copy().items():
        if name.startswith(_STOCK_EXPORTERS) and getattr(module, "random", None) is random:
            vars(module)["random"] = _RetryDelays()


class Sender:
    """Sends one signal through the `otlp` or `console` exporter. It is for one thread's use."""

    def __init__(self, signal: Signal, name: str = "otlp", timeout: float | None = None) -> None:
        self._signal, self._has_warned = signal, False
        self._answer: Any = None
        self._is_grpc = name == "otlp" and otlp.protocol(signal) == "grpc"
        module, kind = _NAMES[signal]
        if name == "console":
            sdk = f"opentelemetry.sdk.{'trace' if signal == 'traces' else signal}.export"
            self._exporter = _load(sdk, f"Console{kind}Exporter")(out=sys.stdout)
            return
        package = f"{_STOCK_EXPORTERS}proto.{'grpc' if self._is_grpc else 'http'}"
        timeout = timeout or otlp.export_seconds(signal)
        with _quiet_grpc() if self._is_grpc else contextlib.nullcontext():
            make = _load(f"{package}.{module}_exporter", f"OTLP{kind}Exporter")
            self._exporter = (self._over_grpc if self._is_grpc else self._over_http)(make, timeout)
        spare_hosts_random()

    def send(
        self, data: Any, count: int, waiting: Callable[[Callable[[], bool]], bool] | None = None
    ) -> int | None:
        """Sends `count` items. Returns how many the receiver rejected, or None if none arrived.

        If given, `waiting` runs a gRPC export, since that waits in C.
        """

        def export() -> bool:
            # This keeps the host's HTTP and gRPC instrumentation from making spans of it.
            untraced = context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True)
            token = context.attach(context.set_value(_OURS, self, untraced))
            try:
                return bool(self._exporter.export(data).name == "SUCCESS")
            finally:
                context.detach(token)

        self._answer = None
        if not (waiting(export) if waiting and self._is_grpc else export()):
            return None
        if 300 <= getattr(self._answer, "status_code", 0) < 400:  # which passes for a success
            self._warn("The OTLP endpoint answered %s with a redirect, which is not followed")
            return None
        rejected, reason = self._partial_success()
        rejected = max(0, min(rejected, count))
        if rejected or reason:
            self._warn("The receiver of %s rejected %d of %d: %.300r", rejected, count, reason)
        return rejected

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _warn(self, message: str, *arguments: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(message, self._signal, *arguments)

    def _hear(self, answer: Any, **_: object) -> None:
        if context.get_value(_OURS) is self:  # a credential provider's session may be shared
            self._answer = answer

    def _partial_success(self) -> tuple[int, str]:
        module, message, field = _ANSWERS[self._signal]
        answer = self._answer
        if not self._is_grpc:
            if not (body := getattr(answer, "content", b"")):
                return 0, ""
            answer = _load(f"opentelemetry.proto.collector.{module}", message)()
            with contextlib.suppress(Exception):  # a proxy's own "OK", say
                if body.startswith(b"{"):
                    parse = _load("google.protobuf.json_format", "Parse")
                    parse(body, answer, ignore_unknown_fields=True)
                else:
                    answer.ParseFromString(body)
        part = getattr(answer, "partial_success", None)
        return (0, "") if part is None else (getattr(part, field), part.error_message)

    def _over_http(self, make: Any, timeout: float) -> Any:
        # Given a session, the exporter no longer looks for the one with the operator's credentials.
        prefix = "OTEL_PYTHON_EXPORTER_OTLP_HTTP"
        names = (f"{prefix}{part}_CREDENTIAL_PROVIDER" for part in ("", f"_{self._signal.upper()}"))
        if name := next(filter(None, map(os.environ.get, names)), None):
            found = entry_points(group="opentelemetry_otlp_credential_provider", name=name)
            if not found:
                raise ValueError(f"the credential provider {name!r} is not installed")
            session = found[name].load()()
        else:
            session = _load("requests", "Session")()
        session.hooks["response"].append(self._hear)
        url = otlp.endpoint(self._signal)  # older exporters misread an empty variable
        if not otlp.has_own_endpoint(self._signal):
            url = f"{url.removesuffix('/')}/v1/{self._signal}"
        zips = otlp.variable(self._signal, "COMPRESSION")
        plain = _load(f"{_STOCK_EXPORTERS}proto.http", "Compression").NoCompression
        return make(url, timeout=timeout, session=session, compression=None if zips else plain)

    def _over_grpc(self, make: Any, timeout: float) -> Any:
        # Left to itself, it raises on the compression `none`, and misreads empty variables.
        endpoint = otlp.endpoint(self._signal)
        zips = otlp.variable(self._signal, "COMPRESSION").lower() == "gzip"
        stated = otlp.variable(self._signal, "INSECURE").lower()
        exporter = make(
            endpoint=endpoint,
            insecure=stated == "true" if stated else endpoint.startswith("http://"),
            timeout=timeout,
            compression=_load("grpc", "Compression")["Gzip" if zips else "NoCompression"],
        )
        stub = exporter._stub

        def listening(channel: Any) -> Any:
            client = stub(channel)
            export = client.Export
            client.Export = lambda *args, **kwargs: self._hear(export(*args, **kwargs))
            return client

        # It makes a new client each time that it reconnects.
        exporter._stub, exporter._client = listening, listening(exporter._channel)
        return exporter


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@contextlib.contextmanager
def _quiet_grpc() -> Iterator[None]:
    """gRPC would print a line on the host's stderr at each fork that meets one of our exports."""
    is_ours = "grpc" not in sys.modules and "GRPC_VERBOSITY" not in os.environ
    if is_ours:
        os.environ["GRPC_VERBOSITY"] = "ERROR"
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop("GRPC_VERBOSITY", None)
