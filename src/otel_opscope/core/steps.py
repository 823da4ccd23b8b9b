"""Steps: one pass of a model over one batch, and the unit of sampling.

The recorder begins, ends and counts a step by itself. The Python here runs only for a step that is
due for the governor's attention, slow, failed, or has more than bricks in it.
"""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from otel_opscope.core.decorating import Decorating
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.requests import Request, error_name, open_request
from otel_opscope.core.sites import Op, op_timer, to_count, to_ns
from otel_opscope.core.step_gpu_time import StepWithGpuTime
from otel_opscope.data.vocabulary import as_label

_CACHED_COUNTERS = 1024


class Step(StepWithGpuTime):
    """One step, which `with step(...) as s` or a counter's `begin` gives. `end` counts it.

    The recorder makes it without running any `__init__`.
    """

    error = ""
    detail_ns = 0
    """The overhead of detailing it, outside its own duration."""

    @property
    def tokens(self) -> tuple[int, int] | None:
        tokens = self.input_tokens, self.output_tokens
        return None if tokens == (None, None) else (tokens[0] or 0, tokens[1] or 0)

    @cached_property
    def context(self) -> object:
        """The ids of the span that was current as it began."""
        trace, self.trace = self.trace, None
        return ledger.span_context(trace)

    def plan(self) -> int:
        """How many times its model's bricks are to count; 0 if they are not to be timed."""
        if not self.pass_over():
            with ledger.lock:
                self.weight = ledger.governor.plan(self.scope) if ledger.governor.details else 0
        return self.weight or 0

    def begin_op(self, op: Op, cost: Any = None) -> recorder.Call:
        """Times an op of a detailed step, until the call's `end`. `cost` is from the op's rule."""
        return op_timer(op, cost)._begin(self.weight or 0)

    def start_after(self, detail_ns: int) -> None:
        """Restarts its clock once the engine, having spent `detail_ns`, is ready to detail it."""
        self.start_ns, self.detail_ns = recorder.now(), detail_ns
        recorder.spare_upkeep(detail_ns)

    def add_overhead(self, ns: int) -> None:
        """Notes that `ns` of its own time went to detailing it."""
        self.overhead_ns += ns
        self.is_watched = True
        recorder.spare_upkeep(ns)

    def add_tokens(self, input: int = 0, output: int = 0) -> None:
        """Adds `input` tokens read and `output` tokens written, before or after its end."""
        input, output = to_count(input, "input"), to_count(output, "output")
        is_late = self.ended
        self.input_tokens = (self.input_tokens or 0) + input
        self.output_tokens = (self.output_tokens or 0) + output
        if is_late and self.is_counted and ledger.enabled:
            self._count_late_tokens(input, output)

    def imply_tokens(self, input: int, output: int) -> None:
        """Adds what an instrumented model saw. It counts only if the step's owner gives none."""
        with ledger.lock:
            if not self.ended:
                self.implied_input = (self.implied_input or 0) + input
                self.implied_output = (self.implied_output or 0) + output
            elif self.implied_input is not None or self.tokens is None:
                self.implied_input = 0
                self.add_tokens(input, output)
                if input and len(self.requests) == 1 and self.requests[0].ended:
                    ledger.drop("request_tokens", "late")

    def stop_issuing(self) -> None:
        """Notes that the host has done its part. It stays open, and the next step may begin."""
        if self.device and self.device.before_end:
            self.device.before_end()
        self.set_aside()

    def set_context(self, tokens: int) -> None:
        """Gives it its context tokens, if it began without knowing them."""
        with ledger.lock:
            self.context_tokens = tokens
            if self.is_counted and ledger.enabled:
                self._live_scope().add_more(context_tokens=tokens)

    def add_padding(self, tokens: int) -> None:
        """Counts its padding tokens, before or after its end."""
        with ledger.lock:
            if ledger.enabled:
                self._live_scope().add_more(padding_tokens=tokens)

    def count_tokens_alone(self, accepted: int | None, rejected: int | None) -> None:
        """Counts only its tokens and drafts, where another process counts the rest of it."""
        with ledger.lock:
            if ledger.enabled:
                scope = self._live_scope()
                scope.add_more(input_tokens=self.input_tokens, output_tokens=self.output_tokens)
                scope.add_more(accepted_drafts=accepted, rejected_drafts=rejected)

    def learn_tokens(self, input: int, output: int) -> None:
        """Takes tokens that another process has counted, to scale its bricks and for its span."""
        with ledger.lock:
            if self.ended:
                self.input_tokens, self.output_tokens = input, output
            if ledger.enabled:
                self._represent_tokens(input, output)

    def end_watched(self, error: BaseException | None, end_ns: int) -> None:
        """Counts a step that is not plain, and tells the runtime. The recorder's `end` calls it."""
        work, is_held = self.device, False
        if work and work.before_end:
            work.before_end()
            end_ns = recorder.now()
        self.error = error_name(error)
        with ledger.lock:
            if not self.count(end_ns):
                return
            if self.is_watched:
                is_held = self._end_gpu_work()
            if self.weight:
                self.scope.note_detailed(self)
            ledger.overhead_ns += self.overhead_ns + self.detail_ns
        if ledger.observer and not is_held:
            ledger.observer.step_ended(self)

    def _count_late_tokens(self, input: int, output: int) -> None:
        with ledger.lock:
            self._live_scope().add_more(input_tokens=input, output_tokens=output)
            self._represent_tokens(input, output)
        if len(self.requests) == 1 and not (request := self.requests[0]).counts_own_tokens:
            request.count_tokens(input, output, self.sequences, None)

    def _represent_tokens(self, input: int, output: int) -> None:
        if weight := 1 if self.weight is None else self.weight:
            self._live_scope().add_more(
                represented_input_tokens=weight * input, represented_output_tokens=weight * output
            )


