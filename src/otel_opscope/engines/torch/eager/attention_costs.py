"""The cost of attention, from the query-key pairs that its mask allows."""

import weakref
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from otel_opscope.engines.torch.eager.operands import as_rows, describe, is_sharded
from otel_opscope.engines.torch.tensors import has_values, named_arguments, total_bytes
from otel_opscope.ops.formulas import Allowed, Cost, Growing, total
from otel_opscope.ops.operand import UNKNOWN
from otel_opscope.ops.table import op_rule

_ATTENTION = op_rule("aten::scaled_dot_product_attention")
# Additive masks hide a pair with the dtype's minimum, infinity, or, in older models, this.
_HIDDEN = -1e4 * 0.99
_SDPA = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
TRANSFORMERS_ARGUMENTS = ("module", "query", "key", "value", "attention_mask")
_MULTIHEAD = ("query", "key", "value", "key_padding_mask", "need_weights", "attn_mask")

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any] | None


class AttentionCosts:
    """Costs calls of attention functions, and remembers the last mask that it read."""

    def __init__(self, groups_by_width: Mapping[int, int]) -> None:
        """`groups_by_width` says, for each query width, how many query heads share one key head."""
        self._groups_by_width = groups_by_width
        self._last_mask: tuple[weakref.ref[Tensor], object, Allowed] | None = None
        self._last_call: tuple[object, Any, Any] = None, None, None

    def forget_mask(self) -> None:
        """Forgets the mask. Layers share one in a step, but it may be rewritten for the next."""
        self._last_mask, self._last_call = None, (None, None, None)

    def for_alike_layers(self, use: str, costing: Callable[..., Any]) -> Callable[..., Any]:
        """Gives the last answer again while a step's layers are alike, as nearly all are."""
        first, mask_name = (0, "attn_mask") if use == "sdpa" else (1, "attention_mask")

        def remembered(_: None, args: Arguments, kwargs: Any, result: Any) -> Any:
            given: tuple[Any, ...] = *args[first:], kwargs.get(mask_name), None, None, None
            query, key, value, mask, *rest = given
            are_plain = len(rest) > 2 and type(query) is type(key) is type(value) is Tensor
            if not are_plain or query.is_nested or not (mask is None or type(mask) is Tensor):
                return costing(_, args, kwargs, result)
            causal = rest[1], kwargs.get("is_causal"), first and getattr(args[0], "is_causal", True)
            call = use, query.shape, query.dtype, key.shape, key.stride(), value.shape, causal
            last, last_mask, answer = self._last_call
            has_same_mask = last_mask is None if mask is None else last_mask and last_mask() is mask
            if not (has_same_mask and last == call):
                answer = costing(_, args, kwargs, result)
                self._last_call = call, None if mask is None else weakref.ref(mask), answer
            return answer

        return remembered

    def cost(
        self, use: str, _: None, args: Arguments, kwargs: Keywords, result: Any
    ) -> Cost | Growing | None:
        """Costs a call of torch's function, whose use is `sdpa`, or of one of transformers'."""
        given = named_arguments(_SDPA if use == "sdpa" else TRANSFORMERS_ARGUMENTS, args, kwargs)
        query, key, value = map(given.get, _SDPA[:3])
        if not (isinstance(query, Tensor) and isinstance(key, Tensor)):
            return None
        if query.is_nested:
            sequences = zip(*(given[name].unbind() for name in _SDPA[:3]), strict=True)
            each_given = ({**given, **dict(zip(_SDPA, each, strict=False))} for each in sequences)
            return total(self.cost(use, None, (), each, None) for each in each_given)
        mask = given.get("attn_mask" if use == "sdpa" else "attention_mask")
        causal, queries = use == "sdpa" and given.get("is_causal"), query.shape[-2]
        if use == "transformers_sdpa" and mask is None and queries > 1:
            causal = given.get("is_causal")
            causal = getattr(given["module"], "is_causal", True) if causal is None else causal
        if mask is not None:
            mask = self.allowed(mask, queries, key.shape[-2]) or UNKNOWN
        operands = describe(query), describe(key), describe(value), bool(causal), mask
        named = dict(zip(("source", "key", "value", "causal", "mask"), operands, strict=True))
        named["groups_by_width"] = self._groups_by_width if use == "sdpa" else None
        return _ATTENTION.cost(named)

    def allowed(self, mask: Any, queries: int, keys: int) -> object:
        """What the mask allows, or None if it cannot be read."""
        last = self._last_mask
        if last and last[0]() is mask and last[1] == (queries, keys):
            return last[2]
        if not has_values(mask) or mask.dim() < 2:
            return None
        allowed = _count(_visible(mask[..., :keys]), queries, keys)
        self._last_mask = (weakref.ref(mask), (queries, keys), allowed)
        return allowed


