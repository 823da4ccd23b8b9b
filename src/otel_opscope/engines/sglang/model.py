"""Times and costs a scheduler's model, with the layers that only SGLang has."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any
from weakref import proxy

from torch import Tensor, nn

from otel_opscope.engines.interface import Probe, Step, guarded
from otel_opscope.engines.sglang.arrivals import features
from otel_opscope.engines.torch.compiled.passes import costing_of_compiled
from otel_opscope.engines.torch.eager.costing import host_timer
from otel_opscope.engines.torch.eager.layers import Role
from otel_opscope.engines.torch.eager.operands import Operands, like
from otel_opscope.engines.torch.served import layers
from otel_opscope.engines.torch.served.adapters import Adapters, size_of
from otel_opscope.engines.torch.served.layers import Library
from otel_opscope.engines.torch.served.model import ServedModel, ServedPass
from otel_opscope.ops.table import UNNAMED


class RunnersModel(ServedModel):
    def __init__(self, runner: Any, name: str, has_draft_model: bool = False) -> None:
        cache_width = getattr(runner.kv_cache_dtype, "itemsize", None)
        roles = {
            "RadixAttention": layers.as_attention(partial(_attention, cache_width)),
            "RotaryEmbedding": layers.ROTARY,
            "FusedMoE": layers.as_experts(_experts),
            "TopK": Role("MoeRouter"),
        }
        library = Library(features, "sglang.srt.layers.", roles, "sglang.srt.lora.")
        on_host = runner.device == "cpu"
        super().__init__(
            runner.model,
            name,
            library,
            on_host=on_host,
            compiled=False,
            has_draft_model=has_draft_model,
        )
        self._runner = proxy(runner)
        if getattr(runner, "lora_manager", None):
            self.adapters = _RunnersAdapters(runner, self.costs, self.dtype.itemsize)

    def begin(self, step: Step, theirs: Any, lengths: list[Any], drafts: int) -> ServedPass | None:
        """Charges a step, and returns its pass unless it is a plain step.

        `lengths` are pairs of cached and new tokens, or totals where each has one new token.
        """
        is_decode = step.kind == "decode"
        if is_decode and not drafts:
            self.charge_decode(step, lengths, step.context_tokens or 0, includes_new=True)
        elif is_decode or not any(theirs.multimodal_inputs or ()):
            rows = {"forward": 0, "decode": drafts}.get(step.kind, 1) * len(lengths)
            self.charge(step, lengths, rows)
        else:  # an encoder's work is not in the lengths
            self.costs.charge(step, None)
        batch = theirs.reqs, repeat(drafts or 1) if is_decode else theirs.extend_lens
        if self.adapters:
            self.adapters.charge(step, batch)
        if self.passes_over(step):
            return None
        pairs = [(each - 1, 1) for each in lengths] if is_decode and not drafts else lengths
        return self._begin_pass(step, pairs, batch)

    def _begin_pass(self, step: Step, lengths: list[tuple[int, int]], batch: Any) -> ServedPass:
        runner, kind = self._runner, "decode" if step.kind == "decode" else "prefill"
        graphs: Any = getattr(runner, f"{kind}_cuda_graph_runner", None)
        self.compiled = graphs is not None and type(graphs).__name__ != "EagerRunner"
        if self.compiled and self.on_host and kind == "decode":  # a larger batch runs eagerly
            self.compiled = len(lengths) <= graphs.max_bs or graphs.enable_dynamic_graph
        running = self.begin_pass(step, lengths, batch)
        if self.compiled and not self.on_host:
            self.time_heads(running)
        with features.trying("input_preparation"):
            if step.weight:
                running.divert(runner, "forward", partial(_then_sample, running, runner.forward))
            if running.has_bricks and not self.has_draft_model:  # which runs before this model
                called = runner if self.compiled else runner.model
                running.prepare_until(called, "forward", self.on_host)
            # On a CPU the whole model is compiled, and a change to it would have it compiled again.
            if running.has_bricks and self.compiled and self.on_host:
                timer, costing = (
                    host_timer(Role(UNNAMED), None, None, None),
                    costing_of_compiled(None),
                )
                running.divert(graphs, "execute", Probe(timer, graphs.execute, costing, None))
        return running


class _RunnersAdapters(Adapters):
    def rows_in(self, batch: Any) -> Iterator[tuple[Any, int]]:
        """`batch` is the requests, and the new tokens of each."""
        rows = Counter[str]()
        for request, new in zip(*batch, strict=False):
            if request.lora_id:
                rows[request.lora_id] += new
        return ((self.runner.lora_manager.loras[id], count) for id, count in rows.items())

    def measure(self, adapter: Any) -> Iterator[tuple[nn.Module, int | None]]:
        if adapter.embedding_layers:
            yield self.runner.model, None
        for block, adapted in zip(
            adapter.layers, self.runner.lora_manager.lora_modules, strict=False
        ):
            for layer in filter(None, adapted.values()):
                if not hasattr(layer, "lora_a"):
                    yield layer, None
                elif any(f"{layers.path_of(layer)}.lora_" in name for name in block.weights):
                    yield layer, size_of(adapter.config.r, layer.lora_a, layer.lora_b)


def _then_sample(running: ServedPass, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if running.device:  # the scheduler has a stream of its own
        running.device.follow_current_stream()
    result = forward(*args, **kwargs)
    with guarded:
        running.forward_returned(samples=running.kind != "forward")
    return result


def _attention(
    cache_width: int | None, layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
) -> Operands:
    """Attention, with its write to the cache. None if it is cross, or both ways in a decoder."""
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
