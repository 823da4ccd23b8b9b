"""Lets a `Generation` follow `generate`. Imported only once a model can generate."""

import functools
import inspect
from contextlib import ExitStack
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling
from transformers.generation import GenerationMixin, StoppingCriteriaList

from otel_opscope.instrumentation.compilation import is_recording
from otel_opscope.instrumentation.generation import Generation, current_generation
from otel_opscope.instrumentation.guard import guarded
from otel_opscope.instrumentation.patches import Patch
from otel_opscope.instrumentation.tensors import named_arguments
from otel_opscope.instrumentation.threads import as_request
from otel_opscope.instrumentation.tripwires import watched_of
from otel_opscope.timers.ledger import ledger


class _ReportingCriteria(StoppingCriteriaList):  # type: ignore[misc]
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = super().__call__(input_ids, scores, **kwargs)
        if not is_dynamo_compiling():
            generation = current_generation.get()
            if generation is not None and generation.criteria is self:
                try:
                    generation.judge(input_ids, done)
                except Exception as error:
                    ledger.fault(error)
        return done


def generation_patches() -> list[Patch]:
    wrappers = {
        "generate": _followed,
        "_get_logits_processor": _noting_prompt,
        "_get_stopping_criteria": _reporting,
    }
    originals = {name: vars(GenerationMixin)[name] for name in wrappers}
    return [
        Patch(GenerationMixin, name, functools.wraps(original)(wrappers[name](original)))
        for name, original in originals.items()
    ]


def _followed(original: Any) -> Any:
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        watched = None if is_compiling() else watched_of(self)
        # These run loops of their own, which may never ask the stopping criteria.
        is_custom = kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged"
        if watched is None or is_custom or not ledger.enabled or is_recording():
            return original(self, *args, **kwargs)
        is_encoded = kwargs.get("encoder_outputs") is not None
        generation, result = Generation(watched, self, is_encoded=is_encoded), None

        def finish(kind: object, error: BaseException | None, traceback: object) -> None:
            with guarded:
                generation.finish(result, error)

        with ExitStack() as opened:
            with guarded:
                opened.enter_context(as_request(watched.name, "text_completion"))
            opened.callback(current_generation.reset, current_generation.set(generation))
            opened.push(finish)
            result = original(self, *args, **kwargs)
        return result

    return generate


def _generation_of(model: object) -> Generation | None:
    generation = None if is_compiling() else current_generation.get()
    return generation if generation is not None and generation.model is model else None


def _noting_prompt(original: Any) -> Any:
    names = tuple(inspect.signature(original).parameters)[1:]

    def get_logits_processor(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        generation = _generation_of(self)
        if generation is not None and generation.criteria is None:
            with guarded:
                given = named_arguments(names, args, kwargs)
                generation.prepare(
                    given["generation_config"],
                    given["input_ids_seq_length"],
                    given["encoder_input_ids"],
                    given.get("model_kwargs") or {},
                )
        return original(self, *args, **kwargs)

    return get_logits_processor


def _reporting(original: Any) -> Any:
    def get_stopping_criteria(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        criteria = original(self, *args, **kwargs)
        generation = _generation_of(self)
        if generation and generation.criteria is None and type(criteria) is StoppingCriteriaList:
            criteria = generation.criteria = _ReportingCriteria(criteria)
        return criteria

    return get_stopping_criteria
