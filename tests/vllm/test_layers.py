"""Costs of vLLM's real layers, against arithmetic. The widths are in conftest.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from real_engines import ask, config_for, drain, engine_for, worker_of
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import linear

from otel_opscope.engines.torch.eager.costing import call_cost
from otel_opscope.engines.vllm.layers import role_of

LAYERS, HIDDEN, WIDE, HEADS, KEY_HEADS, HEAD, VOCABULARY, BYTES = 2, 128, 192, 4, 2, 32, 256, 4


def variant(llama, folder, **changes):
    shutil.copytree(llama, folder, dirs_exist_ok=True)
    config = json.loads(Path(llama, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return str(folder)


@pytest.fixture
def mistral(llama, tmp_path):
    """vLLM has its own code for this one, and takes Llama's from transformers."""
    kind = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    return lambda window=None: variant(llama, tmp_path / "m", **kind, sliding_window=window)


def cost(seen, brick, step):
    row = seen.brick(brick, step=step)
    return row.flops, row.bytes


def products(rows, k, n, calls=LAYERS):
    return calls * 2 * rows * k * n, calls * BYTES * (rows * k + k * n + rows * n)


@pytest.mark.parametrize("source", ["vllm", "transformers"])
def test_a_batch_of_prompts_of_7_and_3(llama, mistral, seen, source):
    with engine_for(llama if source == "transformers" else mistral()) as engine:
        ask(engine, "a", 7, 2)
        ask(engine, "b", 3, 1)
        drain(engine)
        assert not any(
            "forward" in vars(m)
            for m in worker_of(engine).model.modules()
            if hasattr(m, "kv_cache")
        )
    widths = {
        "QkvProjection": (HIDDEN, (HEADS + 2 * KEY_HEADS) * HEAD),
        "OutputProjection": (HEADS * HEAD, HIDDEN),
        "GateUpProjection": (HIDDEN, 2 * WIDE),
        "DownProjection": (WIDE, HIDDEN),
    }
    for brick, (k, n) in widths.items():
        assert cost(seen, brick, "prefill") == products(10, k, n), brick
    assert cost(seen, "LmHead", "prefill") == products(2, HIDDEN, VOCABULARY, calls=1)
    assert cost(seen, "Embedding", "prefill") == (0, 10 * (8 + 2 * HIDDEN * BYTES))
    assert cost(seen, "Activation", "prefill") == (LAYERS * 10 * WIDE, LAYERS * 30 * WIDE * BYTES)
    assert seen.brick("RmsNorm", step="prefill").count == 2 * LAYERS + 1
    assert seen.brick("FusedAttention", step="prefill").flops == LAYERS * 4 * HEAD * HEADS * (
        28 + 6
    )
    # One query and its output; 8 keys and values read, and one of each written.
    moved = 2 * HEAD * BYTES * (HEADS + (8 + 1) * KEY_HEADS)
    assert cost(seen, "FusedAttention", "decode") == (LAYERS * 4 * HEAD * HEADS * 8, LAYERS * moved)


def test_norms_count_the_residual_that_they_add_and_rope_both_its_inputs(mistral, seen):
    with engine_for(mistral()) as engine:
        ask(engine, "a", 1, 1)
        drain(engine)
    # The first norm has no residual; the four others read and write one.
    assert cost(seen, "RmsNorm", "prefill") == ((4 + 4 * 5) * HIDDEN, (3 + 4 * 5) * HIDDEN * BYTES)
    turned = (HEADS + KEY_HEADS) * HEAD
    moved = 8 + HEAD * BYTES + 2 * turned * BYTES
    assert cost(seen, "RopeEmbedding", "prefill") == (LAYERS * 3 * turned, LAYERS * moved)


def test_a_sliding_window_limits_the_pairs(mistral, seen):
    with engine_for(mistral(window=32)) as engine:
        ask(engine, "a", 100, 2)
        drain(engine)
    each_pair = LAYERS * 4 * HEAD * HEADS
    assert seen.brick("FusedAttention", step="prefill").flops == each_pair * (
        32 * 33 // 2 + 68 * 32
    )
    assert seen.brick("FusedAttention", step="decode").flops == each_pair * 32


def test_a_compiled_model_has_steps_and_is_not_compiled_again(mistral, seen):
    compiling = {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager", "custom_ops": ["none"]}
    with engine_for(mistral(), enforce_eager=False, compilation_config=compiling) as engine:
        assert worker_of(engine).model.model.compiled
        ask(engine, "a", 7, 3)
        with torch.compiler.set_stance("fail_on_recompile"):
            drain(engine)
    assert sum(row.count for row in seen.profile.steps) == 3
    assert seen.profile.bricks == ()


def cost_of(layer, *inputs, result):
    role = role_of(layer)
    return role.brick, call_cost(role)(layer, inputs, None, result)


@pytest.fixture
def building(llama, seen):
    with engine_for(llama), set_current_vllm_config(config_for(llama)):
        yield


@pytest.mark.usefixtures("building")
def test_a_shard_costs_its_own_part(monkeypatch):
    monkeypatch.setattr(linear, "get_tensor_model_parallel_world_size", lambda: 2)
    down = linear.RowParallelLinear(WIDE, HIDDEN, bias=False, prefix="layers.0.mlp.down_proj")
    found = cost_of(down, torch.ones(5, WIDE // 2), result=torch.ones(5, HIDDEN))
    assert found == ("DownProjection", (*products(5, WIDE // 2, HIDDEN, calls=1), "5x96x128"))


@pytest.mark.usefixtures("building")
def test_quantised_weights_count_as_stored():
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig, AutoAWQLinearMethod

    layer = linear.ReplicatedLinear(4096, 4096, bias=False)
    del layer.weight
    config = AutoAWQConfig.from_config({"bits": 4, "group_size": 128, "zero_point": True})
    AutoAWQLinearMethod(config).create_weights(
        layer, 4096, [4096], 4096, 4096, torch.float16, weight_loader=None
    )
    row = torch.ones(1, 4096, dtype=torch.float16)
    _, found = cost_of(layer, row, result=row)
    zero_points = 32 * 4096 // 2
    assert found[:2] == (33_554_432, 8_650_752 + zero_points + 2 * 8192)


@pytest.mark.usefixtures("building")
def test_experts_are_read_as_often_as_even_routing_would():
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    gate = linear.ReplicatedLinear(64, 8, bias=False, prefix="mlp.gate")
    experts = FusedMoEFactory(8, 2, 64, 128, gate=gate, prefix="mlp.experts")
    one, three = torch.ones(1, 64), torch.ones(3, 64)
    brick, found = cost_of(experts, one, one, result=one)
    moved = BYTES * (2 * 3 * 64 * 128 + 8 * 64 + 2 * 64)
    assert (brick, *found[:2]) == ("MoeExperts", 98_304 + 1_024, moved)
    # Each of 8 experts is missed by three tokens with chance (6/8)³, so 4.6 are read.
    moved = BYTES * (5 * 3 * 64 * 128 + 8 * 64 + 3 * 2 * 64)
    assert cost_of(experts, three, three, result=three)[1][:2] == (3 * (98_304 + 1_024), moved)


@pytest.mark.usefixtures("building")
def test_a_layer_with_adapters_keeps_its_name_and_has_no_cost_until_the_batch_is_known():
    from vllm.lora.layers import RowParallelLinearWithLoRA

    base = linear.RowParallelLinear(HIDDEN, HIDDEN, prefix="layers.0.self_attn.o_proj")
    row = torch.ones(1, HIDDEN)
    assert cost_of(RowParallelLinearWithLoRA(base), row, result=row) == ("OutputProjection", None)
