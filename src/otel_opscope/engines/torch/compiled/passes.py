"""Times the kernels of the compiled graphs that one detailed pass runs.

However a graph was compiled, cached or loaded, it is called through `CompiledFxGraph`. That call is
wrapped while some pass listens, and a listening thread's graph then runs a stand-in for its code.

The time in which no kernel runs is `GuardsAndWrappers`. In a call with several graphs or a graph
break it is `GraphBreaks`, and in one that compiled it is `Compilation`.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any

from torch import nn

from otel_opscope.data.vocabulary import COMPILING_BRICK
from otel_opscope.engines.interface import (
    Call,
    Patch,
    Probe,
    Step,
    Timer,
    guarded,
    innermost_brick,
    now,
    open_step,
    patch_lock,
)
from otel_opscope.engines.torch.compilation import (
    back_ends,
    compilations,
    follows_break,
    is_scripted,
    never_compiled,
)
from otel_opscope.engines.torch.compiled.fused import FusedKernel
from otel_opscope.engines.torch.compiled.fx_graphs import has_only_ops, has_ops, probed_forward
from otel_opscope.engines.torch.compiled.kernels import Kernels, Operation, operation_of
from otel_opscope.engines.torch.compiled.stand_ins import StandIn
from otel_opscope.engines.torch.compiled.weights import Layer, Layers
from otel_opscope.engines.torch.eager.costing import count_as_overhead, host_timer
from otel_opscope.engines.torch.eager.dispatcher import unheard
from otel_opscope.engines.torch.eager.functions import Shared
from otel_opscope.engines.torch.eager.layers import WRAPPERS, Role
from otel_opscope.engines.torch.eager.roles import Found, Roles
from otel_opscope.ops.table import UNNAMED

BREAKS = "GraphBreaks"
_INDUCTOR = "torch._inductor.output_code"
_UNREADABLE = "Inductor has written the model's code in a form that we cannot read"

_listening: ContextVar["CompiledPass | None"] = ContextVar("opscope_graphs", default=None)
_stand_ins: dict[int, StandIn | str] = {}  # by the id of a graph that is alive; or why it has none


class CompiledCode:
    """Keeps, for one model, the layers that name its kernels and whether any can be seen."""

    why_unseen = ""
    """Why the latest look saw no kernels, in words for the report."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._layers: Layers | None = None
        self._misses, self._to_skip = Counter[str](), Counter[str]()

    def note_look(self, kind: str, why_unseen: str) -> None:
        """Records a detailed call. A kind of step that goes on showing nothing is tried ever more
        rarely. `why_unseen` is empty if kernels were seen."""
        self.why_unseen = why_unseen
        self._misses[kind] = self._misses[kind] + 1 if why_unseen else 0
        self._to_skip[kind] = 4 ** self._misses[kind] // 16

    def is_worth_a_look(self, kind: str) -> bool:
        self._to_skip[kind] -= 1
        return self._to_skip[kind] < 0

    def why_no_graph(self) -> str:
        """Explains a compiled call in which none of Inductor's graphs ran."""
        if (model := self._model()) is not None and is_scripted(model):
            return "the model is TorchScript, whose ops cannot be timed"
        if (names := back_ends()) and "inductor" not in names:
            return f"the model's back end ({', '.join(sorted(names))}) is not Inductor"
        if len(names) > 1:
            return "the model is compiled, and ran no graph of Inductor's"
        return "the model is under torch.compile, but Dynamo has left it uncompiled"

    def survey(self, model: nn.Module) -> Found:
        """Finds the layers anew. This is slow, so step costs are learnt from the same answer."""
        roles = Roles(model, times_attention=False, enters_compiled=True)
        self._layers = Layers(roles)
        return roles.found

    def layers(self) -> Layers | None:
        if (not self._layers or self._layers.is_stale) and (model := self._model()) is not None:
            self.survey(model)
        return self._layers


