"""Steps: one pass of a model over one batch, and the unit of sampling."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from otel_opscope.data.rows import gpu_sums
from otel_opscope.data.step import is_accounted_for
from otel_opscope.data.vocabulary import as_label
from otel_opscope.timers import awaiting
from otel_opscope.timers.backend import recorder
from otel_opscope.timers.decorating import Decorating
from otel_opscope.timers.device_work import (
    MAX_HELD_CALLS,
    DeviceCall,
    DeviceWork,
    added,
    count_calls,
)
from otel_opscope.timers.label_sets import Activity, Scope
from otel_opscope.timers.ledger import ledger
from otel_opscope.timers.requests import Request, error_name, open_request
from otel_opscope.timers.sites import THUNK, to_count, to_ns

if TYPE_CHECKING:
    from otel_opscope.timers.phases import Phase

MAX_KEPT = 4096


def open_step() -> "Step | None":
    step: Step | None = recorder.current_step.get()
    return None if step is None or step.ended else step


def take_finished() -> "Step | None":
    step: Step | None = recorder.swap_finished(None)
    return step


class Step(recorder.StepBuffer):
    """One entry of a step timer. `begin` starts its clock and `end` counts it."""

    # Defaults live on the class, since every step pays for what __init__ sets.
    ended = False
    error = ""
    context: object = None
    outer: "Step | None" = None
    weight: int | None = None
    """How many times an instrumented model's bricks count; None if no such model ran."""
    _weight = 0
    """The weight that it was counted with, which late tokens must have too."""
    detail_ns = 0
    """What detailing it cost outside its own duration."""
    tokens: tuple[int, int] | None = None
    implied_tokens: tuple[int, int] | None = None
    """What an instrumented model saw. Used only if the step's owner gives none."""
    gpu_ns: int | None = None
    loose_kernel_ns: int | None = None
    device: DeviceWork | None = None
    has_untimed_gpu_work = False
    may_be_planned = False
    """Whether a graph's replay may yet make it a detailed step, though its weight is 0."""
    _is_counted = _gpu_is_counted = False
    _unknown_phases = 0

    def __init__(
        self,
        model: str,
        kind: str,
        sequences: int | None,
        context_tokens: int | None,
        requests: tuple[Request, ...] | None = None,
    ) -> None:
        if requests is None:
            request = open_request()
            requests = () if request is None else (request,)
        self.model, self.kind, self.requests = model, kind, requests
        self.sequences, self.context_tokens = sequences, context_tokens
        self.phases: list[Phase] = []
        self.kernels: list[tuple[str, int]] = []
        with ledger.lock:
            scope = ledger.scopes.get((model, kind)) or ledger.scope(model, kind)
            super().__init__(scope, scope.table)
            self.start_ns = scope.open_since[id(self)] = recorder.now()

    def begin(self, start_ns: int | None = None, like: "Step | None" = None) -> None:
        """`like` is an earlier step of the same model and requests, whose trace context serves."""
        if like and like.scope is self.scope:
            self.context, activities = like.context, like._activities
        else:
            self.context = ledger.observer.trace_context() if ledger.observer else None
            activities = {self.scope.activity}
            for request in self.requests:
                if not request.ended:
                    activities.add(request.activity)
                    if request.clock.served_ns is None:
                        request.served_at(recorder.now() if start_ns is None else start_ns)
        self._activities: set[Activity] = activities
        outer = recorder.current_step.get()
        if outer is not None and not outer.ended:
            self.outer = outer
        recorder.current_step.set(self)
        recorder.swap_finished(None)
        with ledger.lock:
            self.start_ns = recorder.now() if start_ns is None else start_ns
            for activity in activities:
                # Getting ready to detail it is our time, not the host's time between steps.
                activity.change(self.start_ns - self.detail_ns, steps=1)

    @property
    def gpu_seconds(self) -> float | None:
        """The step's whole GPU time. Unless you set it, its phases, kernels and bricks give it."""
        return None if self.gpu_ns is None else self.gpu_ns / 1e9

    @gpu_seconds.setter
    def gpu_seconds(self, seconds: float | None) -> None:
        self.gpu_ns = None if seconds is None else to_ns(seconds, "gpu_seconds")

    def known_gpu_ns(self) -> int | None:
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
        known = [
            ns for ns in (max(loose, default=None), *(p.gpu_ns for p in outer)) if ns is not None
        ]
        return sum(known) if known else None

    def device_work(self) -> DeviceWork:
        if self.device is None:
            self.device = DeviceWork()
        return self.device

    def expect_answer(self) -> None:
        """Its GPU time and its spans wait until `answered` has been called as often as this."""
        with ledger.lock:
            self.device_work().awaited += 1

    def answered(self, calls: Iterable[DeviceCall] = (), *, lost: bool = False) -> None:
        work = self.device_work()
        with ledger.lock:
            work.uncounted += calls
            work.is_partial |= lost
            work.awaited -= 1
            is_last = self._is_counted and not work.awaited
            if is_last or len(work.uncounted) > MAX_HELD_CALLS:
                self._count_device_calls(work)
        if is_last:
            self._hand_on()

    def count_gpu_time(self) -> None:
        """Called as it ends, and again whenever some GPU time arrives after that."""
        with ledger.lock:
            if not (self._is_counted and ledger.enabled):
                return
            scope = ledger.scope(self.model, self.kind)  # a reset may have freed its own
            if self.phases:
                before, self._unknown_phases = (
                    self._unknown_phases,
                    self.phases_gpu_ns().count(None),
                )
                counted = scope.sums.get("unknown_phases", 0)
                scope.add(unknown_phases=max(-counted, self._unknown_phases - before))
            if self._gpu_is_counted or (gpu_ns := self.known_gpu_ns()) is None:
                return
            self._gpu_is_counted = True
            thunk_ns = sum(ns for sums, _, ns in self.totals if sums.kind == THUNK)
            if not (self.device and self.device.slowed):
                scope.add(**gpu_sums(self.wall_ns, gpu_ns, thunk_ns, self.overhead_ns))
            elif usual_ns := self.device.usual_ns:
                scope.add(**gpu_sums(usual_ns, gpu_ns, min(thunk_ns, usual_ns)))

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

    def add_tokens(self, input: int = 0, output: int = 0) -> None:
        input, output = to_count(input, "input"), to_count(output, "output")
        before = self.tokens or (0, 0)
        self.tokens = (before[0] + input, before[1] + output)
        if self.ended:
            self._count_late_tokens(input, output)

    def keep(self, records: list[Any], record: object, what: str) -> None:
        if len(records) < MAX_KEPT:
            records.append(record)
        else:
            ledger.drop(what, "step_full")

    def end(
        self,
        error: BaseException | None = None,
        *,
        wall_ns: int | None = None,
        since_ns: int | None = None,
    ) -> None:
        """`since_ns` is when our work to end it began, if before this call."""
        work = self.device
        if work and work.before_end and not self.ended:
            work.before_end()
        end_ns = recorder.now()
        if not self._close(end_ns):
            return
        if error is not None:
            self.error = error_name(error)
        self.wall_ns = wall_ns = max(0, end_ns - self.start_ns) if wall_ns is None else wall_ns
        weight = self._weight = 1 if self.weight is None else self.weight
        with ledger.lock:
            scope = self.scope
            scope.duration.add(wall_ns)
            scope.add(sequences=self.sequences, context_tokens=self.context_tokens)
            scope.latest = (wall_ns - self.overhead_ns, self.sequences, self.context_tokens)
            self._is_counted, is_held = True, False
            if work or self.phases or self.kernels or self.gpu_ns is not None:
                is_held = self._end_gpu_work()
            if weight:
                own_ns = max(0, wall_ns - self.overhead_ns)
                scope.add(detailed=1, represented=weight, represented_ns=weight * own_ns)
            self.tokens = self.tokens or self.implied_tokens
            if self.tokens:
                self._count_tokens(scope, *self.tokens, end_ns)
            if self.requests:
                self._count_for_requests(wall_ns)
            del scope.open_since[id(self)]
        recorder.swap_finished(self)
        if ledger.observer and not is_held:
            ledger.observer.step_ended(self)
        ledger.spend_on_step(
            recorder.now() - (since_ns or end_ns), self.overhead_ns + self.detail_ns
        )

    def _end_gpu_work(self) -> bool:
        """True if the runtime is to hear of the step only once a device has answered."""
        work = self.device
        if self.phases:
            self.scope.add(nested_phase_ns=sum(p.wall_ns or 0 for p in self.phases if p.nested))
        if work and work.slowed:
            self.scope.latest = None
            if work.usual_ns and work.usual_ns > 2 * self.wall_ns:  # it was cold, or held up
                work.usual_ns = None
            if work.usual_ns:  # what it took beyond that is our doing
                self.overhead_ns = max(self.overhead_ns, self.wall_ns - work.usual_ns)
        if work and not work.awaited:
            self._count_device_calls(work)
        self.count_gpu_time()
        is_held = bool(work and work.awaited)
        if not is_held and any(phase.awaits_owner for phase in self.phases):
            awaiting.ask(_UnansweredPhases(self))
            return True
        return is_held

    def _count_device_calls(self, work: DeviceWork) -> None:
        calls, work.uncounted = work.uncounted, []
        if not (calls and ledger.enabled):
            return
        _, totals, cost, floor_ns = count_calls(ledger.scope(self.model, self.kind), calls)
        for call in calls:
            self.keep(work.calls, call, "span")
            for kernel in call.kernels:
                self.keep(self.kernels, kernel, "kernel")
        work.totals += totals
        work.sums = added(work.sums, (*cost, floor_ns))

    def _hand_on(self) -> None:
        self.count_gpu_time()
        if ledger.observer:
            ledger.observer.step_ended(self)

    def _close(self, end_ns: int) -> bool:
        with ledger.lock:
            if self.ended:
                return False
            self.ended = True
            for activity in self._activities:
                activity.change(end_ns, steps=-1)
        self.calls, self.totals, self.cost, self.floor_ns = self.seal()
        if recorder.current_step.get() is self:
            recorder.current_step.set(self.outer)
        self.outer = None
        return True

    def _count_for_requests(self, wall_ns: int) -> None:
        activity, kind, prompt_ns = self.scope.activity, self.kind, 0
        if kind == "decode":
            activity.last_decode_ns = wall_ns
        elif kind == "prefill":
            prompt_ns = wall_ns
        elif kind == "mixed":  # its decoding sequences would have needed a step anyway
            prompt_ns = max(0, wall_ns - activity.last_decode_ns)
        activity.prompts_ns += prompt_ns
        if prompt_ns and len(self.requests) == 1:
            self.requests[0].clock.count_own_prompt(prompt_ns)
            prompt_ns = 0
        start_ns = self.start_ns
        for request in self.requests:
            request.clock.count_step(start_ns, start_ns + wall_ns, prompt_ns, activity.prompts_ns)

    def _count_late_tokens(self, input: int, output: int) -> None:
        if ledger.enabled:
            with ledger.lock:  # a reset may have freed the scope that it ran in
                self._count_tokens(ledger.scope(self.model, self.kind), input, output, None)

    def _count_tokens(self, scope: Scope, input: int, output: int, at_ns: int | None) -> None:
        scope.add(input_tokens=input, output_tokens=output)
        if weight := self._weight:
            scope.add(
                represented_input_tokens=weight * input, represented_output_tokens=weight * output
            )
        if len(self.requests) == 1:
            self.requests[0].add_step_tokens(input, output, self.sequences or 1, at_ns)


