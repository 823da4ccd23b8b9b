"""Steps, their sums, and the requests that they serve. counters.h has the same arithmetic."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from otel_opscope.core.native.reference.host import meet_thread
from otel_opscope.core.native.reference.series import Series, StepBuffer
from otel_opscope.core.native.reference.state import (
    current_request,
    current_step,
    own_lane,
    shared,
)
from otel_opscope.core.native.reference.step_costs import PassCost, add_step_cost

_SUMMED = (
    *("sequences", "context_tokens", "input_tokens", "output_tokens"),
    *("cached_tokens", "padding_tokens", "accepted_drafts", "rejected_drafts"),
)
_COUNTS = (*_SUMMED, "wall_ns")


class Activity:
    """A model's requests and open steps, and the time when it has the first but not the second."""

    requests = waiting = open_steps = _between_steps_ns = _as_of_ns = 0
    _prompts_ns = _last_decode_ns = 0

    def change(self, now_ns: int, requests: int = 0, steps: int = 0) -> None:
        with shared.lock:
            if self.requests and not self.open_steps and now_ns > self._as_of_ns:
                self._between_steps_ns += now_ns - self._as_of_ns
            self._as_of_ns = now_ns
            self.requests += requests
            self.open_steps += steps

    def read(self, clear: bool) -> int:
        """Its time between steps."""
        with shared.lock:
            self.change(shared.clock())
            ns, self._between_steps_ns = (
                self._between_steps_ns,
                self._between_steps_ns * (not clear),
            )
            return ns

    def _add_prompt_time(self, kind: str, wall_ns: int) -> int:
        prompt_ns = wall_ns if kind == "prefill" else 0
        if kind == "decode":
            self._last_decode_ns = wall_ns
        elif kind == "mixed":  # its decoding sequences would have needed a step anyway
            prompt_ns = max(0, wall_ns - self._last_decode_ns)
        self._prompts_ns += prompt_ns
        return prompt_ns


class RequestClock:
    """The part of a request that its steps update."""

    served_ns: int | None = None
    """When it stopped waiting."""
    first_token_ns: int | None = None
    last_end_ns: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    tokens_a_sequence = 0.0
    held_in_prefill_ns = held_in_decode_ns = 0
    """By other requests' prompts."""
    counts_own_tokens = _is_waiting = False
    ended = True  # until it is opened
    _activity: Activity | None = None
    _prompts_seen_ns = 0
    is_automatic = False
    """Whether an engine opened it. Its span may then be left out to keep the budget."""

    def __del__(self) -> None:
        """Closes a request that an interrupt has kept its engine from ending."""
        if self.is_automatic and self._activity and not self.ended:
            with suppress(Exception):  # the interpreter may be half gone
                self.close(self._activity._as_of_ns)

    def open(self, activity: Activity, now_ns: int, is_waiting: bool) -> None:
        with shared.lock:
            self._activity, self._is_waiting, self.ended = activity, is_waiting, False
            activity.change(now_ns, 1)
            activity.waiting += is_waiting

    def serve(self, now_ns: int) -> None:
        with shared.lock:
            if self._activity:
                self.served_ns = now_ns if self.served_ns is None else self.served_ns
                self._activity.waiting -= self._is_waiting
                self._is_waiting = False

    def close(self, now_ns: int) -> bool:
        """Ends the request. Gives False if it had ended already."""
        with shared.lock:
            if self.ended or self._activity is None:
                return False
            self.ended = True
            if self._is_waiting:
                self.serve(now_ns)
            self._activity.change(now_ns, -1)
            return True

    def count_tokens(
        self, input: int, output: int, sequences: int | None, at_ns: int | None
    ) -> None:
        with shared.lock:
            self.input_tokens = min((self.input_tokens or 0) + input, 2**63 - 1)
            self.output_tokens = min((self.output_tokens or 0) + output, 2**63 - 1)
            self.tokens_a_sequence += output / (sequences or 1)
            if output and self.first_token_ns is None:
                self.first_token_ns = at_ns

    def _add_step(self, total_ns: int, start_ns: int, end_ns: int, ns: int, is_alone: bool) -> None:
        """Adds the time for which others' prompts held it up, before this step and in it.

        `ns` of this step went to prompts, and is already in the model's `total_ns`.
        """
        held_ns = 0
        if self.last_end_ns is not None:
            held_ns = max(
                0, min(total_ns - self._prompts_seen_ns - ns, start_ns - self.last_end_ns)
            )
        self.last_end_ns, self._prompts_seen_ns = end_ns, total_ns
        if self.first_token_ns is not None and self.first_token_ns <= start_ns:
            self.held_in_decode_ns += held_ns + (0 if is_alone else ns)
        else:
            self.held_in_prefill_ns += held_ns


