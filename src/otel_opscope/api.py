"""The public functions that are not timers."""

import importlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any, TypeVar

from otel_opscope.core import device_poller, device_work
from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.core.reading import read_profile
from otel_opscope.core.step_records import step_record, unix_offset_ns
from otel_opscope.core.steps import take_finished
from otel_opscope.data.vocabulary import as_label
from otel_opscope.results import Profile, TakenStep, read_profile_from
from otel_opscope.runtime.attach.bootstrap.opscope_engines import MODELS, PIPELINES
from otel_opscope.runtime.process import prepare_to_serve, process
from otel_opscope.runtime.settings import read_options, read_settings

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

Model = TypeVar("Model")


def start(
    tracer_provider: "TracerProvider | None" = None,
    registry: "CollectorRegistry | None" = None,
    **settings: Any,
) -> None:
    """Starts the exporters. Until `shutdown()`, later calls change nothing."""
    from otel_opscope.runtime.exporters import Destinations

    chosen = read_settings(settings, lenient=process.is_attached)
    process.start(Destinations(tracer_provider, registry), chosen)


def flush(timeout: float = 5.0) -> bool:
    """True once every finished step has reached the exporters; False if late or lost."""
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be at least 0, not {timeout!r}")
    return process.flush(min(timeout, threading.TIMEOUT_MAX / 2))


def shutdown() -> None:
    """Flushes briefly, and stops the exporters and device timing. Counting goes on."""
    process.shutdown()


def snapshot() -> Profile:
    """Everything timed since the last `reset()`."""
    device_poller.collect()
    return Profile(**vars(read_profile()))


def load(path: str | os.PathLike[str]) -> Profile:
    """Reads any known format. Raises `OSError`, or `ValueError` naming the file and the cause."""
    return read_profile_from(path, read_options(read_settings({}, lenient=True)))


def reset() -> None:
    """Starts the next snapshot afresh. Exported counters keep their totals."""
    process.reset()


def take_step() -> TakenStep | None:
    """This thread's or task's last finished step. Taking it clears it."""
    step = take_finished()
    if step is None:
        return None
    return TakenStep(**vars(step_record(step, unix_offset_ns(step), with_kernel_spans=True)))


def instrument(model: Model, name: str | None = None) -> Model:
    """Times a model's steps, tokens and bricks, and returns the same model."""
    engine = _engine_of(model)
    name = None if name is None else as_label(name, "name", required=True)
    if ledger.enabled:
        prepare_to_serve()
        with guarded:  # the imports too, which fail if a library's private interface has changed
            importlib.import_module(engine).instrument(model, name)
            if engine == MODELS["torch.nn", "Module"]:
                _follow_requests(model)
    return model


def uninstrument(model: object) -> None:
    """Undoes `instrument`. A model that is not instrumented is left as it is."""
    if engine := sys.modules.get(_engine_of(model)):
        engine.uninstrument(model)


def _engine_of(model: object) -> str:
    """Imports no library: whoever has one's model has imported it already."""
    for (library, kind), engine in MODELS.items():
        if isinstance(model, getattr(sys.modules.get(library), kind, ())):
            return engine
    *others, last = sorted(map(".".join, MODELS))
    raise TypeError(f"model must be a {', '.join(others)} or {last}, not {type(model).__name__}")


def _follow_requests(module: Any) -> None:
    from otel_opscope.engines.torch import models, own_generate

    own_generate.follow_all(module)
    if models.generates(module):
        from otel_opscope.engines.transformers import engine

        engine.adapt_transformers()
    for library in PIPELINES.keys() & sys.modules.keys():
        importlib.import_module(PIPELINES[library]).adapt()


def _cuda_stopwatch() -> object:
    """Most programs never need it, and it must not be what imports torch or starts CUDA."""
    if not ((cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized()):
        return None
    from otel_opscope.engines.torch.cuda import stopwatch

    return stopwatch


device_work.stopwatches["cuda"] = _cuda_stopwatch