class _UnansweredPhases:
    """Keeps a step's spans back a little, for the GPU time that its owner may yet give."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def settle(self, patient: bool) -> bool:
        if patient and any(phase.awaits_owner for phase in self._step.phases):
            return False
        self._step._hand_on()
        return True

    def abandon(self, reason: str) -> None:
        self.settle(patient=False)


class _UntimedStep(Step):
    """What `with step(...)` gives while we are disabled: it takes calls and keeps nothing."""

    ended = True

    def __init__(self) -> None:
        self.requests = ()

    def begin(self, start_ns: int | None = None, like: Step | None = None) -> None:
        pass

    def _count_late_tokens(self, input: int, output: int) -> None:
        pass


class StepTimer(Decorating):
    def __init__(
        self,
        model: str | None,
        kind: str,
        sequences: int | None,
        context_tokens: int | None,
        requests: tuple[Request, ...] | None,
    ) -> None:
        self._model, self._requests = model, requests
        self._shape = (kind, sequences, context_tokens)
        self._entered: list[Step] = []

    def __enter__(self) -> Step:
        before_ns = recorder.now()
        step = self._new_step()
        self._entered.append(step)
        step.begin()
        if not step.ended:
            ledger.spend_on_step(step.start_ns - before_ns)
        return step

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        step = recorder.current_step.get()
        with ledger.lock:
            if step not in self._entered:  # a generator that is resumed in another thread or task
                step = self._entered[-1] if self._entered else None
            if step is None:
                ledger.drop("step", "unmatched_exit")
                return
            self._entered.remove(step)
        step.end(error)

    def record(
        self,
        seconds: float,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        gpu_seconds: float | None = None,
    ) -> None:
        """Counts one step that was measured elsewhere."""
        wall_ns = to_ns(seconds)
        given = _UntimedStep()  # checks the arguments before anything is opened
        given.gpu_seconds = gpu_seconds
        if input_tokens is not None:
            given.add_tokens(input=input_tokens)
        if output_tokens is not None:
            given.add_tokens(output=output_tokens)
        step = self._new_step()
        step.tokens, step.gpu_ns = given.tokens, given.gpu_ns
        step.begin(recorder.now() - wall_ns)
        step.end(wall_ns=wall_ns)

    def _new_step(self) -> Step:
        if not ledger.enabled:
            return _UntimedStep()
        model = self._model
        if model is None:
            request = self._requests[0] if self._requests else open_request()
            model = request.record.model if request else ""
        return Step(model, *self._shape, self._requests)


def step(
    kind: str = "forward",
    *,
    model: str | None = None,
    sequences: int | None = None,
    context_tokens: int | None = None,
    requests: Iterable[Request] | None = None,
) -> StepTimer:
    """Times a step. It serves `requests`, or else the request that is open, and takes its model."""
    served = None if requests is None else tuple(requests)
    if served and not all(isinstance(request, Request) for request in served):
        raise TypeError("requests must come from `with opscope.request() as ...` or its `start()`")
    return StepTimer(
        None if model is None else as_label(model, "model"),
        as_label(kind, "kind", required=True),
        None if sequences is None else to_count(sequences, "sequences"),
        None if context_tokens is None else to_count(context_tokens, "context_tokens"),
        served,
    )
