"""Keeps the interpreter's last moments from waiting for a lock that nobody will release.

At exit Python freezes daemon threads where they stand, and then closes unfinished generators, whose
timers need our locks. No hook runs between the two, but a garbage collection does.
"""

import atexit
import gc
import sys
import threading
from functools import cache

from otel_opscope.timers.backend import recorder
from otel_opscope.timers.ledger import ledger


@cache
def guard_exit() -> None:
    atexit.register(_await_last_collection)


def _await_last_collection() -> None:
    if threading.active_count() > 1:
        gc.callbacks.append(_renew_locks)
        gc.enable()


def _renew_locks(*_: object) -> None:
    if sys.is_finalizing():
        ledger.lock = threading.RLock()
        if recorder.NAME == "python":
            recorder._state.renew_lock()
