"""Gives each module of a model its brick. A block is named for the inline code that it runs.

Modules are known by their types, their layers' widths and what their `forward` calls. One that fits
no brick is named after its class.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from otel_opscope.engines.torch.compilation import came_from_dynamo, is_compiled, is_scripted
from otel_opscope.engines.torch.eager import projections
from otel_opscope.engines.torch.eager.bytecode import code_of, values_named_by
from otel_opscope.engines.torch.eager.layers import (
    ATTENTION_CALLS,
    EXPERTS,
    LINEAR,
    Role,
    does_nothing,
    expert_count,
    is_linear,
    layer_role,
    runs_package,
)
from otel_opscope.engines.torch.eager.operands import linear_widths
from otel_opscope.engines.torch.tensors import child_or_self, own_parameters

_ATTENTION = re.compile("attention|attn", re.I)
_LISTS = (nn.ModuleList, nn.ModuleDict)
Found = dict[nn.Module, tuple[str, Role | None]]


class Roles:
    """Surveys a model once, and holds each module's path and role."""

    def __init__(
        self, model: nn.Module, *, times_attention: bool, enters_compiled: bool = False
    ) -> None:
        """With `times_attention`, attention functions are bricks apart from their callers."""
        self.found: Found = {}
        """Each module that may be called from Python: its path, and its role if it has one."""
        self.groups_by_width: dict[int, int] = {}
        self._model, self._times_attention = model, times_attention
        self._enters_compiled = enters_compiled
        self._products = dict.fromkeys(_output_heads(model), "LmHead")
        self._visit(model, "", None)

    @property
    def callers(self) -> list[nn.Module]:
        """The modules whose cost, if they have one, does not include the functions they call."""
        return [each for each, (_, role) in self.found.items() if not (role and role.op)]

    @property
    def calls_compiled_code(self) -> bool:
        return any(came_from_dynamo(x) for each in self.callers for x in values_named_by(each))

    def _visit(self, module: nn.Module, path: str, within: str | None) -> None:
        """Gives a module and its parts roles. All `within` an adapter or experts is that brick."""
        if module in self.found or does_nothing(module):
            return
        role = Role(_source_name(module)) if self._is_opaque(module) else layer_role(module)
        if role is not None:
            self.found[module] = (path, self._place(module, role, within))
            if role.op == LINEAR.op:
                for name, child in module.named_children():
                    if any(map(is_linear, child.modules())):
                        self._visit(child, f"{path}.{name}".lstrip("."), "Adapter")
            return
        experts = _experts_of(module)
        role = self._block_role(module, experts)
        self.found[module] = (path, Role(within) if within and role else role)
        for name, child in module.named_children():
            inner = within
            if "base_layer" in module._modules and name != "base_layer":
                inner = "Adapter"
            elif child is experts:
                inner = "MoeExperts"
            self._visit(child, f"{path}.{name}".lstrip("."), inner)

    def _is_opaque(self, module: nn.Module) -> bool:
        return is_scripted(module) if self._enters_compiled else is_compiled(module)

    def _place(self, module: nn.Module, role: Role, within: str | None) -> Role:
        if self._is_opaque(module):
            return role
        if within:
            # As in stacked experts, only the products are costed.
            return role.named(within) if role.op in (LINEAR.op, EXPERTS.op) else Role(within)
        brick = self._products.get(module)
        return (role if role.op == LINEAR.op else LINEAR).named(brick) if brick else role

    def _block_role(self, block: nn.Module, experts: nn.Module | None) -> Role | None:
        """Names a block's linear layers, and gives the role of its own inline code, if any."""
        if "base_layer" in block._modules:
            return Role("Adapter")
        found, code = projections.projections_of(block), code_of(block)
        own_name = Role(type(block).__name__)
        if experts is not None:
            self._name(dict.fromkeys(_routers(block, experts), "MoeRouter"))
            return Role("MoeRouter")
        if attends(block):
            self._name(projections.attention_names(found))
            if groups := projections.query_groups(found):
                agreed = self.groups_by_width.get(groups[0], groups[1]) == groups[1]
                self.groups_by_width[groups[0]] = groups[1] if agreed else 1
            apart = self._times_attention and code.mentions(*ATTENTION_CALLS)
            return Role("AttentionGlue" if apart else "FusedAttention")

        children = list(block.children())
        holds_attention = any(map(_is_attention, children))
        feed_forward = projections.feed_forward_names(block, found)
        self._name(feed_forward)
        if holds_attention and _ATTENTION.search(own_name.brick):
            self._name({each.layer: "OutputProjection" for each in found})
        is_trunk = isinstance(block, (*_LISTS, nn.Sequential)) or any(
            isinstance(child, _LISTS) for child in children
        )
        if is_trunk or hasattr(type(block), "base_model_prefix"):
            return None
        is_root = block is self._model
        has_own_work = projections.is_mixer(block, found) or runs_package(block)
        if (
            has_own_work
            or code.multiplies_matrices
            or code.mentions("weight")
            or own_parameters(block)
        ):
            return None if is_root else replace(own_name, category="FFN" if feed_forward else None)
        if feed_forward and not holds_attention and "+" not in code.operators:
            return Role("Activation")
        if is_root and not holds_attention:
            return None
        if any(isinstance(child, nn.Embedding) for child in children) and not found:
            return Role("Embedding")
        if "+" in code.operators or code.mentions("ffn_boundary"):  # SGLang's carries the residual
            return Role("Residual")
        if holds_attention and _ATTENTION.search(own_name.brick):
            return Role("AttentionGlue")
        computes = code.operators & {"-", "*", "/"} or code.mentions("torch", "F", "functional")
        return own_name if computes else None

    def _name(self, bricks: dict[nn.Module, str]) -> None:
        for layer, brick in bricks.items():
            self._products.setdefault(layer, brick)


