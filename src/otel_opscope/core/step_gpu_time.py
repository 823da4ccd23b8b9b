"""A step's GPU time: what adds up to it, and how it is counted when it comes after the step.

The host never waits for a device. A step's time and tokens count at its end. Its bricks and spans
wait for `device_poller` to find the answer, and a lost answer is a counted drop.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from otel_opscope.core import device_poller
from otel_opscope.core.device_work import DeviceCall, DeviceWork, count_calls
from otel_opscope.core.label_sets import Scope
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import THUNK, to_ns
from otel_opscope.data.rows import combine, gpu_sums
from otel_opscope.data.step import is_accounted_for

MAX_KEPT = 4096
_LIKENESS = 0.1


class Contents(NamedTuple):
    """What was timed on the host in a step that has ended."""

    calls: list[recorder.Call]
    totals: list[tuple[Any, int, int]]
    """Each series, with its calls and their time."""
    cost: tuple[int | None, ...]
    floor_ns: float | None


class StepWithGpuTime(recorder.Step):
    """The part of a `Step` that deals with phases, kernels and devices."""

    gpu_ns: int | None = None
    loose_kernel_ns: int | None = None
    device: DeviceWork | None = None
    has_untimed_gpu_work = False
    _gpu_is_counted = False
    _unknown_phases = 0

    @property
    def model(self) -> str:
        return self.counter.model if self.counter else ""

    @property
    def kind(self) -> str:
        return self.counter.kind if self.counter else ""

    @property
    def is_counted(self) -> bool:
        return self.ended and self.wall_ns is not None

    @cached_property
    def contents(self) -> Contents:
        return Contents._make(self.seal())

    @cached_property
    def phases(self) -> list[Any]:
        return []

    @cached_property
    def kernels(self) -> list[tuple[str, int]]:
        return []

    @property
    def gpu_seconds(self) -> float | None:
        """The step's whole GPU time. Unless you set it, its phases, kernels and bricks give it."""
        return None if self.gpu_ns is None else self.gpu_ns / 1e9

    @gpu_seconds.setter
    def gpu_seconds(self, seconds: float | None) -> None:
        self.gpu_ns = None if seconds is None else to_ns(seconds, "gpu_seconds")
        self.is_watched = True
        if self.is_counted:
            self.count_gpu_time()

    def known_gpu_ns(self) -> int | None:
        """Its GPU time, or None while any part is unknown.

        It is what was set or measured, or else the sum of its phases and of the kernels or bricks
        outside them.
        """
        work = self.device
        if self.gpu_ns is not None or not (self.phases or self.kernels or work):
            return self.gpu_ns
        if work and (work.awaited or work.is_partial):  # a sum of only some would show as a gap
            return None
        # Devices work side by side, so the busiest stands for the step.
        bricks_ns = max(work.bricks_ns.values(), default=None) if work else None
        if work and work.measured_ns is not None:
            return work.measured_ns + (bricks_ns or 0)
        outer = [phase for phase in self.phases if not phase.nested]
        if len(self.phases) >= MAX_KEPT or any(phase.is_unanswered for phase in outer):
            return None
        if self.has_untimed_gpu_work and not any(phase.gpu_ns for phase in outer):
            return None
        # Kernels and bricks may be two accounts of the same work.
        loose = [ns for ns in (self.loose_kernel_ns, bricks_ns) if ns is not None]
        stated = [phase.gpu_ns for phase in outer if phase.gpu_ns is not None]
        return max(loose, default=0) + sum(stated) if loose or stated else None

    def device_work(self) -> DeviceWork:
        if self.device is None:
            self.device, self.is_watched = DeviceWork(), True
        return self.device

    def plan_on_device(self, *, is_ready: bool = True, warm_up: int = 0, slows: bool) -> int:
        """As `plan`, but it may pass its turn to the next step, which then counts for both.

        It does so until the engine `is_ready`, and for the first `warm_up` steps. So does a decode
        that timing `slows`, unless it follows a like step that ran freely: a gap needs one.
        """
        if not self.pass_over():
            with ledger.lock:
                governor, scope = ledger.governor, self.scope
                weight = governor.plan(scope) if governor.details else 0
                weight += (owed := governor.take_postponed(scope))
                is_early = slows and self.kind == "decode" and not owed and not self._usual_ns()
                if is_early or not is_ready or scope.pace.planned <= warm_up:
                    governor.postpone(scope, weight)
                    weight = 0
                self.weight = weight
        return self.weight or 0

    def begin_timing(self, timing: object, stop: Callable[[], None], *, slows: bool) -> None:
        """Notes that an engine times all its device work. `stop` is called once that is issued."""

        def before_end() -> None:
            work.timing = work.before_end = None
            stop()

        work = self.device_work()
        work.timing, work.before_end, work.lies_across_phases = timing, before_end, True
        if slows:
            work.slowed, work.usual_ns = True, self._usual_ns()

    def expect_answer(self, *, with_bricks: bool = False) -> None:
        """Holds back its GPU time and its spans until one more call of `answered`."""
        with ledger.lock:
            work = self.device_work()
            work.awaited += 1
            work.awaits_bricks |= with_bricks

    def answered(
        self,
        calls: Iterable[DeviceCall] = (),
        *,
        gpu_ns: int | None = None,
        is_loose: bool = False,
        overhead_ns: int = 0,
        lost: bool = False,
    ) -> None:
        """Takes one answer from a device. The last that was expected completes the step.

        `gpu_ns` is that of all that the engine timed, and `overhead_ns` is paid from the budget.
        Calls that are `is_loose` are in no phase and no `gpu_ns`, so they add to its GPU time.
        """
        work, calls = self.device_work(), list(calls)
        with ledger.lock:
            work.uncounted += calls
            work.is_partial |= lost
            work.awaited -= 1
            if gpu_ns is not None:
                work.measured_ns = gpu_ns
            for call in calls if is_loose else ():
                work.bricks_ns[call.timer.site.device] += call.ns
            if overhead_ns:
                ledger.governor.charge_device(self.scope, overhead_ns)
            is_last = self.is_counted and not work.awaited
            if is_last or len(work.uncounted) > MAX_KEPT:
                self._count_device_calls(work)
            if is_last and ledger.enabled:
                self._live_scope().add_more(**work.represented)
                work.represented = {}
        if is_last:
            self._hand_on()

    def count(self, end_ns: int) -> bool:
        """Counts the step. Until its device's bricks come, readers see it as not detailed."""
        work, weight = self.device, self.weight
        if not (work and work.awaited and work.awaits_bricks) or weight == 0:
            return super().count(end_ns)
        self.weight = 0
        try:
            is_new = super().count(end_ns)
        finally:
            self.weight = weight
        if is_new:
            times, read, written = weight or 1, self.input_tokens, self.output_tokens
            work.represented = {
                "detailed": 1,
                "represented": times,
                "represented_ns": times * max(0, self.wall_ns - self.overhead_ns),
                "represented_input_tokens": read and times * read,
                "represented_output_tokens": written and times * written,
            }
        return is_new

    def count_gpu_time(self) -> None:
        """Adds its GPU time and gap to the sums, once: at its end, or at a later answer."""
        with ledger.lock:
            if not (self.is_counted and ledger.enabled):
                return
            scope = self._live_scope()
            if self.phases:
                change = self.phases_gpu_ns().count(None) - self._unknown_phases
                self._unknown_phases += change
                scope.add_more(unknown_phases=max(change, -scope.more.get("unknown_phases", 0)))
            if self._gpu_is_counted or (gpu_ns := self.known_gpu_ns()) is None:
                return
            self._gpu_is_counted = True
            thunk_ns = sum(ns for sums, _, ns in self.contents.totals if sums.kind == THUNK)
            if not (self.device and self.device.slowed):
                scope.add_more(**gpu_sums(self.wall_ns, gpu_ns, thunk_ns, self.overhead_ns))
            elif usual_ns := self.device.usual_ns:
                scope.add_more(**gpu_sums(usual_ns, gpu_ns, min(thunk_ns, usual_ns)))

    def phases_gpu_ns(self) -> list[int | None]:
        """Each phase's GPU time. With none stated it is 0, unless the phase may have had some."""
        stated = sum(phase.gpu_ns or 0 for phase in self.phases if not phase.nested)
        in_step = is_accounted_for(self.gpu_ns, stated + (self.loose_kernel_ns or 0))
        if self.has_untimed_gpu_work or (self.device and self.device.lies_across_phases):
            in_step = False
        found, in_outer = [], in_step
        for phase in self.phases:
            on_cpu = not phase.is_unanswered and (in_outer if phase.nested else in_step)
            gpu_ns = 0 if phase.gpu_ns is None and on_cpu else phase.gpu_ns
            if not phase.nested:
                in_outer = gpu_ns is not None and is_accounted_for(gpu_ns, phase.inner_gpu_ns)
            found.append(gpu_ns)
        return found

    def keep(self, records: list[Any], record: object, what: str) -> None:
        """Adds to one of its lists. Past `MAX_KEPT` that is a counted drop; sums stay exact."""
        self.is_watched = True
        if len(records) < MAX_KEPT:
            records.append(record)
        else:
            ledger.drop(what, "step_full")

    def _end_gpu_work(self) -> bool:
        """Counts what is known at its end. True if its spans must wait for a device's answer."""
        work = self.device
        if self.phases:
            self.scope.add_more(
                nested_phase_ns=sum(p.wall_ns or 0 for p in self.phases if p.nested)
            )
        if work and work.slowed:
            self.scope.latest_ns = None
            if work.usual_ns and work.usual_ns > 2 * self.wall_ns:  # it was cold, or held up
                work.usual_ns = None
            if work.usual_ns:  # what it took beyond that is our doing
                self.overhead_ns = max(self.overhead_ns, self.wall_ns - work.usual_ns)
        if work and not work.awaited:
            self._count_device_calls(work)
        self.count_gpu_time()
        is_held = bool(work and work.awaited)
        if not is_held and any(phase.awaits_owner for phase in self.phases):
            device_poller.ask(_UnansweredPhases(self))
            return True
        return is_held

    def _count_device_calls(self, work: DeviceWork) -> None:
        calls, work.uncounted = work.uncounted, []
        if not (calls and ledger.enabled):
            return
        _, totals, cost, floor_ns = count_calls(self._live_scope(), calls)
        for call in calls:
            self.keep(work.calls, call, "span")
            for kernel in call.kernels:
                self.keep(self.kernels, kernel, "kernel")
        work.totals += totals
        work.sums = tuple(map(combine, work.sums, (*cost, floor_ns)))

    def _usual_ns(self) -> int | None:
        """The wall time of the step before, if that was like this one and ran freely."""
        scope: Scope = self.scope
        wall_ns, own = scope.latest_ns, self.context_tokens or 0
        drift = abs((scope.latest_context or 0) - own) - (scope.latest_sequences or 0)
        is_like = scope.latest_sequences == self.sequences and drift <= _LIKENESS * own
        return wall_ns if is_like and wall_ns is not None and wall_ns > 0 else None

    def _hand_on(self) -> None:
        self.count_gpu_time()
        if ledger.observer:
            ledger.observer.step_ended(self)

    def _live_scope(self) -> Scope:
        """The scope to add late sums to. A reset may have freed the one that it ran in."""
        scope: Scope = self.scope
        return scope if scope.is_live else ledger.scope(self.model, self.kind)


class _UnansweredPhases:
    """Keeps a step's spans back a little, for the GPU time that its owner may yet give."""

    def __init__(self, step: StepWithGpuTime) -> None:
        self._step = step

    def settle(self, patient: bool) -> bool:
        if patient and any(phase.awaits_owner for phase in self._step.phases):
            return False
        self._step._hand_on()
        return True

    def abandon(self, reason: str) -> None:
        self.settle(patient=False)
