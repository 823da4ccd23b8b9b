"""The governor, by simulation: time is a number, and all overhead is known."""

import random
from bisect import bisect_left
from collections import Counter
from itertools import cycle, islice
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from otel_opscope.core.governor import Governor
from otel_opscope.core.label_sets import Activity, Scope

MS = 1_000_000


class Outcome(NamedTuple):
    own_ns: int
    weight: int
    traced: bool


class Server:
    def __init__(self, budget=0.005, *, detail_ns=MS, spans=400, span_ns=100_000, seed=0, **more):
        self.governor = Governor(budget, **more)
        self.governor._random.seed(seed)
        self.detail_ns, self.spans, self.trace_ns = detail_ns, spans, spans * span_ns
        self.scopes, self.upkeep_ns = {}, 0
        self.now_ns = self.spent_ns = 0

    def step(self, own_ns, kind="decode", failed=False):
        scope = self.scopes.setdefault(kind, Scope("", kind, Activity("")))
        weight = self.governor.plan(scope)
        overhead_ns = self.detail_ns if weight else 0
        self.now_ns += own_ns + overhead_ns
        times = {"end_ns": self.now_ns, "wall_ns": own_ns + overhead_ns, "overhead_ns": overhead_ns}
        times["upkeep_ns"] = self.upkeep_ns
        urgency = self.governor.observe(scope, weight=weight, failed=failed, **times)
        if traced := self.governor.affords(urgency):
            spans = self.spans if weight else 1
            trace_ns = self.trace_ns * spans // self.spans
            self.governor.charge_trace(spans)
            self.governor.settle_trace(spans, spans, trace_ns)
            overhead_ns += trace_ns
        self.spent_ns += overhead_ns
        return Outcome(own_ns, weight, traced)

    def run(self, durations_ns, count):
        return [self.step(own_ns) for own_ns in islice(cycle(durations_ns), count)]


def noisy(seed, mean_ns=30 * MS):
    draw = random.Random(seed)
    return [int(mean_ns * draw.lognormvariate(0, 0.6)) for _ in range(9973)]


@pytest.mark.parametrize("budget", [0.001, 0.005, 0.05])
@pytest.mark.parametrize(
    "durations_ns",
    [[30 * MS], noisy(1), [20 * MS] * 4 + [200 * MS]],
    ids=["steady", "noisy", "one_in_five_slow"],
)
def test_it_uses_a_good_part_of_the_budget_and_no_more(budget, durations_ns):
    server = Server(budget)
    server.run(durations_ns, 40_000)
    assert budget / 4 < server.spent_ns / server.now_ns <= budget


@pytest.mark.parametrize(("upkeep", "most"), [(0.0002, 0.005), (0.002, 0.0025), (0.05, 0.005 / 8)])
def test_it_spends_less_when_counting_every_step_is_costly(upkeep, most):
    server = Server()
    server.upkeep_ns = int(30 * MS * upkeep)
    server.run([30 * MS], 80_000)
    assert most / 3 < server.spent_ns / server.now_ns <= most


def test_a_kind_of_step_that_is_never_detailed_is_still_traced():
    governor, scope = Governor(0.005), Scope("", "decode", Activity(""))
    same = {"wall_ns": MS, "weight": 0, "overhead_ns": 0, "failed": False}
    urgencies = [governor.observe(scope, end_ns=n * MS, **same) for n in (1, 2, 3)]
    assert urgencies == ["urgent", "ordinary", "ordinary"]


def test_it_learns_that_spans_cost_ten_times_its_guess():
    server = Server(span_ns=1_200_000)
    server.run([30 * MS], 60_000)
    assert server.spent_ns / server.now_ns <= 0.005


def test_many_kinds_of_step_share_one_budget():
    server = Server()
    for number in range(40_000):
        server.step(30 * MS, f"kind{number % 20}")
    assert server.spent_ns / server.now_ns <= 0.005


def test_a_storm_of_failures_stays_in_budget():
    server = Server()
    outcomes = [server.step(30 * MS, failed=True) for _ in range(40_000)]
    assert any(outcome.traced for outcome in outcomes[-1000:])
    assert server.spent_ns / server.now_ns <= 0.005


