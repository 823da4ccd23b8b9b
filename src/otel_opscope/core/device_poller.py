"""Polls for results that a device has yet to give, on our own thread, so the host never waits."""

import atexit
import queue
import threading
import time
from collections import deque
from functools import cache
from typing import Protocol

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger

MAX_AWAITED = 8192
PATIENCE_SECONDS = 0.5
"""How long to wait for an answer that may never come. A request's span waits twice this."""
_GIVE_UP_SECONDS = 120.0
_POLL_SECONDS = 0.02
_HURRIED_POLL_SECONDS = 0.001


class PendingResult(Protocol):
    """Something that can be counted only once a device has done its work."""

    def settle(self, patient: bool) -> bool:
        """Counts the answer if it has come, and returns whether the wait is over.

        Unless `patient`, it goes on waiting only for a device that is still running.
        """

    def abandon(self, reason: str) -> None: ...


class _Poller:
    """The results that are awaited, and the state of the thread that asks for them."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.waiting: deque[tuple[PendingResult, float]] = deque()
        self.asking = threading.Lock()
        self.doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()  # a finalizer may ring it
        self.has_thread = self.is_dismissed = self.exiting = False


_poller = _Poller()
ledger.after_fork.append(_poller.clear)


def _stop_polling() -> None:
    """Stops the thread at exit, when it must not be inside a driver. `collect` still works."""
    _poller.exiting = True
    if _poller.asking.acquire(timeout=PATIENCE_SECONDS):
        _poller.asking.release()


@cache
def _stop_at_exit() -> None:
    atexit.register(_stop_polling)


def ask(pending: PendingResult) -> None:
    """Has `pending` polled until it settles. If too many wait already, it is abandoned."""
    with ledger.lock:
        if _poller.has_thread and not _poller.waiting:
            _poller.doorbell.put(None)
        _poller.is_dismissed = False
        if admitted := len(_poller.waiting) < MAX_AWAITED:
            _poller.waiting.append((pending, time.monotonic()))
        needs_thread, _poller.has_thread = not _poller.has_thread, True
        if needs_thread:  # made only now, since gevent may have replaced the class
            _poller.doorbell = queue.SimpleQueue()
    if not admitted:
        pending.abandon("queue_full")
    if needs_thread:
        _stop_at_exit()
        try:
            threading.Thread(target=_poll, name="opscope-device", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting, or has no threads left
            _poller.has_thread = False


def dismiss() -> None:
    """Lets the thread end once nothing is awaited. The next `ask` starts another."""
    _poller.is_dismissed = True
    if _poller.has_thread:
        _poller.doorbell.put(None)


def collect(timeout: float = 0.0) -> bool:
    """Counts what devices have answered, waiting up to `timeout`. True if nothing is left."""
    deadline = time.monotonic() + timeout
    while _poller.waiting:
        # Bounded, since a finalizer or signal handler may get here inside `_ask_all`.
        if _poller.asking.acquire(timeout=PATIENCE_SECONDS):
            try:
                _ask_all(hurried=True)
            finally:
                _poller.asking.release()
        if not _poller.waiting or time.monotonic() >= deadline:
            break
        time.sleep(_HURRIED_POLL_SECONDS)
    return not _poller.waiting


def _poll() -> None:
    doorbell = _poller.doorbell
    while doorbell is _poller.doorbell:  # a greenlet lives on in a forked child
        time.sleep(_POLL_SECONDS)
        start_ns = time.thread_time_ns()
        with _poller.asking:
            if _poller.exiting:
                return
            _ask_all(hurried=False)
        with ledger.lock:
            ledger.spend(time.thread_time_ns() - start_ns)
            while not doorbell.empty():
                doorbell.get()
            if _poller.waiting:
                continue
            if _poller.is_dismissed:
                _poller.has_thread = False
                return
        doorbell.get()


def _ask_all(hurried: bool) -> None:
    waiting = _poller.waiting
    for _ in range(len(waiting)):
        pending, since = waiting[0]  # it stays in view, so that `collect` waits for it
        age, settled = time.monotonic() - since, True
        with guarded:
            settled = pending.settle(not hurried and age < PATIENCE_SECONDS)
            if not settled and age > _GIVE_UP_SECONDS:
                settled = True
                pending.abandon("no_answer")
        if settled:
            waiting.popleft()
        else:
            waiting.rotate(-1)
