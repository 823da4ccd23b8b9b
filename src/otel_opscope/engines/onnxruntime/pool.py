"""Keeps ONNX Runtime's profiler from harming the host's other runs.

The first profiled run turns on a log in the session's thread pool, and nothing turns it off. A run
that is in the pool at that moment fails, or crashes the process. From then on, each thread that
runs the session adds to a list of its own, which only a profiled run on that thread empties.
"""

import _thread
import os
import random
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import ref

from otel_opscope.engines.interface import self_in
from otel_opscope.engines.onnxruntime import bridge
from otel_opscope.ops.allowance import thread_ids

# A thread's log gains about 100 kB in each second of runs.
EMPTY_LOG_EVERY_NS = 4_000_000_000
# The log is on once the first node has begun, so nobody need wait for the end of a long run.
_DRAINING_SECONDS, _LONGEST_WAIT_SECONDS = 1, 3
_random = random.Random()  # drawing from the global one would change the host's numbers


class Pool:
    """Lets the first profiled run of one session's thread pool be alone, and empties its log."""

    def __init__(self, session: Any, exists: bool, is_new: bool) -> None:
        """`is_new` says that the session has only just been made, so we will see all its runs."""
        self._owners = ref(session), ref(session._sess)
        self.is_settled = not exists
        """Whether its log is sure not to be turned on later. Until then, each run must `wait`."""
        self.may_log = self._has_drained = False
        self._sees_all_runs = is_new or not exists
        self.forget_runs()

    def forget_runs(self) -> None:
        self.async_runs: set[object] = set()
        self._gate = threading.Lock()

    def wait(self) -> None:
        """Waits, for a few seconds at most, while the first profiled run has to be alone."""
        # Another run may take the gate just as we leave it, and count on our waiting still.
        while not self.is_settled and self._gate.locked() and self._wait_at_gate():
            pass

    def _wait_at_gate(self) -> bool:
        if has_opened := self._gate.acquire(timeout=_LONGEST_WAIT_SECONDS):
            self._gate.release()
        return has_opened

    def hold(self) -> bool:
        """Tries to make the caller's run alone. If True, no other run begins before `release`."""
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
        """Reads the threads' stacks, which also show runs that began before `instrument`."""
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
        return bool(self.async_runs) or self.has_unseen_runs()

    def has_unseen_runs(self) -> bool:
        """Whether a `run_async` that began before the session was instrumented may be under way.

        Nothing in Python shows one. But until all have ended, some thread that Python did not
        start is running, or is in a callback. A thread may wake another while we look, so we look
        twice. Where there is no /proc, we see only the callbacks.
        """
        if not self._sees_all_runs:
            self._sees_all_runs = not any(_is_foreign_thread_busy() for _ in range(2))
        return not self._sees_all_runs

    def empty_log(self) -> None:
        """Empties this thread's log. It has one for all pools, so a run of our own will do."""
        if self.may_log:
            bridge.run_tiny_model(os.path.join(os.devnull, "none"))  # no such file can be made


def until_emptying_ns() -> int:
    """How long a session is to run before the thread that has just run it empties its log.

    It is random, so that threads which take turns are each picked in proportion to their time.
    """
    return _random.randint(0, 2 * EMPTY_LOG_EVERY_NS)


def _is_foreign_thread_busy() -> bool:
    started = (x for x in threading.enumerate() if not isinstance(x, threading._DummyThread))
    pythons = {threading.get_native_id(), *(each.native_id for each in started)}
    for thread in thread_ids() - pythons:
        with suppress(OSError):  # it has ended
            state = Path(f"/proc/self/task/{thread}/stat").read_bytes().rpartition(b") ")[2][:1]
            if state in (b"R", b"D"):  # running, or waiting for a page
                return True
    return len(sys._current_frames()) > 1 + _thread._count()
