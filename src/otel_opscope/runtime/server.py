"""The HTTP server behind the `port` setting. Only `POST /record` changes anything.

`/metrics` is for Prometheus, and `/healthz` for probes. `/` is the live page, which polls `/view`.
`/report` is the text report, `/profile` a saved profile, and `/why` the cause of a slowdown.
`recording/routes.py` has `/record`. There is no authentication.
"""

import contextlib
import io
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from socketserver import TCPServer, ThreadingMixIn
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.data.close_up import CloseUp
from otel_opscope.data.profile import Aggregates
from otel_opscope.export.catalogue import Reading
from otel_opscope.export.exposition import metrics_app
from otel_opscope.formats.saved.profile_json import profile_json
from otel_opscope.report.diff.as_json import diff_json
from otel_opscope.report.diff.as_text import diff_text
from otel_opscope.report.page.document import content_policy, page
from otel_opscope.report.text import text_report
from otel_opscope.runtime.history import DEFAULT_LAST_SECONDS, KEPT_SECONDS, History
from otel_opscope.runtime.live_view import LiveView
from otel_opscope.runtime.overhead import counted_as_overhead
from otel_opscope.runtime.recording import routes
from otel_opscope.runtime.recording.window import Recordings
from otel_opscope.runtime.threads import background, cpu_ns
from otel_opscope.runtime.web import HTML, JSON, TEXT, Answer, is_loopback

if TYPE_CHECKING:
    from otel_opscope.runtime.tree.hub import Hub

MAX_CONNECTIONS = 16
REQUEST_SECONDS = 5.0
"""How long a whole request may take to arrive. Prometheus gives a scrape twice this."""
_OPEN_PATHS = ("/metrics", "/healthz")
_WHY_FORMATS = {"text": (TEXT, diff_text), "json": (JSON, diff_json)}
# Scrapes are judged over this long, so that one look by hand warns nobody.
_WARNING_WINDOW_NS = 60 * 10**9
_log = logging.getLogger("otel_opscope")


