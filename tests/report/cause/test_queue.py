from dataclasses import replace

import pytest
from report.cause.past import Past
from report.cause.scenes import scene

from otel_opscope.data.distribution import Distribution
from otel_opscope.data.rows import RequestRow
from otel_opscope.report.diff.profiles import compare


def serving(waiting_ms, requests=20, **fault):
    """Each request has a prefill of 20 ms, and 180 ms of decoding."""
    times = {"waiting": waiting_ms, "prefill": 20, "decode": 180, "duration": waiting_ms + 200}
    parts = {name: Distribution(requests, requests * ms * 10**6) for name, ms in times.items()}
    row = RequestRow(operation="chat", provider="self_hosted", model="m", **parts)
    return replace(scene(**fault), requests=(row,))


def cause(after):
    return compare(serving(0), after, ("a", "b")).cause


def test_a_queue_at_the_same_pace_is_load():
    found = cause(serving(600))
    assert (found.kind, found.share) == ("load", 1)
    assert found.evidence.startswith("Requests of m take 300% longer")
    assert "to 600" in found.evidence


@pytest.mark.parametrize("after", [serving(90), serving(600, requests=9)], ids=["short", "few"])
def test_a_short_or_rare_wait_is_no_cause(after):
    assert cause(after).kind == "none"


def test_a_queue_behind_slower_steps_does_not_hide_their_cause():
    found = cause(serving(600, slow={"Sampling": 5}))
    assert (found.kind, found.name) == ("brick", "Sampling")
    assert "meanwhile a request's waiting went from" in found.evidence


def test_why_finds_a_queue_in_the_history(monkeypatch):
    past = Past(monkeypatch)
    past.add(300, lambda: serving(0))
    assert past.cause().kind == "none"
    past.add(60, lambda: serving(600))
    assert past.cause().kind == "load"
