"""Counts transformers' continuous batching as steps, requests and exact tokens."""

import logging
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from otel_opscope.engines.handover import handed_origin, start_request
from otel_opscope.engines.interface import (
    Host,
    Request,
    Step,
    StepCosts,
    add_upkeep,
    host_now,
    is_enabled,
    now,
)
from otel_opscope.engines.scheduler import REPORT_EVERY_NS, Batch, Row, Scheduler, work_of
from otel_opscope.engines.torch.first_call_hook import instrumented_as
from otel_opscope.engines.torch.tensors import named_arguments

_SAMPLE_MARK = "__child#"  # in the id of each further sample of one prompt
_log = logging.getLogger("otel_opscope")


class Answer(NamedTuple):
    """What a server in front of the model knows of the response that it will give."""

    id: str | None = None
    has_plain_reason: bool = True
    """False where the reason for its end is found in the text, or none is given."""


handed_answer: ContextVar[Answer | None] = ContextVar("opscope_answer", default=None)


def finish_reason(written: int, limit: int | None) -> str:
    return "length" if limit is not None and written >= limit else "stop"


class Batcher:
    """Counts the steps and requests of one batching manager. Jobs come and go on any thread."""

    def __init__(self, name: str, costs: StepCosts) -> None:
        self.model, self.scheduler, self._costs = Host.model(name), Scheduler(), costs
        self.preempted = self._written = self._reported_ns = 0
        self._open: tuple[Step, Batch, list[Row]] | None = None
        self._last_step: Step | None = None
        self._finished: list[tuple[str, str | None]] = []
        self._without_reason: WeakSet[Request] = WeakSet()

    def admit(self, state: Any) -> None:
        self.cancel(state.request_id)  # its id has been used again
        prompt_tokens, copies = len(state.initial_tokens), 1 + state.num_children
        self.scheduler.admit(state.request_id, prompt_tokens, self._open_request, copies=copies)

    def cancel(self, id: str, error: BaseException | None = None) -> None:
        self.scheduler.cancel(id.partition(_SAMPLE_MARK)[0], error)

    def begin_step(self, scheduled: list[Any]) -> None:
        since_ns, rows = host_now(), []
        for each in scheduled:
            if new := each.query_length:
                state, length = each.state, each.state.position_offset
                id = state.request_id.partition(_SAMPLE_MARK)[0]
                rows.append((id, length - new, new, length <= len(state.initial_tokens)))
        if batch := self.scheduler.read_batch(rows):
            self._open = batch.begin(self.model), batch, rows
        add_upkeep(since_ns)

    def wrote(self, state: Any, tokens: int, is_finished: bool) -> None:
        id, self._written = state.request_id.partition(_SAMPLE_MARK)[0], self._written + tokens
        self.scheduler.wrote(id, tokens, now())
        if is_finished:
            sequence = self.scheduler.sequences.get(id)
            reason = finish_reason(len(state.generated_tokens), state.max_new_tokens)
            is_unknown = sequence and sequence.job.request in self._without_reason
            self._finished.append((id, None if is_unknown else reason))
        if self._open is None:  # asynchronous batching collects its last batch outside a step
            self.end_step()

    def end_step(self, error: BaseException | None = None) -> None:
        """Ends the open step. With asynchronous batching, the tokens it collects are its
        forerunner's.
        """
        opened, self._open, written, self._written = self._open, None, self._written, 0
        if opened:
            self._last_step, batch, rows = opened
            self._costs.charge(self._last_step, work_of(rows, self._costs.window, written))
            self._last_step.end(None, None, batch.input_tokens, written, error=error)
        elif self._last_step and written:
            self._last_step.add_tokens(output=written)
        while self._finished:
            id, reason = self._finished.pop(0)
            self.scheduler.finish(id, reason=reason)

    def report(self, cache: Any) -> None:
        if now() - self._reported_ns > REPORT_EVERY_NS or not self.scheduler.sequences:
            preempted, self.preempted, self._reported_ns = self.preempted, 0, now()
            self.model.load(cache_used=1 - cache.compute_free_capacity(), preempted=preempted)

    def _open_request(self) -> Request:
        request = start_request(self.model, handed_origin.get(), waiting=True)
        request.add_tokens()  # so that its usage is 0, and not unknown
        if answer := handed_answer.get():
            request.response_id = answer.id
            if not answer.has_plain_reason:
                self._without_reason.add(request)
        return request


