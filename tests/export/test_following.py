"""Exported bricks follow the steps. A model on a fake clock has one step in 50 detailed."""

from collections import Counter

import pytest
from otlp_receiver import attributes
from prometheus_client import CollectorRegistry
from pytest import approx  # noqa: PT013
from runtime.rig import PATIENCE, PEAKS, pushed

import otel_opscope as opscope
from otel_opscope.core.device_work import DeviceCall, timer_on_device
from otel_opscope.core.models import Model
from otel_opscope.engines.interface import Op
from otel_opscope.ops.formulas import Cost
from otel_opscope.runtime.process import process

EVERY = 50
USUAL = {"LmHead": 0.006, "RmsNorm": 0.001, "UpProjection": 0.003}
SECONDS, CALLS = "opscope_brick_duration_seconds_sum", "opscope_brick_duration_seconds_count"
FLOPS, BYTES = "opscope_brick_flops_total", "opscope_brick_bytes_total"


class Served:
    """Each brick does 1,000 FLOPs a token, and reads 10 MB a step."""

    def __init__(self, clock):
        self.clock, self.registry = clock, CollectorRegistry()
        opscope.start(registry=self.registry, **PEAKS)
        self._counter = Model("toy").steps("decode")
        self.scrapes = []

    def step(self, weight=0, tokens=1, own=0, cached=0, **changed):
        step = self._counter.begin()
        step.weight = weight
        for name, seconds in (USUAL | changed).items():
            call = step.begin_op(Op(name, dtype="float32"), Cost(1000 * tokens, 10**7))
            self.clock.advance(seconds)
            call.end()
        if own:
            with opscope.brick("Mine"):
                self.clock.advance(own)
        step.end(1, 10, cached, tokens, cached_tokens=cached)

    def plain(self, count, **options):
        for _ in range(count):
            self.step(**options)

    def block(self, **options):
        self.step(EVERY, **options)
        self.plain(EVERY - 1, **options)

    def warm_up(self, **options):
        self.step(1, **options)
        self.block(**options)
        self.scrape()

    def device_step(self, weight, wall_seconds):
        """Returns what gives the device's answer: one brick of 2 ms."""
        step = self._counter.begin()
        step.weight = weight
        if weight:
            step.expect_answer(with_bricks=True)
        self.clock.advance(wall_seconds)
        step.end(1, 10, 0, 1)
        timer = timer_on_device(opscope.brick("LmHead", flops=1000), "cuda:0")
        return lambda: step.answered([DeviceCall(timer, 2_000_000, 0, weight)])

    def scrape(self, name=SECONDS):
        """By brick. No counter may have fallen, and each histogram must add up."""
        samples = (each for family in self.registry.collect() for each in family.samples)
        now = {
            (s.name, s.labels["brick"], s.labels.get("le")): s.value
            for s in samples
            if "brick" in s.labels
        }
        for key, value in self.scrapes[-1].items() if self.scrapes else ():
            assert now[key] >= value, key
        for (metric, brick, _), count in now.items():
            if metric == CALLS:
                buckets = [n for key, n in now.items() if key[1] == brick and key[2]]
                assert buckets == sorted(buckets)
                assert buckets[-2:] == [count, count]
        self.scrapes.append(now)
        return Counter({key[1]: value for key, value in now.items() if key[0] == name})

    def added(self, name=SECONDS):
        """Between the last two scrapes."""
        earlier, later = self.scrapes[-2:]
        return {key[1]: n - earlier.get(key, 0) for key, n in later.items() if key[0] == name}


@pytest.fixture
def served(clock):
    return Served(clock)


def times(count, **changed):
    return approx({name: count * seconds for name, seconds in (USUAL | changed).items()})


def test_counts_time_and_work_advance_with_every_scrape(served):
    served.warm_up()
    for number in range(1, 3 * EVERY):
        served.step(EVERY if number % EVERY == 20 else 0)
        steps = 1 + EVERY + number
        assert served.scrape(CALLS) == dict.fromkeys(USUAL, steps)
        assert served.added() == times(1)
        assert served.added(FLOPS) == dict.fromkeys(USUAL, 1000)
        assert served.added("opscope_brick_floor_seconds_total") == approx(
            dict.fromkeys(USUAL, 1e7 / 1e10)
        )


def test_a_detailed_step_early_in_its_block_does_not_run_ahead_of_the_steps(served):
    served.step(1)
    served.step(EVERY)
    assert served.scrape() == times(2)


def test_flops_follow_the_tokens_and_the_weights_are_read_once_a_step(served):
    served.warm_up()
    served.plain(10, tokens=4, LmHead=0.012, RmsNorm=0.002, UpProjection=0.006)
    served.scrape()
    assert served.added(FLOPS) == dict.fromkeys(USUAL, 10 * 4000)
    assert served.added(BYTES) == dict.fromkeys(USUAL, 10 * 10**7)
    assert served.added() == times(2 * 10)


@pytest.mark.parametrize(("then", "now"), [(0, 500), (500, 0)])
def test_tokens_from_a_cache_are_no_work(served, then, now):
    served.warm_up(cached=then)
    served.plain(10, cached=now)
    served.scrape()
    assert served.added(FLOPS) == dict.fromkeys(USUAL, 10 * 1000)


