import random

import pytest
from report.cause.past import HOG, SAMPLER, SPACING, Past
from report.cause.scenes import scene

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import ModelRow, StepRow
from otel_opscope.export.catalogue import Reading
from otel_opscope.runtime import history as module


@pytest.fixture
def past(monkeypatch):
    return Past(monkeypatch)


def test_the_baseline_survives_warm_up_idleness_and_earlier_incidents(past):
    past.serve(8, factor=5)
    for fault in (HOG, {"between": 100}, SAMPLER, {"factor": 3, "batch": 8}):
        past.serve(12)
        past.idle(40)
        past.serve(80, **fault)
    past.serve(64)
    assert past.cause().kind == "none"
    start = past.now
    past.serve(12, **SAMPLER)
    found = past.cause(10)
    assert (found.name, found.slower) == ("Sampling", pytest.approx(0.5, abs=0.04))
    assert (found.since_unix_seconds, found.until_unix_seconds) == (1e9 + start, None)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(HOG, "cpu_contention"), ({"factor": 2}, "all_bricks"), ({"factor": 2, "batch": 4}, "load")],
)
def test_an_incident_may_fill_most_of_the_history(past, fault, kind):
    past.serve(20)
    past.serve(600, **fault)
    found = past.cause()
    assert (found.kind, found.since_unix_seconds) == (kind, 1e9 + 20)


def test_a_fault_that_follows_another_is_not_judged_against_it(past):
    past.serve(40)
    past.serve(40, **HOG)
    past.serve(12, **SAMPLER)
    assert past.cause(10).name == "Sampling"


def test_a_young_incident_is_not_watered_down_by_the_rest_of_the_window(past):
    past.serve(200)
    past.serve(12, **SAMPLER)
    found = past.history.latest_cause()
    assert (found.name, found.slower) == ("Sampling", pytest.approx(0.5, abs=0.04))


def test_an_incident_that_is_over_says_so(past):
    past.serve(100)
    past.serve(32, **HOG)
    past.serve(16)
    found = past.cause()
    assert (found.since_unix_seconds, found.until_unix_seconds) == (1e9 + 100, 1e9 + 132)
    assert found.slower == pytest.approx(1, abs=0.04)


def test_of_two_incidents_in_the_window_the_times_and_the_cause_are_of_the_same(past):
    past.serve(100)
    past.serve(24, between=100)
    past.serve(8)
    past.serve(12, **HOG)
    past.serve(8)
    found = past.cause()
    assert (found.kind, found.since_unix_seconds) == ("cpu_contention", 1e9 + 132)


@pytest.mark.parametrize(
    ("workers", "kind", "words"),
    [
        ([scene(200, idle=10)] * 2, "none", "less traffic"),
        ([scene(200, idle=10, running=20)] * 2, "unknown", "outside any request 50.0% of the time"),
        ([scene(200, idle=10, running=20, gc=10)] * 2, "gc", "between requests, 50.0% of the time"),
        ([scene()], "unknown", "processes went from 2 to 1"),
    ],
    ids=["less traffic", "a slow tokenizer", "collections", "a worker has died"],
)
def test_half_the_throughput_at_the_same_pace(past, workers, kind, words):
    past.add(100, lambda: Aggregates.merge([scene()] * 2))
    past.add(60, lambda: Aggregates.merge(workers))
    found = past.cause()
    assert found.kind == kind
    assert "tok/s fell from 200 to 100" in found.evidence
    assert words in found.evidence


def test_a_fault_is_found_on_top_of_a_busy_hour(past):
    past.serve(100)
    past.serve(200, factor=3, batch=8)
    past.serve(60, factor=3, batch=8, slow={"Sampling": 12})
    assert past.cause().name == "Sampling"


