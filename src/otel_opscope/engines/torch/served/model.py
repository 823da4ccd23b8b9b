"""Times and costs a server's model, in the steps that the server's adapter opens.

The model's own calls begin no step, since the server also calls it to warm up and to capture.
"""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any
from weakref import ref

import torch
from torch import nn

from otel_opscope.data.rows import EVEN_ROUTING
from otel_opscope.engines.interface import Call, Op, Patch, Probe, Step, guarded, op_timer
from otel_opscope.engines.torch import cuda
from otel_opscope.engines.torch.cuda.state import gpu
from otel_opscope.engines.torch.eager.costing import host_timer, module_costing
from otel_opscope.engines.torch.eager.layers import add_library
from otel_opscope.engines.torch.passes import InstrumentedModel, Pass
from otel_opscope.engines.torch.served import layers
from otel_opscope.engines.torch.served.adapters import Adapters
from otel_opscope.engines.torch.served.layers import Lengths, Library
from otel_opscope.engines.torch.served.whole_cost import ServedCosts

_PREPARATION = "InputPreparation"


class ServedModel:
    """Charges each of a model's steps with its cost, and times the layers of detailed ones."""

    adapters: Adapters | None = None

    def __init__(
        self,
        model: nn.Module,
        name: str,
        library: Library,
        *,
        on_host: bool,
        compiled: bool,
        has_draft_model: bool,
    ) -> None:
        add_library(library.package, library.role_of)
        cuda.start()
        layers.note_places(model)
        self.on_host, self.compiled, self._engine = on_host, compiled, library.features.name
        self._instrumented = InstrumentedModel(model, name)
        self._instrumented.probes.prepare()
        survey = self._instrumented.compiled_code.survey
        self._instrumented.learner = self._learner = ServedCosts(model, survey)
        self.costs, self.has_draft_model = self._learner.costs, has_draft_model
        self._heads = [
            (ref(each), host_timer(role, path, None, None), module_costing(each, role, path))
            for path, each in model.named_modules()
            if (role := library.role_of(each)) and role.brick == "LmHead"
        ]
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        self.dtype = next((each for each in floats if each.itemsize > 1), torch.float32)
        with library.features.trying("step_cost"):
            self._learner.learn(model, library, self.dtype, has_draft_model)
        if self._learner.has_experts:
            self._instrumented.counted.note_waste((), [EVEN_ROUTING])

    def charge(self, step: Step, sequences: list[tuple[int, int]], logit_rows: int) -> None:
        """Gives a step its model's cost. Each sequence is its cached and its new tokens."""
        lengths = Lengths(sequences)
        if self._learner.is_causal:
            seen = (*lengths.causal(None), *lengths.causal(self.costs.window or None))
        else:
            seen = lengths.unmasked() * 2
        self.costs.charge(step, (lengths.rows, *seen, logit_rows))

    def charge_decode(
        self, step: Step, lengths: list[int], context: int, includes_new: bool = False
    ) -> None:
        """As `charge`, where each sequence has one new token, without a loop in Python."""
        rows, seen = len(lengths), 0
        if window := self.costs.window:
            more = not includes_new
            seen = rows * more + sum(map(min, lengths, repeat(window - more)))
        self.costs.charge(step, (rows, context, context, seen, seen, rows))

    def passes_over(self, step: Step) -> bool:
        """Whether it is a plain step, which needs no pass."""
        if not step.pass_over():
            return False
        if not self.on_host:
            step.has_untimed_gpu_work = True
            gpu.disturbances += not self.compiled
        return True

    def begin_pass(self, step: Step, sequences: list[tuple[int, int]], batch: Any) -> "ServedPass":
        """Joins the open step, and times the layers if it is detailed. `batch` is the server's."""
        running, step.scope.engine = ServedPass(self._instrumented), self._engine
        with torch.no_grad():  # as it is about to be, so that no advice says otherwise
            running.begin(step.kind, None, None, self.on_host, self.compiled)
        if step.weight:
            layers.batch.set(lengths := Lengths(sequences))
            if self.adapters:
                lengths.adapters_in = partial(self.adapters.in_layer, batch)
        return running

    def time_heads(self, running: "ServedPass") -> None:
        """Times the `LmHead` in a compiled pass, for a server that calls it from Python."""
        for head, timer, costing in self._heads if running.has_bricks else ():
            if (layer := head()) is not None:
                running.divert(layer, "forward", Probe(timer, layer.forward, costing, layer))


class ServedPass(Pass):
    """A pass that also holds its runner's work, before the model's call and after it."""

    is_charged_elsewhere = True
    _preparing: Call | None = None
    _diversions: tuple[Patch, ...] = ()

    @property
    def has_bricks(self) -> bool:
        return bool(self._whole and self._whole.weight)

    def divert(self, owner: object, name: str, instead: Callable[..., Any]) -> None:
        """Sends the next call of `owner.name` in this pass to `instead`."""

        def diverted(*args: Any, **kwargs: Any) -> Any:
            if patch in self._diversions:
                self._diversions = tuple(each for each in self._diversions if each is not patch)
                patch.release()
            return instead(*args, **kwargs)

        patch = Patch(vars(owner), name, diverted, "detailed steps")
        self._diversions += (patch,)
        patch.hold()

    def prepare_until(self, owner: object, name: str, on_host: bool) -> None:
        """Times `InputPreparation`, from now until `owner.name` is called."""
        original = getattr(owner, name)

        def prepared(*args: Any, **kwargs: Any) -> Any:
            with guarded:
                self._end_preparing()
            return original(*args, **kwargs)

        self.divert(owner, name, prepared)
        op = Op(_PREPARATION, device="cpu" if on_host else None)
        self._preparing = op_timer(op)._begin(self._whole.weight if self._whole else 0)

    def forward_returned(self, *, samples: bool, result: object = None) -> None:
        self._end_preparing()
        super().forward_returned(samples=samples, result=result)

    def end(self, error: BaseException | None = None) -> None:
        self._end_preparing()
        diversions, self._diversions = self._diversions, ()
        for patch in reversed(diversions):  # one may lie over another
            patch.release()
        layers.batch.set(None)
        super().end(error)

    def _end_preparing(self) -> None:
        if preparing := self._preparing:
            self._preparing = None
            preparing.end()
