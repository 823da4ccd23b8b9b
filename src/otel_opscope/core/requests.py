"""Requests in flight: the active gauge and the GenAI histograms."""

import itertools
import time
from functools import cached_property

from otel_opscope.core.decorating import Decorating
from otel_opscope.core.label_sets import Activity, Scope
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import PHASE, named_site, to_count, to_ns
from otel_opscope.data.rows import REQUEST
from otel_opscope.data.step import Region, RequestRecord, RequestStart, RequestTimes
from otel_opscope.data.vocabulary import as_label

current_request = recorder.current_request
_ids = itertools.count()
# One at a time, the code that counts a request would be cold for each. Readers count the rest.
_COUNTED_TOGETHER = 32
_MAX_PHASE_SPANS = 64
NOT_FAILURES = {"GeneratorExit"}
"""Exceptions that only stop work which nobody wants any more."""


def open_request() -> "Request | None":
    request: Request | None = current_request.get()
    return None if request is None or request.ended else request


def error_name(error: BaseException | None) -> str:
    """The `error` label for an exception: only its type, since a message may quote a prompt."""
    if error is None or type(error).__name__ in NOT_FAILURES:
        return ""
    return as_label(type(error).__name__, "error")


class Request(recorder.RequestClock):
    """One request in flight. Each step that serves it updates its times and tokens.

    Its histograms are exact. One that an engine opened has a span only as the budget allows, unless
    it failed, has a traced step or has a parent span.
    """

    outer: "Request | None" = None
    has_traced_step = False
    is_shared = True
    """Whether threads that are handed work inside it serve it too."""
    has_arrival = True
    """False if it was first seen at its first step, so that its wait for a token is unknown."""
    error = ""
    _token_times: tuple[int | None, int | None] = (None, None)
    phases: tuple[tuple[str, int, int], ...] = ()
    """The name, start and end of those that are to be spans."""
    _omitted_phases = 0
    response_id: str | None = None
    finish_reasons: tuple[str, ...] = ()
    cached_tokens: int | None = None
    """An engine sets these three, where its server knows them, before the request ends."""

    def __init__(
        self,
        labels: tuple[str, str, str],
        waiting: bool = False,
        start_ns: int | None = None,
        handed_context: object = None,
        is_automatic: bool = False,
    ) -> None:
        """Opens it. `labels` are the operation, provider and model.

        `handed_context` is the span context of the thread or process which handed it to this one.
        """
        self.labels, self._handed_context, self.is_automatic = labels, handed_context, is_automatic
        self._was_queued = waiting
        if ledger.enabled:
            with ledger.lock:
                activity = ledger.activities.get(labels[2]) or ledger.activity(labels[2])
                activity.has_had_requests = True
                now_ns = recorder.now()
                self.open(activity, now_ns, waiting)
        else:
            now_ns = recorder.now()
        self._trace = ledger.trace_variable and ledger.trace_variable.get()
        self.start_ns = self.end_ns = now_ns if start_ns is None else start_ns
        # Its steps use the same offset, so they stay inside it if the wall clock jumps.
        self.unix_offset_ns = time.time_ns() - now_ns

    @property
    def may_have_parent(self) -> bool:
        return bool(self._trace or self._handed_context)

    @cached_property
    def record(self) -> RequestStart:
        """What its span, and those of its traced steps, need to know of its start."""
        context = ledger.span_context(self._trace)
        if self._handed_context and not getattr(context, "is_valid", False):
            context = self._handed_context
        return RequestStart(next(_ids), *self.labels, self.start_ns + self.unix_offset_ns, context)

    def add_tokens(self, input: int = 0, output: int = 0) -> None:
        """Adds `input` and `output` tokens to its usage, for steps that serve several requests.

        From then on, it no longer takes tokens from its steps.
        """
        input, output = to_count(input, "input"), to_count(output, "output")
        if not self.counts_own_tokens:
            self.counts_own_tokens, self.tokens_a_sequence = True, 0.0
            self.input_tokens = self.output_tokens = None
        self.count_tokens(input, output, 1, recorder.now())

    def add_phase(
        self,
        name: str,
        start_ns: int,
        end_ns: int,
        scope: tuple[str, str] | None = None,
        *,
        has_span: bool = True,
    ) -> None:
        """Counts a phase of its own, or one of the steps of a `scope`: a model and a kind."""
        if self.ended:  # as it is in a forked child
            return
        model, step = scope or (self.labels[2], REQUEST)
        sums = ledger.regions.get((PHASE, (model, step, name))) or ledger.resolve(
            Scope(model, step, Activity(model)), named_site(PHASE, name)
        )
        sums.add(end_ns - start_ns)
        if has_span and len(self.phases) < _MAX_PHASE_SPANS:
            self.phases += ((name, start_ns, end_ns),)
        elif has_span:
            self._omitted_phases += 1

    def stop_waiting(self) -> None:
        """Ends its wait. Its first step does this, so call it only if steps do not name it."""
        self.serve(recorder.now())

    def end(self, error: BaseException | None = None) -> None:
        """Ends it, from any thread. With an `error` it has failed. Only the first call counts."""
        self.end_at(recorder.now(), "" if error is None else error_name(error))

    def end_at(self, end_ns: int, error: str) -> None:
        if not self.close(end_ns):
            return
        self.end_ns, self.error, start_ns, served_ns = end_ns, error, self.start_ns, self.served_ns
        first_ns = each_ns = prefill_ns = decode_ns = None
        if (token_ns := self.first_token_ns) is not None and not error:
            first_ns = token_ns - start_ns if self.has_arrival else None
            prefill_ns = None if served_ns is None else token_ns - served_ns
            decode_ns = end_ns - token_ns
            if (tokens := self.tokens_a_sequence) >= 2:
                each_ns = round((end_ns - token_ns) / (tokens - 1))
        has_no_span = (
            self.is_automatic
            and end_ns < ledger.governor.next_request_ns
            and not (error or self.has_traced_step or self._trace or self._handed_context)
        )
        labels, ended = (*self.labels, error), ledger.ended_requests
        waiting_ns = served_ns - start_ns if self._was_queued and served_ns is not None else None
        times = end_ns - start_ns, first_ns, each_ns, waiting_ns, prefill_ns, decode_ns
        ended.append((labels, times, has_no_span))
        if len(ended) >= _COUNTED_TOGETHER or labels not in ledger.requests:
            ledger.count_ended_requests()
        if ledger.observer and not has_no_span:
            self._token_times = first_ns, each_ns
            ledger.observer.request_ended(self)

    def finished_record(self) -> RequestRecord:
        return RequestRecord(
            self.record,
            self.end_ns - self.start_ns,
            self.input_tokens,
            self.output_tokens,
            self.error,
            self._times(),
            self.response_id,
            self.finish_reasons,
            self.cached_tokens,
            *self._token_times,
            self._phase_regions() if self.phases else (),
        )

    def _phase_regions(self) -> tuple[Region, ...]:
        if self._omitted_phases:
            ledger.drop("phase_span", "sampled", self._omitted_phases)
        return tuple(
            Region("phase", name, start - self.start_ns, end - start, end - start, -1, "unknown")
            for name, start, end in self.phases
        )

    def _times(self) -> RequestTimes:
        """Divides its time into parts that add up to the whole, if a step served it.

        It waits until its first step, is in prefill until its first token, and then decodes. Other
        requests' prefill that held it up is taken out of the last two.
        """
        start_ns, end_ns, first_token_ns = self.start_ns, self.end_ns, self.first_token_ns
        if self.served_ns is None:
            return RequestTimes()
        served_ns = min(max(start_ns, self.served_ns), end_ns)
        waiting_ns = served_ns - start_ns if self.has_arrival else None
        if self.last_end_ns is None and first_token_ns is None:
            return RequestTimes(waiting_ns=waiting_ns)
        first_ns = end_ns if first_token_ns is None else min(max(served_ns, first_token_ns), end_ns)
        before_ns = min(self.held_in_prefill_ns, first_ns - served_ns)
        after_ns = min(self.held_in_decode_ns, end_ns - first_ns)
        return RequestTimes(
            waiting_ns=waiting_ns,
            prefill_ns=first_ns - served_ns - before_ns,
            decode_ns=None if first_token_ns is None else end_ns - first_ns - after_ns,
            other_prefill_ns=None if self.last_end_ns is None else before_ns + after_ns,
        )


