from dataclasses import replace

import pytest
from report.cause import scenes
from report.cause.scenes import scene

from otel_opscope.data.host import HostTimes
from otel_opscope.data.profile import Aggregates
from otel_opscope.report.diff.profiles import compare

HEALTHY = scene()
# The host's delays fall on whichever brick is running.
INNOCENT = {"slow": {"RmsNorm": 10}}


def cause(after, before=HEALTHY):
    return compare(before, after, ("a", "b")).cause


CASES = {
    "a quota": ("cpu_throttled", scene(**INNOCENT, waiting=10, throttled=10)),
    "a quota, where it is not run-queue wait": ("cpu_throttled", scene(**INNOCENT, throttled=10)),
    "a hog": ("cpu_contention", scene(**INNOCENT, waiting=10)),
    "steal": ("cpu_contention", scene(**INNOCENT, stolen=10)),
    "too many threads": (
        "threads",
        scene(**INNOCENT, running=5, waiting=15, native_running=15, native_waiting=45, threads=4),
    ),
    "a busy thread that needs no GIL": (
        "threads",
        scene(**INNOCENT, waiting=10, python_running=10),
    ),
    "collections on another thread": ("gc", scene(outside=10, gc=10, python_running=10)),
    "collections on the stepping thread": ("gc", scene(outside=10, gc=10, running=20)),
    "a spinning thread": ("gil", scene(**INNOCENT, python_running=10)),
    "one on the same core": ("gil", scene(**INNOCENT, python_running=10, waiting=6)),
    "a streamer": ("between_steps", scene(between=10)),
    "a streamer that waits for a busy reader": (
        "between_steps",
        scene(between=10, python_running=9),
    ),
    "larger batches": ("load", scene(factor=2, batch=4)),
    "longer contexts": ("load", scene(slow={"FusedAttention": 10}, running=20, context=900)),
    "more requests at once": ("load", scene(factor=3, running=10, waiting=8, at_once=3)),
    "a slower clock": ("all_bricks", scene(factor=2)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_evidence_names_the_cause_and_no_brick(case):
    kind, after = CASES[case]
    found = cause(after)
    assert (found.kind, found.name, found.share) == (kind, None, pytest.approx(1, abs=0.01))


def test_the_sentence_has_the_size_the_cause_the_evidence_and_advice():
    assert cause(scene(outside=5, gc=5)).evidence == (
        "m is 50% slower (10.0 ms to 15.0 ms a token), because Python's garbage collector pauses "
        "it: collections take 33.3% of the time (before, 0.0%); call gc.freeze() after loading, "
        "and look for calls of gc.collect()."
    )


@pytest.mark.parametrize("detailed", [1, 8])
@pytest.mark.parametrize("kind", ["decode", "forward"])
def test_one_brick_is_named_beside_some_drift(detailed, kind):
    after = scene(slow={"Sampling": 4}, factor=1.1, detailed=detailed, kind=kind)
    found = cause(after, scene(kind=kind))
    assert (found.kind, found.name, found.share) == ("brick", "Sampling", pytest.approx(4 / 5))


def test_a_longer_context_does_not_excuse_a_brick_that_never_reads_it():
    assert cause(scene(slow={"DownProjection": 9}, context=300)).name == "DownProjection"


def test_a_brick_is_named_on_a_machine_that_was_as_busy_before():
    found = cause(scene(factor=2, slow={"Sampling": 40}, running=30, waiting=30), CASES["a hog"][1])
    assert found.kind == "brick"


def test_a_hog_that_delays_only_a_helper_thread_is_contention():
    shape = {"threads": 2, "cores": 2}
    after = scene(factor=2, **shape, running=20, native_running=10, native_waiting=10)
    assert cause(after, scene(**shape, native_running=10)).kind == "cpu_contention"


def test_a_hog_beside_threads_that_were_always_too_many_is_contention():
    shape = {"threads": 4, "cores": 2, "running": 5, "native_running": 15}
    after = scene(factor=2, **shape, waiting=15, native_waiting=45)
    assert cause(after, scene(**shape, waiting=5, native_waiting=15)).kind == "cpu_contention"


def test_a_spell_of_too_many_threads_in_the_past_hides_no_hog():
    crowded = scene(80, running=7, waiting=3, native_running=3, native_waiting=30, threads=16)
    found = cause(scene(factor=2, running=10, waiting=10), Aggregates.merge([HEALTHY, crowded]))
    assert (found.kind, found.share) == ("cpu_contention", pytest.approx(1, abs=0.2))


def test_a_steady_quota_does_not_take_the_blame_for_more_load():
    before = scene(factor=2, running=10, waiting=10, throttled=160, cores=16)
    after = scene(factor=4, running=20, waiting=20, throttled=350, cores=16, batch=4)
    assert cause(after, before).kind == "load"


def test_fewer_threads_blame_none_of_the_ops_that_used_them():
    after = scene(slow={"UpProjection": 3, "DownProjection": 3}, running=16, cores=2)
    found = cause(after, scene(threads=2, cores=2, native_running=6))
    assert (found.kind, found.name) == ("unknown", None)
    assert "the cores that an op may use went from 2 to 1" in found.evidence


def test_a_steady_background_thread_is_not_blamed_when_traffic_thins():
    after = scene(slow={"Sampling": 10}, idle=30, python_running=15)
    assert cause(after, scene(python_running=3)).name == "Sampling"


def test_fewer_accepted_drafts_are_load():
    def drafting(accepted):
        drafts = {"accepted_drafts": 400 * accepted, "rejected_drafts": 400 * (4 - accepted)}
        return scene(row=drafts)

    found = cause(drafting(1), drafting(3))
    assert (found.kind, found.slower) == ("load", pytest.approx(1))
    assert "the share of accepted drafts went from 75.0% to 25.0%" in found.evidence


def test_longer_prompts_are_load_even_where_long_answers_hide_them():
    def serving(prompt):
        counts = {"input_tokens": 4 * prompt, "represented_input_tokens": 4 * prompt}
        prefill = scene(4, kind="prefill", factor=prompt / 38, detailed=2, row=counts)
        return Aggregates.merge([HEALTHY, prefill])

    found = cause(serving(234), serving(38))
    assert (found.kind, found.slower) == ("load", pytest.approx(234 / 38 - 1))
    assert "input tokens a step went from 38.0 to 234" in found.evidence


def test_of_two_causes_the_larger_leads_and_the_other_is_told():
    found = cause(scene(outside=6, gc=6, between=4))
    assert (found.kind, found.share) == ("gc", pytest.approx(0.6, abs=0.05))
    assert "because requests wait between its steps" in found.evidence


def test_a_cause_with_evidence_of_its_own_leads_a_larger_drift():
    found = cause(scene(factor=1.7, between=3))
    assert (found.kind, found.share) == ("between_steps", pytest.approx(0.3))
    assert "70.0% of the slowdown is because all its bricks slowed alike" in found.evidence


def test_a_small_cause_that_drift_lifts_over_the_least_slowdown_is_not_named():
    assert cause(scene(factor=1.07, outside=0.9, gc=0.9)).share is None


def test_the_model_that_slowed_is_judged_and_not_the_busiest():
    before = Aggregates.merge([scene(4000), scene(model="small")])
    found = cause(
        Aggregates.merge([scene(4000), scene(model="small", slow={"RmsNorm": 9})]), before
    )
    assert (found.model, found.name) == ("small", "RmsNorm")


@pytest.mark.parametrize(
    "after",
    [
        scene(factor=1.14),
        scene(factor=0.5),
        scene(idle=90),
        scene(outside=1, between=1.5, row={"detailing_ns": 400_000_000, "recording_ns": 10**9}),
    ],
    ids=["drift", "faster", "less traffic", "a recording"],
)
def test_nothing_is_named_where_nothing_is_slower(after):
    found = cause(after)
    assert (found.kind, found.name, found.share) == ("none", None, None)


@pytest.mark.parametrize(("outside", "verdict"), [(1, "noise"), (3, "slower")])
def test_the_table_too_takes_no_recording_for_a_regression(outside, verdict):
    ours = {"detailing_ns": 400_000_000, "recording_ns": 500_000_000, "represented_ns": 4 * 10**9}
    worst = compare(HEALTHY, scene(outside=outside, row=ours), ("a", "b")).worst
    assert (worst.whole.verdict, worst.parts[0].verdict) == (verdict, verdict)
    assert (worst.real_percent > 0) == (verdict == "slower")


@pytest.mark.parametrize("detailed", [0, 1, 8])
def test_one_stalled_sample_blames_no_brick(detailed):
    found = cause(scene(outside=5, detailed=detailed, stalled={"RmsNorm": 40}))
    assert (found.kind, found.name) == ("unknown", None)
    assert "sleep 33.3% of the time (before, 0.0%)" in found.evidence
    assert (
        "too little of it is CPU throttling, waiting for a core, garbage collection, the GIL"
        in found.evidence
    )


def test_pauses_that_fall_on_any_brick_blame_none_of_them():
    unlucky = {"UpProjection": 5, "DownProjection": 3, "FusedAttention": 2, "RmsNorm": 1}
    assert cause(scene(slow=unlucky)).name is None


def test_missing_evidence_is_not_taken_for_none():
    old = replace(HEALTHY, host=HostTimes())
    found = cause(scene(outside=10, gc=10, waiting=10), old)
    assert found.kind == "unknown"
    assert (
        "nothing was recorded that rules out CPU throttling, waiting for a core" in found.evidence
    )


def test_a_slower_interpreter_does_not_blame_the_brick_with_most_python_in_it(monkeypatch):
    # Microseconds of a small Llama's bricks, without and with `sys.setprofile`.
    measured = {
        **{"Sampling": (594, 3290), "Unattributed": (222, 1180), "AttentionGlue": (151, 667)},
        **{"QkvProjection": (127, 438), "RmsNorm": (154, 430), "Residual": (43, 147)},
        **{"Activation": (40, 141), "DownProjection": (81, 172), "GateProjection": (80, 164)},
        **{"Embedding": (29, 111), "UpProjection": (82, 132), "LmHead": (122, 163)},
    }

    def serving(side):
        times = {name: both[side] / 1000 for name, both in measured.items()}
        monkeypatch.setattr(scenes, "BRICKS", times)
        return scene(running=sum(times.values()))

    found = cause(serving(1), serving(0))
    assert (found.kind, found.name) == ("all_bricks", None)
    assert "a Python profiler" in found.evidence


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Residual", "because Residual, which holds a block's own code and hooks, got slower"),
        ("Activation", "because Activation, which holds a block's own code and hooks, got slower"),
        ("RmsNorm", "because RmsNorm got slower"),
    ],
)
def test_a_brick_that_stands_for_a_block_is_not_taken_for_one_op(monkeypatch, name, words):
    monkeypatch.setitem(scenes.BRICKS, name, 1)
    found = cause(scene(factor=0.9, slow={name: 9}), scene())
    assert found.name == name
    assert words in found.evidence
    assert "while the others take no longer; see what changed in it or its hooks" in found.evidence


def test_larger_batches_are_told_with_what_they_gained():
    gained = cause(scene(factor=2, batch=4)).evidence
    assert "(10.0 ms to 20.0 ms a token, for each sequence)" in gained
    assert gained.startswith("m makes 2.0 times the tok/s in all, but is 100% slower")
    wasted = cause(scene(factor=4, batch=4)).evidence
    assert wasted.endswith("; limit batches and prompts, or add capacity.")
