"""All that the core knows in this process: settings, label sets, drops and overhead.

Label sets are capped by `max_label_sets`. Past it, new names fold into `_other`, so totals stay
right, and the folding is counted. Up to 12 are reserved for that, so a cap below 36 may be
exceeded.
"""

import logging
import os
import signal
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol

from otel_opscope.core.close_ups import CloseUps
from otel_opscope.core.governor import Governor
from otel_opscope.core.label_sets import Activity, RegionSums, RequestSums, Scope
from otel_opscope.core.locks_at_exit import guard_exit
from otel_opscope.core.native import recorder
from otel_opscope.core.settings import Settings
from otel_opscope.core.sites import BRICK_KINDS, HOST_BRICK, TILE, Site
from otel_opscope.data.distribution import BOUNDS_NS
from otel_opscope.data.profile import Peaks
from otel_opscope.data.rows import combine
from otel_opscope.data.vocabulary import FOLDED, NO_STEP, OTHER_CATEGORY, VOCABULARY
from otel_opscope.ops.allowance import op_threads
from otel_opscope.ops.peaks import PeakFinder

_log = logging.getLogger("otel_opscope")
_SPARE_CACHED_SITES = 4096
_MAX_LOGGED_FAULTS = 32
# The label sets that are never refused: the tile levels, and what everything else folds into.
_LAST_RESORTS = 12
# Counting a step is mostly waiting for cold memory. The host then waits as long again for what we
# pushed out of the caches, which no clock of ours sees. Longer work runs warm, and adds little.
_MOST_EVICTED_NS = 25_000


class Observer(Protocol):
    """How the runtime hears of finished work, without the timers knowing of exporters."""

    def span_context(self, trace: Any) -> object: ...
    def step_ended(self, step: Any) -> None: ...
    def request_ended(self, request: Any) -> None: ...