@pytest.mark.parametrize(
    ("earlier", "kind"),
    [
        ([(120, {"between": 30})], "load"),  # as slow, for another reason
        ([(200, {"factor": 1.4}), (100, {"factor": 4, "batch": 8})], "load"),  # mostly light work
        ([(120, {"factor": 4, "batch": 8})], "none"),
    ],
)
def test_a_load_is_ordinary_only_if_most_of_the_past_had_as_much_work(past, earlier, kind):
    past.serve(20)
    for seconds, shape in earlier:
        past.serve(seconds, **shape)
    past.serve(8)
    past.serve(12, factor=4, batch=8)
    assert past.cause(12).kind == kind


def test_uneven_traffic_is_no_incident(past):
    draw, kinds = random.Random(1), []
    for turn in range(100):
        batch = draw.randint(2, 8)
        past.serve(SPACING, factor=1 + batch / 4, batch=batch)
        if turn >= 40 and turn % 3 == 0:
            kinds.append(past.cause(10).kind)
    assert kinds.count("none") >= 19


def test_a_passing_fast_spell_does_not_make_the_usual_pace_an_incident(past):
    for factor, seconds in ((1, 200), (0.75, 16), (1, 100)):
        past.serve(seconds, factor=factor)
    assert past.cause().kind == "none"


def test_drift_is_not_named_and_is_no_part_of_a_later_incident(past):
    past.serve(100)
    past.serve(80, factor=1.3)
    assert past.cause().kind == "unknown"
    past.serve(20, factor=1.3, between=15)
    found = past.cause()
    assert (found.kind, found.since_unix_seconds) == ("between_steps", 1e9 + 180)


def test_a_young_process_is_compared_in_halves(past):
    past.serve(16)
    past.serve(16, **HOG)
    assert past.cause().kind == "cpu_contention"


def test_idleness_a_stall_and_a_step_that_never_ends_differ(past):
    past.serve(100)
    past.idle(80)
    assert past.cause().kind == "none"
    past.idle(80, models=(ModelRow(model="m", between_steps_ns=SPACING * 10**9),))
    assert past.cause().kind == "between_steps"
    past.idle(60)
    past.open_ns["m", "decode"] = 30 * 10**9
    found = past.cause()
    assert (found.kind, found.since_unix_seconds) == ("unknown", 1e9 + past.now - 30)


def test_rates_are_absent_while_idle_and_count_items_where_there_are_no_tokens(past):
    def both():
        return Aggregates.merge([scene(300), scene(100, model="ranker", kind="forward", batch=8)])

    past.add(8, both)
    past.idle(4)
    assert past.history.rates() == [
        ("m", "tok/s", [(1e9 + 8, 75), (1e9 + 12, None)]),
        ("ranker", "items/s", [(1e9 + 8, 200), (1e9 + 12, None)]),
    ]


def test_it_keeps_an_hour_within_its_limits(past, monkeypatch):
    monkeypatch.setattr(module, "MOST_BYTES", 50_000)
    steady = scene()
    past.add(4000, lambda: steady)
    (rates,) = past.history.rates()
    assert {rate for _, rate in rates.points} == {100}
    assert rates.points[-1][0] - rates.points[-2][0] == SPACING
    assert sum(len(each.packed) for each in past.history._kept) <= 50_000
    assert past.now - past.history._kept[1].moment.seconds <= 3600


def test_a_process_is_read_often_only_while_it_or_its_model_is_young(past):
    past.idle(100)
    assert past.history._spacing == 5
    past.serve(SPACING)
    assert past.history._spacing < 2
    past.serve(100)
    assert past.history._spacing == 5


def test_frequent_questions_do_not_push_out_the_past(past):
    past.serve(40)
    for _ in range(200):
        past.now += 0.05
        past.history.read_now()
    assert len(past.history.rates()[0].points) < 35


def test_a_reading_may_come_while_a_models_first_step_has_only_its_padding_counted():
    unfinished = Aggregates(steps=(StepRow(model="m", step="prefill", padding_tokens=3),))
    history = module.History(lambda: Reading(unfinished))
    history.read_now()
    history.read_now()
    assert history.why(60).cause == module.History(lambda: Reading(Aggregates())).why(60).cause
