"""The real `vllm serve`, on a CPU. Each class starts one server, and its last test stops it."""

import json
import sys
from pathlib import Path

import pytest
import torch
from live_checks import (
    EACH_LOGITS,
    EACH_PAIR,
    EACH_POSITION,
    PRODUCTS,
    DetailedChecks,
    LiveChecks,
    check_shutdown,
    counting,
    new_prompt,
    tokens,
    usage,
    words,
)
from live_servers import HEAD, HEADS, HIDDEN, LAYERS, greedy, make_model, serving
from safetensors.torch import save_file

OPTIONS = [
    *("--served-model-name=tiny", "--dtype=float32", "--max-model-len=256", "--max-num-seqs=16"),
    *("--max-num-batched-tokens=64", "--block-size=32", "--num-gpu-blocks-override=9"),
    *("--kv-cache-memory-bytes=4000000", "--kernel-config.enable_jit_warmup=false"),
    '-cc.custom_ops=["none"]',
]
RANK = 4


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


def save_adapter(folder):
    """It changes nothing, and adapts only the queries."""
    folder.mkdir()
    config = {"r": RANK, "lora_alpha": 8, "target_modules": ["q_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.{at}.self_attn.q_proj.lora_{side}.weight": torch.zeros(
            shape
        )
        for at in range(LAYERS)
        for side, shape in (("A", (RANK, HIDDEN)), ("B", (HEADS * HEAD, RANK)))
    }
    save_file(weights, folder / "adapter_model.safetensors")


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
        prompt = new_prompt(6)
        # With only two words to choose from, the past predicts some of the future.
        ask = lambda: server.complete(prompt, 40, logit_bias={5: 100, 6: 100})  # noqa: E731
        answer, counted = counting(server, ask)
        bias = {(5,): 100.0, (6,): 100.0}
        assert words(answer) == greedy(oracle, prompt, 40, sequence_bias=bias)
        assert tokens(counted) == usage(answer) == (6, 40)
        accepted = counted("opscope_draft_tokens_total", outcome="accepted")
        rejected = counted("opscope_draft_tokens_total", outcome="rejected")
        assert accepted == counted("vllm:spec_decode_num_accepted_tokens_total") > 0
        assert accepted + rejected == counted("vllm:spec_decode_num_draft_tokens_total") > accepted
        rows = counted("opscope_brick_flops_total", brick="LmHead") / EACH_LOGITS
        pairs = counted("opscope_brick_flops_total", brick="FusedAttention") / EACH_PAIR
        expected = (5 + rows) * EACH_POSITION + rows * EACH_LOGITS + pairs * EACH_PAIR
        assert counted("opscope_step_flops_total") == expected

    def test_an_adapter_costs_its_own_rank(self, server):
        _, counted = counting(server, lambda: server.complete(new_prompt(7), 1, model="adapted"))
        elements = PRODUCTS["QkvProjection"] + RANK * (HIDDEN + HEADS * HEAD)
        for brick, each in {**PRODUCTS, "QkvProjection": elements}.items():
            assert counted("opscope_brick_flops_total", brick=brick) == 7 * LAYERS * 2 * each

    def test_a_default_shutdown_loses_nothing(self, server):
        check_shutdown(server)
