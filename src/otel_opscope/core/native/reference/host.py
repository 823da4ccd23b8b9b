"""What only the recorder can tell of the host: the threads that step, and gc's pauses."""

import threading
import time
from collections.abc import Callable

from otel_opscope.core.native.reference.state import shared

on_collection: Callable[[str, object], None] | None = None
"""Times the collector's pauses from `gc.callbacks`, so that automatic bricks can leave them out.

Only C has it, since a Ctrl-C that Python code met there would be swallowed.
"""
_hooks: list[Callable[[], object]] = []
_own = threading.local()


def collected_ns() -> int:
    """All the time that `on_collection` has seen collections take."""
    return 0


def has_real_clock() -> bool:
    return shared.clock is time.perf_counter_ns


def watch_threads(hook: Callable[[], object]) -> None:
    """Has `hook` called before each thread's first step. The thread keeps its result."""
    _hooks[:] = [hook]


def meet_thread() -> None:
    if _hooks and not hasattr(_own, "kept"):
        _own.kept = _hooks[0]()
