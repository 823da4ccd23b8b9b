"""Turns automatic instrumentation on in this process, library by library as each is imported."""

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.engines.interface import Engine, Host
from otel_opscope.runtime.attach.bootstrap.opscope_engines import ENGINES
from otel_opscope.runtime.attach.bootstrap.opscope_import_hooks import ImportHooks
from otel_opscope.runtime.process import process
from otel_opscope.runtime.settings import ATTACH_VARIABLE, is_set

_hooks = ImportHooks()
_active: list[None] = []
_installed: dict[str, Host] = {}  # by trigger
_servers: dict[str, Host] = {}
_plugged_in: set[str] = set()


def is_requested() -> bool:
    """Whether `opscope run`, `opentelemetry-instrument` or the operator has asked for us."""
    return is_set(ATTACH_VARIABLE)


def plug_in(server: str, killer: str, watch_shutdown: Callable[[Host, str], None]) -> None:
    """Attaches to a server that has called our plugin, as it may do again, and unasked.

    `watch_shutdown` is called once the module `killer`, which ends its processes, is imported.
    """
    with guarded:
        if server in _plugged_in or not (is_requested() and ledger.enabled):
            return
        _plugged_in.add(server)
        hooks = importlib.import_module(f"otel_opscope.engines.{server}.hooks")
        if hooks.fits(sys.modules.get(server)):
            installers = dict.fromkeys(hooks.TRIGGERS, hooks.install)
            _leave_models_to(server, {**installers, killer: watch_shutdown})
        activate()


def before_killing(pids: list[int]) -> None:
    """Gets the last numbers of these processes and their children, before a server kills them."""
    import psutil  # both servers need it

    with guarded, suppress(psutil.Error):
        children = (child.pid for pid in pids for child in psutil.Process(pid).children(True))
        process.place.call_in([*pids, *children])


def activate() -> None:
    """Attaches to this process, and awaits each engine's library. Idempotent, and never raises."""
    with guarded:
        if _active or not process.settings.enabled:
            return
        _active.append(None)
        process.attach()
        if not _servers:
            for library in ENGINES:
                _hooks.after(library, partial(adapt_to, library))


def adapt_to(library: str) -> None:
    """Installs the engine for a library that has been imported. Idempotent, and never raises."""
    with guarded:
        if _active and not _servers and library in ENGINES.keys() - _installed.keys():
            host = _installed[library] = Host(library.partition(".")[0])
            engine: Engine = importlib.import_module(ENGINES[library])
            engine.install(host)


def deactivate() -> None:
    """Finds no more models, and lets go of those that it found."""
    _stop_finding()
    _active.clear()
    while _servers:
        _servers.popitem()[1].undo()
    if discovery := sys.modules.get(ENGINES["torch"]):
        discovery.forget_found()


def _leave_models_to(server: str, installers: dict[str, Callable[[Host, str], None]]) -> None:
    """Stops finding models, since a server's own engine will instrument them.

    Each of the `installers` is called once the module that is its key has been imported.
    """
    host, hooks = _servers.setdefault(server, Host(server)), ImportHooks()
    host.on_undo(hooks.clear)
    for module, install in installers.items():
        hooks.after(module, partial(install, host, module))
    with guarded:
        _stop_finding()


def _stop_finding() -> None:
    _hooks.clear()
    while _installed:
        _installed.popitem()[1].undo()