def multihead(module: nn.Module, args: Arguments, kwargs: Keywords, result: Any) -> Cost | None:
    """Costs `nn.MultiheadAttention` as one call: its four projections and the attention between."""
    given = named_arguments(_MULTIHEAD, args, kwargs)
    distinct = {id(given[name]): as_rows(given[name]) for name in _MULTIHEAD[:3]}
    query, key, value = (distinct[id(given[name])] for name in _MULTIHEAD[:3])
    if UNKNOWN in describe([query, key, value]) or is_sharded(module):
        return None
    length = 1 if module.batch_first and query.dim() == 3 else 0
    queries, keys, width = query.shape[length], key.shape[length], module.embed_dim
    query_rows, key_rows = query.numel() // width, key.numel() // module.kdim
    if not (query_rows and key_rows):
        return None
    if given["query"].is_nested:
        pairs = encoder_pairs(given["query"], None, None)
    else:
        masks = given.get("attn_mask"), given.get("key_padding_mask")
        pairs = _pairs(query_rows // queries, queries, keys, *masks)
    if pairs is None:
        return None
    flops = 4 * width * (pairs + query_rows * ((module.bias_k is not None) + module.add_zero_attn))
    flops += 2 * width * (2 * query_rows * width + key_rows * (module.kdim + module.vdim))
    flops += 2 * width * (query_rows + key_rows) * (module.in_proj_bias is not None)
    moved = sum(each.nbytes for each in distinct.values()) + query.nbytes
    return Cost(flops, moved + total_bytes(module.parameters()))


def encoder_pairs(source: Tensor, mask: Tensor | None, mask_type: int | None) -> int | None:
    """The query-key pairs of a head in one of torch's fast paths. Type 1 is a mask of padding."""
    if source.is_nested:
        return sum(len(each) ** 2 for each in source.unbind())
    batch, length = source.shape[:2]
    return _pairs(batch, length, length, *((None, mask) if mask_type == 1 else (mask, None)))


def _pairs(batch: int, queries: int, keys: int, of_pairs: Any, of_keys: Any) -> int | None:
    """What the two masks of torch's layers allow, in one head. In these, True hides."""
    visible = torch.ones(1, 1, 1, 1, dtype=torch.bool, device="cpu")
    for mask, shape in ((of_pairs, (queries, keys)), (of_keys, (1, keys))):
        if mask is not None:
            if not has_values(mask):
                return None
            mask = ~mask if mask.dtype == torch.bool else _visible(mask).expand_as(mask)
            visible = visible & mask.reshape(batch if mask.numel() > prod(shape) else 1, -1, *shape)
    allowed = _count(visible, queries, keys)
    return batch * allowed.pairs // allowed.grids


def _visible(mask: Tensor) -> Tensor:
    # An expanded mask is read once, not once for each head.
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    return mask if mask.dtype == torch.bool else mask > _HIDDEN


def _count(visible: Tensor, queries: int, keys: int) -> Allowed:
    rows, columns = visible.shape[-2:]
    across = keys // max(1, columns)
    pairs = int(visible.count_nonzero()) * across
    seen_keys = pairs if rows == 1 else int(visible.any(-2).count_nonzero()) * across
    return Allowed(pairs * (queries // max(1, rows)), seen_keys, prod(visible.shape[:-2]))