@pytest.mark.parametrize("weight", [1, EVERY], ids=["a closer look", "an ordinary draw"])
def test_a_slowdown_stays_unassigned_until_a_detailed_step_names_its_brick(served, weight):
    served.warm_up()
    before = served.scrape()
    for _ in range(2):
        served.plain(20, RmsNorm=0.021)
        served.scrape()
        assert served.added() == times(20)
    served.step(weight, RmsNorm=0.021)
    served.plain(9, RmsNorm=0.021)
    assert served.scrape() - before == times(50, RmsNorm=0.021)
    served.plain(10, RmsNorm=0.021)
    served.scrape()
    assert served.added() == times(10, RmsNorm=0.021)


def test_a_slowdown_that_begins_between_two_scrapes_counts_from_then(served):
    served.warm_up()
    served.plain(30)
    served.step(EVERY, RmsNorm=0.021)
    served.plain(9, RmsNorm=0.021)
    served.scrape()
    assert served.added() == times(40, RmsNorm=(30 * 0.001 + 10 * 0.021) / 40)


def test_one_detailed_step_that_stalled_counts_once_and_explains_no_later_slowdown(served):
    served.warm_up()
    served.step(EVERY, RmsNorm=0.101)
    served.plain(39)
    served.scrape()
    assert served.added() == times(40, RmsNorm=0.001 + 0.1 / 40)
    for changed in ({}, {"LmHead": 0.026}):
        served.plain(10, **changed)
        served.scrape()
        assert served.added() == times(10)


def test_a_slow_spell_that_passed_unseen_is_never_put_on_a_brick(served):
    served.warm_up()
    for changed in ({"LmHead": 0.026}, {}):
        served.plain(20, **changed)
        served.scrape()
    served.block(RmsNorm=0.021)
    served.scrape()
    assert served.added() == times(EVERY, RmsNorm=0.021)


def test_the_hosts_bricks_never_take_longer_than_their_steps(served):
    served.warm_up()
    served.plain(10, LmHead=0.001)
    served.scrape()
    assert sum(served.added().values()) == approx(10 * 0.005)


@pytest.mark.parametrize("is_scraped_cold", [True, False])
def test_a_cold_first_step_stands_for_itself_alone(served, is_scraped_cold):
    served.step(1, UpProjection=2.003)
    served.plain(5)
    if is_scraped_cold:
        assert served.scrape() == times(1, UpProjection=2.003)
    served.step(2)
    served.plain(3)
    assert served.scrape() == times(10, UpProjection=0.003 + 2 / 10)
    assert served.scrape(CALLS) == dict.fromkeys(USUAL, 10)


def test_a_users_own_timer_is_never_scaled_and_never_moves_the_rest(served):
    served.warm_up(own=0.010)
    served.plain(7, own=0.050)
    served.plain(3)
    served.scrape()
    assert served.added() == times(10, Mine=7 * 0.050 / 10)
    served.plain(10)
    served.scrape()
    assert served.added() == times(10, Mine=0)


@pytest.mark.parametrize("wall_seconds", [0.001, 0.010, 0.100])
def test_a_devices_bricks_are_not_stretched_to_the_steps_time(served, wall_seconds):
    served.device_step(EVERY, 0.010)()
    served.scrape()
    for _ in range(20):
        served.device_step(0, wall_seconds)
    served.scrape()
    assert served.added() == approx({"LmHead": 20 * 0.002})


def test_a_device_that_answers_late_for_every_step_stays_exact(served):
    answers = [served.device_step(1, 0.010 * (1 + number % 3)) for number in range(3)]
    for number in range(1, 20):
        answers.pop(0)()
        answers.append(served.device_step(1, 0.010 * (1 + number % 3)))
        assert served.scrape() == approx({"LmHead": number * 0.002})


def test_with_every_step_detailed_all_is_exact(served):
    total = Counter()
    for number in range(1, 60):
        changed = {"RmsNorm": number**2 % 17 / 1000, "LmHead": 0.5 / number}
        served.step(1, tokens=number, **changed)
        total.update(USUAL | changed)
        if number % 7 == 3:
            assert served.scrape() == approx(total, abs=1e-7)
            assert served.scrape(FLOPS) == dict.fromkeys(USUAL, 1000 * number * (number + 1) / 2)


def test_what_was_measured_is_exported_beside_what_is_predicted(served):
    served.warm_up(own=0.001)
    served.plain(10, RmsNorm=0.021)
    assert served.scrape("opscope_brick_measured_seconds_total") == times(1 + EVERY)
    assert served.scrape("opscope_brick_measured_calls_total") == dict.fromkeys(USUAL, 1 + EVERY)


def test_a_reset_lowers_nothing(served):
    served.warm_up()
    opscope.reset()
    served.warm_up()
    assert served.scrape() == times(2 * (1 + EVERY))


def test_a_reading_that_was_overtaken_counts_nothing_twice(served):
    served.warm_up()
    served.plain(5)
    early = process.exporters.read()
    served.plain(5)
    served.scrape()
    process.exporters._totals.follower.follow(early)
    served.plain(5)
    assert served.scrape() == times(1 + EVERY + 15)


def test_pushes_follow_the_steps_too(http_receiver, clock):
    served = Served(clock)
    served.warm_up()
    served.plain(7)
    assert opscope.flush(PATIENCE)
    points = pushed(http_receiver, "opscope.brick.duration")
    assert {attributes(each)["brick"]: each.sum for each in points} == times(1 + EVERY + 7)
    assert {sum(each.bucket_counts) for each in points} == {1 + EVERY + 7}
