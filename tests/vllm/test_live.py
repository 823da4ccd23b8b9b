"""The real `vllm serve`, on a CPU. Each class starts one server, and its last test stops it."""

import signal
import sys
from pathlib import Path

import pytest
from live_checks import (
    EACH_LOGITS,
    DetailedChecks,
    LiveChecks,
    check_adapter,
    check_drafts,
    check_shutdown,
    counting,
    new_prompt,
    words,
)
from live_servers import greedy, make_model, save_adapter, serving

OPTIONS = [
    *("--served-model-name=tiny", "--dtype=float32", "--max-model-len=256", "--max-num-seqs=16"),
    *("--max-num-batched-tokens=64", "--block-size=32", "--num-gpu-blocks-override=9"),
    *("--kv-cache-memory-bytes=4000000", "--kernel-config.enable_jit_warmup=false"),
    '-cc.custom_ops=["none"]',
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def oracle(folder):
    return make_model(folder)


@pytest.fixture(scope="class")
def server(request, folder, oracle, tmp_path_factory):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *OPTIONS]
    here = tmp_path_factory.mktemp(request.cls.__name__)
    save_adapter(here / "adapter")
    with serving(
        [*command, *request.cls.options],
        here,
        PYTHONPATH=str(Path(__file__).with_name("on_cpu")),
        TRITON_INTERPRET="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="1",
        **request.cls.environment,
    ) as started:
        yield started


class VllmChecks(LiveChecks):
    prefix = "vllm"
    preemptions, cached = "vllm:num_preemptions_total", "vllm:prompt_tokens_cached_total"


class TestEager(VllmChecks, DetailedChecks):
    options = ("--enforce-eager",)
    environment = {"WITH_GPU_DEFAULTS": "1", "OPSCOPE_TRACE_EVERY": "1"}  # noqa: RUF012

    def test_rotation_is_apart_from_attention(self, server):
        _, counted = counting(server, lambda: server.complete(new_prompt(3), 1))
        assert counted("opscope_brick_flops_total", brick="RopeEmbedding") > 0

    def test_a_default_shutdown_loses_nothing(self, server):
        check_shutdown(server)


class TestCompiled(VllmChecks, DetailedChecks):
    """vLLM's defaults for a CPU, with the worker in a process of its own."""

    options = ()
    environment = {"OPSCOPE_TRACE_EVERY": "1"}  # noqa: RUF012

    def test_a_default_shutdown_loses_nothing(self, server):
        check_shutdown(server)


class TestDraftsAndAdapters:
    drafting = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}'
    options = ("--enforce-eager", "--speculative-config", drafting)
    options += ("--enable-lora", "--lora-modules", "adapted=adapter", "--max-lora-rank=8")
    environment = {"OPSCOPE_TRACE_EVERY": "1"}  # noqa: RUF012

    def test_drafts_from_ngrams(self, server, oracle):
        counted, accepted, rejected = check_drafts(server, oracle)
        assert accepted == counted("vllm:spec_decode_num_accepted_tokens_total")
        assert accepted + rejected == counted("vllm:spec_decode_num_draft_tokens_total")

    def test_an_adapter_costs_its_own_rank(self, server):
        check_adapter(server, model="adapted")

    def test_ctrl_c_loses_nothing(self, server):
        check_shutdown(server, signal.SIGINT)


class TestExpertsAndLatentAttention:
    options = ("--enforce-eager", "--max-num-batched-tokens=256", "--num-gpu-blocks-override=18")
    environment = {"WITH_GPU_DEFAULTS": "1", "OPSCOPE_TRACE_EVERY": "1"}  # noqa: RUF012

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("deepseek")

    @pytest.fixture(scope="class")
    @classmethod
    def oracle(cls, folder):
        experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        heads = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
        latents = {"q_lora_rank": 64, "kv_lora_rank": 512, "num_key_value_heads": 4}
        routing = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        routing |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        return make_model(folder, "DeepseekV3", **experts, **heads, **latents, **routing)

    def test_bricks_and_steps_agree_with_arithmetic(self, server, oracle):
        prompt = new_prompt(7)
        answer, counted = counting(server, lambda: server.complete(prompt, 3))
        assert words(answer) == greedy(oracle, prompt, 3)
        attention = 128 * (64 + 512 + 64) + 64 * 4 * 96 + 512 * 4 * 64 + 4 * 32 * 128
        dense, experts, router = 3 * 128 * 192, (2 + 1) * 3 * 128 * 64, 8 * 128
        products = 9 * 2 * (2 * attention + dense + experts + router) + 3 * EACH_LOGITS
        expected = products + 45 * 2 * 4 * 2 * (96 + 32)
        norms = 9 * 4 * (5 * 128 + 2 * (64 + 512))
        assert counted("opscope_step_flops_total") == expected + norms
        small = ("RmsNorm", "Activation", "RopeEmbedding")
        small = sum(counted("opscope_brick_flops_total", brick=each) for each in small)
        assert counted("opscope_brick_flops_total") - small == expected

    def test_the_estimate_is_marked(self, server):
        assert "MoeExperts are an estimate" in " ".join(server.stop().report().split())
        assert "opscope leaves out" not in server.log.read_text()
