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
    """Starts exporting spans and metrics. Until `shutdown()`, later calls change nothing.

    Under `opscope run` exporting starts by itself, and this call replaces its settings. A taken
    port or a bad `OTEL_*` variable gives one warning, and the other exporters run.

    Args:
        tracer_provider: Where spans go. By default the global provider, even one that is set later.
            With neither, they go to `OTEL_EXPORTER_OTLP_ENDPOINT`.
        registry: The prometheus_client registry for our metrics; by default the global one.
        **settings: Those below. Each is also a variable, such as `OPSCOPE_PORT`, and the keyword
            wins. A flag is off when it is empty, `0`, `false`, `off` or `no`.

    Settings:
        enabled: On by default. Off, timers record nothing and `instrument` changes nothing.
        budget: The share of wall time for detailing and tracing steps; 0.005 by default.
        trace_every: Details and traces every Nth step, whatever the overhead.
        port: Serves `/metrics` and the live page there, with no authentication. 0 takes a free one.
        host: The address to serve on; `127.0.0.1` by default.
        metrics_only: Serves only `/metrics` and `/healthz` to other machines.
        push_metrics: Whether metrics are pushed over OTLP. By default they are if there is an
            endpoint, but beside a `port` only if an `OTEL_*` variable for metrics asks for it.
        peak_flops_per_second: Stands for every device's peak arithmetic rate.
        peak_bytes_per_second: Stands for every device's peak bandwidth.
        measure_peaks: Whether `opscope run` measures a CPU whose peaks are unknown; on by default.
        model_name: The `model` label of the first model that is found.
        max_label_sets: Past this many in a process, names fold into `_other`; 1000 by default.
        encode_profile: Prints each step's thunks to standard error.
        split_kernels: Makes a span of each kernel.
        device_timing: How much is timed on a GPU: `off`, `events` (the default) or `full`.

    Raises:
        TypeError: A setting is unknown, or an argument has the wrong type.
        ValueError: A setting is out of range.
    """
    from otel_opscope.runtime.exporters import Destinations

    chosen = read_settings(settings, lenient=process.is_attached)
    process.start(Destinations(tracer_provider, registry), chosen)


def flush(timeout: float = 5.0) -> bool:
    """Waits until every finished step has been delivered to the exporters.

    Args:
        timeout: The longest wait, in seconds.

    Returns:
        False if that took too long, or if something was lost or rejected on the way.
    """
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be at least 0, not {timeout!r}")
    return process.flush(min(timeout, threading.TIMEOUT_MAX / 2))


def shutdown() -> None:
    """Flushes, then stops the exporters and the timing of GPUs. The process's exit does this too.

    It waits about 1.5 s for a Collector. Timers go on counting, and `start()` may be called again.
    """
    process.shutdown()


def snapshot() -> Profile:
    """Returns all that this process has timed since the last `reset()`, in whole steps."""
    device_poller.collect()
    return Profile(**vars(read_profile()))


def load(path: str | os.PathLike[str]) -> Profile:
    """Reads a saved profile, or another profiler's file, such as a `torch.profiler` trace.

    Args:
        path: A file, a running process's URL, or `-` for standard input. The content tells
            the format.

    Raises:
        OSError: It cannot be read.
        ValueError: Its format is unknown or it is damaged. The message names it and the cause.
    """
    return read_profile_from(path, read_options(read_settings({}, lenient=True)))


def reset() -> None:
    """Makes the next `snapshot()` start from nothing. Exported counters keep their totals."""
    process.reset()


def take_step() -> TakenStep | None:
    """Returns the last step that this thread or task finished, and None until the next one."""
    step = take_finished()
    if step is None:
        return None
    return TakenStep(**vars(step_record(step, unix_offset_ns(step), with_kernel_spans=True)))


def instrument(model: Model, name: str | None = None) -> Model:
    """Times a model's steps, tokens and ops from now on. Its outputs do not change.

    Every step is counted. Its ops are timed only in as many steps as the budget allows.

    Args:
        model: A `torch.nn.Module`, an `onnxruntime.InferenceSession` or a `llama_cpp.Llama`.
        name: Its `model` label. By default it is named after its checkpoint, or else its class.

    Returns:
        The same model.

    Raises:
        TypeError: The model is none of those.
    """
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
    """Undoes `instrument` for `model`. One that is not instrumented is left as it is."""
    if engine := sys.modules.get(_engine_of(model)):
        engine.uninstrument(model)


def _engine_of(model: object) -> str:
    """Names our module for a model. It imports no library, since the model's is loaded already."""
    for (library, kind), engine in MODELS.items():
        if isinstance(model, getattr(sys.modules.get(library), kind, ())):
            return engine
    *others, last = sorted(map(".".join, MODELS))
    raise TypeError(f"model must be a {', '.join(others)} or {last}, not {type(model).__name__}")


def _follow_requests(module: Any) -> None:
    """Has each `generate` of a torch model, and each pipeline's call, counted as a request."""
    from otel_opscope.engines.torch import models, own_generate

    own_generate.follow_all(module)
    if models.generates(module):
        from otel_opscope.engines.transformers import engine

        engine.adapt_transformers()
    for library in PIPELINES.keys() & sys.modules.keys():
        importlib.import_module(PIPELINES[library]).adapt()


def _cuda_stopwatch() -> object:
    """Gives what times a user's work on CUDA, without ever importing torch or starting CUDA."""
    if not ((cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized()):
        return None
    from otel_opscope.engines.torch.cuda import stopwatch

    return stopwatch


device_work.stopwatches["cuda"] = _cuda_stopwatch