class CompiledPass:
    """Hears of the graphs that its thread runs between `start` and `stop`."""

    kernels: Kernels | None = None
    """None until a graph has run whose kernels can be timed."""
    is_whole = True
    """False once some compiled call has done work that was not seen."""
    why_hidden = ""
    """Why the kernels of one of Inductor's graphs could not be timed."""
    _outer: "CompiledPass | None" = None
    _patch: Patch | None = None

    def __init__(
        self, step: Step, code: CompiledCode, is_compiled: bool, costed: Container[Timer]
    ) -> None:
        """Gets ready to listen. With `is_compiled`, `start` imports Inductor, as the call would.

        Kernels inside a `costed` layer are left to it, or their work would count twice.
        """
        self._costed = costed
        self._expects_inductor = is_compiled and "torch._dynamo" in sys.modules
        self._step, self._code = step, code
        self._compilations = self._compilations_at_first = compilations()
        self.first_call = len(step.calls or ())
        self._rests: dict[Call | None, str] = {}
        """For a call that graphs have run in, what the rest of its time is."""

    def start(self) -> None:
        if _listening.get() is not self:
            self._outer = _listening.get()
            _listening.set(self)
        if self._patch is None and (_INDUCTOR in sys.modules or self._expects_inductor):
            with patch_lock():
                self._patch = _graph_patch()
                self._patch.hold()

    def stop(self) -> None:
        if _listening.get() is self:
            _listening.set(self._outer)
        patch, self._outer, self._patch = self._patch, None, None
        if patch:
            with patch_lock():
                patch.release()

    def withdraw_if_compiled(self) -> None:
        """Takes a step that has compiled anything out of the sample, if it stands for others.

        They compiled nothing, and its one long wait would be multiplied by their number.
        """
        if (self._step.weight or 0) > 1 and compilations() != self._compilations_at_first:
            self._step.weight, self._step.is_no_sample = 0, True

    def timer_of_rest(self, call: Call | None, path: str | None = None) -> Timer | None:
        """Names the time between the kernels of an ending call. None if they were not seen."""
        brick, before = self._rests.pop(call, UNNAMED), self._compilations
        self._compilations = compilations()
        self.is_whole &= brick == WRAPPERS
        if brick == UNNAMED:
            return None
        return _timer(brick if self._compilations == before else COMPILING_BRICK, path)

    def _probed(self, graph: Any) -> Callable[..., Any] | None:
        """Gives what to run in place of a graph's code; None to run it as it is."""
        start_ns, around = now(), innermost_brick()
        if around is None or around.weight <= 0 or open_step() is not self._step:
            return None
        self._step.scope.is_compiled = True
        if around.timer in self._costed:
            return None
        if id(graph) not in _stand_ins:
            _stand_ins[id(graph)] = _UNREADABLE  # stays if reading it fails
            weakref.finalize(graph, _stand_ins.pop, id(graph), None).atexit = False
            _stand_ins[id(graph)] = _stand_in_for(graph)
        earlier, self._rests[around] = self._rests.get(around), UNNAMED
        if isinstance(stand_in := _stand_ins[id(graph)], str):
            self.is_whole, self.why_hidden = False, stand_in
            return None
        probed = Probe(_timer(WRAPPERS), stand_in.like(graph.current_callable), None, None)
        if earlier != UNNAMED:
            self._rests[around] = BREAKS if earlier or follows_break() else WRAPPERS
        self.expect_kernels(start_ns)
        taped = stand_in if stand_in.is_regular else None
        return partial(unheard, self.kernels.run_graph, taped, probed) if self.kernels else None

    def expect_kernels(self, since_ns: int) -> None:
        """Gets ready to name kernels. The time since `since_ns` is overhead, and in no brick."""
        if not self.kernels and (layers := self._code.layers()):
            self.kernels = Kernels(layers)
        count_as_overhead(self._step, innermost_brick(), since_ns)


def costing_of_compiled(path: str | None) -> Callable[..., Timer | None]:
    """Makes the costing for the probe of a compiled layer in a model that is not compiled."""

    @never_compiled(nor_callees=True)
    def costing(*_: object) -> Timer | None:
        listening = _listening.get()
        return listening.timer_of_rest(innermost_brick(), path) if listening else None

    return costing


def probes_of_graphs(modules: Iterable[nn.Module]) -> dict[Shared, Callable[..., Any]]:
    """Gives each FX graph's `forward`, and what a detailed step runs in its place."""
    probes: dict[Shared, Callable[..., Any]] = {}
    for module in filter(has_ops, modules):
        source: Any = partial(vars(type(module)).get, "forward")
        shared = Shared(type(module), "forward", "graph", source, ())
        forward = probed_forward(module, _op_probe)
        if has_only_ops(module):
            forward = Probe(_timer(WRAPPERS), forward, None, None)
        probes[shared] = partial(_run_graph, forward)
    return probes


def _run_graph(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if listening := _listening.get():
        with guarded:
            listening.expect_kernels(now())
    return forward(*args, **kwargs)


def _timer(brick: str, path: str | None = None) -> Timer:
    return host_timer(Role(brick), path, None, None)


def _stand_in_for(graph: Any) -> StandIn | str:
    """Makes the graph's stand-in, or says why it can have none."""
    call = graph.current_callable
    names = getattr(call, "__globals__", {})
    if set(graph.device_types) - {"cpu"}:
        return "the model's inputs are on the CPU, and its compiled code runs on another device"
    if "inductor_entry" in names:
        return "the model is compiled with cpp_wrapper, so no Python calls its kernels"
    if names.get("call") != call:
        return _UNREADABLE
    try:
        return StandIn(names, graph.source_code, _probe)
    except LookupError:
        return _UNREADABLE


def _probe(target: Callable[..., Any], kernel: Any) -> Callable[..., Any]:
    if isinstance(kernel, str):  # a helper of Inductor's that is no op
        return Probe(_timer(kernel), target, None, None)
    if isinstance(kernel, FusedKernel):
        return Probe(_timer(UNNAMED), target, _name, kernel)
    return _op_probe(target, op := operation_of(kernel), Layer(op.role, None))


def _op_probe(target: Callable[..., Any], op: Operation, layer: Layer) -> Callable[..., Any]:
    return Probe(_timer(UNNAMED), target, _name, (op, layer))


def _name(*call: Any) -> Timer | None:
    listening = _listening.get()
    return listening.kernels.timer(*call) if listening and listening.kernels else None


class _Graph:
    """A `CompiledFxGraph` with other code, for one call."""

    def __init__(self, graph: Any, code: Callable[..., Any]) -> None:
        self._graph, self.current_callable = graph, code

    def __getattr__(self, name: str) -> Any:
        return getattr(self._graph, name)


@cache
def _graph_patch() -> Patch:
    kind = import_module(_INDUCTOR).CompiledFxGraph
    original = kind.__call__

    @never_compiled(nor_callees=True)
    def call(graph: Any, inputs: Any) -> Any:
        if listening := _listening.get():
            with guarded:
                if probed := listening._probed(graph):
                    graph = _Graph(graph, probed)
        return original(graph, inputs)

    return Patch(kind, "__call__", call, "detailed steps")
