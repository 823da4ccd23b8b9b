"""`opscope shapes --model` for each kind of attention, experts and storage."""

import json

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from otel_opscope.cli.main import main

LAYERS, HIDDEN, WIDTH, HEADS, KEY_HEADS, SIZE, VOCABULARY = 2, 64, 96, 8, 2, 8, 128
SMALL = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": SIZE,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "dtype": "bfloat16",
}
LATENT = {
    **{"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **{"q_lora_rank": 16, "num_key_value_heads": HEADS, "head_dim": 4},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
DELTA = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 16},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "layer_types": ["linear_attention", "full_attention"],
}
LLAMA4 = {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": WIDTH}
MAMBA2 = {"num_heads": 16, "state_size": 8, "n_groups": 1}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
PAIR_FLOPS, TOKEN_BYTES = 4 * HEADS * SIZE, 2 * KEY_HEADS * SIZE * 2


def small(kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    return {"model_type": kind, **SMALL, **changes}


@pytest.fixture
def shapes(tmp_path, capsys):
    def run(config, context=16, *more, device="H200", as_text=False):
        (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ["--model", tmp_path, "--context", context, "--device", device, *more]
        assert main(["shapes", *map(str, arguments), "--format", ["json", "text"][as_text]]) == 0
        return capsys.readouterr().out if as_text else json.loads(capsys.readouterr().out)

    return run


def brick(found, name):
    return next(row for row in found["bricks"] if row["name"] == name)


def growth(shapes, config, shorter, longer):
    """What one more token of context adds to a decode, in each layer."""
    first, second = shapes(config, shorter), shapes(config, longer)
    keys = ("total_flops", "total_bytes", "cache_bytes")
    return tuple((second[key] - first[key]) / (longer - shorter) / LAYERS for key in keys)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("deepseek_v3", LATENT),
        ("qwen3_next", DELTA),
        ("gpt_oss", EXPERTS),
        ("mamba2", MAMBA2),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("gemma3_text", {}),
        ("opt", {"ffn_dim": WIDTH, "word_embed_proj_dim": 32}),
    ],
)
def test_products_with_weights_are_those_that_torch_counts(shapes, kind, changes):
    given = small(kind, **changes)
    config = transformers.CONFIG_MAPPING[kind].from_dict({**given, "dtype": "float32"})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.arange(10).view(2, 5), logits_to_keep=1)
    counts = counter.get_flop_counts()["Global"]
    found = shapes(given, 5, "--batch", 2)["prefill"]
    products = sum(row["flops"] for row in found["gemms"] if row["k"] > 4)  # not a filter's taps
    assert products == counts.get(torch.ops.aten.mm, 0) + counts.get(torch.ops.aten.addmm, 0)
    assert not found["partial"]


def test_latent_attention_reads_one_latent_for_each_token_and_never_expands_it(shapes):
    assert growth(shapes, small("deepseek_v3", **LATENT), 100, 200) == (576, 40, 40)


def test_sparse_attention_grows_only_by_its_indexer(shapes):
    config = small("deepseek_v32", **LATENT, index_topk=32, index_n_heads=4, index_head_dim=8)
    assert growth(shapes, config, 100, 200) == (4 * (2 * 8 + 2), 16, 40 + 16)
    assert brick(shapes(config, 100), "FusedAttention")["flops"] == LAYERS * 32 * 576


@pytest.mark.parametrize(
    ("kind", "changes", "reach"),
    [
        ("mistral", {"sliding_window": 6}, lambda at: 2 * min(at + 1, 6)),
        ("gpt_oss", {**EXPERTS, "sliding_window": 6}, lambda at: min(at + 1, 6) + at + 1),
        ("llama4_text", {**LLAMA4, "attention_chunk_size": 6}, lambda at: 2 * (at % 6 + 1)),
    ],
)
def test_a_query_costs_only_the_keys_in_its_window(shapes, kind, changes, reach):
    found = shapes(small(kind, **changes), 20)
    prefill, decode = (brick(found[each], "FusedAttention") for each in ("prefill", "decode"))
    assert prefill["flops"] == PAIR_FLOPS * sum(map(reach, range(20)))
    assert decode["flops"] == PAIR_FLOPS * reach(19)
    assert decode["bytes"] == TOKEN_BYTES * reach(19) + LAYERS * 2 * HIDDEN * 2


def test_an_encoders_window_reaches_both_ways(shapes):
    found = shapes(small("modernbert", local_attention=4), 10)
    near = sum(abs(query - key) <= 2 for query in range(10) for key in range(10))
    assert brick(found, "FusedAttention")["flops"] == PAIR_FLOPS * (10 * 10 + near)