class _RequestBytes(io.RawIOBase):
    """Reads a request by one deadline. A socket's own timeout starts afresh with each byte."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._deadline = connection, time.monotonic() + REQUEST_SECONDS

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(left)
        try:
            return self._connection.recv_into(buffer)
        finally:
            self._connection.settimeout(_Handler.timeout)


class _Handler(WSGIRequestHandler):
    timeout = 10  # for the answer to be taken

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = io.BufferedReader(_RequestBytes(self.connection))

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def get_stderr(self) -> io.StringIO:
        """Discards the traceback that wsgiref would print for each client that stops reading."""
        return io.StringIO()


class _Listener(ThreadingMixIn, WSGIServer):
    """Serves each connection on a thread of its own, and refuses more than `MAX_CONNECTIONS`."""

    timeout = 5

    def __init__(self, host: str, port: int) -> None:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self.address_family, *_, address = candidates[0]
        self._places = threading.BoundedSemaphore(MAX_CONNECTIONS)
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def server_bind(self) -> None:
        # The stock one asks DNS for its own name, which can stall the host's start.
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if self._places.acquire(blocking=False):
            return True
        ledger.drop("scrape", "too_many_connections")
        return False

    def process_request(self, request: Any, client_address: Any) -> None:
        try:
            serve = partial(self.process_request_thread, request, client_address)
            background(serve, "opscope-request").start()
        except RuntimeError:  # no thread could be started, so none will give the place back
            self._places.release()
            raise

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with counted_as_overhead():
                super().finish_request(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, Exception) and not isinstance(error, OSError):
            ledger.fault(error)


class MetricsServer:
    def __init__(
        self,
        address: tuple[str, int],
        registry: CollectorRegistry,
        read_profile: Callable[[], Aggregates],
        budget: float,
        hub: "Hub | None" = None,
        *,
        read: Callable[[], Reading] | None = None,
    ) -> None:
        """Binds the port. `read` gives the history quicker totals, which are never reset."""
        self.history = History(read or (lambda: Reading(read_profile())))
        self._metrics = metrics_app(registry)
        self._read_profile, self._budget = read_profile, budget
        self._view = LiveView(read_profile, budget, history=self.history)
        self._recordings = Recordings(read_profile, hub)
        self._window_start_ns, self._window_spent_ns = time.monotonic_ns(), 0
        self._stopped = self._warned = False
        self._listener = _Listener(*address)
        self._listener.set_app(self._answer)
        self._thread = background(self._run, "opscope-http")

    @property
    def url(self) -> str:
        host, port = self._listener.server_name, self._listener.server_port
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def start(self) -> None:
        self._thread.start()

    def stop(self, deadline: float) -> None:
        self._stopped = True
        self._recordings.forget()
        with contextlib.suppress(OSError):  # wakes the thread that waits for a connection
            self._listener.socket.shutdown(socket.SHUT_RDWR)
        # It is closed last: gevent's loop aborts the process if it is to watch a closed socket.
        try:
            self._thread.join(max(0.0, deadline - time.monotonic()))
        finally:
            self.release_port()
            self.history.stop(deadline)

    def release_port(self) -> None:
        self._listener.socket.close()

    def _run(self) -> None:
        with guarded:
            self.history.start()
        with contextlib.suppress(OSError, ValueError):  # the socket was closed under us
            while not self._stopped:
                self._listener.handle_request()

    def _answer(self, environ: dict[str, Any], respond: Callable[..., Any]) -> list[bytes]:
        started: list[Any] = []
        is_head = environ["REQUEST_METHOD"] == "HEAD"
        asked = environ | {"REQUEST_METHOD": "GET"} if is_head else environ
        try:
            body = b"".join(self._route(asked, lambda *words: started.extend(words)))
        except Exception as error:
            ledger.fault(error)
            raise  # wsgiref answers 500
        respond(started[0], [*started[1], ("Content-Length", str(len(body)))])
        return [] if is_head else [body]

    def _route(self, environ: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        start_ns, path = cpu_ns(), environ["PATH_INFO"].rstrip("/") or "/"
        headers = [("X-Content-Type-Options", "nosniff"), ("Cache-Control", "no-store")]
        method, is_recording = environ["REQUEST_METHOD"], path == "/record"
        if ledger.settings.metrics_only and not (path in _OPEN_PATHS or is_loopback(environ)):
            answer = Answer("404 Not Found", TEXT, "Only /metrics and /healthz are served.\n")
        elif method == "POST" and is_recording:
            answer = routes.start_or_stop(self._recordings, environ)
        elif method != "GET":
            allowed = "GET, HEAD, POST" if is_recording else "GET, HEAD"
            answer = Answer("405 Method Not Allowed", TEXT, f"Only {allowed} are served here.\n")
            headers.append(("Allow", allowed))
        elif path == "/metrics":
            body: Iterable[bytes] = self._metrics(environ, respond)
            self._weigh_scrape(cpu_ns() - start_ns)
            return body
        elif path == "/why":
            answer = self._why(parse_qs(environ.get("QUERY_STRING", "")))
        elif is_recording or path.startswith("/record/"):
            answer = routes.recorded(self._recordings, path)
        elif found := self._document(path, environ):
            answer = Answer("200 OK", *found)
        else:
            answer = Answer("404 Not Found", TEXT, "Try /, /report, /metrics or /profile.\n")
        if answer.kind == HTML:
            headers.append(("Content-Security-Policy", content_policy()))
        respond(answer.status, [("Content-Type", answer.kind), *headers])
        return [answer.body if isinstance(answer.body, bytes) else answer.body.encode()]

    def _document(self, path: str, environ: dict[str, Any]) -> tuple[str, str] | None:
        """The content type and text of a plain route, or None if there is no such route."""
        if path == "/healthz":
            return TEXT, "ok\n"
        query = parse_qs(environ.get("QUERY_STRING", ""), keep_blank_values=True)
        accepted = environ.get("HTTP_ACCEPT", "").lower()
        if path == "/report" or (
            path == "/" and "text/plain" in accepted and "html" not in accepted
        ):
            return TEXT, text_report(self._read_profile())
        if path == "/":
            return HTML, page(self._figures(recent=False), live=True)
        if path == "/view":
            return JSON, self._figures(recent="recent" in query)
        if path == "/profile":
            profile = self._read_profile()
            if "brief" in query:
                profile = replace(profile, close_up=CloseUp(waste=profile.close_up.waste))
            return JSON, profile_json(profile)
        return None

    def _why(self, query: dict[str, list[str]]) -> Answer:
        seconds, format = 0.0, query.get("format", ["text"])[-1]
        with contextlib.suppress(ValueError):
            seconds = float(query.get("last", [DEFAULT_LAST_SECONDS])[-1])
        if format not in _WHY_FORMATS or not 1 <= seconds <= KEPT_SECONDS:
            usage = f"`last` is from 1 to {KEPT_SECONDS} seconds, and `format` is text or json.\n"
            return Answer("400 Bad Request", TEXT, usage)
        kind, write = _WHY_FORMATS[format]
        return Answer("200 OK", kind, write(self.history.why(seconds)))

    def _figures(self, *, recent: bool) -> str:
        return self._view.json(recent=recent, recording=self._recordings.status())

    def _weigh_scrape(self, spent_ns: int) -> None:
        """Warns once if scrapes, which are never throttled, take more than the budget."""
        self._window_spent_ns += spent_ns
        now_ns = time.monotonic_ns()
        if now_ns - self._window_start_ns < _WARNING_WINDOW_NS:
            return
        share = self._window_spent_ns / (now_ns - self._window_start_ns)
        self._window_start_ns, self._window_spent_ns = now_ns, 0
        if 0 < self._budget < share and not self._warned:
            self._warned = True
            _log.warning(
                "Scrapes take %.2f%% of wall time, over the budget of %.2f%%; "
                "scrape less often or lower max_label_sets",
                100 * share,
                100 * self._budget,
            )
