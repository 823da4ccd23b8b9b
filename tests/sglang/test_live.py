"""The real `sglang serve`, on a CPU. Each class starts one server, and its last test stops it."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from live_checks import (
    PRODUCTS,
    DetailedChecks,
    LiveChecks,
    check_adapter,
    check_drafts,
    check_shutdown,
    counting,
    new_prompt,
)
from live_servers import LAYERS, make_model, save_adapter, serving

OPTIONS = [
    *("--served-model-name=tiny", "--device=cpu", "--attention-backend=torch_native"),
    *("--dtype=float32", "--context-length=256", "--max-total-tokens=256"),
    *("--chunked-prefill-size=64", "--max-running-requests=16", "--grammar-backend=none"),
    *("--enable-metrics", "--schedule-conservativeness=0.01"),
]
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).with_name("on_cpu")),
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def oracle(folder):
    return make_model(folder)


@pytest.fixture(scope="class")
def server(request, folder, oracle, tmp_path_factory):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", folder, *OPTIONS]
    here = tmp_path_factory.mktemp(request.cls.__name__)
    save_adapter(here / "adapter")
    environment = ENVIRONMENT | request.cls.environment
    with serving([*command, *request.cls.options], here, **environment) as started:
        yield started


class SglangChecks(LiveChecks):
    prefix = "sglang"
    preemptions, cached = "sglang:num_retracted_requests_total", "sglang:cached_tokens_total"


class TestOverlapped(SglangChecks, DetailedChecks):
    options = ()
    environment = {"OPSCOPE_TRACE_EVERY": "1"}  # noqa: RUF012

    def test_a_default_shutdown_loses_nothing(self, server):
        check_shutdown(server)


class TestInTurnAtTheDefaultBudget(SglangChecks):
    options = ("--disable-overlap-schedule", "--enable-mixed-chunk")
    environment = {}  # noqa: RUF012

    def test_ctrl_c_loses_nothing(self, server):
        check_shutdown(server, signal.SIGINT)


class TestCompiled(SglangChecks):
    """On a CPU, SGLang compiles only with its AMX attention. Torch stands in for its kernels."""

    options = ("--enable-torch-compile", "--cuda-graph-bs-decode", "1")
    options += ("--prefill-attention-backend=intel_amx", "--decode-attention-backend=intel_amx")
    options += ("--cuda-graph-backend-prefill=disabled",)
    environment = {  # noqa: RUF012
        "OPSCOPE_TRACE_EVERY": "1",
        "TORCHDYNAMO_DISABLE": "0",
        "TORCH_LOGS": "recompiles",
    }

    def test_a_batch_too_large_for_its_graphs_has_eager_bricks(self, server):
        _, counted = counting(server, lambda: server.complete(new_prompt(7), 5, n=2))
        found = counted("opscope_brick_flops_total", brick="DownProjection", step="decode")
        assert found == 2 * 4 * LAYERS * 2 * PRODUCTS["DownProjection"]

    def test_kernels_are_bricks_and_nothing_is_compiled_again(self, server):
        _, counted = counting(server, lambda: server.complete(new_prompt(7), 4))
        for brick, elements in PRODUCTS.items():
            found = counted("opscope_brick_flops_total", brick=brick, step="decode")
            assert found == 3 * LAYERS * 2 * elements
        # Each step has Inductor's wrapper, and SGLang's round it.
        assert counted("opscope_brick_duration_seconds_count", brick="GuardsAndWrappers") == 2 * 3
        assert "Recompiling" not in server.log.read_text().split("Uvicorn running")[1]

    def test_a_default_shutdown_loses_nothing(self, server):
        check_shutdown(server)


class TestDrafts:
    """SGLang itself chooses to verify 12 positions, which no argument then shows."""

    options = ("--speculative-algorithm=NGRAM", "--speculative-ngram-max-bfs-breadth=1")
    environment = {"OPSCOPE_TRACE_EVERY": "1"}  # noqa: RUF012

    def test_drafts_from_ngrams(self, server, oracle):
        counted, accepted, rejected = check_drafts(server, oracle)
        steps = counted("opscope_step_duration_seconds_count", step="decode")
        assert accepted + rejected == 11 * steps == 11 * counted("sglang:spec_verify_calls_total")
        assert 40 <= 1 + steps + accepted < 40 + 12  # the last step may pass the limit

    def test_a_default_shutdown_loses_nothing(self, server):
        check_shutdown(server)


class TestAdapters:
    options = (
        "--lora-paths",
        "adapted=adapter",
        "--max-lora-rank=8",
        "--lora-backend=torch_native",
    )
    environment = {"OPSCOPE_TRACE_EVERY": "1"}  # noqa: RUF012

    def test_an_adapter_costs_its_own_rank(self, server):
        check_adapter(server, model="tiny:adapted")
        assert "opscope leaves out" not in server.log.read_text()


def test_being_installed_changes_nothing():
    program = """
import sys, threading
from sglang.srt.plugins import load_plugins

before = list(sys.meta_path), threading.enumerate()
load_plugins()
assert "otel_opscope.runtime.attach.sglang_plugin" in sys.modules
assert "otel_opscope.engines.sglang" not in sys.modules
assert (sys.meta_path, threading.enumerate()) == before
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