def test_attention_that_is_written_out_in_full_costs_what_a_fused_kernel_would(shapes):
    config = {key: value for key, value in small("falcon").items() if key != "head_dim"}
    prefill = shapes(config, 20)["prefill"]
    assert brick(prefill, "FusedAttention")["flops"] == LAYERS * PAIR_FLOPS * 20 * 21 // 2
    assert growth(shapes, config, 20, 30) == (PAIR_FLOPS, 2 * SIZE * 2, 2 * SIZE * 2)


def test_a_state_space_costs_the_same_at_any_context(shapes):
    config, state = small("mamba2", **MAMBA2), 16 * SIZE * 8
    assert growth(shapes, config, 10, 100_000) == (0, 0, 0)
    found, channels = shapes(config, 10), 2 * HIDDEN + 2 * 8
    assert found["cache_bytes"] == LAYERS * 2 * (state + 4 * channels)
    each_token = LAYERS * (5 * state + (2 * 4 + 1) * channels)
    assert brick(found["decode"], "Recurrence")["flops"] == each_token
    assert brick(found["prefill"], "Recurrence")["flops"] == 10 * each_token


def test_only_the_full_layers_of_a_hybrid_grow(shapes):
    found = growth(shapes, small("qwen3_next", **DELTA), 10, 20)
    assert found == (PAIR_FLOPS / LAYERS, TOKEN_BYTES / LAYERS, TOKEN_BYTES / LAYERS)


def test_llama_4_costs_the_expert_that_is_chosen_and_the_shared_one(shapes):
    found = shapes(small("llama4_text", **LLAMA4), 10)
    assert brick(found["decode"], "MoeExperts")["flops"] == 73_728
    assert brick(found["prefill"], "MoeExperts")["flops"] == 737_280
    assert brick(found["decode"], "DownProjection")["flops"] == 73_728 // 3
    assert found["parameters"] - found["active_parameters"] == 3 * 73_728 // 2


def test_a_batch_reads_the_experts_that_random_routing_would_reach(shapes):
    found = shapes(small("mixtral", **EXPERTS), 4, "--batch", 4)
    reached = 5  # 8 * (1 - 0.75 ** 4) is 5.47
    each_layer = 2 * (reached * 3 * HIDDEN * WIDTH + 2 * 4 * HIDDEN)
    assert brick(found, "MoeExperts")["bytes"] == LAYERS * each_layer


def test_a_multimodal_model_costs_its_language_part_and_stores_the_rest(shapes):
    text, vision = small("llama"), small("clip_vision_model", image_size=28, patch_size=14)
    alone = shapes(text)
    whole = shapes({"model_type": "llava", "text_config": text, "vision_config": vision})
    assert whole["decode"] == alone["decode"]
    assert whole["active_parameters"] == alone["parameters"]
    assert whole["parameters"] == alone["parameters"] + sum(whole["not_run"].values())
    assert any("vision" in name for name in whole["not_run"])


def test_an_encoder_with_its_decoders_kind_of_config_is_not_taken_for_the_whole(shapes):
    halves = {"encoder": {**SMALL}, "decoder": {**SMALL}}
    found = shapes(small("t5gemma", **halves))
    assert found["not_run"] == {}
    each_half = LAYERS * 2 * HIDDEN * WIDTH
    assert brick(found["prefill"], "DownProjection")["flops"] == (16 + 1) * each_half


def test_a_model_whose_cache_is_not_seen_is_not_said_to_fit(shapes):
    found = shapes(small("openai-gpt"))
    assert (found["cache_bytes"], found["fits"], "decode" in found) == (None, None, False)


def test_a_known_language_part_stands_for_a_model_that_transformers_lacks(shapes):
    found = shapes({"model_type": "mine", "llm_config": small("llama")})
    assert found["decode"] == shapes(small("llama"))["decode"]
    assert (found["language_part_only"], found["fits"]) == (True, None)


def test_a_type_of_its_own_is_run_by_the_class_that_it_names(shapes):
    renamed = {**small("llama"), "model_type": "mine", "architectures": ["LlamaForCausalLM"]}
    assert shapes(renamed) == shapes(small("llama"))


