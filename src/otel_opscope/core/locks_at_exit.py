"""Keeps the interpreter's last moments from waiting for a lock that nobody will release.

At exit Python freezes daemon threads where they stand, and then closes unfinished generators, whose
timers need our locks. No hook runs between the two, but a garbage collection does.
"""

import atexit
import gc
import sys
import threading
from collections.abc import Callable
from functools import cache


@cache
def guard_exit(renew_locks: Callable[[], None]) -> None:
    """Has `renew_locks` called at exit, once other threads are frozen. Idempotent."""
    is_renewed = False

    def on_collection(*_: object) -> None:
        nonlocal is_renewed
        # Only in the first: by later ones, the globals of every module may have been cleared.
        if not is_renewed and sys.is_finalizing():
            is_renewed = True
            renew_locks()

    def await_last_collection() -> None:
        if threading.active_count() > 1:
            gc.callbacks.append(on_collection)
            gc.enable()

    atexit.register(await_last_collection)
