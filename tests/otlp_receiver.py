"""A real OTLP server on the loopback interface, which keeps what it is sent."""

import contextlib
import gzip
import itertools
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

PROTOCOLS = ("grpc", "http/protobuf")
_SERVICES = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}


_ports = itertools.cycle(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def free_port():
    """One below the kernel's own range, from which it could go to others while a server loads."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def attributes(message):
    """The attributes of a span, link, data point or resource, as a dict."""
    return {pair.key: _plain(pair.value) for pair in message.attributes}


def _plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_plain(each) for each in value.array_value.values]
    return None if kind is None else getattr(value, kind)


def wait_until(condition, seconds=30):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


class Receiver:
    """`spans`, `metrics`, `resources` and `sizes` (bytes a message) grow in order of arrival.

    Each push repeats its metrics, so the last of a name is the newest. Set `answer` to an HTTP
    status, "garbage" (HTTP only) or "silence" to refuse messages, and to None to recover. Set
    `rejects` to a count to answer with a partial success. `pushes` has each resource's metrics.
    """

    def __init__(self, protocol="http/protobuf", answer=None):
        assert protocol in PROTOCOLS
        self.protocol, self.answer = protocol, answer
        self.spans, self.metrics, self.resources, self.sizes = [], [], [], []
        self.refused, self.rejects, self.pushes = 0, None, []
        self._closing = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self):
        port = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        self.endpoint = f"http://127.0.0.1:{port}"
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
        }
        return self

    def __exit__(self, *exception):
        self._closing.set()
        self._stop()

    def _receive(self, signal, body):
        """Returns the refusal to send, if any."""
        if answer := self.answer:
            with self._lock:
                self.refused += 1
            if answer == "silence":
                self._closing.wait()
                return 503
            return answer
        with self._lock:
            self.sizes.append(len(body))
            if signal == "traces":
                for part in ExportTraceServiceRequest.FromString(body).resource_spans:
                    self.resources.append(part.resource)
                    self.spans += [span for scope in part.scope_spans for span in scope.spans]
            else:
                for part in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                    self.resources.append(part.resource)
                    metrics = [each for scope in part.scope_metrics for each in scope.metrics]
                    self.metrics += metrics
                    self.pushes.append((attributes(part.resource), metrics))
        return None

    def _acknowledgement(self, signal):
        if self.rejects is None:
            return b""
        kind, field = {
            "traces": (ExportTraceServiceResponse, "rejected_spans"),
            "metrics": (ExportMetricsServiceResponse, "rejected_data_points"),
        }[signal]
        told = {field: self.rejects, "error_message": "too old"}
        return kind(partial_success=told).SerializeToString()

    def _serve_grpc(self):
        import grpc

        codes = {429: grpc.StatusCode.RESOURCE_EXHAUSTED, 503: grpc.StatusCode.UNAVAILABLE}

        def service(signal):
            def export(body, context):
                if refusal := self._receive(signal, body):
                    context.abort(codes.get(refusal, grpc.StatusCode.INTERNAL), "refused")
                return self._acknowledgement(signal)

            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            return grpc.method_handlers_generic_handler(_SERVICES[signal], methods)

        pool = ThreadPoolExecutor(8)
        server = grpc.server(pool, [service(signal) for signal in _SERVICES])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: (server.stop(0).wait(), pool.shutdown())
        return port

    def _serve_http(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers.get("Content-Encoding") == "gzip":
                    body = gzip.decompress(body)
                signal = self.path.removeprefix("/v1/")
                refusal = receiver._receive(signal, body) if signal in _SERVICES else 404
                if refusal == "garbage":
                    self.wfile.write(b"\x00\xffthis is not HTTP\r\n\r\n")
                    return
                self.send_response(refusal or 200)
                reply = b"" if refusal else receiver._acknowledgement(signal)
                self.send_header("Content-Type", "application/x-protobuf")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def handle(self):
                with contextlib.suppress(ConnectionError):  # the sender gave up waiting
                    super().handle()

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port
