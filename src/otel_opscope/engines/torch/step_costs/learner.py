"""Keeps one model's step costs true, as its weights move and as detailed steps check them."""

import re
from collections.abc import Callable, Sequence
from itertools import filterfalse
from weakref import ref

import torch
from torch import nn

from otel_opscope.data.vocabulary import COMPILING_BRICK
from otel_opscope.engines.interface import Call, StepCosts
from otel_opscope.engines.torch.cuda.parts import as_run
from otel_opscope.engines.torch.eager.costing import call_cost
from otel_opscope.engines.torch.eager.inline_ops import InlineOps
from otel_opscope.engines.torch.eager.layers import WRAPPERS, is_linear
from otel_opscope.engines.torch.eager.operands import describe, narrow_dtype
from otel_opscope.engines.torch.eager.probes import Plan
from otel_opscope.engines.torch.eager.roles import Found
from otel_opscope.engines.torch.step_costs.gaps import Gaps, is_matrix
from otel_opscope.engines.torch.step_costs.seen_shapes import SeenShapes, Shapes
from otel_opscope.engines.torch.step_costs.structure import Structure, structure_of
from otel_opscope.engines.torch.tensors import own_parameters, total_bytes
from otel_opscope.ops.step_cost import Work

# Weights with no formula may be this share of all, before a sum without them is no step's cost.
_NEGLIGIBLE = 0.01
# Each kind of step is heard once at least, among the first that are detailed.
_FIRST_CHECKS = 8
# How far the layers' FLOPs may lie under or over those of a detailed step's bricks.
_LEAST, _MOST = 0.98, 1.03
# As in eager code, a sum may leave out torch's ops that take no weights.
_LIGHT = re.compile("aten::(?!.*rnn)")


