"""Measures what the machine did to our steps, such as waits for a core, for `opscope why`.

It is gathered when the sums are read. The kernel keeps each thread's times, and forgets them when
the thread ends. So the recorder tells us of a thread before its first step, and the thread reads
its own times as it ends. A plain step does nothing else for this.
"""

import gc
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.data.host import HostTimes
from otel_opscope.ops import scheduling
from otel_opscope.ops.allowance import core_count, op_threads, thread_ids

# A thread that has run for less than this is counted from its birth, which spares reading a file.
_YOUNG_NS = 2_000_000
# A native thread's file is read, and new threads are looked for, only after this much CPU time.
_NATIVE_NS, _UNCLAIMED_NS = 1_000_000, 100_000_000


class _Thread:
    """One thread's times as the kernel last gave them, and how much of them has been counted."""

    def __init__(self, id: int, prefix: str = "") -> None:
        self.id, self._prefix = id, prefix
        self.times: dict[str, int] = {}
        """Named as the fields of `HostTimes`."""
        self.counted: dict[str, int] = {}
        self.has_worked = False
        """Since the first step."""

    def refresh(self, least_ns: int = 1) -> bool:
        """Reads its times again, if it has run for `least_ns` more. False once it has ended."""
        if (running_ns := scheduling.running_ns(self.id)) is None:
            return False
        name = f"{self._prefix}running_ns"
        if running_ns >= self.times.get(name, 0) + least_ns:
            self.times = {**self.times, name: running_ns}
            if (waiting_ns := scheduling.waiting_ns(self.id)) is not None:
                self.times = {**self.times, f"{self._prefix}waiting_ns": waiting_ns}
        return True

    def skip_past(self) -> None:
        self.refresh()
        self.counted = {**self.times}


class _Farewell:
    """Reads a thread's times as it ends. It takes no lock, as the thread is half gone by then."""

    def __init__(self, thread: _Thread, ended: deque[_Thread]) -> None:
        self._thread, self._ended = thread, ended
        self._own_id, self._is_finalizing = threading.get_native_id, sys.is_finalizing

    def __del__(self) -> None:
        # A fork, and the interpreter's end, drop these for threads other than the running one.
        if not self._is_finalizing() and self._own_id() == self._thread.id:
            since_ns = recorder.host_now()
            self._thread.refresh()
            self._ended.append(self._thread)
            recorder.add_upkeep(since_ns)


