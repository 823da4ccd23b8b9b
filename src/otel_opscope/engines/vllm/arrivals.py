"""Carries what only the front end knows of a request to the engine, among its trace headers.

vLLM's Rust front end loads no plugins, so there each sample of a prompt counts as a request.
"""

import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import trace

from otel_opscope.engines.scheduler import parent_headers, span_in

_PREFIX = "opscope-"
_SAMPLES, _ID = "samples", "id"
# The completions endpoint numbers the prompts of one response.
_NUMBERED = re.compile(r"(cmpl-.+)-\d+")


class Received(NamedTuple):
    """What the front end was given with the request that it is adding."""

    headers: Mapping[str, str] | None = None
    """vLLM drops them on the way to the engine, unless its own tracing is on."""
    engines: int = 1


class Arrival(NamedTuple):
    parent: trace.SpanContext
    samples: int | None
    """Set for one of several samples of a prompt: how many are sure to come to this engine."""
    response_id: str | None


received: ContextVar[Received | None] = ContextVar("opscope_received", default=None)


def label(request: Any, samples: int) -> None:
    headers, engines = received.get() or Received(request.trace_headers)
    ours = parent_headers(headers or {})
    if samples > 1:
        ours[_SAMPLES] = str(samples if engines == 1 else 1)
    if id := getattr(request, "external_req_id", None):
        ours[_ID] = numbered[1] if (numbered := _NUMBERED.fullmatch(id)) else id
    if ours:
        prefixed = {_PREFIX + name: value for name, value in ours.items()}
        request.trace_headers = {**(request.trace_headers or {}), **prefixed}


def take_label(request: Any) -> Arrival:
    """Reads and removes our label, since vLLM sends the headers back with every token."""
    headers = request.trace_headers or {}
    theirs = {name: value for name, value in headers.items() if not name.startswith(_PREFIX)}
    ours = {name[len(_PREFIX) :]: value for name, value in headers.items() if name not in theirs}
    if ours:
        request.trace_headers = theirs or None
    samples = int(ours[_SAMPLES]) if _SAMPLES in ours else None
    return Arrival(span_in(ours or theirs), samples, ours.get(_ID))