class CostLearner:
    """Gives each of a model's steps its FLOPs and bytes, though none of its ops is timed.

    The cost comes from the model's layers where `structure` knows them, and otherwise from detailed
    steps with arguments of the same shapes. Detailed steps on a CPU check it, and a cost that they
    contradict is withdrawn. A model whose layers are replaced keeps its old cost until the next.
    """

    def __init__(self, model: nn.Module, survey: Callable[[nn.Module], Found]) -> None:
        """`survey` finds the roles of all the model's modules, where no plan of probes has them."""
        self._model, self._survey = ref(model), survey
        self.costs = StepCosts()
        self.stack: Structure | None = None
        """Its structure, if it takes tokens and its cost is linear in their `Work`."""
        self.knows_layers = False
        """Whether its cost follows from its layers, as a stack's or a chain's does."""
        self.no_formula: frozenset[str] = frozenset()
        """The bricks that have weights, or a main op, and no cost."""
        self.learnt_for: object = None
        self._shapes = SeenShapes(None)
        self._gaps: Gaps | None = None
        self._seen_gaps: frozenset[str] = frozenset()
        self._checks = 0

    def refresh(self, plan: Plan | None, *, is_held: bool) -> None:
        """Learns the cost anew if the model's device, dtype or modules have changed.

        `plan` is the probes' latest, which is made anew when the modules change.
        """
        if (model := self._model()) is None:
            return
        weight = next(model.parameters(), None)
        device = torch.device("cpu") if weight is None else weight.device
        casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        cast = torch.get_autocast_dtype(device.type) if casts else None
        state = id(plan), device, weight is None or (weight.dtype, type(weight)), cast
        if state != self.learnt_for:
            self.learnt_for, self._checks = state, 0
            self.costs.is_linear = False
            self.costs.set_table(None)
            self.stack, self._gaps, self.knows_layers = None, None, False
            self.no_formula = self._seen_gaps = frozenset()
            self._learn(model, plan.current_roles(is_held) if plan else None, cast)

    def wants_check(self, ops: InlineOps | None, shapes: Shapes | None) -> bool:
        """Whether to check this detailed step. One that can teach no cost is checked ever more
        rarely.
        """
        self._checks += 1
        can_teach = self.stack is None and shapes is not None
        is_news = can_teach or (ops is not None and self._checks < _FIRST_CHECKS)
        return is_news or self._checks.bit_count() == 1

    def check(
        self, calls: Sequence[Call], ops: InlineOps | None, work: Work | None, shapes: Shapes | None
    ) -> None:
        """Learns from the calls of a detailed pass, before its step is charged."""
        if self._gaps is None:
            return
        calls = [call for call in calls if call.timer.origin]  # the others are the user's own
        costs = [*calls, *(ops.in_users_bricks if ops else ())]
        flops, moved = (sum(each.flops or 0 for each in costs), sum(x.bytes or 0 for x in costs))
        gaps = self._gaps.of_pass(calls, ops)
        if self.stack:  # it knows its attention, though some kernels have no cost as bricks
            gaps.pop("FusedAttention", None)
        is_heard = ops is not None and not ops.is_cut_short
        if ops is not None:
            self.no_formula = self._seen_gaps = self._seen_gaps.union(gaps)
            if self.stack and ops.uncosted - {"FusedAttention", "MoeExperts"}:
                self._withdraw_stack()
        if sum(gaps.values()) > _NEGLIGIBLE * moved:
            return
        if self.stack and work:
            if _agrees(self.stack, work, calls, flops):
                return
            self._withdraw_stack()
        if shapes and moved and (is_heard or self.knows_layers):
            self._shapes.learn(shapes, flops, moved)
            self.costs.set_table(self._shapes)

    def learn_from_kernels(self, shapes: Shapes | None, calls: Sequence[Call]) -> None:
        """Learns the cost at these shapes from the kernels of a pass that was compiled whole."""
        if self.knows_layers or not shapes:
            return
        kernels = [x for x in calls if x.timer.site.name not in (WRAPPERS, COMPILING_BRICK)]
        uncosted = {each.timer.site.name for each in kernels if each.bytes is None}
        self.no_formula = frozenset(filterfalse(_LIGHT.match, uncosted))
        if kernels and not self.no_formula:
            flops = sum(each.flops or 0 for each in kernels)
            self._shapes.learn(shapes, flops, sum(each.bytes or 0 for each in kernels))
            self.costs.set_table(self._shapes)

    def _withdraw_stack(self) -> None:
        self.stack, self.costs.is_linear, self.knows_layers = None, False, False

    def _learn(self, model: nn.Module, roles: Found | None, cast: torch.dtype | None) -> None:
        roles = roles or self._survey(model)
        costed = [each for each, (_, role) in roles.items() if role and call_cost(role)]
        held = [each for each in (*model.parameters(), *model.buffers()) if is_matrix(each)]
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        dtype = cast or next((each for each in floats if each.itemsize > 1), torch.float32)
        self._gaps = Gaps(roles)
        gaps, structure = self._gaps.of_layers(), None
        products = list(filter(_has_products, costed))
        weights = (each for layer in products for each in own_parameters(layer))
        if gaps and sum(gaps.values()) > _NEGLIGIBLE * total_bytes(weights):
            self.no_formula = frozenset(gaps)
        else:
            structure = structure_of(roles, dtype)
        if structure and structure.chain_width is None:
            self.stack = structure
            self.costs.set_linear(structure.cost.flops, structure.cost.bytes, structure.window)
        self.knows_layers = structure is not None
        self._shapes = SeenShapes(None if self.stack else structure)
        self.costs.set_table(self._shapes)
        devices = {each.device for each in held} or {torch.device("cpu")}
        # Layers that are spread over GPUs run one after another, so one GPU's peaks apply.
        device = str(min(devices, key=str)) if len({each.type for each in devices}) == 1 else None
        dtypes = {_dtype_of(each, dtype, device) for each in products}
        self.costs.run_on(device, sorted(dtypes or [describe(dtype)]))


def _agrees(stack: Structure, work: Work, calls: Sequence[Call], flops: int) -> bool:
    """Whether a stack's FLOPs match those of a detailed pass.

    Attention and adapters are left out: some of the first has no cost, and a stack has no adapters.
    """
    left_out = (each for each in calls if each.timer.site.name in ("FusedAttention", "Adapter"))
    flops -= sum(each.flops or 0 for each in left_out)
    expected = stack.cost.of(work._replace(pairs=0, window_pairs=0))[0]
    return _LEAST * flops <= expected <= _MOST * flops


def _has_products(layer: nn.Module) -> bool:
    is_table = isinstance(layer, (nn.Embedding, nn.EmbeddingBag))
    return is_linear(layer) or (not is_table and any(map(is_matrix, own_parameters(layer))))


def _dtype_of(layer: nn.Module, activations: torch.dtype, device: str | None) -> str:
    """The dtype whose peak rate the layer's products cannot beat."""
    if "_packed_params" in layer._modules:
        return "int8"
    if narrow := narrow_dtype(layer):
        return narrow
    op = "aten::linear" if is_linear(layer) else "aten::convolution"
    return str(describe(activations) if device == "cpu" else as_run(op, describe(activations)))
