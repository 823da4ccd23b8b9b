"""On a device of 100 GFLOP/s and 10 GB/s."""

import json

import pytest
from commands import report

import otel_opscope as opscope
from otel_opscope.report.advice import advise
from otel_opscope.report.losses import sections

DEVICE = {"peak_flops_per_second": 1e11, "peak_bytes_per_second": 1e10}
PRODUCT = {"name": "UpProjection", "seconds": 0.006, "flops": 2e7, "bytes": 4e7}
NORM = {"name": "RmsNorm", "seconds": 0.0001, "flops": 100, "bytes": 10_000}
ATTENTION = {"name": "FusedAttention", "seconds": 0.004}


def step(*bricks, device=DEVICE, **facts):
    """A step of 10 ms that writes one token."""
    whole = {"opscope": 1, "kind": "decode", "wall_seconds": 0.01, "tokens": {"output": 1}}
    return {**whole, "sequences": 1, "device": device, "bricks": list(bricks), **facts}


@pytest.fixture
def gains(tmp_path):
    def by_topic(line):
        (tmp_path / "steps.jsonl").write_text(json.dumps(line) + "\n")
        profile = opscope.load(tmp_path / "steps.jsonl")
        return {each.topic: each.gain_ns for each in advise(profile, sections(profile)[0])}

    return by_topic


def test_batching_could_take_memory_bound_products_down_to_their_arithmetic(gains):
    assert gains(step(PRODUCT)) == {"batch": 6e6 - 2e7 / 1e11 * 1e9}
    assert (
        "* Batch more sequences, or quantise the weights: saves at most 5.80 ms a token (58.0%).\n"
        "  Memory-bound products take 60% of the time at a batch of 1. "
    ) in report(step(PRODUCT), "text")


def test_fusing_could_gain_what_many_small_ops_lose(gains):
    assert gains(step(*[NORM] * 20)) == {"fuse": 20 * (100_000 - 1000)}


def test_attention_over_a_long_context_could_at_most_vanish(gains):
    found = gains(step(ATTENTION, sequences=2, context_tokens=8192, device={}))
    assert found == {"context": 4e6}


@pytest.mark.parametrize(("thunk_seconds", "topic"), [(0.007, "encode"), (0.001, "host")])
def test_a_graph_could_gain_the_gap(gains, thunk_seconds, topic):
    thunks = [{"name": "Gemm", "seconds": thunk_seconds}]
    assert gains(step(gpu_seconds=0.002, thunks=thunks, device={})) == {topic: 8e6}


@pytest.mark.parametrize(
    "line",
    [
        step(PRODUCT, *[NORM] * 20, device={}),
        step(PRODUCT, sequences=64),
        step({**PRODUCT, "flops": 5e8}),
        step({**PRODUCT, "seconds": 0.001}),
        step(*[NORM] * 6),
        step(*[{**NORM, "bytes": 450_000}] * 20),
        step(ATTENTION, sequences=64, context_tokens=64 * 20),
        step(gpu_seconds=0.009, thunks=[{"name": "Gemm", "seconds": 0.007}]),
        step({**PRODUCT, "clock": "device", "dtype": "bfloat16"}, device={}),
    ],
    ids=[
        *("no peaks", "large batch", "compute-bound", "small share", "few small ops"),
        *("near the floor", "short contexts", "busy GPU", "narrow weights"),
    ],
)
def test_no_advice_is_given_where_the_numbers_do_not_call_for_it(gains, line):
    assert gains(line) == {}
    assert "Advice" not in report(line, "text")


def test_a_files_bricks_give_away_wasted_work_which_comes_first(gains):
    wide = {**PRODUCT, "clock": "device", "dtype": "float32"}
    adapter = {"name": "Adapter", "seconds": 0.001, "flops": 1000, "clock": "device"}
    found = gains(step(wide, adapter))
    assert list(found.items())[:2] == [("fp32_on_gpu", 6e6), ("unmerged_adapter", 1e6)]
