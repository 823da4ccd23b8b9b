"""Every place where we enter vLLM. Each hook passes on its arguments, result and exception."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otel_opscope.engines.interface import Host, guarded
from otel_opscope.engines.torch.tensors import named_arguments
from otel_opscope.engines.vllm import arrivals
from otel_opscope.engines.vllm.batches import features
from otel_opscope.engines.vllm.engine import SchedulerWatcher
from otel_opscope.engines.vllm.ranks import model_name, records
from otel_opscope.engines.vllm.worker import Worker

Method = Callable[..., Any]
_OURS = "_opscope"
_hooked: set[str] = set()
SCHEDULER_METHODS = "schedule, update_from_output, add_request, finish_requests, shutdown"
"""What `SchedulerWatcher` patches on a running scheduler, for `opscope doctor` to list."""


def install(host: Host, module: str) -> None:
    """Hooks one of `TRIGGERS`, once vLLM has imported it, so that no process loads more for us."""
    feature, owner, wrappers = TRIGGERS[module]
    with features.trying(feature):
        kind = getattr(sys.modules[module], owner)
        found = {name: _method(kind, name) for name in wrappers}
        for name, wrap in wrappers.items():
            host.replace(kind, name, wrap(found[name]))
        _hooked.add(feature)


def fits(vllm: ModuleType | None) -> bool:
    """False if this release keeps both its engine and its worker where we do not find them."""
    needed = {module: feature for module, (feature, _, _) in TRIGGERS.items()}
    return not features.find_missing(vllm, needed) >= {"requests", "bricks"}


def _method(kind: type, name: str) -> Method:
    """A worker's wrapper leaves most methods to its `__getattr__`."""
    if name in ("sample_tokens", "load_model") and not hasattr(kind, name):
        return lambda self, /, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)
    found: Method = getattr(kind, name)
    return found


def _receiving(add_request: Method) -> Method:
    names = list(inspect.signature(add_request).parameters)[1:]

    @functools.wraps(add_request)
    async def receiving(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        received = arrivals.Received()
        with guarded:
            headers = named_arguments(names, args, kwargs).get("trace_headers")
            engines = self.vllm_config.parallel_config.data_parallel_size
            received = arrivals.Received(headers, engines)
        arrivals.received.set(received)
        try:
            return await add_request(self, *args, **kwargs)
        finally:
            arrivals.received.set(None)

    return receiving


def _labelling(add_request: Method) -> Method:
    @functools.wraps(add_request)
    def labelling(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with guarded:
            given = named_arguments(("request", "prompt", "parent_req"), args, kwargs)
            parent = given.get("parent_req")
            arrivals.label(given["request"], parent.n if parent else 1)
        return add_request(self, *args, **kwargs)

    return labelling


def _watching_scheduler(add_request: Method) -> Method:
    @functools.wraps(add_request)
    def watching(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _OURS not in vars(self):
            vars(self)[_OURS] = None
            with features.trying("requests"):
                vars(self)[_OURS] = _watch_scheduler(self)
        return add_request(self, *args, **kwargs)

    return watching


def _watch_scheduler(core: Any) -> SchedulerWatcher | None:
    wrapper = getattr(core.model_executor, "driver_worker", None)
    # Under torchrun every rank has an engine of its own, and they all see the same requests.
    if wrapper is not None and not records(core.vllm_config, wrapper.worker.rank):
        return None
    is_alone = "bricks" not in _hooked
    worker = None if is_alone or wrapper is None else _worker_of(wrapper)
    return SchedulerWatcher(core.scheduler, core.vllm_config, worker, is_alone)


def _worker_of(wrapper: Any) -> Worker | None:
    state = vars(wrapper)
    if _OURS not in state:
        state[_OURS] = None
        with features.trying("bricks"):
            config = wrapper.vllm_config
            if records(config, wrapper.worker.rank):
                state[_OURS] = worker = Worker(model_name(config))
                worker.watch(wrapper.worker, config)
    found: Worker | None = state[_OURS]
    return found


def _loading(load_model: Method) -> Method:
    def loading(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = load_model(self, *args, **kwargs)
        _worker_of(self)  # before graphs are captured, so that their nodes can be named
        return result

    return loading


def _executing(execute_model: Method) -> Method:
    @functools.wraps(execute_model)
    def executing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (args or kwargs) and (worker := _worker_of(self)):
            run = functools.partial(execute_model, self, *args, **kwargs)
            return worker.execute(run, args[0] if args else next(iter(kwargs.values())))
        return execute_model(self, *args, **kwargs)

    return executing


def _sampling(sample_tokens: Method) -> Method:
    def sampling(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        sample = functools.partial(sample_tokens, self, *args, **kwargs)
        worker = _worker_of(self)
        return worker.sample(sample) if worker else sample()

    return sampling


# The engine and worker load plugins inside their constructors, so later calls are hooked.
# For each module: the feature that needs it, its class, and our wrappers of that class's methods.
TRIGGERS: dict[str, tuple[str, str, dict[str, Callable[[Method], Method]]]] = {
    "vllm.v1.engine.async_llm": ("trace_parents", "AsyncLLM", {"add_request": _receiving}),
    "vllm.v1.engine.output_processor": ("samples", "OutputProcessor", {"add_request": _labelling}),
    "vllm.v1.engine.core": ("requests", "EngineCore", {"add_request": _watching_scheduler}),
    # The runner's profiling, warm-up, capture and idle batches do not pass this wrapper.
    "vllm.v1.worker.worker_base": (
        "bricks",
        "WorkerWrapperBase",
        {"execute_model": _executing, "sample_tokens": _sampling, "load_model": _loading},
    ),
}