class HostMeter:
    """Adds up `HostTimes`, from sources that are each a total that only grows.

    The ledger's lock guards what has been counted of each.
    """

    def __init__(self) -> None:
        self._has_clocks = self._has_waits = False
        self.read_elsewhere: Callable[[], HostTimes] | None = None
        """Set where the steps are another process's, so that our own threads tell nothing."""
        self.forget()

    def forget(self) -> None:
        self._sums: Counter[str] = Counter()
        self._stepping: dict[int, _Thread] = {}
        self._native: dict[int, _Thread] = {}
        self._python_ids: set[int | None] = set()
        self._ended: deque[_Thread] = deque()
        self._latest: dict[str, int] = {}
        self._counts: dict[str, int] = {}
        """The threads and cores as we last saw them. Empty before the first step."""
        self._running_ns = self._claimed_ns = self._listed_at_ns = 0
        """The CPU time of the stepping threads; of those and the native ones; and of all others
        when we last listed the threads."""

    def meet_thread(self) -> _Farewell:
        """Runs before a thread's first step. The recorder keeps the result for its lifetime."""
        thread = _Thread(threading.get_native_id())
        if time.thread_time_ns() > _YOUNG_NS:
            thread.skip_past()
        with ledger.lock:
            self._count_ended()
            self._native.pop(thread.id, None)
            return _Farewell(self._stepping.setdefault(thread.id, thread), self._ended)

    def note_step(self) -> None:
        """Starts measuring at the first step, and follows how many threads torch gives an op."""
        if not self._counts:
            self._counts = {"watched_ns": 1}
            self._start()
        if "torch" in sys.modules and (count := op_threads()) != self._counts.get("op_thread_ns"):
            with ledger.lock:
                self._add_counts()
                self._counts["op_thread_ns"] = count

    def read(self, clear: bool) -> HostTimes:
        """Gives the times since the first step or the last clearing; none under a fake clock."""
        if self.read_elsewhere:
            return self.read_elsewhere()
        if self._counts:
            with guarded:
                self._gather()
        with ledger.lock:
            sums = self._sums
            if clear:
                self._sums = Counter()
            return HostTimes(**sums) if recorder.has_real_clock() else HostTimes()

    def _start(self) -> None:
        """Takes the first readings, so that what came before, such as loading, is left out."""
        since_ns = recorder.host_now()
        if recorder.on_collection and recorder.on_collection not in gc.callbacks:
            gc.callbacks.append(recorder.on_collection)
        own = threading.get_native_id()
        self._has_clocks = scheduling.running_ns(own) is not None
        self._has_waits = scheduling.waiting_ns(own) is not None
        if not self._stepping:  # the thread that forked has been met in the parent only
            self._stepping[own] = _Thread(own)
        self._gather()
        spent_ns = recorder.host_now() - since_ns
        recorder.spare_upkeep(spent_ns)
        with ledger.lock:
            self._sums = Counter()
            ledger.overhead_ns += spent_ns

    def _gather(self) -> None:
        process_ns = time.process_time_ns()  # first, so that what is left over errs low
        self._count_threads(self._stepping, 1)
        self._count_threads(self._native, _NATIVE_NS)
        if not self._latest or process_ns - self._claimed_ns > self._listed_at_ns + _UNCLAIMED_NS:
            self._find_native_threads()
            self._listed_at_ns = process_ns - self._claimed_ns
        throttled, ticks = scheduling.throttled_ns(), scheduling.stolen_and_busy_ticks()
        # A host that pins itself after its imports leaves idle threads, and ours, on every core.
        helpers = [each.id for each in list(self._native.values()) if each.has_worked]
        cores = core_count([*self._stepping, *helpers])
        with ledger.lock:
            sums, ran_ns = self._sums, self._growth("running", self._running_ns)
            if cores:
                self._counts["core_ns"] = cores
            self._add_counts()
            if self._has_clocks:
                sums["python_running_ns"] += self._growth("python", process_ns - self._claimed_ns)
                sums.update(running_ns=0, native_running_ns=0)
            if self._has_waits:
                sums.update(waiting_ns=0, native_waiting_ns=0)
            if recorder.on_collection:
                sums["gc_ns"] += self._growth("gc", recorder.collected_ns())
            for file, ns in throttled.items():
                sums["throttled_ns"] += self._growth(file, ns)
            if ticks:
                stolen, busy = map(self._growth, ("stolen", "busy"), ticks)
                sums["stolen_ns"] += ran_ns * stolen // max(1, busy)

    def _add_counts(self) -> None:
        passed_ns = self._growth("clock", time.monotonic_ns())
        self._sums.update({name: count * passed_ns for name, count in self._counts.items()})

    def _growth(self, source: str, total: int) -> int:
        """What a source has gained: 0 the first time, or if a later reading has overtaken this."""
        earlier = self._latest.get(source, total)
        self._latest[source] = max(earlier, total)
        return max(0, total - earlier)

    def _find_native_threads(self) -> None:
        listed = thread_ids()
        python = {thread.native_id for thread in threading.enumerate()}
        with ledger.lock:
            # A thread that was just joined is in the kernel's list alone, as a native one is.
            native = listed - python - self._python_ids - self._stepping.keys()
            self._native = {id: self._native.get(id) or _Thread(id, "native_") for id in native}
            self._python_ids = python | (self._python_ids & listed)
        self._count_threads(self._native, _NATIVE_NS)

    def _count_threads(self, threads: dict[int, _Thread], least_ns: int) -> None:
        for thread in list(threads.values()):
            is_alive = thread.refresh(least_ns)
            with ledger.lock:
                self._count(thread)
                if not is_alive:
                    threads.pop(thread.id, None)
        with ledger.lock:
            self._count_ended()

    def _count_ended(self) -> None:
        while self._ended:
            self._count(thread := self._ended.popleft())
            self._stepping.pop(thread.id, None)

    def _count(self, thread: _Thread) -> None:
        for name, total_ns in thread.times.items():
            added_ns = max(0, total_ns - thread.counted.get(name, 0))
            thread.counted[name] = thread.counted.get(name, 0) + added_ns
            self._sums[name] += added_ns
            thread.has_worked |= bool(added_ns and self._latest)
            self._claimed_ns += added_ns * name.endswith("running_ns")
            self._running_ns += added_ns * (name == "running_ns")


host_meter = HostMeter()
recorder.watch_threads(host_meter.meet_thread)
ledger.after_fork.append(host_meter.forget)
