"""The least that attention can cost, whichever way transformers happens to run it.

Meta tensors have no values, so a mask is known by the function that it was made from.
"""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from otel_opscope.engines.transformers.meta_model.dispatch import storage_of
from otel_opscope.ops import formulas
from otel_opscope.ops.formulas import Allowed, Cost
from otel_opscope.ops.operand import Operand

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def latent_rank(block: nn.Module) -> int:
    """The size of the one vector that latent attention caches for all its heads; else 0."""
    return int(getattr(block, "kv_lora_rank", 0)) if hasattr(block, "kv_b_proj") else 0


class Attention:
    """The attention of one pass, whose queries follow `past` tokens."""

    def __init__(
        self, past: int, plain: Operand, cache_bits: int, distinct: Callable[[Tensor], int]
    ) -> None:
        self.past, self._plain, self._distinct = past, plain, distinct
        self._cache_width = cache_bits / 8
        self._functions: dict[int, tuple[Tensor, MaskFunction]] = {}
        self._reaches: dict[tuple[int, int, int], Tensor] = {}
        self._caches: dict[int, tuple[Tensor, float]] = {}

    @property
    def cache_bytes(self) -> int:
        """The size of the cache. Layers that share their keys count once."""
        return round(sum(size for _, size in self._caches.values()))

    def note_mask(self, mask: Tensor, function: MaskFunction) -> None:
        self._functions[id(mask)] = mask, function

    def reach(
        self, masks: Iterable[Tensor], queries: int, keys: int, *, causal: bool, window: int | None
    ) -> Tensor:
        """How many keys each query sees: by the first of the masks that we know, or as told."""
        for mask in masks:
            if id(mask) in self._functions and mask.shape[-1] == keys:
                if (key := (id(mask), queries, keys)) not in self._reaches:
                    function = self._functions[id(mask)][1]
                    self._reaches[key] = _visible(function, self._positions(queries), keys)
                return self._reaches[key]
        if not causal:
            return torch.full((queries,), keys)
        return (self._positions(queries) + 1).clamp(max=min(keys, window or keys))

    def sparse(self, block: Any, reach: Tensor, selected: int | None) -> Tensor:
        """Narrows `reach` to the keys that an indexer selects, or adds the summaries beside a
        window.
        """
        if rate := getattr(getattr(block, "compressor", None), "compress_rate", None):
            summaries = (self._positions(len(reach)) + 1) // rate
            return reach + (summaries.clamp(max=selected) if selected else summaries)
        return reach.clamp(max=selected) if selected else reach

    def costs(
        self, block: Any, query: Tensor, key: Tensor, value: Tensor, reach: Tensor, written: int
    ) -> Mapping[str, Cost]:
        """Costs one layer, by brick. Shapes are (..., heads, tokens, size); `written` tokens were
        cached.
        """
        (*heads, queries, size), (keys, value_size) = query.shape, value.shape[-2:]
        key_heads = self._distinct(key) // (keys * size)
        is_one = (
            storage_of(key) == storage_of(value) and key.storage_offset() == value.storage_offset()
        )
        read = cached = size if is_one else size + value_size
        cached_heads = key_heads
        if rank := latent_rank(block):
            cached, cached_heads = rank + getattr(block, "qk_rope_head_dim", 0), heads[0]
            if queries == 1:  # the expansion is applied to the query and the result instead
                size, value_size, read, key_heads = cached, rank, cached, cached_heads
        pairs, like = int(reach.sum()), self._plain.shaped
        found = formulas.attention(
            like(prod(heads), queries, size),
            like(key_heads, keys, size),
            like(key_heads, keys, value_size),
            mask=Allowed(pairs, min(keys, pairs)),
            latent=like(read)._replace(stored_bytes=round(read * self._cache_width)),
        )
        assert isinstance(found, Cost)
        self._caches[storage_of(key)] = key, keys * cached_heads * cached * self._cache_width
        stored = written * cached_heads * cached * (self._plain.width + self._cache_width)
        return {"FusedAttention": found} | ({"KvCache": Cost(0, round(stored))} if written else {})

    def index_cost(self, left: Tensor, right: Tensor, queries: int, *, is_first: bool) -> Cost:
        """Costs one of an indexer's products. The first scores every earlier key, and keeps no
        scores.
        """
        seen = self.past + (queries + 1) / 2
        flops = round(2 * left.numel() * right.shape[-1] * seen / (self.past + queries))
        if not is_first:
            return Cost(flops, 0)
        keys = self._distinct(right) * self._cache_width
        self._caches[storage_of(right)] = right, keys
        return Cost(flops, round(keys) + self._distinct(left) * self._plain.width)

    def _positions(self, queries: int) -> Tensor:
        return torch.arange(self.past, self.past + queries)


class _AsZeros(TorchDispatchMode):  # type: ignore[misc]
    """Reads meta tensors as zeros, for a mask's function that looks at the padding."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def zeros(each: Tensor) -> Tensor:
            return torch.zeros(each.shape, dtype=each.dtype) if each.is_meta else each

        return op(*tree_map_only(Tensor, zeros, args), **(kwargs or {}))


def _visible(function: MaskFunction, positions: Tensor, keys: int) -> Tensor:
    """Counts the keys that each query sees. They are one run round it, found by bisection."""
    last, zero = int(positions[-1]), torch.zeros(1, dtype=torch.long)
    first = last + 1 - keys
    own, count = positions.clamp(min=first), torch.ones_like(positions)
    for way in (-1, 1):
        reached = torch.zeros_like(own)
        for bit in reversed(range(keys.bit_length())):
            tried = own + way * (reached + (1 << bit))
            inside = tried.clamp(first, last)
            with _AsZeros():
                is_seen = function(zero, zero, positions, inside)
            reached += (is_seen & (tried == inside)).long() << bit
        count += reached
    return count