_batchers: WeakKeyDictionary[Any, Batcher] = WeakKeyDictionary()  # by their manager's router
_looping: ContextVar[Batcher | None] = ContextVar("opscope_looping", default=None)
_adding: ContextVar[list[Any] | None] = ContextVar("opscope_adding", default=None)


def wrappers() -> list[tuple[type, str, Any]]:
    """Lists each method to wrap, with its class and wrapper.

    It is empty for a release that we do not know, whose passes then count without tokens.
    """
    try:
        from transformers.generation.continuous_batching import continuous_api as api

        manager, state = api.ContinuousBatchingManager, api.RequestState
        wanted = [
            (manager, "add_request", _add_request),
            (manager, "cancel_request", _cancel_request),
            (manager, "_generation_loop_body", _loop_body),
            (api.ContinuousBatchProcessor, "_generation_step", _generation_step),
            (api.OutputRouter, "fail_and_deliver", _fail),
            (api.OffloadingManager, "offload_requests", _offload),
            (state, "__post_init__", _new_state),
            (state, "update_and_check_completion", _new_token),
        ]
    except (ImportError, AttributeError) as error:
        _log.debug("Continuous batching is not followed: %r", error)
        return []
    return wanted if all(name in vars(owner) for owner, name, _ in wanted) else []


def install(host: Host) -> None:
    for owner, name, wrapper in wrappers():
        host.wrap(owner, name, wrapper)


def _batcher_of(manager: Any) -> Batcher | None:
    known = _batchers.get(manager.output_router)
    if known is None and is_enabled() and (instrumented := instrumented_as(manager.model)):
        known = _batchers.setdefault(
            manager.output_router, Batcher(instrumented.name, instrumented.learner.costs)
        )
    return known


def _add_request(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Lets `_new_state` admit the request that this call makes.

    Its id is chosen inside the call, and the loop may take the request before that returns.
    """
    adding: list[Any] = [_batcher_of(self)]
    token = _adding.set(adding)
    try:
        return original(self, *args, **kwargs)
    except BaseException as error:
        for id in adding[1:]:
            adding[0].cancel(id, error)
        raise
    finally:
        _adding.reset(token)


def _new_state(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if (adding := _adding.get()) and adding[0]:
        adding[0].admit(self)
        adding.append(self.request_id)


def _cancel_request(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if batcher := _batchers.get(self.output_router):
        batcher.cancel(args[0] if args else kwargs["request_id"])
    return original(self, *args, **kwargs)


def _fail(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if batcher := _batchers.get(self):
        given = named_arguments(("state", "error"), args, kwargs)
        batcher.cancel(given["state"].request_id, given["error"])
    return original(self, *args, **kwargs)


def _loop_body(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (batcher := _batcher_of(self)) is None:
        return original(self, *args, **kwargs)
    _looping.set(batcher)  # left set: the thread collects a last batch after its loop
    try:
        goes_on = original(self, *args, **kwargs)
    except BaseException as error:
        batcher.end_step(error)
        batcher.model.unload()
        raise
    since_ns = host_now()
    batcher.end_step()
    given = named_arguments(("batch_processor", "bootstrapping"), args, kwargs)
    batcher.report(given["batch_processor"].cache)
    if not (goes_on or given["bootstrapping"]):
        batcher.model.unload()
    add_upkeep(since_ns)
    return goes_on


def _generation_step(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (batcher := _looping.get()) and is_enabled():
        io = self.inputs_and_outputs
        io = io.io_pairs[io.current_pair].host_io if self.use_async_batching else io
        batcher.begin_step(io.requests_in_batch)
    return original(self, *args, **kwargs)


def _new_token(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = len(self.generated_tokens)
    is_finished = original(self, *args, **kwargs)
    if batcher := _looping.get():
        batcher.wrote(self, len(self.generated_tokens) - before, is_finished)
    return is_finished


def _offload(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = len(self.scheduler.active_requests)
    result = original(self, *args, **kwargs)
    if batcher := _looping.get():
        batcher.preempted += before - len(self.scheduler.active_requests)
    return result
