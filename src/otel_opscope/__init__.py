"""Per-op time, FLOPs and rooflines for model servers, as OpenTelemetry and Prometheus data.

    import otel_opscope as opscope

    opscope.start(port=9464)  # export; without it, timings only add up in memory
    opscope.instrument(model)  # time its steps and ops
    print(opscope.snapshot().report())

A *step* is one pass of a model over a batch, and a *brick* is a named op in it. To time code of
your own there are the timers `request`, `step`, `phase`, `brick`, `thunk` and `tile`. Each is a
context manager and a decorator, may be shared by threads and tasks, counts even if its body raises,
and has `record(seconds)` for a duration measured elsewhere. A wrong argument raises `ValueError` or
`TypeError` at that call. `otel_opscope.testing` helps to test them.

Importing starts nothing, and loads almost nothing until one of these names is used.
"""

from typing import TYPE_CHECKING

from otel_opscope.data.version import VERSION as __version__

__all__ = [
    "Profile",
    "TakenStep",
    "__version__",
    "brick",
    "flush",
    "instrument",
    "kernel",
    "load",
    "phase",
    "request",
    "reset",
    "shutdown",
    "snapshot",
    "start",
    "step",
    "take_step",
    "thunk",
    "tile",
    "uninstrument",
]

if TYPE_CHECKING:
    from otel_opscope.api import (
        flush,
        instrument,
        load,
        reset,
        shutdown,
        snapshot,
        start,
        take_step,
        uninstrument,
    )
    from otel_opscope.core.phases import kernel, phase
    from otel_opscope.core.regions import brick, thunk, tile
    from otel_opscope.core.requests import request
    from otel_opscope.core.steps import step
    from otel_opscope.results import Profile, TakenStep
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from otel_opscope import api, results
        from otel_opscope.core import phases, regions, requests, steps

        for home in (api, results, phases, regions, requests, steps):
            globals().update({each: getattr(home, each) for each in __all__ if hasattr(home, each)})
        globals().pop("__getattr__", None)  # while it exists, every look-up here is slower
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
