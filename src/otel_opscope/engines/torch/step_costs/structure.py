"""Works out a model's cost from its layers alone, so that it holds compiled and on a GPU too.

That takes knowing how often each layer runs, and on how many rows. It is known for two kinds of
model: one stack of transformer blocks, and a chain of linear layers.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from otel_opscope.engines.torch.eager import operands, projections
from otel_opscope.engines.torch.eager.bytecode import code_of
from otel_opscope.engines.torch.eager.costing import call_cost
from otel_opscope.engines.torch.eager.layers import ACTIVATION, EXPERTS, LINEAR, Role, expert_count
from otel_opscope.engines.torch.eager.operands import linear_widths, product_widths
from otel_opscope.engines.torch.eager.roles import Found, attends
from otel_opscope.engines.torch.tensors import child_or_self, own_parameters
from otel_opscope.ops.formulas import Cost, Growing, Paged
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.step_cost import LinearCost
from otel_opscope.ops.table import op_rule

_NORMS = ("aten::layer_norm", "aten::rms_norm", "aten::batch_norm")
_EMBEDDING = "aten::embedding"
_ROW_BY_ROW = frozenset(
    {"torch", "nn", "F", "functional", "relu", "gelu", "silu", "tanh", "sigmoid", "softmax"}
)


class Structure(NamedTuple):
    """A model's cost as a linear function of a step's counts, and what decides those counts."""

    cost: LinearCost
    is_causal: bool = False
    window: int = 0
    chain_width: int | None = None
    """For a chain, the width of a row of its input."""
    has_lm_head: bool = False


class _Unknown(Exception):
    """The model has a part whose cost does not follow from its layers."""


def structure_of(roles: Found, dtype: torch.dtype) -> Structure | None:
    """Works out a model's structure; None if it is of neither kind. `dtype` is the activations'."""
    survey = _Survey(roles, dtype)
    try:
        return survey.stack() if survey.blocks else survey.chain()
    except _Unknown:
        return None


class _Survey:
    """Adds up the cost of a model's layers. It raises `_Unknown` at any that does not fit."""

    def __init__(self, roles: Found, dtype: torch.dtype) -> None:
        self._dtype, self._cost = dtype, LinearCost()
        self._at = {path: module for module, (path, _) in roles.items()}
        self._layers = [
            (path, module, role)
            for module, (path, role) in roles.items()
            # An adapter may be merged or switched off, so only the base model is sure to run.
            if role and call_cost(role) and role.brick != "Adapter"
        ]
        self._costed: dict[object, tuple[Cost, Cost]] = {}
        self.blocks = {path: each for path, each in self._at.items() if _is_block(each, roles)}

    def stack(self) -> Structure:
        whole = next((x for x in self._at.values() if hasattr(type(x), "can_generate")), None)
        config = getattr(whole, "config", None)
        # An encoder beside a decoder, or layers that are shared, make these differ.
        if whole is None or getattr(config, "num_hidden_layers", None) != len(self.blocks):
            raise _Unknown
        trunk = _common_list(list(self.blocks), self._at)
        for path, layer, role in self._layers:
            is_per_position = path.startswith(trunk) or not self._is_head(path, role)
            term = "positions" if is_per_position else "logit_rows"
            if role.op == EXPERTS.op:
                self._add_stacked_experts(layer, config)
            elif role.brick == "MoeExperts":
                self._add(path, role, term, _chosen(config) / len(self._list_around(path)))
            else:
                self._add(path, role, term)
        causal = {getattr(each, "is_causal", whole.can_generate()) for each in self.blocks.values()}
        windows = [_window_of(config, at) for at in range(len(self.blocks))]
        if causal not in ({True}, {False}) or len({*windows} - {0}) > 1:
            raise _Unknown
        for block, window in zip(self.blocks.values(), windows, strict=True):
            self._add_attention(block, "window_" if window else "", True in causal)
        has_lm_head = any(role.brick == "LmHead" for _, _, role in self._layers)
        return Structure(self._cost, True in causal, max(windows), has_lm_head=has_lm_head)

    def chain(self) -> Structure:
        linear = [layer for _, layer, role in self._layers if role.op == LINEAR.op]
        widths = [_widths(layer) for layer in linear]
        if not widths or any(first[1] != second[0] for first, second in pairwise(widths)):
            raise _Unknown
        layers = {layer for _, layer, _ in self._layers}
        if not all(each in layers or _only_calls_its_parts(each) for each in self._at.values()):
            raise _Unknown
        for path, _, role in self._layers:
            if role.op == _EMBEDDING:
                raise _Unknown
            self._add(path, role, "positions")
        return Structure(self._cost, chain_width=widths[0][0])

    def _add(self, path: str, role: Role, term: str, share: float = 1.0) -> None:
        layer = self._at[path]
        if role.op not in (LINEAR.op, ACTIVATION.op, _EMBEDDING, *_NORMS):
            raise _Unknown
        if (widths := self._widths_at(path, role)) is None:
            return
        held = [(each.shape, each.dtype) for each in (*layer.parameters(), *layer.buffers())]
        alike = (type(layer), widths, *held)
        if alike not in self._costed:
            self._costed[alike] = self._one_row_and_two(layer, role, *widths)
        one, two = self._costed[alike]
        flops, moved = (two.flops or 0) - (one.flops or 0), two.bytes - one.bytes
        self._cost.add(term, share * flops, share * moved)
        self._cost.add("pass", 0, share * (one.bytes - moved))

    def _one_row_and_two(self, layer: nn.Module, role: Role, k: int, n: int) -> tuple[Cost, Cost]:
        """Costs a layer for one row and for two, by its brick's formula, on meta tensors."""
        costs, cost = [], call_cost(role)
        for rows in (1, 2):
            given = torch.int64 if role.op == _EMBEDDING else self._dtype
            source = torch.empty(rows, k, dtype=given, device="meta")
            out = torch.empty(rows, n, dtype=self._dtype, device="meta")
            if not isinstance(found := cost and cost(layer, (source,), None, out), Cost):
                raise _Unknown
            costs.append(found)
        return costs[0], costs[1]

    def _widths_at(self, path: str, role: Role) -> tuple[int, int] | None:
        """A row's widths going into a layer and out. None for a small op where they are unknown."""
        layer = self._at[path]
        if role.op == LINEAR.op:
            return _widths(layer)
        if role.op == _EMBEDDING:
            return 1, layer.embedding_dim
        if weights := own_parameters(layer) if role.op in _NORMS else []:
            return weights[0].numel(), weights[0].numel()
        siblings = self._siblings(path)
        widths = [found for each in siblings if (found := linear_widths(each))]
        if isinstance(self._parent(path), nn.Sequential):  # it takes what the last layer gave
            earlier = siblings[: siblings.index(layer)]
            width = next((found[1] for each in earlier[::-1] if (found := linear_widths(each))), 0)
        else:  # a feed-forward block narrows what it has activated, unless that is left to the next
            width = max((k for k, _ in widths), default=0) if len(widths) != 1 else widths[0][1]
        return (width, width) if width else None

    def _add_attention(self, block: nn.Module, prefix: str, is_causal: bool) -> None:
        found = projections.query_groups(projections.projections_of(block))
        if found is None:
            raise _Unknown
        # A query head's size does not matter: only the widths, and how many heads share a key.
        (query_width, groups), like = found, self._like
        key = like(1, 1, 1, query_width // groups)
        cost = op_rule("aten::scaled_dot_product_attention").cost(
            {
                "source": like(1, groups, 1, query_width // groups),
                **{"key": key, "value": key, "mask": Paged(None, 0)},
            }
        )
        if not isinstance(cost, Growing):
            raise _Unknown
        self._cost.add("positions", *cost.fixed)
        self._cost.add(f"{prefix}pairs", cost.each_token[0], 0)
        self._cost.add(f"{prefix}keys", 0, cost.each_token[1])
        names = code_of(block).names
        if any("rotary" in name or "rope" in name for name in names):
            self._add_op("opscope::rope", {"source": like(query_width + key.elements)})
        if is_causal and "update" in names:
            self._add_op("opscope::cache_update", {"others": [key, key]})

    def _add_stacked_experts(self, layer: nn.Module, config: Any) -> None:
        """Adds experts. All tokens may choose the same ones, so their bytes are a lower bound."""
        count, chosen = expert_count(layer), _chosen(config)
        if chosen > count or (stacked := operands.stacked_weights(layer)) is None:
            raise _Unknown
        rule, row = op_rule(EXPERTS.op), self._like(config.hidden_size)
        if fixed := rule.cost({**stacked, "routed_rows": 0, "experts_read": chosen}):
            self._cost.add("pass", *fixed[:2])
        routed = {"routed_rows": chosen, "experts_read": 0, "others": [row, row]}
        self._add_op("opscope::stacked_experts", {**stacked, **routed})

    def _add_op(self, name: str, given: dict[str, Any]) -> None:
        if isinstance(cost := op_rule(name).cost(given), Cost):
            self._cost.add("positions", cost.flops, cost.bytes)

    def _like(self, *shape: int) -> Operand:
        return Operand((), "", self._dtype.itemsize, 0).shaped(*shape)

    def _parent(self, path: str) -> nn.Module | None:
        return self._at.get(path.rpartition(".")[0]) if path else None

    def _siblings(self, path: str) -> list[nn.Module]:
        parent = self._parent(path)
        return [] if parent is None else [_base(each) for each in parent.children()]

    def _list_around(self, path: str) -> nn.ModuleList:
        while path := path.rpartition(".")[0]:
            if isinstance(holder := self._at.get(path), nn.ModuleList):
                return holder
        raise _Unknown

    def _is_head(self, path: str, role: Role) -> bool:
        """Whether a layer outside the stack sees only rows that get logits, or one a sequence."""
        is_beside_product = role.op == ACTIVATION.op and any(
            map(linear_widths, self._siblings(path))
        )
        return role.op == LINEAR.op or is_beside_product


def _only_calls_its_parts(block: nn.Module) -> bool:
    """Whether a block's code is sure to run each of its parts, on as many rows as it was given."""
    if type(block) in (nn.Sequential, nn.ModuleList):
        weighty = [each for each in block if next(each.parameters(), None) is not None]
        return len(set(weighty)) == len(weighty)  # one that is listed twice is surveyed once
    code = code_of(block)
    is_straight = code.operators.isdisjoint(("if", "[", "@"))
    return is_straight and block._modules.keys() == {*code.names} - _ROW_BY_ROW


def _is_block(module: nn.Module, roles: Found) -> bool:
    role = roles[module][1]
    is_so_named = role and not role.op and role.brick in ("FusedAttention", "AttentionGlue")
    return bool(is_so_named) and attends(module)


def _common_list(paths: list[str], at: dict[str, nn.Module]) -> str:
    """How the path of every layer in the stack begins."""
    parts = paths[0].split(".")
    for length in range(1, len(parts)):
        trunk = ".".join(parts[:length])
        holds_all = all(path.startswith(f"{trunk}.") for path in paths)
        if holds_all and isinstance(at.get(trunk), nn.ModuleList):
            return f"{trunk}."
    raise _Unknown


def _base(module: nn.Module) -> nn.Module:
    return child_or_self(module, "base_layer")


def _widths(layer: nn.Module) -> tuple[int, int]:
    if (widths := product_widths(layer)) is None or not widths[0]:
        raise _Unknown
    return widths


def _chosen(config: Any) -> int:
    if not isinstance(chosen := getattr(config, "num_experts_per_tok", None), int):
        raise _Unknown
    return chosen


def _window_of(config: Any, layer: int) -> int:
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    kind = kinds[layer] if kinds else "sliding_attention" if window else "full_attention"
    if kind not in ("sliding_attention", "full_attention"):
        raise _Unknown
    return int(window or 0) if kind == "sliding_attention" else 0
