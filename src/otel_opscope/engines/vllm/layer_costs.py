"""Finds the operands of the layers that only vLLM has: its attention, experts and adapters."""

from collections import Counter
from collections.abc import Iterator
from itertools import repeat
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from otel_opscope.engines.torch.eager.operands import Operands, like, weights
from otel_opscope.engines.torch.served import layers
from otel_opscope.engines.torch.served.adapters import Adapters, size_of
from otel_opscope.engines.torch.served.layers import batch, shape_of
from otel_opscope.ops.operand import Operand

sees_images_whole: WeakSet[nn.Module] = WeakSet()
"""Attention layers whose mask is not causal within an image."""


def attention(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    """Attention as Python calls it, which also writes the new keys and values to the cache."""
    return _attention(layer, inputs[0], writes=layer.kv_sharing_target_layer_name is None)


def attention_alone(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    """Attention in compiled code, where most back ends write to the cache in an op of its own."""
    writes = layer.attn_backend.forward_includes_kv_cache_update
    return attention(layer, inputs, outputs) if writes else _attention(layer, inputs[0], writes)


def cache_update(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    cache = _cache(layer, inputs[0])
    return cache and {"others": inputs[:2], "cache": cache}


def latent_attention(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    query, cache = inputs[0], _cache(layer, inputs[0])
    if cache is None or layer.use_sparse or layer.use_pcp:
        return None
    found = _attending(layer, query, cache.shaped(1, 1, layer.qk_head_dim), layer.v_head_dim, False)
    weight = like(
        query, layer.num_heads, layer.qk_nope_head_dim + layer.v_head_dim, layer.kv_lora_rank
    )
    return found and {**found, "latent": cache.shaped(layer.head_size), "weight": weight}


def eager_latent_attention(
    layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
) -> Operands:
    """Leaves out the projection that expands a prompt's latent, which is then its own brick."""
    found, lengths = latent_attention(layer, inputs, outputs), batch.get()
    return {**found, "weight": None} if found and lengths and lengths.rows > len(lengths) else found


def _attention(layer: nn.Module, query: Tensor, writes: bool) -> Operands:
    kind = type(layer).__name__
    if layer in sees_images_whole:
        return None
    if kind == "Attention" and layer.attn_type == "decoder":
        cache = _cache(layer, query)
        key = cache and cache.shaped(layer.num_kv_heads, 1, layer.head_size)
        return key and _attending(layer, query, key, layer.head_size_v, writes)
    if kind != "EncoderOnlyAttention" or layer.sliding_window:
        return None  # another mask
    key = like(query, layer.num_kv_heads, 1, layer.head_size)
    found = _attending(layer, query, key, layer.head_size_v, False)
    return layers.unmasked(found) if batch.get() or query.is_meta else None


def _attending(
    layer: nn.Module, query: Tensor, key: Operand, value_size: int, writes: bool
) -> Operands:
    if getattr(layer.impl, "dcp_world_size", 1) > 1:  # ranks split the cache
        return None
    return layers.attending(query, layer.num_heads, key, value_size, layer.sliding_window, writes)


def _cache(layer: nn.Module, given: Tensor) -> Operand | None:
    """An element of the layer's cache. None if it is packed, so that its dtype is not its width."""
    if layer.kv_cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
        return Operand((), "float8", 1, 1)
    if not layer.kv_cache_dtype.startswith(("auto", "float", "bfloat")):
        return None
    dtype = getattr(layer, "kv_cache_torch_dtype", given.dtype)
    return like(given)._replace(width=dtype.itemsize)


def experts(runner: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    """A mixture of experts, with the router and shared experts that it holds."""
    config = runner.moe_config
    if not outputs and (runner.routed_input_transform or runner.routed_output_transform):
        return None  # the custom op leaves these out
    if config.moe_parallel_config.dp_size > 1:  # other engines' tokens come here too
        return None
    hidden, width = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    counts = config.num_local_experts, config.num_experts, config.experts_per_token
    elements = (2 + config.is_act_and_mul) * hidden * width
    found = layers.routed(inputs[0], runner.routed_experts, *counts, elements)
    dense = [each for each in runner.modules() if hasattr(each, "output_partition_sizes")]
    if outputs:  # it is run eagerly
        dense = [each for each in dense if layers.is_only_inside(each, runner)]
    return found and {
        **found,
        "biases": config.has_bias * ((1 + config.is_act_and_mul) * width + hidden),
        "dense": [weights(each, *shape_of(each))["weight"] for each in dense],
        "dense_rows": inputs[0].numel() // inputs[0].shape[-1],
    }


class RunnersAdapters(Adapters):
    def rows_in(self, scheduled: Any) -> Iterator[tuple[Any, int]]:
        asked, rows = self.runner.lora_state.lora_requests, Counter[int]()
        for id, new in scheduled.num_scheduled_tokens.items() if asked else ():
            if request := asked.get(id):
                rows[request.lora_int_id] += new
        for id, count in rows.items():
            # `get_adapter` would change which one vLLM evicts next.
            yield self.runner.get_model().lora_manager._registered_adapters.peek(id), count

    def measure(self, adapter: Any) -> Iterator[tuple[nn.Module, int | None]]:
        manager = self.runner.get_model().lora_manager
        for name, layer in manager.modules.items():
            if not (held := manager._get_lora_layer_weights(adapter, name)):
                continue
            if not hasattr(layer.base_layer, "output_size"):
                yield layer, None
                continue
            parts = held.lora_a if isinstance(held.lora_a, list) else repeat(held.lora_a)
            slices = zip(parts, layer.lora_a_stacked, layer.lora_b_stacked, strict=False)
            yield layer, sum(size_of(len(part), a, b) for part, a, b in slices if part is not None)
