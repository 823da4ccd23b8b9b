import random
from dataclasses import replace

import pytest
from report.cause.past import Past
from report.cause.scenes import scene

from otel_opscope.data.distribution import Distribution
from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import RequestRow
from otel_opscope.report.diff.profiles import compare_saves


def serving(waiting_ms, requests=20, **fault):
    """Each request has a prefill of 20 ms, and 180 ms of decoding."""
    times = {"waiting": waiting_ms, "prefill": 20, "decode": 180, "duration": waiting_ms + 200}
    parts = {name: Distribution(requests, requests * ms * 10**6) for name, ms in times.items()}
    row = RequestRow(operation="chat", provider="self_hosted", model="m", **parts)
    return replace(scene(**fault), requests=(row,))


def cause(after):
    return compare_saves(serving(0), after, ("a", "b")).cause


def test_a_queue_at_the_same_pace_is_load():
    found = cause(serving(600))
    assert (found.kind, found.share, found.slower) == ("load", 1, 3)
    assert found.evidence.startswith("Requests of m take 300% longer")
    assert "to 600" in found.evidence


@pytest.mark.parametrize("after", [serving(90), serving(600, requests=9)], ids=["short", "few"])
def test_a_short_or_rare_wait_is_no_cause(after):
    assert cause(after).kind == "none"


def test_a_queue_behind_slower_steps_does_not_hide_their_cause():
    found = cause(serving(600, slow={"Sampling": 5}))
    assert (found.kind, found.name) == ("brick", "Sampling")
    assert "meanwhile a request's waiting went from" in found.evidence


@pytest.fixture
def past(monkeypatch):
    past = Past(monkeypatch)
    past.add(100, lambda: serving(0))
    return past


@pytest.mark.parametrize(
    ("seconds", "pace"),
    [(16, {}), (60, {}), (600, {}), (60, {"factor": 1.2}), (600, {"factor": 1.4, "batch": 4})],
    ids=["young", "a minute", "older than its baseline", "with drift", "with full batches"],
)
def test_why_compares_a_queue_with_the_time_before_it(past, seconds, pace):
    assert past.cause().kind == "none"
    past.add(seconds, lambda: serving(600, **pace))
    found = past.cause()
    assert (found.kind, found.slower, found.since_unix_seconds) == ("load", 3, 1e9 + 100)
    assert found.until_unix_seconds is None
    assert "limit batches" not in found.evidence


def test_a_queue_that_has_gone_says_when(past):
    past.add(32, lambda: serving(600))
    past.add(16, lambda: serving(0))
    found = past.cause()
    assert (found.slower, found.until_unix_seconds) == (3, 1e9 + 132)
    past.add(60, lambda: serving(0))
    assert past.cause().kind == "none"


def test_ordinary_bursts_are_no_incident(past):
    draw, kinds = random.Random(0), []
    for turn in range(200):
        past.add(4, lambda: serving(draw.choice([0, 0, 0, 300])))
        if turn >= 80 and turn % 6 == 0:
            kinds.append(past.cause().kind)
    assert set(kinds) == {"none"}


def test_the_queue_of_a_model_that_is_not_the_busiest_is_found(monkeypatch):
    past, busiest = Past(monkeypatch), scene(800, model="other")
    for waiting_ms in (0, 600):
        past.add(80, lambda ms=waiting_ms: Aggregates.merge([busiest, serving(ms)]))
    assert past.cause().evidence.startswith("Requests of m take 300% longer")
