"""What the first line claims, and the remarks that say what it rests on."""

import json
from dataclasses import replace

import pytest
from commands import report

import otel_opscope as opscope
from otel_opscope.data.close_up import CloseUp, Waste
from otel_opscope.data.distribution import Distribution
from otel_opscope.data.profile import Peaks
from otel_opscope.data.rows import StepRow

MS = 1_000_000
# Ten steps of 10 ms, each of which reads for 4 ms and computes for 1 ms at the peaks.
STEPS = StepRow(
    model="m",
    step="decode",
    duration=Distribution(10, 100 * MS),
    output_tokens=10,
    flops=10**9,
    bytes=4 * 10**8,
    floor_ns=40 * MS,
    floored_ns=100 * MS,
    floored_steps=10,
    computing_ns=10 * MS,
    moving_ns=40 * MS,
)


def report_of(**changes):
    return opscope.Profile(steps=(replace(STEPS, **changes),)).report()


def verdict():
    return opscope.snapshot().report().splitlines()[0]


def test_steps_floors_need_no_bricks():
    text = report_of()
    assert text.startswith(
        "m decode: 100 tok/s; the hardware allows 250 tok/s (floors cover 100% of the time)\n"
    )
    assert "It reaches 10.0% of peak FLOP/s and 40.0% of peak bandwidth.\n" in text


def test_steps_floors_come_before_those_of_bricks(seen):
    with opscope.step("decode", model="m"):
        opscope.brick("Up", flops=10**8).record(0.1)
    assert "allows 250 tok/s" in replace(opscope.snapshot(), steps=(STEPS,)).report()


def test_a_slow_step_with_no_floor_does_not_move_what_is_allowed():
    text = report_of(duration=Distribution(11, 1000 * MS), output_tokens=11)
    assert "the hardware allows 250 tok/s (floors cover 10% of the time)" in text


def test_weights_in_the_cache_beat_the_roof_and_are_not_clamped():
    text = report_of(floor_ns=200 * MS, moving_ns=200 * MS)
    assert "100 tok/s; the hardware allows 50.0 tok/s" in text
    assert "200% of peak bandwidth.\nIt beats the roof: weights that fit in the cache" in text


def test_a_floor_from_bytes_alone_says_so():
    assert "reaches 40.0% of peak bandwidth.\nIts dtype has no known" in report_of(
        computing_ns=None
    )


@pytest.mark.parametrize(
    ("device", "dtype", "helps"),
    [("cpu", "bfloat16", True), ("cpu", "int8", False), ("cuda:0", "bfloat16", False)],
)
def test_measuring_peaks_is_advised_only_for_what_it_measures(device, dtype, helps):
    peaks = (Peaks(device, "a device", dtype, bytes_per_second=1e10),)
    text = opscope.Profile(steps=(replace(STEPS, computing_ns=None),), peaks=peaks).report()
    assert "set OPSCOPE_PEAK_FLOPS_PER_SECOND" in text
    assert ("`opscope peaks`" in text) == helps


def test_steps_with_a_cost_and_no_peaks_say_what_is_missing():
    text = report_of(floor_ns=None, floored_ns=0)
    assert text.startswith("m decode: 100 tok/s; no peaks are known, so no roof\n")
    assert "`opscope peaks`" in text


def test_a_layer_with_no_formula_is_named_as_the_reason_for_no_floor():
    steps = (replace(STEPS, flops=None, bytes=None, floor_ns=None),)
    profile = opscope.Profile(steps, close_up=CloseUp(waste=(Waste("m", "no_formula:Scan"),)))
    assert (
        "What the hardware allows is not known: there is no formula for Scan." in profile.report()
    )


def test_a_main_op_with_no_floor_is_named_and_nothing_is_said_to_be_allowed(seen):
    with opscope.step():
        opscope.brick("Lookup").record(0.069)
        opscope.brick("Linear", flops=3 * 10**9).record(0.031)
        seen.clock.advance(0.1)
    assert (
        verdict() == "forward: 100 ms a step; biggest loss: Lookup, at most 69.0 ms a step (69.0%)"
    )
    assert "most of the time has no floor (Lookup)" in opscope.snapshot().report()


def test_a_brick_is_not_blamed_for_a_step_that_is_mostly_outside_it(seen):
    with opscope.step():
        opscope.brick("Linear", flops=10**8).record(0.01)
        seen.clock.advance(0.1)
    assert verdict() == (
        "forward: 100 ms a step; biggest loss: time outside bricks, at most 90.0 ms a step (90.0%)"
    )


def test_time_between_steps_can_be_the_biggest_loss(seen):
    with opscope.request("m"):
        opscope.step("prefill").record(0, input_tokens=5)
        for _ in range(2):
            with opscope.step("decode") as step, opscope.brick("Up", flops=10**8):
                seen.clock.advance(0.025)
                step.add_tokens(output=1)
            seen.clock.advance(0.1)
    assert verdict().endswith("biggest loss: time between steps, 100 ms a token (80.0%)")


def test_with_no_tokens_the_rate_is_of_items():
    text = report_of(step="forward", output_tokens=None, sequences=320)
    assert text.startswith("m forward: 3,200 items/s; the hardware allows 8,000 items/s")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"compiled": True}, "the model is compiled"),
        ({"unbudgeted": True}, "the budget is 0"),
        ({}, "none of these steps was detailed"),
        ({"detailed": 10}, "no op was timed inside these steps. Use `opscope.instrument(model)`"),
    ],
)
def test_a_report_with_no_bricks_says_why(changes, said):
    assert f"There are no bricks: {said}" in report_of(**changes)


@pytest.mark.parametrize(("seconds", "gap_leads"), [([0.003, 0.003], True), ([0.006], False)])
def test_the_headline_and_the_gpus_verdict_agree(seconds, gap_leads):
    bricks = [{"name": f"K{n}", "seconds": s, "clock": "device"} for n, s in enumerate(seconds)]
    step = {"opscope": 1, "wall_seconds": 0.01, "gpu_seconds": 0.006, "bricks": bricks}
    text = report(json.dumps({**step, "thunks": [{"name": "Go", "seconds": 0.001}]}), "text")
    assert ("loss: the GPU's idle gap" in text, "GPU-bound" in text) == (gap_leads, not gap_leads)
