import gc
import logging
import sys

import pytest

import otel_opscope as opscope
from otel_opscope.core.ledger import ledger
from otel_opscope.ops.peaks import PeakFinder

MS = 1_000_000
LABELLED = ("steps", "bricks", "thunks", "phases", "kernels", "tiles", "requests", "models")


@pytest.fixture
def cap(monkeypatch):
    monkeypatch.setattr(ledger, "max_label_sets", 100)
    return 100


def flood(numbers):
    for number in numbers:
        opscope.brick(f"op{number}", flops=2).record(1e-6)


def test_names_past_the_cap_fold_and_are_counted_while_totals_stay_right(rows, dropped):
    flood(range(3000))
    found = rows()
    assert 900 < len(found) <= 1000
    assert sum(row.total_ns for row in found.values()) == 3 * MS
    assert sum(row.flops for row in found.values()) == 6000
    assert found["_other"].count == dropped()["label_set", "cap"] == 3000 - (len(found) - 1)


@pytest.mark.parametrize("limit", [40, 100, 1000])
def test_the_cap_holds_for_every_label_of_every_timer(clock, monkeypatch, limit):
    monkeypatch.setattr(ledger, "max_label_sets", limit)
    for number in range(400):
        name = str(number)
        with opscope.request(name, operation=name), opscope.step(name) as step:
            step.add_tokens(output=1)
            for on in ("host", "device"):
                opscope.brick(name, category=name, dtype=name, device=name).record(0, clock=on)
            with opscope.thunk(name), opscope.phase(name):
                opscope.kernel(name, 0)
        with opscope.request(name):
            clock.advance(0.001)
    opscope.request().start().end(KeyError())
    for level in ("macro", "midi", "micro"):
        opscope.tile(level).record(0)
    profile = opscope.snapshot()
    assert sum(len(getattr(profile, table)) for table in LABELLED) <= limit
    counts = [sum(row.count for row in getattr(profile, table)) for table in LABELLED[:-1]]
    assert counts == [400, 800, 400, 400, 400, 3, 801]
    assert profile.tokens["output"] == 400
    assert sum(row.between_steps_ns for row in profile.models) == 400 * MS


def test_memory_stays_flat_however_many_names_there_are(cap):
    def blocks_after(numbers):
        flood(numbers)
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(range(4000))
    # The caches fill and empty by some 2,000 names. Keeping each name would take 60,000 blocks.
    assert blocks_after(range(4000, 34_000)) - warm < 15_000


def test_a_name_seen_before_the_cap_keeps_its_row(cap, rows):
    opscope.brick("Early").record(0.001)
    flood(range(5000))  # enough to push it out of every cache
    opscope.brick("Early").record(0.001)
    assert rows()["Early"].count == 2


def test_a_flood_of_names_leaves_room_for_a_new_model():
    flood(range(1100))
    with opscope.step("decode", model="new"):
        opscope.brick("RmsNorm").record(0.001)
    profile = opscope.snapshot()
    assert profile.steps[0].labels == ("new", "decode")
    assert [(r.name, r.category) for r in profile.bricks if r.model == "new"] == [
        ("_other", "Norm")
    ]


def test_a_reset_makes_room_again(cap, rows):
    flood(range(2 * cap))
    opscope.reset()
    flood([150])
    assert list(rows()) == ["op150"]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *((name, name) for name in ('a"b\\', "a\nb", "</script>", "注意力", "🙂", "a\0b", " ")),
        ("a\ud800", "a\\ud800"),
        ("x" * 10_000, "x" * 256),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_any_text_can_be_a_label_and_survives_saving(tmp_path, name, label):
    with opscope.request(name), opscope.step(name), opscope.phase(name), opscope.thunk(name):
        opscope.brick(name, category=name, dtype=name).record(0.001)
        opscope.kernel(name, 0.001)
    profile = opscope.snapshot()
    assert profile.bricks[0].labels == (*[label] * 4, "host", "cpu", label)
    for (row,) in (profile.thunks, profile.phases, profile.kernels):
        assert row.labels == (label,) * 3
    profile.save(tmp_path / "p.json")
    assert opscope.load(tmp_path / "p.json") == profile


def test_our_own_failure_is_logged_once_and_counted_each_time(monkeypatch, caplog, rows, dropped):
    with caplog.at_level(logging.WARNING, "otel_opscope"), monkeypatch.context() as broken:
        broken.setattr(PeakFinder, "find", lambda *_: 1 / 0)
        broken.setattr(ledger, "_logged", set())
        flood(range(3))
    assert len(rows()) == dropped()["measurement", "internal_error"] == 3
    assert len(caplog.records) == 1
