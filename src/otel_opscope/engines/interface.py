"""All that an engine may use of the core. An engine is a module that times one library.

An engine owns boundaries, counts and op times. The core owns sampling, weights, overhead, locks and
forks. So an engine asks its `Host` for a `Model`, keeps that model's `StepCounter` for each kind of
step, and calls `begin` and `end`. Where `step.plan()` is above 0, it also times the step's ops.

docs/design.md has an example, and the rules for adding one.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from otel_opscope.core import patches
from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.core.models import Model, chosen_name
from otel_opscope.core.native import recorder
from otel_opscope.core.patches import Patch, Patches
from otel_opscope.core.requests import NOT_FAILURES, Request, current_request, open_request
from otel_opscope.core.sites import HOST_BRICK, Op, op_timer
from otel_opscope.core.step_costs import StepCosts
from otel_opscope.core.steps import Step, StepCounter, end_abandoned, open_step

# fmt: off
__all__ = [
    "CALLBACKS", "NOT_FAILURES", "ByShapes", "Call", "Engine", "Host", "KnownBatches",
    "MethodProbe", "Model", "Op", "Patch", "PlainCaller", "Probe", "Request", "Step", "StepCosts",
    "StepCounter", "StepLoop", "Timer", "add_upkeep", "after_fork", "at_shutdown", "calling_self",
    "chosen_name", "count_known_runs", "current_loop", "current_request", "current_span", "drop",
    "end_abandoned", "fault", "fingerprint", "guarded", "host_now", "innermost_brick", "is_enabled",
    "now", "op_timer", "open_request", "open_step", "patch_lock", "relay_calls", "rest_ns",
    "self_in", "swap_probes",
]
# fmt: on


class Engine(Protocol):
    """What an engine's module has. `opscope_engines.py` names the import that installs it."""

    def install(self, host: "Host") -> None: ...


class Host(Patches):
    """One engine's changes to the process. `opscope doctor` lists them, and `undo` undoes them."""

    @staticmethod
    def model(name: str) -> Model:
        return Model(name)


# Timing the ops of a detailed step. `core/native/reference` documents each.
Timer = recorder.Timer
Call = recorder.Call
Probe = recorder.Probe
MethodProbe = recorder.MethodProbe
ByShapes, self_in, calling_self = recorder.ByShapes, recorder.self_in, recorder.calling_self
fingerprint, swap_probes = recorder.fingerprint, recorder.swap_probes
relay_calls, innermost_brick = recorder.relay_calls, partial(recorder.innermost, HOST_BRICK)

# Counting a plain step with no Python.
PlainCaller = recorder.PlainCaller
KnownBatches = recorder.KnownBatches
count_known_runs = recorder.count_known_runs
StepLoop = recorder.StepLoop
current_loop = recorder.current_loop

# Work outside `begin` and `end` is overhead too: `since = host_now()`, then `add_upkeep(since)`.
now, host_now, add_upkeep = recorder.now, recorder.host_now, recorder.add_upkeep
drop, fault = ledger.drop, ledger.fault

CALLBACKS: list[Any] = [Step.end_watched, ledger.scope, ledger.resolve, fault, drop, calling_self]
"""What a plain step may run in Python. An engine with a tracing compiler hides these from it."""


def is_enabled() -> bool:
    return ledger.enabled


def rest_ns(overhead_ns: int) -> float:
    """How long the budget takes to pay for detail that no step's plan asked for. It may be inf."""
    return ledger.governor.rest_ns(overhead_ns)


def current_span() -> object:
    """The ids of the host's current span, to give a request as its parent; None without one."""
    find = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    context = find and find().get_span_context()  # another thread may be importing it
    return context if context and context.is_valid else None


def patch_lock() -> AbstractContextManager[object]:
    """The lock to hold while changing what threads share: a `Patch`, or the host's models."""
    return patches.lock


def after_fork(forget: Callable[[], None]) -> None:
    """Has `forget` called in each forked child."""
    ledger.after_fork.append(forget)


def at_shutdown(clean_up: Callable[[], None]) -> None:
    """Has `clean_up` called at `shutdown`, which an exit and a SIGTERM lead to."""
    ledger.on_shutdown.append(clean_up)
