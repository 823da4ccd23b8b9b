"""Costs of the ops that vLLM's compiled code calls, against vLLM's own estimates and arithmetic."""

import mmap
from pathlib import Path

import pytest
import torch
import transformers
import vllm
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.utils.torch_utils import _encode_layer_name
from vllm.v1.metrics import perf

from otel_opscope.engines.torch.compiled.passes import CompiledCode
from otel_opscope.engines.torch.cuda.recording import Recording
from otel_opscope.engines.torch.cuda.weights import weights_of
from otel_opscope.engines.torch.served.layers import Lengths, batch
from otel_opscope.engines.vllm.model import WorkersModel
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.table import op_rule

HEADS, KEY_HEADS, HEAD, BYTES, LAYERS = 4, 2, 32, 4, 2
CONTEXTS = (100, 20, 7)
OPS = torch.ops.vllm


class NoKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return None if op.namespace == "vllm" else op(*args, **kwargs or {})


class Calls(Recording):
    last = None

    def enter(self, part, device=None):
        self.last = part

    def leave(self, part):
        pass


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], autouse=True)
def building(request, config, seen):
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config), request.param():
        yield
    assert seen.profile.dropped == ()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """That of a small Llama on one rank, whose worker has loaded a model."""
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=HEADS * HEAD,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
    ).save_pretrained(folder)
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32"}
    config = vllm.EngineArgs(model=str(folder), **options).create_engine_config()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
    WorkersModel(nn.Module(), "tiny", config)
    yield config
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def call_of(layer, op, *arguments):
    model, calls = nn.ModuleDict({"layer": layer}), Calls()
    with NoKernels(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)  # the CPU plays the GPU
        calls.watch_ops(weights_of([CompiledCode(model)]))
        try:
            op(*arguments)
        finally:
            calls.stop_watching_ops()
    assert calls.last.path == "layer"
    return calls.last


def decoding(contexts=CONTEXTS):
    step = perf.ExecutionContext()
    for context in contexts:
        step.add(1, context, is_prefill=False)
    return step


def attention(rows, **options):
    layer = Attention(HEADS, HEAD, 1.0, KEY_HEADS, prefix=f"layers.{rows}.attn", **options)
    query, key = torch.ones(rows, HEADS, HEAD), torch.ones(rows, KEY_HEADS, HEAD)
    name = _encode_layer_name(layer.layer_name)
    return (
        call_of(layer, OPS.unified_attention_with_output, query, key, key, query, name),
        call_of(layer, OPS.unified_kv_cache_update, key, key, name),
    )


def test_captured_attention_costs_what_vllm_estimates_for_the_replays_context(config):
    read, write = attention(rows=3)
    oracle = perf.AttentionMetrics.from_vllm_config(config)
    flops = oracle.get_num_flops_breakdown(decoding())
    cost = read.cost.at("decode", 3, sum(CONTEXTS))
    assert (read.brick, LAYERS * cost.flops) == (
        "FusedAttention",
        flops["attn_qk"] + flops["attn_av"],
    )
    assert cost.bytes == 2 * HEAD * BYTES * (3 * HEADS + sum(CONTEXTS) * KEY_HEADS)
    assert (write.brick, *write.cost[:2]) == ("KvCache", 0, 2 * 2 * 3 * KEY_HEADS * HEAD * BYTES)
    assert read.cost.at("mixed", 3, sum(CONTEXTS)) is None


def test_captured_attention_has_no_cost_where_sums_do_not_give_the_pairs():
    padded, _ = attention(rows=4)
    assert padded.cost.at("decode", 3, 127).flops == 4 * HEAD * HEADS * 127
    assert padded.cost.at("decode", 2, 127) is None  # each may have had a draft
    alone, _ = attention(rows=1, per_layer_sliding_window=32)
    assert alone.cost.at("decode", 1, 100).flops == 4 * HEAD * HEADS * 32
    several, _ = attention(rows=3, per_layer_sliding_window=32)
    assert several.cost.at("decode", 3, 30).flops == 4 * HEAD * HEADS * 30
    assert several.cost.at("decode", 3, 127) is None


def test_attention_between_graphs_follows_the_batch_where_it_is_known():
    token = batch.set(Lengths([(0, 3), (9, 1)]))
    try:
        read, _ = attention(rows=8)
    finally:
        batch.reset(token)
    assert read.cost.flops == 4 * HEAD * HEADS * (6 + 10)