if TYPE_CHECKING:
    StepCounter = recorder.StepCounter[Step]

    def open_step() -> Step | None: ...
else:
    StepCounter, open_step = recorder.StepCounter, recorder.open_step


def end_abandoned(outer: Step | None, error: BaseException) -> None:
    """Ends a step that an interrupt, which can come between any two lines, left open in `outer`."""
    if (step := open_step()) is not None and step is not outer and step.outer is outer:
        step.end(error=error)


def new_counter(model: str, kind: str) -> StepCounter:
    return recorder.StepCounter(model, kind, ledger.scope, Step)


def take_finished() -> Step | None:
    step: Step | None = recorder.swap_finished(None)
    if step:
        step.set_aside()  # so that nothing of ours holds it
    return step


@lru_cache(_CACHED_COUNTERS)
def _users_counter(model: str, kind: str) -> StepCounter:
    return new_counter(as_label(model, "model"), as_label(kind, "kind", required=True))


class StepTimer(Decorating):
    """What `step` returns: a context manager and decorator that threads and tasks may share."""

    def __init__(
        self,
        model: str | None,
        kind: str,
        sequences: int | None,
        context_tokens: int | None,
        requests: tuple[Request, ...] | None,
    ) -> None:
        self._model, self._kind, self._requests = model, kind, requests
        self._sequences, self._context_tokens = sequences, context_tokens
        self._entered: list[Step] = []

    def __enter__(self) -> Step:
        since_ns = recorder.host_now()
        step = self._begin(None)
        self._entered.append(step)
        recorder.add_upkeep(since_ns)
        return step

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        step = recorder.current_step.get()
        try:
            self._entered.remove(step)
        except ValueError:  # a generator that is resumed in another thread or task
            try:
                step = self._entered.pop()
            except IndexError:
                ledger.drop("step", "unmatched_exit")
                return
        step.end() if error is None else step.end(error=error)

    def record(
        self,
        seconds: float,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        gpu_seconds: float | None = None,
    ) -> None:
        """Counts one step that was measured elsewhere. Leave out what you do not know.

        Args:
            seconds: Its wall time.
            input_tokens: The tokens that it read.
            output_tokens: The tokens that it wrote.
            gpu_seconds: Its GPU time.
        """
        wall_ns = to_ns(seconds)
        given = Step()  # checks the arguments before anything is opened
        given.gpu_seconds = gpu_seconds
        if input_tokens is not None:
            given.add_tokens(input=input_tokens)
        if output_tokens is not None:
            given.add_tokens(output=output_tokens)
        step = self._begin(recorder.now() - wall_ns)
        if gpu_seconds is not None:
            step.gpu_seconds = gpu_seconds
        step.end(None, None, given.input_tokens, given.output_tokens, wall_ns=wall_ns)

    def _begin(self, start_ns: int | None) -> Step:
        if not ledger.enabled:
            return Step()  # which takes calls and keeps nothing
        if (model := self._model) is None:
            request = self._requests[0] if self._requests else open_request()
            model = request.labels[2] if request else ""
        step = _users_counter(model, self._kind).begin(self._requests, start_ns)
        step.sequences, step.context_tokens = self._sequences, self._context_tokens
        return step


def step(
    kind: str = "forward",
    *,
    model: str | None = None,
    sequences: int | None = None,
    context_tokens: int | None = None,
    requests: Iterable[Request] | None = None,
) -> StepTimer:
    """Times one pass of a model over a batch. The timers inside it count under its model and kind.

    The value of the `with` has `add_tokens(input=, output=)`, and a `gpu_seconds` that you may set.
    Every step is counted, and some become spans, as the budget allows.

    Args:
        kind: Its `step` label, such as `prefill` or `decode`.
        model: Its `model` label; by default that of its first request.
        sequences: How many sequences or rows its batch has.
        context_tokens: The tokens of context that those sequences have, added up.
        requests: Those that it serves, from `request(...).start()`; by default the open one.
    """
    served = None if requests is None else tuple(requests)
    if served and not all(isinstance(request, Request) for request in served):
        raise TypeError("requests must come from `with opscope.request() as ...` or its `start()`")
    # This runs for every step, so only unusual arguments pay for a call that checks them.
    if type(kind) is not str or not kind:
        kind = as_label(kind, "kind", required=True)
    if model is not None and type(model) is not str:
        model = as_label(model, "model")
    if sequences is not None and not (type(sequences) is int and 0 <= sequences < 2**63):
        sequences = to_count(sequences, "sequences")
    if context_tokens is not None and not (
        type(context_tokens) is int and 0 <= context_tokens < 2**63
    ):
        context_tokens = to_count(context_tokens, "context_tokens")
    return StepTimer(model, kind, sequences, context_tokens, served)
