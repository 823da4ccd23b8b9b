"""On a device of 100 GFLOP/s and 10 GB/s."""

import json
from dataclasses import replace

import pytest
from commands import report

import otel_opscope as opscope
from otel_opscope.data.close_up import CloseUp, Waste
from otel_opscope.data.distribution import Distribution, Spread
from otel_opscope.data.profile import Peaks
from otel_opscope.data.rows import BrickRow, StepRow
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
    def by_topic(*lines):
        (tmp_path / "steps.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        profile = opscope.load(tmp_path / "steps.jsonl")
        return {each.topic: each.gain_ns for each in advise(profile, sections(profile)[0])}

    return by_topic


def test_batching_could_take_a_step_down_to_its_arithmetic_and_quantising_spare_its_products(gains):
    assert gains(step(PRODUCT)) == pytest.approx(
        {"batch": 10e6 - 2e7 / 1e11 * 1e9, "quantise": 6e6}
    )
    assert (
        "* Batch more sequences: saves at most 9.80 ms a token (98.0%).\n"
        "  The steps are memory-bound at a batch of 1. "
    ) in report(step(PRODUCT), "text")


@pytest.mark.parametrize(
    ("product_ms", "floor_ms", "is_advised"),
    [(4, 2.1, True), (4, 1.5, False), (6, 1.5, True), (6, 0.9, False)],
)
def test_products_that_take_most_of_a_step_need_less_of_the_peak_to_be_worth_batching(
    gains, product_ms, floor_ms, is_advised
):
    product = {**PRODUCT, "seconds": product_ms / 1000, "flops": 1e6, "bytes": floor_ms * 1e7}
    assert ("batch" in gains(step(product))) == is_advised


def test_narrow_weights_are_not_to_be_quantised(gains):
    assert set(gains(step({**PRODUCT, "dtype": "int8"}))) == {"batch"}


@pytest.mark.parametrize(
    ("detailed", "gain_ms"),
    # With 4: t(3) x the slope of its share x its standard error x the correction for 4 of 8.
    [(1, None), (4, 48 + 3.18 * (0.1 / 6.1**2) * (1 / 3) ** 0.5 * 0.5**0.5 * 48.8)],
)
def test_a_bound_from_a_sample_allows_for_its_error(gains, detailed, gain_ms):
    sampled = [step({**PRODUCT, "seconds": s}, NORM) for s in (0.005, 0.007, 0.005, 0.007)]
    plain = {key: value for key, value in step().items() if key != "bricks"}
    found = gains(*sampled[:detailed], *[plain] * (8 - detailed))
    assert found["quantise"] == (gain_ms and pytest.approx(gain_ms * 1e6))


def test_fusing_could_leave_only_the_products_floors(gains):
    assert gains(step(PRODUCT, *[NORM] * 20, sequences=64)) == {"fuse": 10e6 - 4e6}


@pytest.mark.parametrize(
    ("engine", "topics"),
    [("torch", ["fuse"]), ("vLLM", ["fuse"]), ("llama.cpp", []), ("ONNX Runtime", [])],
)
def test_only_torchs_users_can_fuse(tmp_path, engine, topics):
    (tmp_path / "steps.jsonl").write_text(json.dumps(step(PRODUCT, *[NORM] * 20, sequences=64)))
    profile = opscope.load(tmp_path / "steps.jsonl")
    profile = replace(profile, steps=(replace(profile.steps[0], engine=engine),))
    assert [each.topic for each in advise(profile, sections(profile)[0])] == topics


def test_fused_kernels_are_not_to_be_fused(gains):
    assert gains(step(*[{**NORM, "name": "triton_poi_fused_add_0"}] * 20)) == {}


@pytest.mark.parametrize(
    ("thunk", "advised"), [("cudaLaunchKernel", True), ("cudaGraphLaunch", False)]
)
def test_a_graph_is_not_to_be_captured_again(thunk, advised):
    text = report(step(gpu_seconds=0.002, thunks=[{"name": thunk, "seconds": 0.001}]), "text")
    assert ("Capture the step" in text, "Move the host's work" in text) == (advised, not advised)


def gains_of(profile):
    return {each.topic: each.gain_ns for each in advise(profile, sections(profile)[0])}


def rows(kind, **sums):
    return (StepRow(model="m", step=kind, duration=Distribution(1, 10**8), **sums),)


@pytest.mark.parametrize(("padding", "found"), [(59, {"padding": 1e8 * (1 - 0.41**2)}), (19, {})])
def test_padding_could_gain_as_if_all_the_work_were_attention(padding, found):
    steps = rows("prefill", input_tokens=100 - padding, padding_tokens=padding)
    assert gains_of(opscope.Profile(steps=steps)) == pytest.approx(found)


@pytest.mark.parametrize(
    ("noted", "found"),
    [
        ("", {"batch": 9e7, "quantise": None}),
        ("quantised", {"batch": 9e7}),
        ("beam_search", {"beam_search": 1e8 - 6e7 / 5, "quantise": None}),
    ],
)
def test_steps_with_no_bricks_get_the_advice_that_fits_the_model(noted, found):
    floors = {"floor_ns": 6e7, "moving_ns": 6e7, "computing_ns": 1e7, "floored_ns": 10**8}
    steps = rows("decode", sequences=5, output_tokens=1, **floors)
    profile = opscope.Profile(steps=steps, close_up=CloseUp(waste=(Waste("m", noted),)))
    assert gains_of(profile) == pytest.approx(found)


@pytest.mark.parametrize(
    ("peak", "flops", "said"),
    [
        (
            1e11 / 5.5,
            10**9,
            "take 10.0 times their floor in float32. This CPU's float32 peak is 5.5",
        ),
        (None, 10**9, "may have no instructions for bfloat16"),
        (None, 5 * 10**9, None),
        (4e11, 10**9, None),
    ],
)
def test_a_dtype_that_the_cpu_is_slow_at_is_noticed(peak, flops, said):
    labels = {"model": "m", "step": "prefill", "name": "Linear", "category": "", "clock": "host"}
    sums = {"duration": Distribution(1, 10**8), "costed_ns": 10**8, "flops": flops, "bytes": 10**6}
    profile = opscope.Profile(
        steps=rows("prefill", input_tokens=100),
        bricks=(BrickRow(**labels, **sums, device="cpu", dtype="bfloat16"),),
        peaks=(Peaks("cpu", "", "float32", 1e11, 1e10), Peaks("cpu", "", "bfloat16", peak, 1e10)),
    )
    assert gains_of(profile) == ({"slow_dtype": 9e7} if said else {})
    assert not said or said in profile.report()


def test_a_cold_step_does_not_make_a_dtype_slow():
    labels = {"model": "m", "step": "prefill", "name": "Linear", "category": "", "clock": "host"}
    first = Spread(1, 9 * 10**7, 81 * 10**14)  # the second step is at its floor of 10 ms
    sums = {"duration": Distribution(2, 10**8), "costed_ns": 10**8, "flops": 2 * 10**9}
    profile = opscope.Profile(
        steps=rows("prefill", represented=2, first_steps=1),
        bricks=(BrickRow(**labels, **sums, first=first, device="cpu", dtype="bfloat16"),),
        peaks=(Peaks("cpu", "", "float32", 1e11, 1e10),),
    )
    assert gains_of(profile) == {}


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
    assert list(found.items())[:2] == [("fp32_on_gpu", 7e6), ("unmerged_adapter", 1e6)]
