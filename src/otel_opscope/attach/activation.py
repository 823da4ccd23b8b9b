"""Turns automatic instrumentation on in this process, library by library as each is imported."""

import importlib
import os
import sys
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from otel_opscope.attach.bootstrap.opscope_import_hooks import ImportHooks
from otel_opscope.instrumentation.guard import guarded
from otel_opscope.runtime.process import process
from otel_opscope.runtime.settings import _flag as is_on

VARIABLE = "OPSCOPE_ATTACH"


class Adapter(NamedTuple):
    after: str
    """The module whose import calls for it."""
    module: str
    """Ours. Its `adapt(undo)` changes the library, and notes how to change it back."""


_DISCOVERY = "otel_opscope.instrumentation.discovery"
ADAPTERS = (
    Adapter("torch", _DISCOVERY),
    Adapter("transformers.generation.utils", "otel_opscope.attach.transformers_generate"),
    Adapter("transformers.cli.serving.model_manager", "otel_opscope.attach.transformers_serve"),
    Adapter("sentence_transformers", "otel_opscope.attach.sentence_transformers"),
)

_hooks = ImportHooks()
_active: list[ExitStack] = []  # at most one; closing it undoes the adapters
_servers: set[str] = set()


def is_requested() -> bool:
    """Whether `opscope run`, `opentelemetry-instrument` or the operator has asked for us."""
    return is_on(os.environ.get(VARIABLE, ""))


def activate() -> None:
    """Idempotent, and never raises."""
    with guarded:
        if _active or not process.settings.enabled:
            return
        _active.append(ExitStack())
        process.attach()
        if not _servers:
            for adapter in ADAPTERS:
                _hooks.after(adapter.after, partial(_adapt, adapter))


def deactivate() -> None:
    """Finds no more models, and lets go of those that it found."""
    _stop_finding()
    _active.clear()
    if discovery := sys.modules.get(_DISCOVERY):
        discovery.forget_found()


def leave_models_to(server: str) -> None:
    """A server's adapter instruments this process's models, so we must not find them ourselves."""
    _servers.add(server)
    with guarded:
        _stop_finding()


def _stop_finding() -> None:
    _hooks.clear()
    for undo in _active:
        undo.close()


def _adapt(adapter: Adapter) -> None:
    with guarded:
        importlib.import_module(adapter.module).adapt(_active[0])