def test_latent_attention_costs_what_vllm_estimates(config):
    sizes = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "kv_lora_rank": 64}
    # Building one needs a GPU's back end.
    layer = MLAAttention.__new__(MLAAttention)
    nn.Module.__init__(layer)
    vars(layer).update(sizes, num_heads=HEADS, qk_head_dim=24, head_size=72, layer_name="mla")
    vars(layer).update(kv_cache_dtype="auto", sliding_window=None, impl=None)
    layer.use_sparse = layer.use_pcp = False
    given = torch.ones(3, HEADS, 24), torch.ones(3, 64), torch.ones(3, 1, 8), torch.ones(3, 48)
    call = call_of(layer, OPS.unified_mla_attention_with_output, *given, _encode_layer_name("mla"))

    common = perf.AttentionMetrics.from_vllm_config(config).model_dump()
    oracle = perf.MLAAttentionMetrics(**{**common, **sizes})
    flops, read = (
        oracle.get_num_flops_breakdown(decoding()),
        oracle.get_read_bytes_breakdown(decoding()),
    )
    cost = call.cost.at("decode", 3, sum(CONTEXTS))
    assert LAYERS * cost.flops == flops["attn_qk"] + flops["attn_av"] + flops["kv_b_proj"]
    assert LAYERS * cost.bytes == read["attn_input"] + read["kv_b_weight"] + read["out_input"]


def test_experts_are_found_by_their_layers_name():
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    layer = FusedMoEFactory(8, 2, 64, 128, prefix="mlp.experts")

    def experts(rows):
        given = torch.ones(rows, 64), torch.ones(rows, 8), None, None
        return call_of(layer, OPS.moe_forward, *given, layer._encode_layer_name(), 0)

    moved = BYTES * (2 * 3 * 64 * 128 + 2 * 64)
    assert (experts(1).brick, *experts(1).cost[:2]) == ("MoeExperts", 2 * 2 * 3 * 64 * 128, moved)
    assert experts(5).cost.flops == 5 * 2 * 2 * 3 * 64 * 128


def test_marlin_is_named_by_its_packed_weight():
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    layer = linear.RowParallelLinear(256, 64, bias=False, prefix="layers.0.mlp.down_proj")
    del layer.weight
    layer.qweight = nn.Parameter(torch.zeros(256 // 16, 2 * 64, dtype=torch.int32), False)
    scales = marlin_utils.marlin_permute_scales(torch.ones(2, 64).half(), 256, 64, 128)
    given = torch.ones(8, 256).half(), layer.qweight, None, scales, None, None, None
    call = call_of(layer, OPS.marlin_gemm, *given, 0, 8, 64, 256)
    moved = 2 * 8 * (256 + 64) + 256 * 64 // 2 + 2 * 2 * 64
    assert (call.brick, call.cost) == ("DownProjection", (2 * 8 * 256 * 64, moved, "8x256x64"))


# An op, and vLLM's own names for what the table takes as its input, its matrix and its output.
KERNELS = {
    "_C::cutlass_scaled_mm": ("a", "b", "out"),
    "_C::cutlass_scaled_mm_azp": ("a", "b", "out"),
    "_C::cutlass_scaled_fp4_mm": ("a", "b", "out"),
    "_C::marlin_gemm": ("a", "b_q_weight", None),
    "_C::machete_mm": ("A", "B", None),
    "_C::awq_gemm": ("_in_feats", "_kernel", None),
    "_C::rms_norm": ("input", None, "result"),
    "_C::fused_add_rms_norm": ("input", None, None),
    "_C::silu_and_mul": ("input", None, "result"),
    "_C::rotary_embedding": ("query", None, None),
}


@pytest.mark.parametrize("op", KERNELS)
def test_the_table_takes_a_kernels_arguments_in_the_order_of_its_schema(op):
    """The library cannot be loaded without a driver, but it holds each schema as text."""
    (library,) = Path(vllm.__file__).parent.glob("_C*.so")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as held:
        start = held.find(b"\0%b(" % op.partition("::")[2].encode()) + 1
        schema = torch._C.parse_schema(held[start : held.find(b"\0", start)].decode())
    given = [
        Operand((), each.name, 1, 1) if "Tensor" in str(each.type) else 1
        for each in schema.arguments
    ]
    bound = op_rule(op).bind(given)
    found = bound["source"], bound.get("weight") or bound.get("right"), bound.get("out")
    assert tuple(each and each.dtype for each in found) == KERNELS[op]
