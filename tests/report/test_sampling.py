"""Bricks that are timed on only some steps."""

import json
import random
from collections import Counter
from statistics import stdev

import pytest
from commands import report

import otel_opscope as opscope
from otel_opscope.core.native import recorder
from otel_opscope.report.diff.profiles import compare_saves
from otel_opscope.report.losses import sections

FLOPS_A_TOKEN, WEIGHT_BYTES = 2000, 10**6


def prefill(clock, tokens, weight, *, late=False):
    """A linear layer that takes 1 ms a token. Its floor is the 0.1 ms of reading its weights."""
    layer = opscope.brick("Linear", flops=FLOPS_A_TOKEN * tokens, bytes=WEIGHT_BYTES)
    with opscope.step("prefill") as step:
        step.weight = weight
        root = opscope.brick("Unattributed")._begin(weight)
        recorder.Probe(layer, clock.advance, None, None)(tokens / 1000)
        root.end()
        if not late:
            step.add_tokens(input=tokens, output=1)
    if late:
        step.add_tokens(input=tokens, output=1)


def row(lines, name):
    return next(line for line in lines if line[0] == name)


@pytest.mark.parametrize("late", [False, True])
def test_flops_a_token_are_exact_and_bytes_follow_steps(seen, cells, late):
    prefill(seen.clock, 11, weight=3, late=late)
    prefill(seen.clock, 9, weight=0, late=late)
    profile = opscope.snapshot()
    assert profile.steps[0].represented_input_tokens == 33
    linear = row(cells(profile.report()), "Linear")
    assert (linear[1], linear[4], linear[5]) == ("1.00 ms", "2.00 k", "100 kB")  # 2 MB / 20
    assert "the hardware allows 100,000 tok/s" in profile.report()  # 20 tokens in 2 floors


@pytest.mark.parametrize(
    ("detailed", "other", "rate", "moved"), [(2, 98, "2.00", "500 kB"), (80, 20, "80.0", "12.5 kB")]
)
def test_detailed_steps_unlike_the_rest_are_shown_alone(seen, cells, detailed, other, rate, moved):
    prefill(seen.clock, detailed, weight=2)
    prefill(seen.clock, other, weight=0)
    text = opscope.snapshot().report()
    assert text.startswith("prefill: 1,000 tok/s; biggest loss in the detailed steps: Linear, ")
    assert "== prefill: 2 steps (1 detailed), 100 ms, 100 tokens, 1,000 tok/s" in text
    assert f"The detailed steps have {rate} tokens a step and all steps 50.0" in text
    linear = row(cells(text), "Linear")
    assert (linear[1], linear[4], linear[5]) == ("1.00 ms", "2.00 k", moved)


@pytest.mark.parametrize(
    ("weights", "is_named"), [((1, 1, 1, 1, 60), False), ((1, 1, 2, 30, 30), True)]
)
def test_unlike_steps_name_no_brick_while_one_has_most_of_their_weight(seen, weights, is_named):
    for weight in weights:
        prefill(seen.clock, 2, weight)
    for _ in range(59):
        prefill(seen.clock, 20, weight=0)
    text = opscope.snapshot().report()
    assert ("Linear" in text.partition("\n")[0]) == is_named
    assert ("so no brick is named yet" in text) != is_named


def test_bricks_timed_on_every_step_stay_exact_beside_unlike_detailed_ones(seen, cells):
    prefill(seen.clock, 2, weight=2)
    with opscope.step("prefill") as step:
        step.weight = 0
        with opscope.brick("Own", flops=10**6):
            seen.clock.advance(0.098)
        step.add_tokens(input=98)
    text = opscope.snapshot().report()
    own = row(cells(text.partition("of the detailed steps")[0]), "Own")
    assert (own[1], own[4]) == ("980 µs", "10.0 k")
    assert "allows" not in text


@pytest.mark.parametrize(
    ("others", "detailed", "time"), [({}, 1, "9.00 ms"), ({"bricks": []}, 10, "900 µs")]
)
def test_a_file_step_with_no_list_of_bricks_was_not_detailed(cells, others, detailed, time):
    step = {"opscope": 1, "wall_seconds": 0.01, "tokens": {"output": 1}}
    steps = [{**step, "bricks": [{"name": "Op", "seconds": 0.009}]}, *[{**step, **others}] * 9]
    text = report("\n".join(map(json.dumps, steps)), "text")
    assert f"10 steps ({detailed} detailed)" in text
    assert row(cells(text), "Op")[1] == time


def test_a_floor_that_flops_set_follows_the_tokens(seen, cells):
    for tokens, weight in ((12, 2), (8, 0)):
        with opscope.step("prefill") as step:
            step.weight = weight
            root = opscope.brick("Unattributed")._begin(weight)
            layer = opscope.brick("Linear", flops=9 * 10**7 * tokens, bytes=1000)
            recorder.Probe(layer, seen.clock.advance, None, None)(tokens / 1000)
            root.end()
            step.add_tokens(input=tokens)
    assert row(cells(opscope.snapshot().report()), "Linear")[-1] == "90.0%"


def decode(clock, weight, **milliseconds):
    with opscope.step("decode") as step:
        step.weight = weight
        root = opscope.brick("Unattributed")._begin(weight)
        for name, ms in milliseconds.items():
            recorder.Probe(opscope.brick(name), clock.advance, None, None)(ms / 1000)
        root.end()
        step.add_tokens(output=1)


def block(clock, size, **milliseconds):
    for weight in (size, *[0] * (size - 1)):
        decode(clock, weight, **milliseconds)