def test_idle_time_is_not_saved_up_for_a_burst():
    server = Server()
    server.run([30 * MS], 1000)
    server.now_ns += 86_400_000 * MS
    before_ns = server.spent_ns
    server.run([30 * MS], 1000)
    assert server.spent_ns - before_ns <= 0.005 * 30_000 * MS + server.trace_ns


def test_early_steps_are_detailed_more_often():
    # The budget alone would detail one step in 3 ms / (0.15% of 50 ms) = 40.
    weights = [each.weight for each in Server(detail_ns=3 * MS).run([50 * MS], 2000)]
    assert weights[:2] == [1, 1]
    assert sum(map(bool, weights[:60])) >= 10
    assert set(weights[200:]) == {0, 40}


def test_a_costly_first_step_delays_no_early_one_and_is_paid_back():
    server = Server(detail_ns=400 * MS)
    server.step(50 * MS)
    server.detail_ns = 3 * MS
    assert sum(bool(each.weight) for each in server.run([50 * MS], 60)) >= 10
    server.run([50 * MS], 6000 - 61)
    assert server.spent_ns <= 0.005 * 300_000 * MS + 300 * MS
    assert {each.weight for each in server.run([50 * MS], 3000)[-500:]} == {0, 40}


@pytest.mark.parametrize("kinds", [1, 3])
@pytest.mark.parametrize(("step_ms", "detail_ms"), [(15, 0.3), (50, 3), (20, 40), (2000, 10)])
def test_the_budget_holds_over_any_five_minutes_after_the_credit(step_ms, detail_ms, kinds):
    server, marks = Server(detail_ns=int(detail_ms * MS)), [(0, 0)]
    while server.now_ns < 900_000 * MS:
        # Step time moves by half every 100 s.
        own_ns = step_ms * MS * (2 + server.now_ns // (100_000 * MS) % 2) // 2
        server.step(own_ns, f"kind{len(marks) % kinds}")
        marks.append((server.now_ns, server.spent_ns))
    for start_ns, before_ns in marks[: len(marks) * 6 // 10 : 20]:
        end_ns, spent_ns = marks[bisect_left(marks, (start_ns + 300_000 * MS, 0))]
        credit_ns = 300 * MS if start_ns < 30_000 * MS else 0
        assert spent_ns - before_ns <= 0.005 * (end_ns - start_ns) + credit_ns


@pytest.mark.parametrize("later_ms", [20, 45])
def test_a_step_is_detailed_soon_after_step_time_has_moved(later_ms):
    server = Server(detail_ns=20 * MS)  # one step in 445
    server.run([30 * MS], 5000)
    assert 1 in [each.weight for each in server.run([later_ms * MS], 12)]


def test_every_step_is_detailed_when_that_fits():
    outcomes = Server(detail_ns=MS // 100).run([30 * MS], 500)
    assert {outcome.weight for outcome in outcomes} == {1}


def test_the_first_step_of_each_kind_is_detailed_counts_once_and_is_traced():
    server = Server(spans=50)
    assert [server.step(30 * MS, kind)[1:] for kind in ("prefill", "decode")] == [(1, True)] * 2


@pytest.mark.parametrize("count", [1, 2, 49, 500, 5003])
def test_the_estimated_count_is_within_one_stride_of_the_truth(count):
    weights = [outcome.weight for outcome in Server().run([30 * MS], count)]
    stride = 23  # 1 ms over 0.3 of 0.5% of 30 ms, rounded up
    assert max(weights) <= stride
    assert abs(sum(weights) - count) < stride


@pytest.mark.parametrize(
    "durations_ns",
    [noisy(2), [10 * MS] * 16 + [350 * MS], [10 * MS] * 300 + [200 * MS] * 30],
    ids=["noisy", "periodic_fault", "slow_spells"],
)
def test_estimated_totals_are_unbiased(durations_ns):
    outcomes = [each for seed in range(30) for each in Server(seed=seed).run(durations_ns, 5000)]
    estimated_ns = sum(each.weight * each.own_ns for each in outcomes)
    # The worst case details about 500 slow steps, for a standard error of 3%.
    assert estimated_ns == pytest.approx(sum(each.own_ns for each in outcomes), rel=0.09)
    assert sum(each.weight for each in outcomes) == pytest.approx(len(outcomes), rel=0.02)


def test_every_place_in_a_stride_is_as_likely_to_be_detailed():
    server = Server()
    server.governor.detail_every["decode"] = 4
    outcomes = server.run([30 * MS], 8001)[1:]
    places = Counter(number % 4 for number, each in enumerate(outcomes) if each.weight == 4)
    assert places.total() == 2000
    assert [places[place] for place in range(4)] == pytest.approx([500] * 4, abs=80)


def test_outliers_are_traced_when_ordinary_steps_cannot_be():
    outcomes = Server().run([30 * MS] * 1999 + [300 * MS], 20_000)
    slow = [each for each in outcomes if each.own_ns == 300 * MS]
    assert [each.traced for each in slow] == [True] * 10
    assert sum(each.traced for each in outcomes) < len(outcomes) / 100


def test_the_step_after_a_slow_one_is_detailed_and_counts_once():
    server = Server()
    server.run([30 * MS], 2000)
    server.step(300 * MS)
    assert server.step(300 * MS)[1:] == (1, True)


def test_a_lasting_slowdown_becomes_ordinary():
    server = Server()
    server.run([30 * MS], 1000)
    later = server.run([90 * MS], 2400)[1400:]  # from 126 s on
    assert {each.weight for each in later} == {0, 8}  # 1 ms over 0.15% of 90 ms, rounded up


def test_detail_resumes_soon_after_fast_steps_give_way_to_slow_ones():
    server = Server()
    server.run([MS // 100], 1000)  # a stride of 50,000, which would last 14 hours
    later = server.run([1000 * MS], 100)
    assert [each.weight for each in later[50:]] == [1] * 50


def test_a_trace_that_the_sampler_refuses_is_refunded():
    governor = Governor(0.005)
    governor.charge_trace(400)
    assert not governor.affords("ordinary")
    governor.settle_trace(400, 1, 0)
    assert governor.affords("ordinary")


def test_trace_every_details_and_traces_each_nth_step_whatever_it_costs():
    outcomes = Server(0, detail_ns=100 * MS, trace_every=5).run([MS], 20)
    assert [n for n, each in enumerate(outcomes, 1) if each.traced] == [5, 10, 15, 20]
    assert sum(each.weight for each in outcomes) == 20


def test_with_no_budget_nothing_is_detailed_unless_asked():
    assert not Governor(0).details
    assert Governor(0, trace_every=3).details


def test_it_leaves_the_hosts_random_numbers_alone():
    state = random.getstate()
    Server().run([30 * MS], 100)
    assert random.getstate() == state


def record(server, seconds):
    recording = SimpleNamespace(until_ns=server.now_ns + seconds * 1000 * MS)
    server.governor.start_recording(recording, server.scopes.values())


@pytest.mark.parametrize("budget", [0, 0.005])
@pytest.mark.parametrize(("step_ms", "detail_ms"), [(1, 0.3), (5, 0.5), (30, 20)])
def test_a_recording_details_as_many_steps_as_slow_the_host_by_a_tenth_and_then_stops(
    step_ms, detail_ms, budget
):
    server = Server(budget, detail_ns=int(detail_ms * MS), span_ns=0)
    server.run([step_ms * MS], 3000)
    record(server, 10)
    during = server.run([step_ms * MS], 9000 // step_ms)
    overhead_ms = detail_ms * sum(each.weight > 0 for each in during)
    # With the caches that it cools, the host loses half as much again as is counted.
    assert 0.08 * 9000 < 1.5 * overhead_ms <= 0.1 * 9000
    assert sum(each.weight for each in during) == pytest.approx(len(during), abs=10)
    assert server.scopes["decode"].more["recording_ns"] == pytest.approx(overhead_ms * MS)
    after = server.run([step_ms * MS], 10_000)[1000 // step_ms :]
    assert sum(each.weight > 0 for each in after) * detail_ms <= 0.005 * 10_000 * step_ms


def test_a_recording_adds_no_traces_to_those_of_trace_every():
    server = Server(0, detail_ns=MS // 100, trace_every=5)
    server.run([MS], 10)
    record(server, 10)
    outcomes = server.run([MS], 20)
    assert [each.weight for each in outcomes] == [1] * 20
    assert [n for n, each in enumerate(outcomes, 1) if each.traced] == [5, 10, 15, 20]
