"""A replacement of one name in a class or a dictionary, held by any number of users."""

import os
import threading

from otel_opscope.runtime.patches import Patch

__all__ = ["Patch", "lock"]

# Re-entrant, because a finalizer or signal handler may call a model while we hold it.
lock = threading.RLock()


def _renew_lock() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
