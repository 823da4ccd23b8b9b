"""Keeps ONNX Runtime's profiler from harming the host's other runs.

The first profiled run turns on a log in the session's thread pool, and nothing turns it off. A run
that is in the pool at that moment fails, or crashes the process. From then on, each thread that
runs the session adds to a list of its own, which only a profiled run on that thread empties.
"""

import os
import sys
import threading
import time
from typing import Any
from weakref import ref

from otel_opscope.engines.interface import add_upkeep, after_fork, guarded, host_now, self_in
from otel_opscope.engines.onnxruntime import bridge

# A thread's log gains about 100 kB in each second of runs.
EMPTY_LOG_EVERY_NS = 4_000_000_000
_MAX_THREADS = 4096
# The log is on once the first node has begun, so nobody need wait for the end of a long run.
_DRAINING_SECONDS, _LONGEST_WAIT_SECONDS = 1, 3
_logged_ns: dict[int, int] = {}  # by thread


class Pool:
    """The thread pool of one session."""

    def __init__(self, session: Any, exists: bool) -> None:
        self._owners = ref(session), ref(session._sess)
        self.is_settled = not exists
        """Whether its log is sure not to be turned on later. Until then, each run must `wait`."""
        self.may_log = self._has_drained = False
        self.forget_runs()

    def forget_runs(self) -> None:
        self.async_runs: set[object] = set()
        self._gate = threading.Lock()

    def wait(self) -> None:
        # Another run may take the gate just as we leave it, and count on our waiting still.
        while not self.is_settled and self._gate.locked() and self._wait_at_gate():
            pass

    def _wait_at_gate(self) -> bool:
        if has_opened := self._gate.acquire(timeout=_LONGEST_WAIT_SECONDS):
            self._gate.release()
        return has_opened

    def hold(self) -> bool:
        """For the first profiled run. If True, no other run begins before `release`."""
        if not self._gate.acquire(blocking=False):
            self.wait()
            return False
        is_alone = False
        try:
            deadline = time.monotonic() + (0 if self._has_drained else _DRAINING_SECONDS)
            while not (is_alone := not self._has_other_runs()) and time.monotonic() < deadline:
                self._has_drained = True
                time.sleep(0.001)
            self.may_log |= is_alone
            return is_alone
        finally:
            if not is_alone:
                self._gate.release()

    def release(self, has_turned_log_on: bool) -> None:
        self.is_settled |= has_turned_log_on
        if self._gate.locked():  # it is not after a fork
            self._gate.release()

    def _has_other_runs(self) -> bool:
        """The stacks also show the runs that began before the session was instrumented."""
        owners = [owner for each in self._owners if (owner := each()) is not None]
        # Threads are known by what they run: under gevent, `get_ident` is not a thread's.
        not_in_pool = Pool._has_other_runs.__code__, Pool._wait_at_gate.__code__
        frame: Any
        for frame in sys._current_frames().values():
            while frame and frame.f_code not in not_in_pool:
                if frame.f_code.co_name.startswith("run") and id(self_in(frame)) in map(id, owners):
                    return True
                frame = frame.f_back
            frame = None  # it may be this one, and a cycle would keep the host's inputs
        return bool(self.async_runs)


def note_logging(ns: int) -> None:
    """This thread has spent so long in a run whose pool may be logging."""
    thread = threading.get_ident()
    _logged_ns[thread] = total_ns = _logged_ns.get(thread, 0) + ns
    if total_ns > EMPTY_LOG_EVERY_NS or len(_logged_ns) > _MAX_THREADS:
        since_ns = host_now()
        with guarded:
            empty_log()
        add_upkeep(since_ns)


def empty_log() -> None:
    """A thread has one list for all pools, so a run of our own will do."""
    has_log = _logged_ns.pop(threading.get_ident(), None) is not None
    if len(_logged_ns) >= _MAX_THREADS:  # most of which have ended
        _logged_ns.clear()
    if has_log:
        bridge.run_tiny_model(os.path.join(os.devnull, "none"))  # no such file can be made


after_fork(_logged_ns.clear)
