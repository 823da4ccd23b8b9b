"""Gives a step that replays a graph the cost of the model that was called in its capture.

No Python of the model's runs in a replay, so this is all that gives such a step a floor.

A captured decode needs the step's `context_tokens`. A captured prefill into a cache has no cost,
since its past is unknown.
"""

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from otel_opscope.engines.interface import Step
from otel_opscope.engines.torch.compilation import is_transforming
from otel_opscope.engines.torch.cuda.graphs import CapturedGraph, graph_in_capture
from otel_opscope.engines.torch.forwards import Forward, Signature, cache_in
from otel_opscope.engines.torch.passes import InstrumentedModel, running_pass
from otel_opscope.engines.torch.step_costs.seen_shapes import shapes_of
from otel_opscope.engines.torch.tensors import named_arguments
from otel_opscope.ops.step_cost import Work

# Reading these makes no CUDA call. The last marks a call of transformers' continuous batching.
_ONLY_SHAPED = ("input_ids", "inputs_embeds", "logits_to_keep", "read_index")
_outermost: ContextVar["CapturedCall | None"] = ContextVar("opscope_captured_call", default=None)


def captured_call(
    instrumented: InstrumentedModel, signature: Signature, module: nn.Module
) -> "CapturedCall | None":
    """Makes the observer of a model's call in a capture. None outside one, or for an inner call."""
    if outer := _outermost.get():
        outer.has_cost &= outer.instrumented.includes(instrumented, module)
        return None
    graph = graph_in_capture.get()
    return CapturedCall(instrumented, signature, graph) if graph else None


class CapturedCall(Forward):
    """A call of the model inside a capture. It is no step, and no tensor's values are read."""

    _reads_cache = False

    def __init__(
        self, model: InstrumentedModel, signature: Signature, graph: CapturedGraph
    ) -> None:
        super().__init__(model, signature)
        graph.charges += (self._charge_replay,)

    def enter(self, module: nn.Module, args: Any, kwargs: Any, in_dynamo: bool) -> None:
        _outermost.set(self)
        # The model may have been moved or cast, and no replay would notice.
        self.instrumented.learner.refresh(self.instrumented.probes.plan, is_held=False)
        self.shapes, self.has_cost = shapes_of(args, kwargs), not is_transforming()
        given = named_arguments(self._signature.names, args, kwargs)
        self._read((), {name: given[name] for name in _ONLY_SHAPED if name in given})
        if (text := self._text) is None:
            return
        self._text, mask = None, given.get("attention_mask")
        self._reads_cache = cache_in(given) is not None
        # Each replay has another past, from which only a decode's pairs follow.
        if self._reads_cache:
            is_known = text.width == 1
        elif mask is None:  # positions that start again may pack several sequences in a row
            is_known = given.get("position_ids") is None
        else:
            is_known = isinstance(mask, Tensor) and mask.dim() == 2
        self.work = self._work(text, None) if is_known else None

    def leave(self, result: object) -> None:
        _outermost.set(None)

    def fail(self, error: BaseException) -> None:
        self.has_cost = False
        _outermost.set(None)

    def _charge_replay(self, step: Step) -> None:
        # A model that replays graphs inside its own call is charged there.
        if self.is_charged_elsewhere or running_pass():
            return
        costs, work = self.instrumented.learner.costs, self.work
        if not self.has_cost:
            costs.charge(step, None)
        elif work is None:
            costs.charge_shapes(step, self.shapes)
        else:
            costs.charge(step, _decoding(work, step, costs.window) if self._reads_cache else work)


def _decoding(work: Work, step: Step, window: int) -> Work | None:
    """The work of one replayed decode, from its step's context.

    None for several sequences under a sliding window: their sum does not say what it leaves of
    each.
    """
    keys = step.context_tokens
    if keys is None or (0 < window < keys and step.sequences != 1):
        return None
    return Work(work.positions, keys, keys, min(keys, window), min(keys, window), work.logit_rows)
