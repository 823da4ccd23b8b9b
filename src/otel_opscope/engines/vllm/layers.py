"""Names the layers that only vLLM has."""

from dataclasses import replace

from otel_opscope.engines.torch.eager.layers import Role, as_op
from otel_opscope.engines.torch.served.layers import (
    ROTARY,
    Library,
    as_attention,
    as_experts,
)
from otel_opscope.engines.vllm import layer_costs
from otel_opscope.engines.vllm.batches import features

_EXPERTS = as_experts(layer_costs.experts)
_BY_CLASS = {
    "RotaryEmbeddingBase": ROTARY,
    "Attention": replace(
        as_attention(layer_costs.attention),
        custom_ops=(
            as_attention(layer_costs.attention_alone),
            as_op("opscope::cache_update", layer_costs.cache_update),
        ),
    ),
    "MLAAttention": replace(
        as_attention(layer_costs.eager_latent_attention),
        custom_ops=(as_attention(layer_costs.latent_attention),),
    ),
    "MMEncoderAttention": Role("FusedAttention"),
    "MoERunner": replace(_EXPERTS, custom_ops=(_EXPERTS,)),
}


LIBRARY = Library(features, "vllm.model_executor.layers.", _BY_CLASS, "vllm.lora.")
role_of = LIBRARY.role_of
