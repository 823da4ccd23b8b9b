"""Adds up the cost of each call of a module, from the ops that run in it.

Products are seen as ops, so a weight is counted however the model's code reaches it. Attention,
experts and recurrent layers are costed by what they must do, and not by what that code does.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from otel_opscope.data.workload import Gemm, WorkloadOp, gemms_of
from otel_opscope.engines.interface import Host
from otel_opscope.engines.torch.eager.attention_costs import TRANSFORMERS_ARGUMENTS
from otel_opscope.engines.torch.eager.costing import call_cost
from otel_opscope.engines.torch.eager.layers import Role
from otel_opscope.engines.torch.eager.operands import describe
from otel_opscope.engines.torch.tensors import named_arguments, tensors_in
from otel_opscope.engines.transformers.meta_model import recurrence
from otel_opscope.engines.transformers.meta_model.attention import Attention, latent_rank
from otel_opscope.engines.transformers.meta_model.dispatch import Watch, aten
from otel_opscope.engines.transformers.meta_model.weights import Weight, routed_experts
from otel_opscope.ops import formulas
from otel_opscope.ops.formulas import Cost
from otel_opscope.ops.operand import Operand

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_LOOK_UPS = (aten.embedding, aten.index, aten.index_select, aten.gather)
_ROTATES = re.compile(r"_?apply_\w*(rotary|rope)\w*")
_GLUE = ("Residual", "AttentionGlue", "Activation")


def _is_indexer(module: nn.Module) -> bool:
    """Whether the module chooses the keys that sparse attention sees."""
    return type(module).__name__.endswith("Indexer")


@dataclass(eq=False)
class _Call:
    """The sums of one open call of a module."""

    module: nn.Module
    brick: str | None
    inputs: list[Tensor]
    flops: int = 0
    moved: int = 0
    """Bytes other than those of weights."""
    read: dict[Weight, Fraction] = field(default_factory=dict)
    """The share of each weight."""
    gemms: list[Gemm] = field(default_factory=list)
    weightless: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The operands of its products that have no weights."""
    is_partial: bool = False

    @property
    def rows(self) -> int:
        return int(self.inputs[0].numel() // self.inputs[0].shape[-1])

    def add(self, cost: Cost | None) -> None:
        self.is_partial |= cost is None
        if cost:
            self.flops, self.moved = self.flops + (cost.flops or 0), self.moved + cost.bytes
            self.gemms += gemms_of(cost.shape)


class Tally:
    """Turns the module calls and ops of a pass on the meta device into bricks with costs."""

    def __init__(
        self,
        model: Any,
        roles: dict[nn.Module, Role],
        weights: dict[Tensor, Weight],
        plain: Operand,
        cache_bits: int,
    ) -> None:
        self._model, self._roles, self._weights = model, roles, weights
        self._like, self._watch = plain.shaped, Watch(weights.values(), self._on_op)
        self._new_attention = partial(
            Attention, plain=plain, cache_bits=cache_bits, distinct=self._watch.distinct
        )
        self._calls: list[_Call] = []
        self._repeats = 0
        """Inside a recurrent layer, the tokens that its one token stands for."""
        self._written = 0
        self._selected: int | None = None
        self.begin(0)

    def begin(self, past: int) -> None:
        self._ops: list[WorkloadOp] = []
        self.attention = self._new_attention(past)

    @property
    def ops(self) -> list[WorkloadOp]:
        """The pass's bricks. Glue has no cost, and is left out of a brick whose other calls have
        one.
        """
        costed = {op.name for op in self._ops if op.flops is not None}
        return [x for x in self._ops if x.flops is not None or x.is_partial or x.name not in costed]

    @contextmanager
    def listening(self) -> Iterator[None]:
        host, modules = Host("shapes"), list(self._model.modules())
        with ExitStack() as undo:
            undo.callback(host.undo)
            for module in modules:
                vars(module)["forward"] = partial(self._forward, module, module.forward)
                undo.callback(vars(module).pop, "forward")
            for file in {sys.modules[type(each).__module__] for each in modules}:
                for name, function in list(vars(file).items()):
                    if name.endswith("eager_attention_forward"):
                        host.replace(file, name, self._attend)
                    elif _ROTATES.fullmatch(name):
                        host.replace(file, name, partial(self._rotate, function))
            masks = ALL_MASK_ATTENTION_FUNCTIONS
            masks["eager"] = partial(self._make_mask, masks["eager"])
            undo.callback(masks.pop, "eager")
            host.replace(transformers.Cache, "update", self._noting_writes())
            # Older transformers ask this of the meta device, where torch raises.
            host.replace(torch, "is_autocast_enabled", lambda *_: False)
            with torch.no_grad(), self._watch:
                yield

    def _forward(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        role = self._roles.get(module)
        call = _Call(module, role.brick if role else None, list(tensors_in((args, kwargs))))
        for tensor in module.parameters(recurse=False):
            self._weights[tensor].used = Fraction(1)
        self._calls.append(call)
        repeats = self._repeats
        has_experts = not repeats and routed_experts(module) > 0  # a recurrence stacks its heads
        if has_experts and self._route(call):
            result = torch.empty_like(call.inputs[0])
        elif recurrence.is_mixer(module) and not repeats:
            call.brick, self._repeats = recurrence.BRICK, call.inputs[0].shape[1]
            result = recurrence.run_first_token(forward, call.inputs[0], args, kwargs)
        else:
            result = forward(*args, **kwargs)
        self._settle_weightless(call)
        self._calls.pop()
        if _is_indexer(module):
            chosen = (x for x in tensors_in(result) if x.dtype in (torch.int32, torch.int64))
            self._selected = max((each.shape[-1] for each in chosen), default=None)
        formula = call_cost(role) if role and not (call.gemms or has_experts) else None
        if role and formula and isinstance(cost := formula(module, args, kwargs, result), Cost):
            held = sum(each.nbytes for each in module.parameters(recurse=False))
            self._add(role.brick, cost._replace(bytes=cost.bytes - held), held)
        else:
            self._finish(call)
        self._repeats = repeats
        return result

    def _finish(self, call: _Call) -> None:
        brick = call.brick
        if not (call.flops or call.read or call.is_partial):
            self._ops += [WorkloadOp(brick)] if brick else []
            return
        if brick is None or brick in _GLUE:
            product = "Linear" if call.read else "MatMul"
            brick = product if call.gemms else type(call.module).__name__
        sizes = [(weight.stored_bytes, share) for weight, share in call.read.items()]
        largest = max(call.read, key=lambda weight: weight.elements, default=None)
        self._add(
            brick,
            Cost(call.flops, call.moved),
            round(sum((size or 0) * share for size, share in sizes)),
            call.gemms,
            dtype=largest.format.computes_in if largest else "",
            is_partial=call.is_partial or any(size is None for size, _ in sizes),
        )

    def _add(self, brick: str, cost: Cost, once: int = 0, gemms: Any = (), **rest: Any) -> None:
        """Adds one call of a brick. `once` is the bytes that do not grow with the tokens."""
        times = self._repeats or 1
        gemms = (*(each._replace(m=each.m * times, flops=each.flops * times) for each in gemms),)
        flops, moved = (cost.flops or 0) * times, cost.bytes * times + once
        op = WorkloadOp(brick, flops, moved, gemms, **rest)
        self._ops.append(op if flops or moved else WorkloadOp(brick, **rest))

    def _on_op(self, op: Any, inputs: list[Tensor], args: Any, result: Any) -> None:
        if not self._calls:
            return
        call, weights = self._calls[-1], [*map(self._watch.weight_in, inputs)]
        if op in _PRODUCTS and not any(weights[-2:]):
            call.weightless.append((inputs[-2], inputs[-1]))
        if not any(weights):
            return
        is_product = op is aten.convolution.default or (op in _PRODUCTS and any(weights[-2:]))
        is_look_up = op.overloadpacket in _LOOK_UPS
        for tensor, weight in zip(inputs, weights, strict=True):
            if weight and weight.elements:
                elements = min(
                    self._watch.distinct(tensor), result.numel() if is_look_up else sys.maxsize
                )
                share = call.read.get(weight, 0) + Fraction(elements, weight.elements)
                call.read[weight], weight.used = min(share, Fraction(1)), Fraction(1)
                weight.is_multiplied |= is_product
        if op is aten.convolution.default:
            call.add(self._convolution(args, result))
        elif is_product:
            call.add(self._product(call, *inputs[-2:], has_bias=len(inputs) > 2))
        elif torch.Tag.pointwise in op.tags:
            call.flops += 0 if self._repeats or all(weights) else result.numel()
        elif not (is_look_up or all(weights) or op is aten.cat.default):
            call.is_partial |= any(each and len(each.shape) > 1 for each in weights)

    def _product(self, call: _Call, left: Tensor, right: Tensor, *, has_bias: bool) -> Cost | None:
        source, weight = left.shape, right.shape
        if not self._watch.weight_in(right):
            source, weight = right.mT.shape, left.mT.shape
        # Latents that are in the cache are never expanded again.
        if (
            len(self._calls) > 1
            and len(source) == 2
            and latent_rank((block := self._calls[-2]).module)
        ):
            source = min(source[0], block.rows), source[1]
        unread = self._like(*weight)._replace(stored_bytes=0)
        return formulas.product(self._like(*source), unread, self._like(0) if has_bias else None)

    def _convolution(self, args: Any, out: Tensor) -> Cost | None:
        source, weight, bias, _, _, _, transposed, *_ = args
        if self._repeats:  # only the new position, though the code also runs over earlier ones
            source, out = source[..., :1], out[..., :1]
        unread = self._like(*weight.shape)._replace(stored_bytes=0)
        shift = None if bias is None else self._like(0)
        return formulas.convolution(
            self._like(*source.shape), unread, shift, self._like(*out.shape), transposed
        )

    def _settle_weightless(self, call: _Call) -> None:
        """Costs a call's products that have no weights: as attention, an indexer's, or plain ones.

        Those of a recurrence or a table of angles are only one way to work those out, and are left
        out.
        """
        products = call.weightless
        if not products or self._repeats or call.brick == "RopeEmbedding":
            return
        if indexers := [each for each in self._calls if _is_indexer(each.module)]:
            queries = indexers[0].inputs[0].shape[-2]
            for each in products:
                cost = self.attention.index_cost(*each, queries, is_first=each is products[0])
                self._add("AttentionIndexer", cost)
            return
        (query, key), (scores, value) = products[0], products[-1]
        attends = call.brick in ("FusedAttention", "AttentionGlue") and len(products) > 1
        if attends and scores.shape == (*query.shape[:-1], key.shape[-1]):  # written out in full
            self._attention(call, query, key.mT, value, call.inputs, {})
            products = products[1:-1]
        for left, right in products:
            call.add(formulas.product(self._like(*left.shape), self._like(*right.shape)))

    def _attend(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        given, call = named_arguments(TRANSFORMERS_ARGUMENTS, args, kwargs), self._calls[-1]
        query, key, value, mask = (
            given["query"],
            given["key"],
            given["value"],
            given.get("attention_mask"),
        )
        masks = None if mask is None else [mask, *call.inputs]
        self._attention(call, query, key, value, masks, given)
        batch, heads, queries, _ = query.shape
        return query.new_empty(batch, queries, heads, value.shape[-1]), None

    def _attention(
        self, call: _Call, query: Tensor, key: Tensor, value: Tensor, masks: Any, given: Any
    ) -> None:
        """Costs one layer's attention. With no masks at all, a query sees every key."""
        block, config = call.module, self._model.config
        is_decoder = self._model.can_generate() and not config.is_encoder_decoder
        reach = self.attention.reach(
            masks or (),
            query.shape[-2],
            key.shape[-2],
            causal=masks is not None and getattr(block, "is_causal", is_decoder),
            window=given.get("sliding_window"),
        )
        indices = given.get("indices")
        selected = self._selected if indices is None else indices.shape[-1]
        reach = self.attention.sparse(block, reach, selected)
        for brick, cost in self.attention.costs(
            block, query, key, value, reach, self._written
        ).items():
            self._add(brick, cost)
        self._written, self._selected = 0, None

    def _make_mask(self, make: Any, **kwargs: Any) -> Any:
        if (mask := make(**kwargs)) is not None:
            self.attention.note_mask(mask, kwargs["mask_function"])
        return mask

    def _noting_writes(self) -> Callable[..., Any]:
        update = transformers.Cache.update

        def noting(cache: Any, *args: Any, **kwargs: Any) -> Any:
            self._written = next(tensors_in((args, kwargs))).shape[-2]
            return update(cache, *args, **kwargs)

        return noting

    def _rotate(self, rotate: Any, /, *args: Any, **kwargs: Any) -> Any:
        before, result = len(self._ops), rotate(*args, **kwargs)
        del self._ops[before:]  # it may have called another of its kind
        source, *others = describe(list(tensors_in((args, kwargs))))
        turned = self._like(sum(each.numel() for each in tensors_in(result)))
        self._add(
            "RopeEmbedding", formulas.elementwise("RopeEmbedding", source, turned, others=others)
        )
        return result

    def _route(self, call: _Call) -> bool:
        """Costs the experts that tokens are sent to. False if every token goes to all of them."""
        count, block = routed_experts(call.module), self._calls[-2]
        routes = next((each for each in call.inputs if not each.is_floating_point()), None)
        weights = [self._weights[each] for each in call.module.parameters()]
        config = self._model.config.get_text_config()
        # With a column for each expert, routes are a mask, unless a token goes to them all.
        mask_width = None if count in (1, getattr(config, "num_experts_per_tok", None)) else count
        if routes is not None and routes.dim() == 2 and routes.shape[1] != mask_width:
            tokens, chosen = routes.shape
        elif routes is not None:
            call.brick, call.is_partial = "MoeExperts", True
            for weight in weights:
                weight.used = None
            return True
        elif call.rows == count * block.rows and hasattr(block.module, "top_k"):
            tokens, chosen = block.rows, block.module.top_k  # the code runs all, and keeps a few
        else:
            return False
        # Some models also route to experts that do nothing.
        idle = getattr(config, "zero_expert_num", None) or 0
        share = Fraction(chosen, count + idle)
        rows = max(1, round(tokens * count * share))
        hit = max(1, round(count * (1 - (1 - float(share)) ** tokens)))
        call.brick, call.moved = (
            "MoeExperts",
            2 * self._like(tokens, call.inputs[0].shape[-1]).stored_bytes,
        )
        for weight in weights:
            call.read[weight], weight.used = Fraction(hit, count), share
            if len(weight.shape) == 3:
                _, n, k = weight.shape
                call.gemms.append(Gemm(-(-rows // hit), k, n, hit, 2 * rows * k * n))
            call.flops += rows * (weight.elements // count) * (2 if len(weight.shape) == 3 else 1)
        return True