class Scope(Series):
    """The sums of one model and kind of step."""

    countdown = slow_ns = 0
    """Python is to see the step that ends this countdown, and any that takes longer than this."""
    usual_ns, patience_ns = 0, 2**63 - 1
    """The next step is due once plain ones have taken `patience_ns` longer, in all, than usual."""
    is_live = True
    spans_contexts = False
    """Whether a task or thread has inherited one of its steps, so that none can be plain."""
    latest_ns: int | None = None
    latest_sequences: int | None = None
    latest_context: int | None = None
    _passed = _unseen_steps = _unseen_ns = _excess_ns = 0

    def __init__(self, kind: str, activity: Activity) -> None:
        super().__init__()
        self._kind = kind
        self.activity: Any = activity
        self.table: dict[Any, Any] = {}
        self._open: WeakSet[Step] = WeakSet()

    def oldest_start_ns(self) -> int | None:
        with shared.lock:
            return min((step.start_ns for step in self._open), default=None)

    def retire(self) -> bool:
        """Makes counters look for another scope, unless this one has steps, open or counted."""
        with shared.lock:
            self.is_live = self.is_live and bool(self._open or self.sums.of)
            return not self.is_live

    def take_unseen(self) -> tuple[int, int, int]:
        """How many steps were passed over for detail; how many ended plain, and their time."""
        with shared.lock:
            unseen = self._passed, self._unseen_steps, self._unseen_ns
            self._passed = self._unseen_steps = self._unseen_ns = self._excess_ns = 0
            return unseen

    def _add_unseen(self, wall_ns: int) -> None:
        self._unseen_steps, self._unseen_ns = self._unseen_steps + 1, self._unseen_ns + wall_ns
        self._excess_ns = max(0, self._excess_ns + wall_ns - self.usual_ns)
        if self._excess_ns > self.patience_ns:
            self.countdown = 1


class Step(StepBuffer):
    """An open step. It is *plain* unless it is due, watched, detailed, slow or failed."""

    counter: Any = None
    requests: tuple[Any, ...] = ()
    outer: Any = None
    trace: Any = None
    """What the trace variable held as it began."""
    owner: Any = None
    """What the engine gave to `begin_plain`."""
    weight: int | None = None
    """How many times an instrumented model's bricks count; None if no such model ran."""
    start_ns = 0
    wall_ns: Any = None
    sequences: int | None = None
    context_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    implied_input: int | None = None
    implied_output: int | None = None
    """What an instrumented model saw. They count only if the step's owner gives no tokens."""
    is_due = is_watched = is_counted_elsewhere = _is_open = False
    ended = True  # until it is opened
    passes: tuple[PassCost | None, ...] = ()
    """What `StepCosts` has charged it for each pass of a model. None is unknown."""

    def __init__(self) -> None:
        super().__init__(None, {})

    def __del__(self) -> None:
        if self._is_open:
            with suppress(Exception):  # the interpreter may be half gone
                self._change_open_steps(self.scope.activity._as_of_ns, -1)

    def end_watched(self, error: BaseException | None, end_ns: int) -> None:
        """What `end` calls for a step that is not plain. A subclass's should call `count`."""

    def pass_over(self) -> bool:
        """Gives it the weight 0, unless it is due. True if it now has a weight."""
        with shared.lock:
            if self.weight is None and not self.is_due and self._is_open:
                self.weight = 0
                self.scope._passed += 1
        return self.weight is not None

    def set_aside(self) -> None:
        """Leaves the step open, but makes what this thread does next no part of it."""
        if current_step.get() is self:
            current_step.set(self.outer)

    def end(self, *counts: int | None, error: BaseException | None = None, **named: Any) -> None:
        """Ends and counts the step. It takes `_COUNTS`, of which the first four go by position."""
        end_ns = shared.clock()
        if self.ended or not self._is_open:
            return
        try:
            self._set_counts({**dict(zip(_COUNTS[:4], counts, strict=False)), **named})
        except Exception as failure:
            shared.fault(failure)
        if error is not None:  # it did only some of its work
            self.passes += (None,)
        wall_ns = end_ns - self.start_ns if self.wall_ns is None else self.wall_ns
        is_odd = self.is_due or self.is_watched or self.weight or error is not None
        try:
            if (is_odd or wall_ns > self.scope.slow_ns) and not self.is_counted_elsewhere:
                self.end_watched(error, end_ns)
        except Exception as failure:
            shared.fault(failure)
        finally:
            with shared.lock:
                if self.count(end_ns):  # whatever went wrong above, it must not stay open
                    self.scope._add_unseen(self.wall_ns)
        if self.outer:
            self.set_aside()
        self.outer, self.owner, own_lane().finished = None, None, self
        shared.upkeep_ns += shared.clock() - end_ns

    def count(self, end_ns: int) -> bool:
        """Moves every sum at once. False if the step had ended already."""
        with shared.lock:
            if self.ended or not self._is_open:
                return False
            scope, self._is_open, self.ended = self.scope, False, True
            scope._open.discard(self)
            shared.steps += 1
            self._change_open_steps(end_ns, -1)
            self.seal()
            if self.input_tokens is None and self.output_tokens is None:
                self.input_tokens, self.output_tokens = self.implied_input, self.implied_output
            else:
                self.implied_input = self.implied_output = None
            if self.wall_ns is None:
                self.wall_ns = max(0, end_ns - self.start_ns)
            scope.latest_ns = self.wall_ns - self.overhead_ns
            scope.latest_sequences, scope.latest_context = self.sequences, self.context_tokens
            if not self.is_counted_elsewhere:
                self._add_to(scope.sums)
            if self.requests:
                self._serve_requests(end_ns)
            return True

    def _set_counts(self, counts: dict[str, int | None]) -> None:
        for name, count in counts.items():
            if name not in _COUNTS:
                raise TypeError(f"end takes no {name!r}")
            if count is not None:
                if count < 0:
                    raise ValueError("a count must be at least 0")
                setattr(self, name, count)

    def _change_open_steps(self, now_ns: int, change: int) -> None:
        """Tells its model of the change, and any other model whose request it serves."""
        own = self.scope.activity
        own.change(now_ns, 0, change)
        for request in self.requests:
            if request._activity not in (own, None):
                request._activity.change(now_ns, 0, change)

    def _add_to(self, sums: Any) -> None:
        sums.add_duration(self.wall_ns)
        for name in _SUMMED:
            sums.add(name, getattr(self, name, None))
        if weight := 1 if self.weight is None else self.weight:
            sums.add("detailed", 1)
            sums.add("represented", weight)
            sums.add_nonzero("represented_ns", weight * max(0, self.wall_ns - self.overhead_ns))
            sums.add("represented_input_tokens", self.input_tokens, weight)
            sums.add("represented_output_tokens", self.output_tokens, weight)
        add_step_cost(sums, self.passes, self.wall_ns, weight)

    def _serve_requests(self, end_ns: int) -> None:
        activity, is_alone = self.scope.activity, len(self.requests) == 1
        has_tokens = self.input_tokens is not None or self.output_tokens is not None
        if is_alone and has_tokens and not (lone := self.requests[0]).counts_own_tokens:
            tokens = self.input_tokens or 0, self.output_tokens or 0
            lone.count_tokens(*tokens, self.sequences, end_ns)
        prompt_ns = activity._add_prompt_time(self.scope._kind, self.wall_ns)
        times = activity._prompts_ns, self.start_ns, self.start_ns + self.wall_ns, prompt_ns
        for request in self.requests:
            request._add_step(*times, is_alone)


