"""Every place where we enter vLLM. Each hook passes on its arguments, result and exception."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.worker.worker_base import WorkerWrapperBase

from otel_opscope.attach.vllm import arrivals
from otel_opscope.attach.vllm.engine import Engine
from otel_opscope.attach.vllm.ranks import model_name, records
from otel_opscope.attach.vllm.worker import Worker
from otel_opscope.instrumentation.guard import guarded
from otel_opscope.instrumentation.tensors import named_arguments

_OURS = "_opscope"
_ADD_REQUEST = (
    *("request_id", "prompt", "params", "arrival_time", "lora_request", "tokenization_kwargs"),
    "trace_headers",
)


def install() -> None:
    """The engine and worker load plugins inside their constructors, so later calls are hooked."""
    hooks: list[tuple[type, str, Callable[..., Any]]] = [
        (AsyncLLM, "add_request", _receiving(AsyncLLM.add_request)),
        (OutputProcessor, "add_request", _labelling(OutputProcessor.add_request)),
        (EngineCore, "add_request", _watching_scheduler(EngineCore.add_request)),
        # The runner's profiling, warm-up, capture and idle batches do not pass the wrapper.
        (WorkerWrapperBase, "execute_model", _executing(WorkerWrapperBase.execute_model)),
        (WorkerWrapperBase, "sample_tokens", _sample_tokens),
        (WorkerWrapperBase, "load_model", _load_model),
    ]
    for owner, name, hook in hooks:
        setattr(owner, name, hook)


def _receiving(add_request: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add_request)
    async def receiving(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        received = arrivals.Received()
        with guarded:
            headers = named_arguments(_ADD_REQUEST, args, kwargs).get("trace_headers")
            engines = self.vllm_config.parallel_config.data_parallel_size
            received = arrivals.Received(headers, engines)
        arrivals.received.set(received)
        try:
            return await add_request(self, *args, **kwargs)
        finally:
            arrivals.received.set(None)

    return receiving


def _labelling(add_request: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add_request)
    def labelling(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with guarded:
            given = named_arguments(("request", "prompt", "parent_req"), args, kwargs)
            parent = given.get("parent_req")
            arrivals.label(given["request"], parent.n if parent else 1)
        return add_request(self, *args, **kwargs)

    return labelling


def _watching_scheduler(add_request: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add_request)
    def watching(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _OURS not in vars(self):
            vars(self)[_OURS] = None
            with guarded:
                vars(self)[_OURS] = _watch_scheduler(self)
        return add_request(self, *args, **kwargs)

    return watching


def _watch_scheduler(core: Any) -> Engine | None:
    wrapper = getattr(core.model_executor, "driver_worker", None)
    # Under torchrun every rank has an engine of its own, and they all see the same requests.
    if wrapper is not None and not records(core.vllm_config, wrapper.worker.rank):
        return None
    worker = None if wrapper is None else _worker_of(wrapper)
    return Engine(core.scheduler, core.vllm_config, worker and worker.hand_over())


def _worker_of(wrapper: Any) -> Worker | None:
    state = vars(wrapper)
    if _OURS not in state:
        state[_OURS] = None
        with guarded:
            config = wrapper.vllm_config
            if records(config, wrapper.worker.rank):
                state[_OURS] = worker = Worker(model_name(config))
                worker.watch(wrapper.worker.get_model(), config)
    found: Worker | None = state[_OURS]
    return found


def _load_model(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = self.worker.load_model(*args, **kwargs)
    _worker_of(self)  # before graphs are captured, so that their nodes can be named
    return result


def _executing(execute_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(execute_model)
    def executing(self: Any, scheduler_output: Any) -> Any:
        if worker := _worker_of(self):
            return worker.execute(functools.partial(execute_model, self), scheduler_output)
        return execute_model(self, scheduler_output)

    return executing


def _sample_tokens(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    sample = functools.partial(self.worker.sample_tokens, *args, **kwargs)
    worker = _worker_of(self)
    return worker.sample(sample) if worker else sample()