class RequestTimer(Decorating):
    """What `request` returns: a context manager and decorator that threads and tasks may share."""

    def __init__(self, labels: tuple[str, str, str], waiting: bool) -> None:
        self.labels, self.waiting = labels, waiting
        self._entered: list[Request] = []

    def start(self) -> Request:
        """Opens a request that outlives a block. Pass it to `step`, and `end` it yourself."""
        return Request(self.labels, self.waiting)

    def record(self, seconds: float) -> None:
        """Counts one request that was measured elsewhere, and took `seconds`."""
        duration_ns, now_ns = to_ns(seconds), recorder.now()
        Request(self.labels, self.waiting, now_ns - duration_ns).end_at(now_ns, "")

    def __enter__(self) -> Request:
        request = self.start()
        request.outer = open_request()
        self._entered.append(request)
        current_request.set(request)
        return request

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        request = current_request.get()
        if request is not None and request in self._entered:
            current_request.set(request.outer)
        elif self._entered:  # a generator that is resumed in another thread or task
            request = self._entered[-1]
        else:
            ledger.drop("request", "unmatched_exit")
            return
        self._entered.remove(request)
        request.end(error)


def request(
    model: str = "",
    *,
    operation: str = "text_completion",
    provider: str = "self_hosted",
    waiting: bool = False,
) -> RequestTimer:
    """Times a request: its duration, its time to the first token, and its time for each later one.

    Steps inside the block serve it, and pass their tokens on to it. For a request that outlives a
    block, use `request(...).start()`.

    Args:
        model: Its `model` label, which the steps that serve it take by default.
        operation: Its `gen_ai.operation.name`, such as `chat` or `embeddings`.
        provider: Its `gen_ai.provider.name`.
        waiting: Whether it also counts as waiting in a queue, until a step serves it.
    """
    labels = (
        as_label(operation, "operation", required=True),
        as_label(provider, "provider", required=True),
        as_label(model, "model"),
    )
    return RequestTimer(labels, bool(waiting))
