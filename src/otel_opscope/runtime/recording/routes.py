"""What the port serves under `/record`, and who may start a recording.

POST /record?seconds=N   starts one and answers at once; 409 if one is running
POST /record?stop        ends it early
GET /record              its status; `seconds_left` is null once the result is there
GET /record/page, /record/profile, /record/trace   the result
"""

import ipaddress
import json
import re
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs

from otel_opscope.formats.saved.profile_json import profile_json
from otel_opscope.report.page.document import html_report
from otel_opscope.runtime.recording.window import (
    DEFAULT_SECONDS,
    KEPT_SECONDS,
    LEAST_SECONDS,
    MOST_SECONDS,
    Recordings,
)
from otel_opscope.runtime.web import HTML, JSON, TEXT, Answer, is_loopback

_HOST = re.compile(r"\[([\da-f:.]+)\](?::\d+)?|([^:]+)(?::\d+)?")
_PROXIED = ("HTTP_FORWARDED", "HTTP_X_FORWARDED_FOR")


def start_or_stop(recordings: Recordings, environ: dict[str, Any]) -> Answer:
    if refusal := _refusal(environ):
        return Answer("403 Forbidden", TEXT, f"{refusal}\n")
    query = parse_qs(environ.get("QUERY_STRING", ""), keep_blank_values=True)
    if "stop" in query:
        recordings.stop()
    elif (seconds := _seconds(query)) is None:
        return Answer(
            "400 Bad Request", TEXT, f"seconds must be from {LEAST_SECONDS} to {MOST_SECONDS}.\n"
        )
    elif not recordings.start(seconds):
        left = (recordings.status() or {}).get("seconds_left") or 0
        return Answer("409 Conflict", TEXT, f"A recording is running, for {left:.0f} s more.\n")
    return recorded(recordings, "/record")


def recorded(recordings: Recordings, path: str) -> Answer:
    """The latest recording's status, or one of its files."""
    window = recordings.window
    if path == "/record" and (status := recordings.status()):
        return Answer("200 OK", JSON, json.dumps(status))
    if window and path == "/record/trace":
        return Answer("200 OK", JSON, window.trace)
    if window and path == "/record/profile":
        return Answer("200 OK", JSON, profile_json(window.profile))
    if window and path == "/record/page":
        source = f"a recording on {socket.gethostname()}"
        return Answer("200 OK", HTML, html_report(window.profile, source))
    kept = f"Its page, profile and trace are served for {KEPT_SECONDS // 60} minutes after its end"
    return Answer("404 Not Found", TEXT, f"No recording is here. {kept}.\n")


def _seconds(query: dict[str, list[str]]) -> float | None:
    with suppress(ValueError):
        seconds = float(query["seconds"][0]) if "seconds" in query else DEFAULT_SECONDS
        if LEAST_SECONDS <= seconds <= MOST_SECONDS:
            return seconds
    return None


def _refusal(environ: dict[str, Any]) -> str | None:
    """Why this client may not start a recording, or None.

    Only a local client may, and no other site's page through it. A proxy on this machine that
    rewrites `Host` and adds no forwarding header passes for a local client.
    """
    host = environ.get("HTTP_HOST", "").lower()
    if not is_loopback(environ) or any(name in environ for name in _PROXIED):
        return "A recording can be started only from the process's own machine, or a tunnel to it."
    if not _names_loopback(host):  # another site's name may have been pointed at this machine
        return "To start a recording, address the process as localhost or 127.0.0.1."
    if environ.get("HTTP_ORIGIN", f"http://{host}").lower() != f"http://{host}":
        return "Only the process's own page may start a recording."
    return None


def _names_loopback(host: str) -> bool:
    """Whether a `Host` header names this machine. 0.0.0.0 does: our own address may say that."""
    name = (found[1] or found[2]) if (found := _HOST.fullmatch(host)) else ""
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified
    return name == "localhost"