def _source_name(compiled: nn.Module) -> str:
    source = child_or_self(compiled, "_orig_mod")
    return str(getattr(source, "original_name", type(source).__name__))


def attends(block: nn.Module) -> bool:
    """Whether a block's own code computes attention."""
    code = code_of(block)
    if code.mentions(*ATTENTION_CALLS):
        return True
    found, is_so_named = projections.projections_of(block), _ATTENTION.search(type(block).__name__)
    if code.multiplies_matrices and code.mentions("softmax"):
        return bool(is_so_named) or len(found) > 1
    # It may leave that to a helper whose code we cannot find, as diffusers does.
    leads = is_so_named and projections.names_its_inputs(found)
    return bool(leads) and not any(map(_is_attention, block.children()))


def _is_attention(module: nn.Module) -> bool:
    return _ATTENTION.search(type(module).__name__) is not None or attends(module)


def _experts_of(block: nn.Module) -> nn.Module | None:
    """The child that holds the experts, if this block routes tokens among some."""
    for name, child in block.named_children():
        if expert_count(child):
            return child
        chooses = "expert" in name or code_of(block).mentions("topk")
        if isinstance(child, _LISTS) and chooses and any(_routers(block, child)):
            return child
    return None


def _routers(block: nn.Module, experts: nn.Module) -> Iterator[nn.Module]:
    count = expert_count(experts) or len(experts._modules)
    for child in block.children():
        for part in () if child is experts else (child, *child.children()):
            if is_linear(part):
                widths = linear_widths(part)
                if widths and widths[1] == count:
                    yield part
            elif not part._modules and any(
                each.dim() == 2 and len(each) == count for each in own_parameters(part)
            ):
                yield part


def _output_heads(model: nn.Module) -> Iterator[nn.Module]:
    """Finds transformers' output embeddings, or elsewhere a last layer that mirrors the first."""
    modules = list(model.modules())
    declared = [each for each in modules if hasattr(type(each), "get_output_embeddings")]
    heads = []
    for each in declared:
        try:
            heads.append(each.get_output_embeddings())
        except (AttributeError, NotImplementedError):
            continue
    if not declared:
        tables = [each for each in modules if isinstance(each, nn.Embedding)][:1]
        last = [each for each in modules if is_linear(each)][-1:]
        for table, layer in zip(tables, last, strict=False):
            if linear_widths(layer) == (table.embedding_dim, table.num_embeddings):
                heads.append(layer)
    for head in heads:
        if isinstance(head, nn.Module) and is_linear(head := child_or_self(head, "base_layer")):
            yield head