def test_a_quantisers_own_file_is_read_with_the_checkpoints_names(shapes, tmp_path):
    config = small("mixtral", **EXPERTS)
    plain = shapes(config)
    excluded = ["lm_head", "*.self_attn*", "model.layers.0.block_sparse_moe*"]
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    found, expert = shapes(config), 3 * HIDDEN * WIDTH
    assert found["formats"]["nvfp4"] == 8 * expert
    assert plain["weight_bytes"] - found["weight_bytes"] == 8 * expert * (16 - 4.5) / 8
    assert found["cache_bytes"] == plain["cache_bytes"] / 2
    moved = [brick(each, "MoeExperts")["bytes"] for each in (plain, found)]
    assert moved[0] - moved[1] == 2 * expert * (16 - 4.5) / 8


@pytest.mark.parametrize(("device", "peak"), [("H200", 1979e12), ("A100 SXM4 80GB", 312e12)])
def test_narrow_products_run_at_the_narrow_peak_where_the_device_has_one(shapes, device, peak):
    wide = {"hidden_size": 4096, "intermediate_size": 4096}
    config = small("llama", **wide, quantization_config={"quant_method": "fp8"})
    down = brick(shapes(config, 2048, device=device)["prefill"], "DownProjection")
    assert down["floor_ns"] == pytest.approx(LAYERS * 2 * 2048 * 4096 * 4096 / peak * 1e9)


def test_weights_of_an_unknown_size_give_a_marked_sum_and_no_best(shapes):
    config = small("llama", quantization_config={"quant_method": "aqlm"})
    found = shapes(config)
    assert found["partial"]
    assert "DownProjection" in found["uncosted"]
    assert "LmHead" not in found["uncosted"]
    for key in ("best_tokens_per_second", "floor_ns", "weight_bytes", "fits"):
        assert found[key] is None
    text = shapes(config, as_text=True)
    assert "decode: at least" in text
    assert "At best" not in text


@pytest.mark.parametrize("kind", ["switch_transformers", "nllb-moe"])
def test_experts_whose_routing_is_not_understood_are_named(shapes, kind):
    found = shapes({"model_type": kind, "dtype": "bfloat16", "d_model": HIDDEN, "num_experts": 4})
    assert (found["uncosted"], found["best_tokens_per_second"]) == (["MoeExperts"], None)
    assert found["active_parameters"] is None


def test_the_cache_can_be_what_does_not_fit(shapes):
    config = {"model_type": "llama", "num_hidden_layers": 4, "dtype": "float16"}
    fitting, too_many = (shapes(config, 2048, "--batch", n, device="L4") for n in (100, 200))
    assert fitting["cache_bytes"] == 100 * 2048 * 4 * 2 * 4096 * 2
    assert (fitting["fits"], too_many["fits"]) == (True, False)
    assert "It does not fit" in shapes(config, 2048, "--batch", 200, device="L4", as_text=True)


# transformers' defaults are the sizes of these releases. The counts are their makers', in billions.
def test_deepseek_v3_has_its_published_size_and_is_memory_bound(shapes):
    found = shapes({"model_type": "deepseek_v3", "dtype": "bfloat16"}, 4096)
    assert round(found["parameters"] / 1e9) == 671
    assert round((found["active_parameters"] - found["table_parameters"]) / 1e9) == 37
    assert (round(found["best_tokens_per_second"]), found["bottleneck"]) == (65, "memory")


def test_gpt_oss_20b_has_its_published_size_with_experts_in_mxfp4(shapes):
    sizes = {"num_hidden_layers": 24, "num_local_experts": 32}
    stored = {"quantization_config": {"quant_method": "mxfp4"}}
    found = shapes({"model_type": "gpt_oss", **sizes, **stored}, 4096)
    assert round(found["parameters"] / 1e9) == 21
    assert round((found["active_parameters"] - found["table_parameters"]) / 1e9, 1) == 3.6
    assert found["best_tokens_per_second"] == pytest.approx(1260, rel=0.005)


def test_a_t5_with_a_head_of_its_own_stores_it(shapes):
    config = {"model_type": "t5", "num_layers": 1, "dtype": "bfloat16"}
    tied, own = (shapes({**config, "tie_word_embeddings": each}) for each in (True, False))
    assert own["parameters"] - tied["parameters"] == 32_128 * 512


def test_a_value_that_transformers_does_not_check_is_still_said_to_be_wrong(tmp_path, capsys):
    config = {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": "N/A"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["shapes", "--model", str(tmp_path)]) == 2
    assert "a value in it seems to have the wrong type" in capsys.readouterr().err


def test_a_context_past_the_table_of_positions_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(small("bert")))
    assert main(["shapes", "--model", str(tmp_path), "--context", "600"]) == 2
    assert "its config allows a context of only 512" in capsys.readouterr().err
