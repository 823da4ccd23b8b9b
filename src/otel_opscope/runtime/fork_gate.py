"""Keeps a fork from landing while one of our threads holds what the child would hang on.

That is the ledger's lock, a module that is half imported, or a gRPC message that is not yet on the
wire, which the child would send too. A fork never waits for a Collector's answer. Our threads and
forks each announce themselves before they look for the other, so they need no lock of their own.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack

from otel_opscope.core.ledger import ledger

PATIENCE_SECONDS = 1.0
_SENDING_SECONDS, _STILL_SECONDS = 0.01, 0.002


class ForkGate:
    def __init__(self) -> None:
        self._inside: set[int] = set()
        self._forking: dict[int, bool] = {}  # thread -> whether it took the ledger's lock

    @contextmanager
    def exporting(self) -> Iterator[None]:
        """Marks this thread as sending. A fork waits only until the thread stands still."""
        self._inside.add(thread := threading.get_ident())
        while self._forking:
            self._inside.discard(thread)
            time.sleep(_STILL_SECONDS)
            self._inside.add(thread)
        try:
            yield
        finally:
            self._inside.discard(thread)

    def before_fork(self) -> None:
        own, start = threading.get_ident(), time.monotonic()
        self._forking[own] = False
        for thread in self._inside - {own}:
            self._await(thread, start)
        self._forking[own] = ledger.lock.acquire(timeout=PATIENCE_SECONDS)

    def after_fork_in_parent(self) -> None:
        if self._forking.pop(threading.get_ident(), False):
            ledger.lock.release()

    def after_fork_in_child(self) -> None:
        """Forgets the parent's threads. The ledger makes itself a new lock."""
        self._inside.clear()
        self._forking.clear()

    def _await(self, thread: int, start: float) -> None:
        earlier = None
        # A greenlet has no frame here, and stands still while we run.
        while thread in self._inside and (frame := sys._current_frames().get(thread)):
            place, waited = (frame.f_code, frame.f_lasti), time.monotonic() - start
            files = (each.f_code.co_filename for each, _ in walk_stack(frame))
            if "<frozen importlib._bootstrap>" in files:
                if waited > PATIENCE_SECONDS:
                    return
            elif place == earlier or waited > _SENDING_SECONDS:
                return
            earlier = place
            time.sleep(_STILL_SECONDS)


fork_gate = ForkGate()
