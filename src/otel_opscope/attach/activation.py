"""Turns automatic instrumentation on in this process."""

import os

from otel_opscope import api
from otel_opscope.instrumentation.guard import guarded

VARIABLE = "OPSCOPE_ATTACH"


def is_requested() -> bool:
    """Whether `opscope run`, `opentelemetry-instrument` or the operator has asked for us."""
    return os.environ.get(VARIABLE, "").strip().lower() not in ("", "0", "false", "off", "no")


def activate() -> None:
    """Idempotent, and never raises."""
    with guarded:
        api.start()


def leave_models_to(server: str) -> None:
    """A server's adapter instruments this process's models, so we must not find them ourselves."""
