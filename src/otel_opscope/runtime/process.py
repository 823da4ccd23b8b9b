"""The one object that holds this process's state, and its start, fork and exit.

It has the one fork hook; whatever else has state registers in `ledger.after_fork`. A forked child
starts from zero, exports once it times something, and serves no port.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from otel_opscope.core import device_poller
from otel_opscope.core.governor import Governor
from otel_opscope.core.guard import guarded
from otel_opscope.core.host import host_meter
from otel_opscope.core.ledger import ledger
from otel_opscope.core.locks_at_exit import guard_exit
from otel_opscope.core.native import recorder, warn_if_unbuilt
from otel_opscope.core.reading import read_profile
from otel_opscope.core.requests import Request
from otel_opscope.core.step_records import thunk_totals
from otel_opscope.core.steps import Step
from otel_opscope.runtime import threads
from otel_opscope.runtime.descriptors import has_spare_descriptors
from otel_opscope.runtime.exit_hooks import ExitHooks
from otel_opscope.runtime.fork_gate import fork_gate
from otel_opscope.runtime.settings import Settings, read_settings
from otel_opscope.runtime.stderr import guard_warnings
from otel_opscope.runtime.tree.address import listen
from otel_opscope.runtime.tree.place import Place

if TYPE_CHECKING:
    from otel_opscope.runtime.exporters import Destinations, Exporters

EXIT_SECONDS = 1.5
_DEVICE_SECONDS = 0.2


def prepare_to_serve() -> None:
    """Warns of a missing C recorder, and guards the exit. Merely importing us must do neither."""
    warn_if_unbuilt()
    guard_exit(ledger.renew_locks)


def _load_ahead() -> None:
    """Imports all that a member needs, so that no request waits for it. It loads no `ssl`."""
    import otel_opscope.runtime.exporters
    import otel_opscope.runtime.tree.member  # noqa: F401
    from otel_opscope.export.resource import standard_attributes

    standard_attributes()


def _call_each(callbacks: list[Callable[[], None]]) -> None:
    for callback in list(callbacks):
        with guarded:
            callback()


class Process:
    """Starts and stops the exporters, and is the ledger's `Observer` of finished work."""

    def __init__(self) -> None:
        self.exporters: Exporters | None = None
        self.started: Destinations | None = None  # set even if disabled, when nothing exports
        self._inherited: list[Exporters] = []  # kept: closing them would disturb the parent's
        self.place = Place(self._end)
        self.exit_hooks = ExitHooks(self._end)
        self._start_again: Callable[[], None] | None = None
        self.is_attached = False
        """Whether we were put into a program that may know nothing of us."""
        self._started_unasked = False
        self._lifecycle = threading.RLock()
        guard_warnings()
        ledger.configure(read_settings({}, lenient=True))
        ledger.observer = self
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=fork_gate.before_fork,
                after_in_parent=fork_gate.after_fork_in_parent,
                after_in_child=self._forked,
            )

    @property
    def settings(self) -> Settings:
        return ledger.settings

    @property
    def governor(self) -> Governor:
        return ledger.governor

    def start(self, to: "Destinations", settings: Settings) -> None:
        with self._lifecycle:
            if self._started_unasked:  # the program's own choices come before ours
                self.shutdown()
            if self.started is None:
                ledger.on_next_label_set = self._start_again = None
                ledger.configure(settings)
                if settings.enabled:
                    self._start_exporters(to, None)
                self.started = to
                _call_each(ledger.on_start)

    def attach(self) -> None:
        """Joins a program that knows nothing of us. Exports begin with the first thing timed."""
        with self._lifecycle:
            if self.is_attached or not self.settings.enabled:
                return
            self.is_attached = True
            is_hub = not self.place.find_hub() and self.settings.port is not None
            if self.started:
                if self.exporters and self.place.above:
                    self.exporters.stop()
                    self._start_exporters(self.started, None)
                return
            self.exit_hooks.arm()
            with guarded:
                _load_ahead()
            if is_hub:
                # Spans would have us import their exporter beside the host's own imports.
                self.place.become_hub(*listen(takes_spans=False))
                self._publish(self._make_exporters(None, None))
                self._started_unasked = True
            elif ledger.scopes or ledger.regions:
                self._start_unasked()
            else:
                ledger.on_next_label_set = self._start_unasked

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        answered = device_poller.collect(timeout / 2)
        exporters = self._running_exporters()
        left = max(0.0, deadline - time.monotonic())
        return (exporters.flush(left) if exporters else not self._start_again) and answered

    def shutdown(self) -> None:
        # A signal handler may get here holding the ledger's lock, which the other caller needs.
        if not self._lifecycle.acquire(timeout=2 * EXIT_SECONDS):
            return
        try:
            ledger.on_next_label_set = None
            device_poller.collect(_DEVICE_SECONDS)
            device_poller.dismiss()
            if exporters := self._running_exporters():
                exporters.flush_for_exit(EXIT_SECONDS)
        finally:
            try:
                self._stop()
            finally:
                self._lifecycle.release()

    def reset(self) -> None:
        device_poller.collect()
        with ledger.lock:
            profile = read_profile(clear=True)
            self.place.retire(profile)
            if self.exporters:
                self.exporters.lifetime.retire(profile)
            elif not self._start_again:
                ledger.free_label_sets()

    def span_context(self, trace: Any) -> object:
        tracing = sys.modules["opentelemetry.trace"] if self.exporters else None
        return tracing and tracing.get_current_span(trace).get_span_context()

    def step_ended(self, step: Step) -> None:
        """Shows the governor a step that was not plain, and has it traced if it deserves that."""
        try:
            ledger.note_threads()
            host_meter.note_step()
            with ledger.lock:
                ledger.take_recorders_overhead()
                governor, upkeep_ns, ledger.upkeep_ns = ledger.governor, ledger.upkeep_ns, 0
                urgency = governor.observe(
                    step.scope,
                    end_ns=step.start_ns + step.wall_ns,
                    wall_ns=step.wall_ns + step.detail_ns,  # it takes all of the overhead off this
                    weight=step.weight,
                    overhead_ns=step.overhead_ns + step.detail_ns,
                    failed=bool(step.error),
                    upkeep_ns=upkeep_ns,
                )
                if urgency != "never":
                    ledger.close_ups.keep(step)
            tracer = self._running_exporters()
            can_trace = (
                urgency != "never" and tracer is not None and tracer.trace_step(step, urgency)
            )
            if recording := governor.recording:
                recording.keep(step)
            with ledger.lock:
                governor.count_down(step.scope, urgency, can_trace)
            if warm_up := self.place.warm_up:
                warm_up.step_ended(step, governor)
            if ledger.settings.encode_profile:
                from otel_opscope.report.steps import encode_table

                step.scope.countdown = 1
                table = encode_table(thunk_totals(step), step.wall_ns, step.known_gpu_ns())
                print(table, end="", file=sys.stderr)
        except Exception as error:
            ledger.fault(error)

    def request_ended(self, request: Request) -> None:
        try:
            if tracer := self._running_exporters():
                tracer.trace_request(request)
        except Exception as error:
            ledger.fault(error)

    def _make_exporters(self, to: "Destinations | None", parent: "Exporters | None") -> "Exporters":
        from otel_opscope.runtime.exporters import Destinations, Exporters

        to = replace(to or Destinations(), hub=self.place.hub, member_of=self.place.above)
        prepare_to_serve()
        return Exporters(to, self.settings, self.governor, parent)

    def _publish(self, exporters: "Exporters") -> None:
        exporters.on_new_provider = self._exit_first
        self.exporters, self.started = exporters, exporters.destinations
        self.place.exemplars, self.place.application = exporters.exemplars, exporters.application
        self._exit_first()

    def _start_exporters(self, to: "Destinations", parent: "Exporters | None") -> None:
        self.place.join()
        self._publish(self._make_exporters(to, parent))
        self.exit_hooks.arm()

    def _start_unasked(self, parent: "Exporters | None" = None) -> None:
        """Starts the exporters at the first thing timed. The host waits, so that is upkeep."""
        # The ledger's lock may be held, so never wait. Whoever has this is starting or stopping.
        if not self._lifecycle.acquire(blocking=False):
            return
        since_ns = recorder.host_now()
        try:
            with guarded:
                if self.started is None:
                    self._try_to_start(parent)
        finally:
            self._lifecycle.release()
            recorder.add_upkeep(since_ns)

    def _try_to_start(self, parent: "Exporters | None") -> None:
        self._started_unasked, self._start_again = parent is None, None
        if not (self.place.above or has_spare_descriptors()):  # a member waits for them by itself
            self._start_again = partial(self._start_unasked, parent)
            self._exit_first()
            return
        from otel_opscope.runtime.exporters import Destinations

        self._start_exporters(parent.destinations if parent else Destinations(), parent)

    def _running_exporters(self) -> "Exporters | None":
        """Gives the exporters, after retrying any start that lacked a thread or a descriptor."""
        if start_again := self._start_again:
            start_again()
        if self.exporters:
            self.place.join()
        return self.exporters

    def _stop(self) -> None:
        exporters = self.exporters
        self.exporters = self.started = self._start_again = None
        self._started_unasked = False
        if exporters:
            exporters.stop()
        if not self.place.above:  # a member has its last totals to hand over
            atexit.unregister(self.exit_hooks.at_exit)
            self.exit_hooks.disarm()
        ledger.configure(read_settings({}, lenient=True))
        _call_each(ledger.on_shutdown)

    def _end(self) -> None:
        try:
            self.shutdown()
        finally:
            self.place.leave()

    def _exit_first(self) -> None:
        """Makes our exit handler run first, so spans reach a provider before it shuts down."""
        if threads.are_green():
            # Has `weakref`'s handler run after ours. It disarms a finalizer that our last export
            # may make in urllib3, and that fails once gevent is being taken down.
            weakref.finalize(self, int)
        atexit.unregister(self.exit_hooks.at_exit)
        atexit.register(self.exit_hooks.at_exit)

    def _forked(self) -> None:
        fork_gate.after_fork_in_child()
        was_starting, self._start_again = self._start_again is not None, None
        self._lifecycle, self._started_unasked = threading.RLock(), False
        self.exit_hooks.forked()
        self.place.forked()
        ledger.forget_parent()
        if parent := self.exporters:
            self.exporters = self.started = None  # the child may start its own, on another port
            self._inherited.append(parent)
            parent.abandon()
        # Most children, such as data loaders, time nothing and should export nothing.
        if parent or was_starting or self.is_attached:
            nearest = self._inherited[-1] if self._inherited and (parent or was_starting) else None
            ledger.on_next_label_set = partial(self._start_unasked, nearest)


process = Process()
