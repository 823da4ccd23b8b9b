"""Makes each call of a `pipeline` one request, with its task as the operation.

Given a generator or a data set, the call only returns an iterator. Its request then stays open
until that runs out, fails or is dropped.

With `num_workers`, other processes do the pre-processing, and the wait for them is `other`.
"""

import functools
import re
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from otel_opscope.data.rows import MODEL_PHASE, OTHER_PHASE, POSTPROCESS, PREPROCESS
from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import Host, Model, Request, now
from otel_opscope.engines.torch import models
from otel_opscope.engines.torch.whole_calls import (
    Method,
    WholeCall,
    as_phase,
    as_request,
    counted_as,
    wrap_method,
    wrap_subclasses,
)

# The tasks that OpenTelemetry's conventions have a name for.
_OPERATIONS = {
    "text_generation": "text_completion",
    "feature_extraction": "embeddings",
    "image_feature_extraction": "embeddings",
}


class _Stream:
    """What is kept for an iterator that a pipeline has returned, for as long as that lives."""

    def __init__(self, model: Model, operation: str, request: Request | None) -> None:
        self.model, self.operation, self.request, self.used_ns = model, operation, request, now()

    def __del__(self) -> None:
        with suppress(Exception):  # the interpreter may be half gone
            if self.request:
                self.request.end_at(self.used_ns, "")


_streams: WeakKeyDictionary[Any, _Stream] = WeakKeyDictionary()


class _PipelineCall(WholeCall):
    """One call of a pipeline."""

    rest = OTHER_PHASE

    def open(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if model := counted_as(getattr(owner, "model", None)):
            operation = _task_of(owner.__class__, owner.task)
            if operation == "text_completion" and _is_chat(
                args[0] if args else kwargs.get("text_inputs")
            ):
                operation = "chat"
            self._served = model, operation
            self.serve(model, operation)

    def close(self, result: object, error: BaseException | None) -> BaseException | None:
        if type(result).__name__ == "PipelineIterator":
            _streams[result] = _Stream(*self._served, self.request if self.ends_request else None)
            self.ends_request = False
        return error


class _NextResult(WholeCall):
    """One `next` of an iterator that a pipeline returned, which continues that call's request."""

    rest = OTHER_PHASE

    def open(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._stream = stream = _streams[owner]
        if stream.request and not stream.request.ended:
            self.request, self.ends_request = stream.request, True
        else:  # it is being read again, or its call was inside a request that is not its own
            self.serve(stream.model, stream.operation)

    def close(self, result: object, error: BaseException | None) -> BaseException | None:
        stream, has_run_out = self._stream, isinstance(error, StopIteration)
        if self.ends_request and self.request:
            if has_run_out and self.request is not stream.request:
                self.request.close(now())  # it had nothing to do, so it is not counted
            stream.request, stream.used_ns = self.request, now()
            self.ends_request = error is not None
        return None if has_run_out else error


def install(host: Host) -> None:
    models.keep_adapted(host, adapt)


def adapt() -> None:
    models.adapt_once("transformers pipelines", _wrap)


def _wrap(host: Host) -> None:
    base = sys.modules["transformers.pipelines.base"]
    wraps = {
        "__call__": as_request(_PipelineCall),
        "preprocess": as_phase(PREPROCESS),
        "forward": as_phase(MODEL_PHASE),
        "postprocess": as_phase(POSTPROCESS),
    }
    wrap_subclasses(host, base.Pipeline, wraps)
    iterator = sys.modules["transformers.pipelines.pt_utils"].PipelineIterator
    wrap_method(host, iterator, "__next__", _following_streams)


def _following_streams(original: Method) -> Method:
    """Wraps `__next__` for the iterators that callers hold. A pipeline's stages have the same
    class.
    """
    followed = as_request(_NextResult)(original)
    return lambda self: (followed if self in _streams else original)(self)


@functools.lru_cache(256)
def _task_of(kind: type, task: str) -> str:
    """Names a pipeline's operation by its class, since `task` may be an alias or empty."""
    ours = (each for each in kind.__mro__ if each.__module__.startswith("transformers.pipelines."))
    name = next(ours).__name__.removesuffix("Pipeline").removesuffix("Chunk")
    name = name or task or kind.__name__.removesuffix("Pipeline") or "pipeline"
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", name).lower()
    return as_label(_OPERATIONS.get(words, words), "operation")


def _is_chat(given: object) -> bool:
    """Whether the input is a list of messages, or a list of those."""
    while type(given) in (list, tuple) and given:
        given = given[0]  # type: ignore[index]
    return isinstance(given, dict) and "role" in given
