"""Lets a `Generation` follow `generate`. Imported only once a model can generate."""

import functools
import inspect
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling
from transformers.generation import GenerationMixin, StoppingCriteriaList

from otel_opscope.engines.handover import find_request
from otel_opscope.engines.interface import (
    Host,
    add_upkeep,
    current_loop,
    current_request,
    fault,
    host_now,
    is_enabled,
)
from otel_opscope.engines.torch.compilation import (
    CALL_SLOT,
    dispatch_modes,
    is_recording,
    is_tracing,
)
from otel_opscope.engines.torch.entry import Entry
from otel_opscope.engines.torch.first_call_hook import instrumented_as
from otel_opscope.engines.torch.own_generate import OPERATIONS
from otel_opscope.engines.transformers.generation import Generation


class _ReportingCriteria(StoppingCriteriaList):  # type: ignore[misc]
    """Stopping criteria that also tell the open `Generation` when tokens have been chosen."""

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = StoppingCriteriaList.__call__(self, input_ids, scores, **kwargs)
        if not is_dynamo_compiling():
            generation: Any = current_loop.get()
            if generation is not None and generation.criteria is self:
                try:
                    generation.on_tokens_chosen(input_ids, done)
                except Exception as error:
                    fault(error)
        return done


Generation.take_answers(_ReportingCriteria)


def install(host: Host) -> None:
    """Wraps `generate`, and the two methods that show its prompt and its stopping criteria.

    Dynamo may trace the wrappers, and each runs for every request, so they guard themselves.
    """
    wrappers = {
        "generate": _followed,
        "_get_logits_processor": _noting_prompt,
        "_get_stopping_criteria": _reporting,
    }
    for name, original in {name: vars(GenerationMixin)[name] for name in wrappers}.items():
        host.replace(GenerationMixin, name, functools.wraps(original)(wrappers[name](original)))


def _followed(original: Any) -> Any:
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(self, *args, **kwargs)
        since_ns, generation = host_now(), None
        try:
            entry = self.__dict__.get(CALL_SLOT)
            is_own = type(entry) is Entry and entry.module() is self
            instrumented = entry.instrumented if is_own else instrumented_as(self)
            # These run loops of their own, which may never ask the stopping criteria.
            is_custom = (
                kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged"
            )
            is_traced = (is_tracing() or dispatch_modes()) and is_recording()
            if instrumented and is_enabled() and not (is_custom or is_traced):
                followed = Generation(instrumented, self, kwargs)
                operation = OPERATIONS.get(self.main_input_name, "text_completion")
                request, is_ours = find_request(instrumented.counted, operation)
                generation = followed
        except Exception as error:
            fault(error)
        if generation is None:
            return original(self, *args, **kwargs)
        result = failure = None
        outer_loop, outer_request = current_loop.get(), current_request.get()
        try:  # an interrupt may follow any call, so each that must be undone is inside it
            current_loop.set(generation)
            current_request.set(request)
            add_upkeep(since_ns)
            result = original(self, *args, **kwargs)
            return result
        except BaseException as error:
            failure = error
            raise
        finally:
            try:
                try:
                    current_loop.set(outer_loop)
                finally:
                    current_request.set(outer_request)
                    since_ns = host_now()
                    try:
                        generation.finish(result, failure)
                    finally:
                        if is_ours:
                            request.end(failure)
            except Exception as error:
                fault(error)
            del failure  # its traceback holds this frame
            add_upkeep(since_ns)

    return generate


def _noting_prompt(original: Any) -> Any:
    names = tuple(inspect.signature(original).parameters)[1:]

    def get_logits_processor(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        since_ns, generation = host_now(), current_loop.get()
        if generation and generation.model is self and generation.criteria is None:
            try:
                given = {**dict(zip(names, args, strict=False)), **kwargs} if args else kwargs
                generation.prepare(
                    given["generation_config"],
                    given["input_ids_seq_length"],
                    given["encoder_input_ids"],
                    given.get("model_kwargs") or {},
                )
            except Exception as error:
                fault(error)
            add_upkeep(since_ns)
        return original(self, *args, **kwargs)

    return get_logits_processor


def _reporting(original: Any) -> Any:
    def get_stopping_criteria(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        criteria = original(self, *args, **kwargs)
        if is_dynamo_compiling():
            return criteria
        since_ns, generation = host_now(), current_loop.get()
        is_new = generation and generation.model is self and generation.criteria is None
        if is_new and type(criteria) is StoppingCriteriaList:
            criteria = generation.criteria = _ReportingCriteria(criteria)
            add_upkeep(since_ns)
        return criteria

    return get_stopping_criteria
