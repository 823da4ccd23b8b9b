"""How other threads ask an export thread for work, and hear the answer.

A finalizer or signal handler may end a step wherever a thread happens to be, and so take the
ledger's lock under any other. A second lock here could then be taken in both orders, so there is
none: no `Condition`, and no `Event`.
"""

import contextlib
import queue
import threading
import time

from otel_opscope.core.ledger import ledger
from otel_opscope.runtime.threads import prepare_gevent


class Flush:
    """A request that an export thread deliver what it has."""

    def __init__(self) -> None:
        self.answered = self._delivered = False
        self._unanswered = threading.Lock()
        self._unanswered.acquire()

    def answer(self, delivered: bool) -> None:
        self._delivered, self.answered = delivered, True
        self._unanswered.release()

    def wait(self, deadline: float) -> bool:
        """Waits until that `time.monotonic()` at most, and returns whether all was delivered."""
        if self._unanswered.acquire(timeout=max(0.0, deadline - time.monotonic())):
            self._unanswered.release()
        return self._delivered


class Inbox:
    """Wakes one export thread, and holds the flush that it is to serve next."""

    def __init__(self) -> None:
        self.closed = False
        self.next_flush: Flush | None = None  # shared by its callers, so that none pile up
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # as gevent may have patched it

    def ring(self) -> None:
        if self._bell.empty():
            prepare_gevent()
            self._bell.put(None)

    def ask_for_flush(self) -> Flush:
        prepare_gevent()  # the thread may be awake, and take the flush before it is rung
        flush = Flush()
        with ledger.lock:
            if self.closed:
                flush.answer(False)
            else:
                flush = self.next_flush = self.next_flush or flush
        self.ring()
        return flush

    def wait(self, seconds: float | None) -> Flush | None:
        """Sleeps until it is rung, or for so long. The caller must answer what it is given."""
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=None if seconds is None else max(0.0, seconds))
        return self._take()

    def close(self) -> None:
        self.closed = True
        if flush := self._take():
            flush.answer(False)
        self.ring()

    def _take(self) -> Flush | None:
        with ledger.lock:
            flush, self.next_flush = self.next_flush, None
        return flush
