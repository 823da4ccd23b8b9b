"""Every place where we enter SGLang. Each hook passes on its arguments, result and exception."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import Host, add_upkeep, chosen_name, guarded, host_now
from otel_opscope.engines.sglang import arrivals
from otel_opscope.engines.sglang.arrivals import features
from otel_opscope.engines.sglang.engine import SchedulerWatcher

if TYPE_CHECKING:
    from otel_opscope.engines.sglang.model import RunnersModel

_WATCHER, _MODEL = "_opscope_watcher", "_opscope_model"
SCHEDULER_METHODS = (
    "get_next_batch_to_run, run_batch, process_batch_result, request_retirer.send_abort_output"
)
"""What `SchedulerWatcher` patches on a running scheduler, for `opscope doctor` to list."""


def fits(sglang: ModuleType | None) -> bool:
    """False if this release keeps its scheduler where we do not find it."""
    return "requests" not in features.find_missing(sglang, {m: f for m, (f, _) in TRIGGERS.items()})


def install(host: Host, module: str) -> None:
    """Hooks one of `TRIGGERS`, once SGLang has imported it, so that no process loads more for us.

    SGLang's own registry of hooks would import them all in every process.
    """
    feature, hook = TRIGGERS[module]
    with features.trying(feature):
        hook(host, sys.modules[module])


def _hook_front_end(host: Host, module: ModuleType) -> None:
    host.wrap(module.TokenizerManager, "_init_req_state", arrivals.label)


def _hook_time_stats(host: Host, module: ModuleType) -> None:
    host.wrap(module.ReqTimeStatsBase, "__getstate__", arrivals.pickled_with_label)
    host.replace(module.ReqTimeStatsBase, arrivals.LABEL, None)  # it copies only what it knows


def _hook_scheduler(host: Host, module: ModuleType) -> None:
    host.wrap(module.Scheduler, "run_event_loop", _serve)
    host.wrap(module.Scheduler, "_add_request_to_queue", _add)
    if hasattr(module.Scheduler, "init_all_cuda_graphs"):
        host.wrap(module.Scheduler, "init_all_cuda_graphs", _capture)


def _capture(original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _records():
        _model_of(scheduler)  # before graphs are captured, so that their nodes can be named
    return original(scheduler, *args, **kwargs)


def _watch(scheduler: Any) -> SchedulerWatcher | None:
    with features.trying("requests"):
        if _records():
            # `server_args` holds only what the operator typed, and no default that SGLang chose.
            options = None if scheduler.spec_algorithm.is_none() else _context().get_spec
            watcher = SchedulerWatcher(scheduler, _name(scheduler), _model_of(scheduler), options)
            vars(scheduler)[_WATCHER] = watcher
            return watcher
    return None


def _serve(original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    watcher = _watch(scheduler)
    try:
        return original(scheduler, *args, **kwargs)
    finally:
        with guarded:
            if watcher:
                watcher.stop()


def _add(original: Any, scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    if watcher := vars(scheduler).get(_WATCHER):
        since_ns = host_now()
        with features.trying("requests"):
            watcher.add(req)
        add_upkeep(since_ns)
    return original(scheduler, req, *args, **kwargs)


def _model_of(scheduler: Any) -> "RunnersModel | None":
    state = vars(scheduler)
    if _MODEL not in state:
        state[_MODEL] = None
        with features.trying("bricks"):
            from otel_opscope.engines.sglang.model import RunnersModel

            drafts, runner = scheduler.spec_algorithm, scheduler.tp_worker.model_runner
            has_draft_model = not (drafts.is_none() or drafts.is_ngram())
            state[_MODEL] = RunnersModel(runner, _name(scheduler), has_draft_model)
    found: RunnersModel | None = state[_MODEL]
    return found


def _context() -> ModuleType:
    return sys.modules["sglang.srt.runtime_context"]


def _records() -> bool:
    """True for the first attention rank of the last stage. Data-parallel ranks add up."""
    ranks = _context().get_parallel()
    return not (ranks.attn_tp_rank or ranks.attn_cp_rank or ranks.pp_rank + 1 < ranks.pp_size)


def _name(scheduler: Any) -> str:
    options = scheduler.server_args
    return chosen_name(as_label(options.served_model_name or options.model_path, "model"))


# For each module: the feature that needs it, and how we hook it.
TRIGGERS: dict[str, tuple[str, Callable[[Host, ModuleType], None]]] = {
    "sglang.srt.managers.tokenizer_manager": ("arrivals", _hook_front_end),
    "sglang.srt.observability.req_time_stats": ("arrivals", _hook_time_stats),
    "sglang.srt.managers.scheduler": ("requests", _hook_scheduler),
}
