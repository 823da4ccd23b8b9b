"""Keeps a generation in its trace when it is handed to another thread.

The host's own context is left alone: only our requests and steps see what is carried across.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from otel_opscope.engines.interface import (
    Host,
    Model,
    Request,
    current_request,
    current_span,
    fault,
    open_request,
)

# A thread that begins its first request later than this is a worker, and serves others.
_HANDOVER_SECONDS = 10.0


class Origin(NamedTuple):
    """Where work came from: the span and the request that were open when it was handed over."""

    context: object
    request: Request | None = None
    operation: str | None = None


handed_origin: ContextVar[Origin | None] = ContextVar("opscope_origin", default=None)
_started_by: WeakKeyDictionary[threading.Thread, tuple[Origin, float]] = WeakKeyDictionary()


def install(host: Host) -> None:
    host.wrap(threading.Thread, "start", _start)
    host.wrap(ThreadPoolExecutor, "submit", _submit)


@contextmanager
def coming_from(origin: Origin | None) -> Iterator[None]:
    """Makes requests that begin in this block belong to `origin`."""
    token = handed_origin.set(origin)
    try:
        yield
    finally:
        handed_origin.reset(token)


def start_request(
    model: Model, origin: Origin | None, operation: str = "text_completion", waiting: bool = False
) -> Request:
    if origin is None:
        return model.request(operation, waiting=waiting)
    return model.request(origin.operation or operation, parent=origin.context, waiting=waiting)


class Serving:
    """Makes a request the open one for a block, and ends it afterwards."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __enter__(self) -> None:
        self._token = current_request.set(self._request)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            current_request.reset(self._token)
            self._request.end(error)
        except Exception as failure:
            fault(failure)


def find_request(model: Model, operation: str) -> tuple[Request, bool]:
    """Returns the request that a call serves, and whether it was opened just now.

    That is the one that is open here, or on the thread that handed us the work, or else a new one.
    """
    if (request := current_request.get()) is not None and not request.ended:
        return request, False
    origin = handed_origin.get() or (_take_starter() if _started_by else None)
    if origin is None:
        return model.request(operation), True
    if origin.request and not origin.request.ended:
        return origin.request, False
    return start_request(model, origin, operation), True


def _take_starter() -> Origin | None:
    """Gives, once, the origin of whoever started this thread, if that was only moments ago."""
    origin, since = _started_by.pop(threading.current_thread(), (None, 0.0))
    return origin if time.monotonic() - since < _HANDOVER_SECONDS else None


def _origin() -> Origin | None:
    context, request = current_span(), open_request()
    request = request if request and request.is_shared else None
    return Origin(context, request) if request or context else None


def _start(original: Any, self: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
    # A pool's thread starts with its first job, but serves many.
    if not _is_pooled(self) and (origin := _origin()):
        _started_by[self] = origin, time.monotonic()
    return original(self, *args, **kwargs)


def _is_pooled(thread: threading.Thread) -> bool:
    owner = getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")
    return str(owner).startswith(("concurrent.futures", "anyio", "multiprocessing.pool"))


def _submit(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A subclass may send the job elsewhere, or look into it.
    if args and type(self) is ThreadPoolExecutor and (origin := _origin()):
        args = (partial(_run, origin, args[0]), *args[1:])
    return original(self, *args, **kwargs)


def _run(origin: Origin, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    with coming_from(origin):
        return job(*args, **kwargs)
