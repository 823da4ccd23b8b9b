import json

import pytest

from otel_opscope.data.distribution import Distribution
from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import StepRow
from otel_opscope.runtime.live_view import LiveView


class Host:
    """It makes one step a second, and each reading costs `cost` seconds."""

    def __init__(self, cost=0.0):
        self.now, self.began, self.spent, self.cost = 1000, 0, 0.0, cost
        self.view = LiveView(self.read, 0.005, lambda: self.now, lambda: self.spent)

    def read(self):
        self.spent += self.cost
        age = round(self.now - self.began)
        steps = StepRow(model="m", step="decode", duration=Distribution(age, age * 10**9))
        return Aggregates(steps=(steps,), wall_ns=age * 10**9)

    def look(self, after=0, recent=True):
        self.now += after
        self.figures = json.loads(self.view.json(recent=recent))
        return self.figures["span"], self.figures["sections"][0]["facts"][0].split()[0]


def test_the_last_minute_grows_from_when_a_page_opens_and_says_so():
    host = Host()
    span, steps = host.look()
    assert (span.split(":")[0], steps) == ("Everything for now", "1,000")
    assert host.look(10) == ("The last 10 s, since a page was opened", "10")
    assert [host.look(5) for _ in range(100)][-1] == ("The last 60 s", "60")
    assert host.look(recent=False) == ("Everything since the start", "1,510")


def test_an_old_visit_does_not_pass_for_the_last_minute():
    host = Host()
    host.look()
    assert host.look(3600)[0].startswith("Everything for now")


def test_a_young_process_and_a_reset_are_shown_whole():
    host = Host()
    host.look()
    host.began = host.now
    assert host.look(70) == ("Everything since a reset or restart within the last 70 s", "70")
    host = Host()
    host.began = host.now
    assert host.look(20) == ("Everything, since it began under a minute ago", "20")


def test_a_page_is_asked_to_come_back_when_half_the_budget_has_paid_for_it():
    host = Host(cost=0.024)
    host.look()
    assert host.figures["refresh_seconds"] == 2  # the first answer also pays for imports
    host.look(2)
    assert host.figures["refresh_seconds"] == pytest.approx(0.025 / 0.0025)


def test_past_the_allowance_both_spans_come_from_the_latest_reading_and_say_its_age():
    host = Host(cost=0.05)
    host.look(recent=False)
    for _ in range(110):
        host.look(1)
    made, age = host.figures["made_unix_seconds"], host.figures["age_seconds"]
    assert 0 < age <= 0.051 / 0.0025
    assert host.look(recent=False)[1] == f"{1110 - age:,.0f}"
    assert (host.figures["made_unix_seconds"], host.figures["age_seconds"]) == (made, age)


def test_any_number_of_eager_viewers_share_that_half_after_a_first_burst():
    host = Host(cost=0.05)
    for n in range(4000):
        host.now += 0.25
        host.view.json(recent=bool(n % 2))
    assert host.spent == pytest.approx(0.3 + 1000 * 0.0025, abs=0.11)
