"""Works out a served model's cost from its layers, so that it holds in compiled code and graphs.

It covers products, attention, embeddings and norms. Experts' bytes are the fewest that a step could
read. A model with other heavy layers, such as recurrent ones, gets no cost rather than a part.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from otel_opscope.engines.torch.eager.costing import call_cost
from otel_opscope.engines.torch.eager.layers import EXPERTS, LINEAR, Role, layer_role
from otel_opscope.engines.torch.eager.operands import describe, narrow_dtype, product_widths
from otel_opscope.engines.torch.eager.probes import Plan
from otel_opscope.engines.torch.served.layers import Library, head_of, is_only_inside, shape_of
from otel_opscope.engines.torch.step_costs.gaps import is_matrix
from otel_opscope.engines.torch.step_costs.learner import CostLearner
from otel_opscope.engines.torch.tensors import own_parameters, total_bytes
from otel_opscope.ops.formulas import Cost, Growing
from otel_opscope.ops.step_cost import LinearCost

ATTENTION = "FusedAttention"
_EMBEDDING, _NORMS = "aten::embedding", ("aten::layer_norm", "aten::rms_norm")
# Weights with no formula may be this share of a block's, before a sum without them is no cost.
_NEGLIGIBLE = 0.01
# Enough that a rank's share of their experts is a whole number.
_MANY_ROWS = 1024


class ServedCosts(CostLearner):
    """A served model's costs. The server gives each batch's lengths, so they are learnt once."""

    is_causal, has_experts = True, False

    def refresh(self, plan: Plan | None, *, is_held: bool) -> None:
        pass

    def learn(
        self, model: nn.Module, library: Library, dtype: torch.dtype, has_draft_model: bool
    ) -> None:
        """`dtype` is that of the activations. A draft model runs in each step, for unknown work."""
        self.learnt_for, survey = library, _Survey(library, dtype)
        survey.add_model(model)
        if has_draft_model:
            survey.gaps.add("DraftModel")
        self.is_causal, self.has_experts = survey.is_causal, survey.has_experts
        self.no_formula = frozenset(survey.gaps)
        if survey.gaps:
            why = f"we have no formula for its {', '.join(sorted(survey.gaps))}"
            library.features.miss("step_cost", why)
            return
        self.knows_layers = True
        self.costs.set_linear(survey.cost.flops, survey.cost.bytes, survey.window)
        weight = max(model.parameters(), key=torch.Tensor.numel)
        self.costs.run_on(str(weight.device), sorted(survey.dtypes))


class _Survey:
    """Adds up the costs of a model's layers, and names in `gaps` those that have no formula."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self._library, self._dtype = library, dtype
        self.cost, self.window, self.is_causal, self.has_experts = LinearCost(), 0, True, False
        self.gaps: set[str] = set()
        self.dtypes: set[str] = {describe(dtype)}

    def add_model(self, model: nn.Module) -> None:
        """Adds the blocks, embedding and head. The rest, such as a vision tower, need not run."""
        lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        stack = next((each for each in lists if any(map(self._attends, each.modules()))), None)
        if stack is None:
            self.gaps.add(ATTENTION)
            return
        for block in stack:
            if any(True for _ in block.parameters()):  # or it is another pipeline stage's
                self._add_block(block)
        trunk = next(each for each in model.modules() if stack in each.children())
        for layer, role in self._layers(model):
            is_table = role.op == _EMBEDDING and type(layer).__name__ != "ParallelLMHead"
            if role.brick == "LmHead":
                self._add(layer, role, "logit_rows")
            elif (is_table or role.op in _NORMS) and layer in trunk.children():
                self._add(layer, role, "positions")

    def _add_block(self, block: nn.Module) -> None:
        layers = dict(self._layers(block))
        # Latent attention is costed with its projection, and experts with what only they hold.
        parts = {
            part
            for layer, role in layers.items()
            for part in layer.modules()
            if part is not layer and (role.brick == ATTENTION or is_only_inside(part, layer))
        }
        attention = defaultdict(list)
        for layer, role in layers.items():
            if role.brick == ATTENTION:
                attention[getattr(layer, "layer_id", layer)].append((layer, role))
            elif layer not in parts:
                self._add(layer, role, "positions")
        for ways in attention.values():
            self._add_attention(ways)
        known = {id(weight) for layer in layers for weight in layer.parameters()}
        left_out = total_bytes(x for x in block.parameters() if is_matrix(x) and id(x) not in known)
        if not attention or left_out > _NEGLIGIBLE * total_bytes(block.parameters()):
            self.gaps.add(type(block).__name__)

    def _add(self, layer: nn.Module, role: Role, term: str) -> None:
        if (widths := self._widths(layer, role)) is None:
            return
        one, many = (self._cost_of(layer, role, rows, *widths) for rows in (1, _MANY_ROWS))
        if not (isinstance(one, Cost) and isinstance(many, Cost)):
            self.gaps.add(role.brick)
            return
        moved = (many.bytes - one.bytes) / (_MANY_ROWS - 1)
        if role.op == EXPERTS.op:  # every token may choose the same experts
            self.has_experts, moved = True, 2 * widths[0] * self._dtype.itemsize
        self.cost.add(term, (many.flops or 0) / _MANY_ROWS, moved)
        self.cost.add("pass", 0, max(0, one.bytes - moved))
        self.dtypes.update(filter(None, map(narrow_dtype, layer.modules())))

    def _add_attention(self, ways: list[tuple[nn.Module, Role]]) -> None:
        """Adds the cheapest of a layer's ways to attend, since a step takes only one."""
        terms = []
        for layer, role in ways:
            one, two = (self._cost_of(layer, role, rows, 1, 1) for rows in (1, 2))
            if not (isinstance(one, Growing) and isinstance(two, Growing)):
                self.gaps.add(ATTENTION)
                return
            moved = two.fixed[1] - one.fixed[1]
            terms.append((one.fixed[0], moved, one.fixed[1] - moved, *one.each_token))
            window = one.window or 0
        if window and self.window not in (0, window):
            self.gaps.add(ATTENTION)
        kind = getattr(layer, "attn_type", "")
        self.is_causal &= getattr(kind, "value", kind) != "encoder_only"
        self.window, prefix = window or self.window, "window_" if window else ""
        flops, moved, once, each_pair, each_key = map(min, zip(*terms, strict=True))
        self.cost.add("positions", flops, moved)
        self.cost.add("pass", 0, once)
        self.cost.add(f"{prefix}pairs", each_pair, 0)
        self.cost.add(f"{prefix}keys", 0, each_key)

    def _cost_of(self, layer: nn.Module, role: Role, rows: int, k: int, n: int) -> object:
        """A layer's cost by the formula of its brick, on tensors with shapes and no values."""
        empty = partial(torch.empty, device="meta", dtype=self._dtype)
        source = empty(rows, dtype=torch.int64) if role.op == _EMBEDDING else empty(rows, k)
        cost = call_cost(role)
        return cost and cost(layer, (source,), None, empty(rows, n))

    def _widths(self, layer: nn.Module, role: Role) -> tuple[int, int] | None:
        """What a row is as it goes in and comes out. None for a small op where that is unknown."""
        if role.brick == "LmHead":
            head = head_of(layer)
            return (head.embedding_dim, head.num_embeddings_per_partition) if head else (1, 1)
        if role.op == LINEAR.op:
            return shape_of(layer)[::-1] if hasattr(layer, "input_size") else product_widths(layer)
        if role.op == _EMBEDDING:
            return 1, layer.embedding_dim
        if role.op == EXPERTS.op:
            config = getattr(layer, "moe_config", None)
            width = config.hidden_dim_unpadded if config else layer.hidden_size_unpadded
            return width, width
        weights = own_parameters(layer) if role.op in _NORMS else []
        return (weights[0].numel(), weights[0].numel()) if weights else None

    def _layers(self, module: nn.Module) -> Iterator[tuple[nn.Module, Role]]:
        """The layers that are ops. Of a LoRA layer, only its base: `Adapters` has the rest."""
        for layer in module.modules():
            if (role := layer_role(layer)) and role.op and "base_layer" not in layer._modules:
                yield layer, role

    def _attends(self, layer: nn.Module) -> bool:
        role = self._library.role_of(layer)
        return bool(role and role.op and role.brick == ATTENTION)