def _came_from_signal_handler(error: Exception) -> bool:
    """Whether a host's signal handler raised this, as a timeout may in the middle of our code."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions: Any = (getattr(each, "func", each) for each in handlers if callable(each))
    codes = [getattr(each, "__code__", getattr(each.__call__, "__code__", 0)) for each in functions]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in codes for frame in frames[1:])


def new_run_id() -> str:
    return os.urandom(8).hex()


class Ledger:
    """Holds the process's sums by their labels. There is one, `ledger`."""

    def __init__(self) -> None:
        # Re-entrant, because a finalizer or signal handler may end a timer while we hold it.
        self.lock = threading.RLock()
        self.enabled = True
        self.max_label_sets = 1000
        self.settings = Settings()
        self.governor = Governor(self.settings.budget)
        self.peak_finder = PeakFinder()
        self.step_peaks: list[Peaks] = []
        """The peaks that steps' floors are judged by."""
        self.close_ups = CloseUps()
        self.trace_variable: ContextVar[Any] | None = None
        """Where the tracing library keeps its current context, while we export."""
        self.after_fork: list[Callable[[], None]] = []
        """What to call in a forked child."""
        self.on_start: list[Callable[[], None]] = []
        self.on_shutdown: list[Callable[[], None]] = []
        """What to call at each `start()`, and at each `shutdown()`."""
        self.on_new_peaks: list[Callable[[], None]] = []
        """What to call, with the lock held, when `peak_finder` has been replaced."""
        self.observer: Observer | None = None
        self.on_next_label_set: Callable[[], None] | None = None
        self.regions: dict[tuple[int, tuple[str, ...]], RegionSums] = {}
        self.scopes: dict[tuple[str, str], Scope] = {}
        self.activities: dict[str, Activity] = {}
        self.requests: dict[tuple[str, str, str, str], RequestSums] = {}
        self.ended_requests: deque[tuple[Any, tuple[int | None, ...], bool]] = deque()
        """Those yet to count: labels, times, and whether its span was left out."""
        self.dropped: Counter[tuple[str, str]] = Counter()
        self.overhead_ns = 0
        self.user_calls = 0
        """Calls of the user's own timers that are not yet in the overhead."""
        self.upkeep_ns = 0
        """The overhead of counting every step, since the governor last took it."""
        self.since_ns, self.run_id = recorder.now(), new_run_id()
        self.no_step = Scope("", NO_STEP, Activity(""))
        self._cached_sites = 0
        self._logged: set[tuple[object, ...]] = set()

    def connect(self) -> None:
        """Gives the recorder its buckets, and the functions that it calls back."""
        scope = self.no_step
        recorder.connect(BOUNDS_NS, scope, scope.table, self.resolve, self.drop, self.fault)

    def configure(self, settings: Settings) -> None:
        with self.lock:
            self.settings, self.enabled = settings, settings.enabled
            self.max_label_sets = settings.max_label_sets
            self.governor = Governor(settings.budget, settings.trace_every)
            recorder.set_enabled(self.enabled)
            for scope in self.scopes.values():
                scope.forget_pace()
            peaks = settings.peak_flops_per_second, settings.peak_bytes_per_second
            self._use_peak_finder(PeakFinder(*peaks))

    def refresh_peaks(self) -> None:
        """Picks up a new measurement. Readers call it, so that no step waits for a file."""
        try:
            if (finder := self.peak_finder).is_outdated():
                (fresh := replace(finder)).find("cpu", "", "host")  # reads, before we lock
                with self.lock:
                    if self.peak_finder is finder:
                        self._use_peak_finder(fresh)
        except Exception as error:
            self.fault(error)

    def note_threads(self) -> None:
        """Judges the CPU by the most threads that an op has had. Call it where ops run."""
        try:
            if (threads := op_threads()) > (self.peak_finder.threads or 0):
                with self.lock:
                    self._use_peak_finder(replace(self.peak_finder, threads=threads))
        except Exception as error:
            self.fault(error)

    def _use_peak_finder(self, finder: PeakFinder) -> None:
        self.peak_finder = finder
        for sums in list(self.regions.values()):
            self._find_peaks(sums)
        for take_peaks in self.on_new_peaks:
            take_peaks()

    def follow_traces(self, variable: ContextVar[Any] | None) -> None:
        self.trace_variable = variable
        recorder.set_trace_variable(variable)

    def span_context(self, trace: Any) -> object:
        """The ids of the span in a value of `trace_variable`."""
        return self.observer.span_context(trace) if self.observer else None

    def drop(self, what: str, reason: str, count: int = 1) -> None:
        """Counts a loss in `opscope_dropped_total`."""
        with self.lock:
            self.dropped[what, reason] += count

    def spend(self, ns: int) -> None:
        """Adds our own time to the overhead."""
        with self.lock:
            self.overhead_ns += ns

    def take_recorders_overhead(self) -> None:
        """Moves the overhead that the recorder has summed into ours. The caller holds the lock."""
        calls, upkeep_ns, steps = recorder.take_overheads()
        self.user_calls += calls
        self.upkeep_ns += upkeep_ns
        self.overhead_ns += upkeep_ns + min(upkeep_ns, steps * _MOST_EVICTED_NS)

    def fault(self, error: Exception) -> None:
        """Keeps a failure of ours from the host: counts each, and logs it once."""
        if not sys.is_finalizing() and _came_from_signal_handler(error):
            raise error
        self.drop("measurement", "internal_error")
        if sys.is_finalizing():  # imports fail by then, and so would the log
            return
        lines = [line for _, line in traceback.walk_tb(error.__traceback__)]
        place = (type(error), *lines[-1:])
        if place not in self._logged and len(self._logged) < _MAX_LOGGED_FAULTS:
            self._logged.add(place)
            _log.warning("A measurement failed and was left out; the host runs on", exc_info=error)

    def activity(self, model: str) -> Activity:
        with self.lock:
            if model not in self.activities and not self._has_room():
                model = FOLDED
            return self.activities.get(model) or self.activities.setdefault(model, Activity(model))

    def scope(self, model: str, kind: str) -> Scope:
        with self.lock:
            if (scope := self.scopes.get((model, kind))) is None:
                activity = self.activity(model)
                labels = (activity.model, kind)
                if labels not in self.scopes and not self._has_room():
                    labels, activity = (FOLDED, FOLDED), self.activity(FOLDED)
                scope = self.scopes.setdefault(labels, Scope(*labels, activity))
            return scope

    def count_ended_requests(self) -> None:
        with self.lock:
            while self.ended_requests:
                labels, times, has_no_span = self.ended_requests.popleft()
                sums = self.requests.get(labels) or self._request_sums(labels)
                for series, ns in zip(vars(sums).values(), times, strict=True):
                    if ns is not None:
                        series.observe(max(0, ns))
                if has_no_span:
                    self.dropped["request_span", "sampled"] += 1

    def _request_sums(self, labels: tuple[str, str, str, str]) -> RequestSums:
        if labels not in self.requests and not self._has_room():
            labels = (FOLDED, FOLDED, FOLDED, FOLDED if labels[3] else "")
            self.drop("label_set", "cap")
        return self.requests.get(labels) or self.requests.setdefault(labels, RequestSums())

    def resolve(self, scope: Scope, site: Site) -> RegionSums:
        """The series for a site in a scope, made or folded on first sight."""
        with self.lock:
            sums = self._region_sums(scope, site)
            if not sums.folded:
                sums.stated_bottleneck = combine(sums.stated_bottleneck, site.bottleneck)
            self._cached_sites += 1
            if self._cached_sites > _SPARE_CACHED_SITES + len(self.regions):
                self._clear_tables()
            scope.table[site] = sums
            return sums

    def free_label_sets(self) -> None:
        """Forgets every label set that nothing is using. Their sums must have been read."""
        with self.lock:
            self._clear_tables()
            self.requests = {}
            self.scopes = {key: scope for key, scope in self.scopes.items() if not scope.retire()}
            # An open step holds its calls, and adds them to their series when it ends.
            self.regions = {
                key: sums
                for key, sums in self.regions.items()
                if sums.labels[:2] in self.scopes
                or (self.scopes and (sums.folded or sums.kind == TILE))
            }
            stepping = {model for model, _ in self.scopes}
            self.activities = {
                model: activity
                for model, activity in self.activities.items()
                if activity.requests or activity.open_steps or activity.engines or model in stepping
            }

    def forget_stated_bottlenecks(self) -> None:
        """Clears the bottlenecks that users gave. Each returns when its timer is next used."""
        with self.lock:
            self._clear_tables()
            for sums in list(self.regions.values()):
                sums.stated_bottleneck = None

    def _clear_tables(self) -> None:
        self._cached_sites = 0
        for scope in (self.no_step, *self.scopes.values()):
            scope.table.clear()

    def forget_parent(self) -> None:
        """Starts a forked child from zero. Its parent's other threads and open work are gone."""
        self.renew_locks()
        self._clear_tables()
        for scope in self.scopes.values():
            scope.is_live = False
        self.scopes, self.activities, self.regions, self.requests = {}, {}, {}, {}
        self.ended_requests.clear()
        self.dropped.clear()
        self.close_ups.clear()
        self.peak_finder = replace(self.peak_finder, threads=None)  # a worker may take fewer
        self.overhead_ns, self.user_calls, self.since_ns = 0, 0, recorder.now()
        self.run_id = new_run_id()
        fixed = self.governor.detail_every
        self.governor = Governor(self.settings.budget, self.settings.trace_every)
        self.governor.detail_every = fixed
        recorder.take_overheads()
        # The parent will count these, even if the child also runs to the end of their blocks.
        for inherited in (recorder.open_step(), recorder.current_request.get()):
            while inherited is not None:
                if isinstance(inherited, recorder.Step):
                    inherited.seal()  # so that the child's timers do not wait for its end
                inherited.ended, inherited = True, inherited.outer
        for forget in self.after_fork:
            forget()

    def renew_locks(self) -> None:
        self.lock = threading.RLock()
        recorder.renew_lock()

    def _has_room(self, spare: int = 0) -> bool:
        """Whether another label set fits under the cap. The first one also wakes the runtime."""
        guard_exit(self.renew_locks)  # a program may use timers and never call `start`
        if notify := self.on_next_label_set:
            self.on_next_label_set = None
            notify()
        used = len(self.regions) + len(self.scopes) + len(self.activities) + len(self.requests)
        reserved = min(_LAST_RESORTS, self.max_label_sets // 3)  # a tiny cap still admits names
        return used + spare + reserved < self.max_label_sets

    def _region_sums(self, scope: Scope, site: Site) -> RegionSums:
        labels: tuple[str, ...] = (scope.model, scope.kind, site.name)
        folded: tuple[str, ...] = (scope.model, scope.kind, FOLDED)
        last_resort: tuple[str, ...] = (FOLDED,) * 3
        if site.kind in BRICK_KINDS:
            category = site.category if site.category in VOCABULARY else FOLDED
            labels += (site.category, site.clock, site.place, site.dtype)
            folded += (category, site.clock, site.place, site.dtype)
            last_resort += (OTHER_CATEGORY, site.clock, "", "")
        if site.kind == TILE:
            labels = (site.name,)
            chosen: tuple[str, ...] = labels
        # Names stop short of the cap, to leave room for what they fold into and for new models.
        elif (site.kind, labels) in self.regions or self._has_room(1 + self.max_label_sets // 20):
            chosen = labels
        elif (site.kind, folded) in self.regions or self._has_room():
            chosen = folded
        else:
            chosen = last_resort
        sums = self.regions.get((site.kind, chosen))
        if sums is None:
            if site.kind == HOST_BRICK:
                self.note_threads()
            sums = RegionSums(site.kind, chosen, folded=chosen != labels)
            self.regions[site.kind, chosen] = sums
            self._find_peaks(sums)
        return sums

    def _find_peaks(self, sums: RegionSums) -> None:
        if sums.kind in BRICK_KINDS:
            clock, device, dtype = sums.labels[4:]
            try:
                sums.use_peaks(self.peak_finder.find(device, dtype, clock))
            except Exception as error:
                self.fault(error)


ledger = Ledger()
ledger.connect()
