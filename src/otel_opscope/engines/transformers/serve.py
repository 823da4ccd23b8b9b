"""Follows the requests of `transformers serve` into the model's process, where they wait in a
queue.

We take each one's trace context and id across, and start its clock as it joins the queue.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from otel_opscope.engines.handover import Origin, Serving, coming_from, start_request
from otel_opscope.engines.interface import NOT_FAILURES, Host, Request, current_span, guarded
from otel_opscope.engines.torch.first_call_hook import instrumented_as
from otel_opscope.engines.transformers.batching import Answer, finish_reason, handed_answer


class _Route(NamedTuple):
    """What an HTTP route says of its requests and responses."""

    operation: str | None = "chat"
    id_prefix: str | None = None
    gives_reason: bool = False


@dataclass
class _Job:
    """A request in a runner's queue."""

    request: Request
    max_new_tokens: int | None
    gives_reason: bool
    is_running: bool = False


_ROUTES = {  # by their handler's class
    "ChatCompletionHandler": _Route("chat", "", True),
    "CompletionHandler": _Route(None, "", True),
    "ResponseHandler": _Route("chat", "resp_"),
}
_MAX_ID_LENGTH = 256  # a client may choose it
_http: ContextVar[dict[str, Any] | None] = ContextVar("opscope_http", default=None)
_route: ContextVar[_Route | None] = ContextVar("opscope_route", default=None)
_queued: WeakKeyDictionary[Any, dict[int, _Job]] = WeakKeyDictionary()  # by runner and id
_hosts: WeakKeyDictionary[Any, Host] = WeakKeyDictionary()  # so that none outlives its runner


class _Inputs(dict[str, Any]):
    """The model's inputs, which also carry a request's origin to the other process."""

    origin: Origin
    answer: Answer


def install(host: Host) -> None:
    serving_module = "transformers.cli.serving"
    try:
        client = sys.modules[f"{serving_module}.model_manager"].EngineClient
        utils = sys.modules[f"{serving_module}.utils"]
        host.wrap(utils.BaseHandler, "_build_generation_kwargs", _noting_route)
        host.wrap(client, "_send_request", _sending_origin)
        host.wrap(utils.CBGenerateRunner, "generate", _from_origin)
        host.wrap(utils.GenerateRunner, "generate", _queueing)
        host.wrap(utils.GenerateRunner, "cancel", _cancelling)
    except (AttributeError, KeyError):
        host.undo()
        logging.getLogger("otel_opscope").warning(
            "This release of `transformers serve` is not one that we know: its models are timed, "
            "but requests have no waiting time or HTTP parent"
        )
        return
    with contextlib.suppress(AttributeError):  # a release without it only lacks ids and parents
        host.wrap(utils.RequestIdMiddleware, "__call__", _noting_http)
    NOT_FAILURES.add("_GenerationCancelled")  # a client went away
    host.on_undo(_release_runners)


def _release_runners() -> None:
    _queued.clear()
    while _hosts:
        _hosts.popitem()[1].undo()


def _noting_http(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    _http.set(args[0] if args else kwargs["scope"])
    return original(self, *args, **kwargs)


def _noting_route(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    route = _ROUTES.get(type(self).__name__, _Route())
    body = args[0] if args else kwargs["body"]
    # Whether it called a tool is known only once its text is parsed, after our span has ended.
    _route.set(route._replace(gives_reason=False) if body.get("tools") else route)
    return original(self, *args, **kwargs)


def _sending_origin(original: Any, self: Any, /, *given: Any, **kwargs: Any) -> Any:
    args = kwargs["args"]
    if given == ("generate",) and type(args[0]) is dict:
        inputs, http, route = _Inputs(args[0]), _http.get() or {}, _route.get() or _Route(None)
        inputs.origin = Origin(current_span() or _caller(http), operation=route.operation)
        id = http.get("state", {}).get("request_id")
        is_known = isinstance(id, str) and route.id_prefix is not None and len(id) <= _MAX_ID_LENGTH
        inputs.answer = Answer(f"{route.id_prefix}{id}" if is_known else None, route.gives_reason)
        kwargs["args"] = (inputs, *args[1:])
    return original(self, *given, **kwargs)


def _caller(http: dict[str, Any]) -> object:
    """The span that the request's headers name. The server's own context is left alone."""
    headers: dict[str, list[str]] = {}
    for name, value in http.get("headers", ()):
        headers.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
    if "traceparent" in headers or os.environ.get("OTEL_PROPAGATORS"):
        with guarded:  # it raises if a propagator that is named is not installed
            from opentelemetry import context, propagate, trace

            found = trace.get_current_span(propagate.extract(headers, context.Context()))
            return ids if (ids := found.get_span_context()).is_valid else None
    return None


def _from_origin(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    inputs = _inputs_among(args)
    token = handed_answer.set(None if inputs is None else inputs.answer)
    try:
        with coming_from(None if inputs is None else inputs.origin):
            return original(self, *args, **kwargs)
    finally:
        handed_answer.reset(token)


def _inputs_among(args: tuple[Any, ...]) -> _Inputs | None:
    return next((each for each in args if isinstance(each, _Inputs)), None)


def _queueing(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (instrumented := instrumented_as(self.model)) is None:
        return original(self, *args, **kwargs)
    if (queued := _queued.get(self)) is None:
        queued, host = _queued.setdefault(self, {}), _hosts.setdefault(self, Host("transformers"))
        host.wrap(self.queue, "put", functools.partial(_put, queued))
    id, inputs = args[0], _inputs_among(args)
    origin, answer = (
        (None, Answer(None, False)) if inputs is None else (inputs.origin, inputs.answer)
    )
    limit = args[2].get("max_new_tokens") if answer.has_plain_reason else None
    request = start_request(instrumented.counted, origin, waiting=True)
    request.response_id = answer.id
    queued[id] = _Job(request, limit, answer.has_plain_reason)
    try:
        return original(self, *args, **kwargs)
    except BaseException as error:
        queued.pop(id, None)
        request.end(error)
        raise


def _put(queued: dict[int, _Job], original: Any, item: Any, /, *args: Any, **kwargs: Any) -> Any:
    id, function, *rest = item
    if job := queued.get(id):
        item = (id, functools.partial(_run, function, job, lambda: queued.pop(id, None)), *rest)
    return original(item, *args, **kwargs)


def _run(
    function: Any, job: _Job, forget: Callable[[], object], /, *args: Any, **kwargs: Any
) -> Any:
    job.is_running = True
    try:
        with Serving(job.request):
            tokens = function(*args, **kwargs)
            if job.gives_reason and isinstance(tokens, list):
                with guarded:
                    job.request.finish_reasons = (finish_reason(len(tokens), job.max_new_tokens),)
            return tokens
    finally:
        forget()


def _cancelling(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if job := _queued.get(self, {}).pop(args[0], None):
        job.gives_reason = False
        if not job.is_running:
            job.request.end()
    return original(self, *args, **kwargs)
