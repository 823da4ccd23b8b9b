"""A scheduler's model, and the layers that only SGLang has."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import proxy

from torch import Tensor, nn

from otel_opscope.engines.interface import Step, guarded
from otel_opscope.engines.sglang.arrivals import features
from otel_opscope.engines.torch.eager.layers import Role
from otel_opscope.engines.torch.eager.operands import Operands, like
from otel_opscope.engines.torch.served import layers
from otel_opscope.engines.torch.served.layers import Library
from otel_opscope.engines.torch.served.model import ServedModel, ServedPass


class RunnersModel(ServedModel):
    def __init__(self, runner: Any, name: str) -> None:
        cache_width = getattr(runner.kv_cache_dtype, "itemsize", None)
        roles = {
            "RadixAttention": layers.as_attention(partial(_attention, cache_width)),
            "RotaryEmbedding": layers.ROTARY,
            "FusedMoE": layers.as_experts(_experts),
            "TopK": Role("MoeRouter"),
        }
        library = Library(features, "sglang.srt.layers.", roles, "sglang.srt.lora.")
        super().__init__(
            runner.model, name, library, on_host=runner.device == "cpu", compiled=False
        )
        self._runner = proxy(runner)

    def begin(self, step: Step, lengths: list[tuple[int, int]], requests: list[Any]) -> ServedPass:
        runner, kind = self._runner, "decode" if step.kind == "decode" else "prefill"
        graphs = getattr(runner, f"{kind}_cuda_graph_runner", None)
        self.compiled = graphs is not None and type(graphs).__name__ != "EagerRunner"
        running = self.begin_pass(step, lengths)
        if known := layers.batch.get():
            known.adapters_in = partial(_adapters_in, runner, requests, lengths)
            running.divert(runner, "forward", partial(_then_sample, running, runner.forward))
        if running.has_bricks:
            running.prepare_until(runner.model, "forward", self.on_host)
        return running


def _then_sample(running: ServedPass, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if running.device:  # the scheduler has a stream of its own
        running.device.follow_current_stream()
    result = forward(*args, **kwargs)
    with guarded:
        running.forward_returned(samples=running.kind != "forward")
    return result


def _adapters_in(
    runner: Any, requests: list[Any], lengths: list[tuple[int, int]], layer: nn.Module
) -> Iterator[tuple[int, int]]:
    rows, path = Counter[str](), f"{layers.path_of(layer)}.lora_"
    for request, (_, new) in zip(requests, lengths, strict=True):
        rows[request.lora_id] += new
    for id in filter(None, rows):
        adapter = runner.lora_manager.loras[id]
        if any(path in name for block in adapter.layers for name in block.weights):
            yield rows[id], layers.adapter_size(adapter.config.r, layer.lora_a, layer.lora_b)


def _attention(
    cache_width: int | None, layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
) -> Operands:
    """It includes writing the new keys and values to the cache."""
    query, mask, heads = inputs[0], layer.attn_type.value, layer.tp_k_head_num
    # SGLang's window does not count the query's own position.
    window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
    is_causal = mask == "decoder"
    if layer.is_cross_attention or not (is_causal or (mask == "encoder_only" and not window)):
        return None
    element = like(query)._replace(width=cache_width or query.itemsize)
    key = element.shaped(heads, 1, layer.qk_head_dim)
    found = layers.attending(query, layer.tp_q_head_num, key, layer.v_head_dim, window, is_causal)
    if found and heads == 1 and layer.v_head_dim < layer.qk_head_dim:
        found["latent"] = element.shaped(layer.qk_head_dim)  # its values are a part of its keys
    return found if is_causal else layers.unmasked(found)


def _experts(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    if layer.num_fused_shared_experts and layer.moe_ep_size > 1:
        return None
    width, is_gated = layer.intermediate_size_per_partition, layer.moe_runner_config.is_gated
    elements = (2 + is_gated) * layer.hidden_size_unpadded * width
    counts = layer.num_local_experts, layer.num_experts, layer.top_k
    return layers.routed(inputs[0], layer, *counts, elements)