Made = TypeVar("Made", bound=Step)


class StepCounter(Generic[Made]):
    """Begins the steps of one model and kind. `find_scope` is asked whenever it has no live one."""

    _scope: Scope | None = None

    def __init__(
        self, model: str, kind: str, find_scope: Callable[[str, str], Scope], step_type: type[Made]
    ) -> None:
        self.model, self.kind, self._find_scope, self._type = model, kind, find_scope, step_type

    def begin(self, requests: tuple[Any, ...] | None = None, start_ns: int | None = None) -> Made:
        """Begins a step, which serves `requests`, or else the request that is open."""
        step = self._begin(requests, shared.clock(), start_ns)
        current_step.set(step)
        return step

    def begin_plain(self, owner: object, since_ns: int) -> Made | None:
        """Begins a step of weight 0. Gives None if it would be due, or inside a step or a timer.

        The engine's work for it began at `since_ns`. It must end without an `await`, and the tasks
        and threads that start inside it do not inherit it.
        """
        scope = self._scope
        if not (shared.enabled and scope and scope.is_live and scope.countdown > 1):
            return None
        if scope.spans_contexts or own_lane().stack or open_step():
            return None
        try:
            step = self._begin(None, since_ns, None)
        except Exception as error:
            shared.fault(error)
            return None
        step.owner, step.weight, step.calls_weight = owner, 0, 0
        own_lane().plain = step
        with shared.lock:
            step.scope._passed += 1
        return step

    def _begin(self, requests: tuple[Any, ...] | None, since_ns: int, start_ns: int | None) -> Made:
        if requests is None:
            request = current_request.get()
            requests = () if request is None or request.ended else (request,)
        meet_thread()
        step = self._type()
        step.counter, step.requests, step.outer = self, requests, open_step()
        while not self._open(step, since_ns, start_ns):
            self._scope = self._find_scope(self.model, self.kind)
        step.trace = shared.trace_variable and shared.trace_variable.get(None)
        own_lane().finished = None
        return step

    def _open(self, step: Step, since_ns: int, start_ns: int | None) -> bool:
        with shared.lock:
            if (scope := self._scope) is None or not scope.is_live:
                return False
            step.scope, step.table, step._is_open, step.ended = scope, scope.table, True, False
            scope._open.add(step)
            step.is_due = scope.countdown <= 1
            scope.countdown -= not step.is_due
            now_ns = shared.clock()
            step.start_ns = now_ns if start_ns is None else start_ns
            step._change_open_steps(step.start_ns, 1)
            for request in step.requests:
                if not request.ended:
                    request.serve(step.start_ns)
            shared.upkeep_ns += now_ns - since_ns
            return True


def open_step() -> Any:
    step = current_step.get()
    if not isinstance(step, Step) or step.ended:
        step = own_lane().plain
    return None if step is None or step.ended else step
