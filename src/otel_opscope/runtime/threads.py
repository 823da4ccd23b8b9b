"""Our background threads, which are greenlets in a host that gevent has patched.

They stay greenlets there, because they call the host's own exporters, whose sockets belong to its
event loop. gevent may patch after we are imported, so nothing here is looked up ahead of its use.
"""

import _thread
import importlib.util
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import BuiltinImporter
from types import BuiltinFunctionType
from typing import Any, TypeVar

from otel_opscope.core.ledger import ledger

Result = TypeVar("Result")
_POLL_SECONDS = 0.002
_greenlets: set[Any] = set()


def are_green() -> bool:
    """Whether gevent has patched threads into greenlets."""
    return not isinstance(_thread.start_new_thread, BuiltinFunctionType)


def start_real_thread(work: Callable[..., object], *arguments: object) -> None:
    """Starts a true thread even under gevent, for work that blocks in C. `threading` omits it."""
    module: Any = _thread
    if are_green():  # a second copy is not patched
        spec: Any = BuiltinImporter.find_spec("_thread")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.start_new_thread(work, arguments)


def _greenlet() -> Any:
    """The greenlet that is running, or None if threads are not greenlets."""
    return sys.modules["greenlet"].getcurrent() if are_green() else None


def _gevent() -> Any:
    return sys.modules.get("gevent") if are_green() else None


def prepare_gevent() -> None:
    """Imports what gevent's hub needs. Call it before waking a thread that predates the patches.

    Two real threads that import that at once, as each first waits, deadlock.
    """
    if gevent := _gevent():
        gevent.config.loop, gevent.config.format_context  # noqa: B018 (reading them imports them)


def wait_until(is_done: Callable[[], bool], deadline: float) -> None:
    """Polls `is_done` until that `time.monotonic()`, with no lock, as a signal handler must."""
    while not is_done() and (left := deadline - time.monotonic()) > 0:
        gevent, own = _gevent(), _greenlet()
        if gevent and isinstance(own, gevent.hub.Hub):
            # An idle host runs its handlers in gevent's loop, where nothing may sleep.
            own.loop.run(nowait=True)
            gevent.monkey.get_original("time", "sleep")(min(left, _POLL_SECONDS))
        else:
            time.sleep(min(left, _POLL_SECONDS))


class _Forked(BaseException):
    """Unwinds a greenlet of the parent's."""


def background(work: Callable[[], object], name: str) -> threading.Thread:
    """A daemon thread, not yet started, that does not go on in a forked child."""

    def run() -> None:
        if (own := _greenlet()) is None:
            ident = threading.get_ident()
            work()
            if are_green():  # gevent has patched since, and `threading` will look for a new id
                active = threading._active  # type: ignore[attr-defined]
                active[threading.get_ident()] = active.pop(ident, None)
            return
        _greenlets.add(own)
        try:
            work()
        except _Forked:
            own.parent.switch()  # for good: `threading` has forgotten it, and would complain
        except (SystemExit, KeyboardInterrupt) as error:  # from a signal handler of the host's
            _gevent().get_hub().handle_system_error(type(error), error)
        finally:
            _greenlets.discard(own)

    return threading.Thread(target=run, name=name, daemon=True)


def is_in_our_greenlet() -> bool:
    """Whether a greenlet of ours is running. A signal handler there must not await its work."""
    return _greenlet() in _greenlets


def _end_parents_greenlets() -> None:
    """Ends our greenlets in a forked child, or they would send the parent's spans a second time."""
    if gevent := _gevent():
        for each in _greenlets:
            if not hasattr(each, "is_parents"):
                each.is_parents = True
                gevent.get_hub().loop.run_callback(each.throw, _Forked)


ledger.after_fork.append(_end_parents_greenlets)


def off_loop(call: Callable[[], Result]) -> Result:
    """Runs a call that waits in C, as gRPC's do, where it cannot hold up gevent's greenlets."""
    if not (gevent := _gevent()):
        return call()

    def timed() -> tuple[Result | Exception, int]:
        start_ns = time.thread_time_ns()
        try:
            return call(), time.thread_time_ns() - start_ns
        except Exception as error:  # the pool would print it
            return error, time.thread_time_ns() - start_ns

    answer: tuple[Result | Exception, int] = gevent.get_hub().threadpool.apply(timed)
    outcome, spent_ns = answer
    if (own := _greenlet()) in _others_ns:
        _others_ns[own] -= spent_ns
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


_others_ns: dict[Any, int] = {}
"""For each greenlet in `own_cpu_clock`, the part of its thread's time that went to others."""


def cpu_ns() -> int:
    """This thread's processor time. Within `own_cpu_clock`, no other greenlet's is in it."""
    return time.thread_time_ns() - (_others_ns.get(_greenlet(), 0) if _others_ns else 0)


class _SwitchTracer:
    """Notes each switch of greenlets, to keep the others' time out of `cpu_ns`."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, event: str, greenlets: tuple[Any, Any]) -> None:
        left, entered = greenlets
        if left in _others_ns:
            _others_ns[left] -= time.thread_time_ns()
        if entered in _others_ns:
            _others_ns[entered] += time.thread_time_ns()
        if self.earlier:
            self.earlier(event, greenlets)


@contextmanager
def own_cpu_clock() -> Iterator[None]:
    """Makes `cpu_ns` count this greenlet alone, by tracing switches meanwhile. Do not nest it."""
    if (own := _greenlet()) is None:
        yield
        return
    greenlet = sys.modules["greenlet"]
    if not _others_ns:
        greenlet.settrace(_SwitchTracer(greenlet.gettrace()))
    _others_ns[own] = 0
    try:
        yield
    finally:
        del _others_ns[own]
        if not _others_ns and isinstance(tracer := greenlet.gettrace(), _SwitchTracer):
            greenlet.settrace(tracer.earlier)