def section():
    return sections(opscope.snapshot())[0]


def milliseconds():
    return {loss.name: loss.time_ns / 1e6 for loss in section().ranked if loss.time_ns}


def test_a_cold_first_step_counts_once(seen):
    decode(seen.clock, 1, A=1000, B=3)
    decode(seen.clock, 5, A=1, B=3)
    for _ in range(19):
        decode(seen.clock, 0, A=1, B=3)
    assert milliseconds() == pytest.approx({"A": 1000 + 20 * 1, "B": 21 * 3})


def test_a_diff_leaves_out_a_first_steps_coldness_as_well_as_its_compiling(seen, tmp_path):
    for name, first in (("before", {"A": 1}), ("after", {"Compilation": 33_000, "A": 700})):
        opscope.reset()
        decode(seen.clock, 1, B=3, **first)
        for _ in range(40):
            decode(seen.clock, 1, A=1, B=3)
        opscope.snapshot().save(tmp_path / name, "json")
    profiles = (opscope.load(tmp_path / name) for name in ("before", "after"))
    (found,) = compare_saves(*profiles, ("before", "after")).comparisons
    times = {part.name: (part.before_ns, part.after_ns) for part in found.parts}
    assert times["A"] == pytest.approx((1e6, 1e6), rel=0.01)
    assert found.after.set_aside_ns == pytest.approx(699e6, rel=0.01)


def test_a_first_step_with_no_other_detailed_stands_for_itself_alone(seen, cells):
    decode(seen.clock, 1, A=1000)
    for _ in range(9):
        decode(seen.clock, 0, A=1)
    text = opscope.snapshot().report()
    assert "biggest loss" not in text
    assert "most time in the detailed steps: A, 1.00 s a token" in text
    assert "Only the first step was detailed." in text


def test_a_slowdown_is_unexplained_until_a_detailed_step_shows_its_brick(seen):
    for _ in range(2):
        block(seen.clock, 10, A=1, B=3)
    for _ in range(9):
        decode(seen.clock, 0, A=11, B=3)
    assert milliseconds() == pytest.approx({"A": 29, "B": 87, "(unexplained)": 90})
    verdict = opscope.snapshot().report().splitlines()[0]
    assert (
        "biggest loss: a slowdown that no detailed step has explained, at most 3.10 ms" in verdict
    )
    decode(seen.clock, 10, A=11, B=3)
    assert milliseconds() == pytest.approx({"A": 20 + 110, "B": 90})


def test_a_slowdown_in_a_brick_timed_on_every_step_is_not_unexplained(seen):
    for weight, own_seconds in ((2, 0.001), (0, 0.05)):
        with opscope.step("decode") as step:
            step.weight = weight
            root = opscope.brick("Unattributed")._begin(weight)
            seen.clock.advance(0.004)
            root.end()
            with opscope.brick("Own"):
                seen.clock.advance(own_seconds)
    assert milliseconds() == pytest.approx({"Own": 51, "Unattributed": 8})


def test_our_own_time_in_detailed_steps_goes_to_no_brick(seen):
    for _ in range(3):
        with opscope.step("decode") as step:
            step.weight = 1
            root = opscope.brick("Unattributed")._begin(1)
            seen.clock.advance(0.004)
            root.end()
            seen.clock.advance(0.002)
            step.add_overhead(2_000_000)
    assert milliseconds() == pytest.approx({"Unattributed": 12})


def test_a_share_is_shown_with_its_error_and_its_steps(seen, cells):
    for ms in (4, 6, 4, 6):
        block(seen.clock, 4, A=ms, B=5)
    text = opscope.snapshot().report()
    # t(3) x the share's slope x the standard error of A's mean x the correction for 4 of 16.
    error = 3.18 * (5 / 10**2) * (stdev([4, 6, 4, 6]) / 4**0.5) * (1 - 4 / 16) ** 0.5
    assert row(cells(text), "A")[2] == f"50.0% ±{100 * error:.1f}"
    assert "Shares rest on 4 detailed steps" in text


def test_the_true_share_is_within_the_error_about_19_times_in_20(seen):
    draw, inside = random.Random(0), 0
    for _ in range(100):
        opscope.reset()
        totals = Counter()
        for size in (2, 2, 2, 2, 6, 6, 6, 6):
            for weight in (size, *[0] * (size - 1)):
                times = {"A": draw.uniform(1, 3), "B": draw.uniform(3, 7), "C": 3}
                totals.update(times)
                decode(seen.clock, weight, **times)
        bricks = {loss.name: loss for loss in section().main_bricks}
        share = bricks["A"].time_ns / sum(loss.time_ns for loss in bricks.values())
        inside += abs(share - totals["A"] / totals.total()) <= bricks["A"].share_error
    assert 90 <= inside < 100


def test_a_cached_prompt_is_no_work(seen, cells):
    for cached, weight in ((990, 2), (0, 0)):
        with opscope.step("prefill") as step:
            step.weight, step.cached_tokens = weight, cached
            root = opscope.brick("Unattributed")._begin(weight)
            layer = opscope.brick("Linear", flops=FLOPS_A_TOKEN * 10)
            recorder.Probe(layer, seen.clock.advance, None, None)(0.01)
            root.end()
            step.add_tokens(input=cached + 10)
    profile = opscope.snapshot()
    assert profile.report().startswith("prefill: 1,000 tok/s; ")
    assert profile.summary().startswith("Total: 20 tokens")
    assert row(cells(profile.report()), "Linear")[4] == "2.00 k"
