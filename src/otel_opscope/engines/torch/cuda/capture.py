"""Follows one capture, so that each node of the graph has the part that made it.

Once anything in the process has been compiled, no probe is placed, and nodes are named by their ops
and weights alone.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from otel_opscope.engines.interface import Host
from otel_opscope.engines.torch.compilation import has_compiled
from otel_opscope.engines.torch.cuda.driver import Stream
from otel_opscope.engines.torch.cuda.graphs import Blueprint, CapturedGraph
from otel_opscope.engines.torch.cuda.layout import refusal
from otel_opscope.engines.torch.cuda.parts import BrickCall, kernel_part
from otel_opscope.engines.torch.cuda.recording import Recording, current_recording
from otel_opscope.engines.torch.cuda.state import gpu
from otel_opscope.engines.torch.cuda.weights import weights_of
from otel_opscope.engines.torch.eager.functions import active_probes
from otel_opscope.engines.torch.passes import InstrumentedModel
from otel_opscope.ops.table import op_rule

_TOO_MANY_NODES = 4096
# With one of these at zero, an op that could draw random numbers draws none.
_SWITCHES = ("dropout_p", "train", "training")


class GraphCapture(Recording):
    """Notes which brick made each node of a graph, while the graph is captured."""

    def __init__(self, graph: CapturedGraph, stream: Stream) -> None:
        super().__init__()
        self._graph, self._stream = graph, stream
        self._parts: list[BrickCall] = []
        self._issuing = self.root
        self._changes = Host("CUDA graphs")

    def begin(self) -> None:
        watched = list(InstrumentedModel.everything)
        # Compiled code could notice a probe and compile again, which no capture survives.
        if not has_compiled():
            self._hold_probes(watched)
        self._changes.on_undo(partial(current_recording.set, current_recording.get()))
        current_recording.set(self)
        self._changes.on_undo(self.stop_watching_ops)
        self.watch_ops(weights_of(each.compiled_code for each in watched))

    def cut(self, device: Any) -> None:
        if (captured := gpu.driver.graph_in_capture(self._stream)) is not None:
            self._parts += [self._issuing] * (gpu.driver.node_count(captured) - len(self._parts))
        self._issuing = self.stack[-1]

    def saw_op(self, op: Any, arguments: Mapping[str, Any]) -> None:
        if op.namespace == "symm_mem" or op_rule(op._schema.name).brick == "Collective":
            self._graph.refuse("collective")
        elif torch.Tag.nondeterministic_seeded in op.tags and all(
            arguments.get(name) is None or arguments[name] for name in _SWITCHES
        ):
            self._graph.refuse("random")

    def let_go(self) -> None:
        self.is_open = False
        self._changes.undo()

    def keep_blueprint(self) -> None:
        """Copies the graph just before its capture ends, since torch then destroys it."""
        graph = self._graph
        if (captured := gpu.driver.graph_in_capture(self._stream)) is None:
            graph.refuse("capture_failed")
            return
        self.cut(None)
        if len(self._parts) >= _TOO_MANY_NODES:
            graph.refuse("too_large")
        if graph.refusal:
            return
        handles, nodes, edges = gpu.driver.describe(captured)
        if reason := refusal(nodes, edges):
            graph.refuse(reason)
            return
        # A server may end a capture inside a call, whose other work is then not in this graph.
        unfinished = {part: replace(part, cost=None) for part in self.stack}
        parts = [
            kernel_part(node.kernel) if part is self.root else unfinished.get(part, part)
            for node, part in zip(nodes, self._parts, strict=True)
        ]
        graph.keep(Blueprint(captured, handles, nodes, edges, parts, self._stream.device))

    def _hold_probes(self, watched: list[InstrumentedModel]) -> None:
        functions = {}
        for each in watched:
            if (plan := each.probes.hold(inputs_on_host=True, may_share=True)) is not None:
                self._changes.on_undo(each.probes.release)
                if not plan.survey.on_host:
                    functions.update(plan.functions)
        self._changes.on_undo(partial(active_probes.set, active_probes.get()))
        active_probes.set(functions)
        for shared in functions:
            self._changes.hold(shared.patch)
