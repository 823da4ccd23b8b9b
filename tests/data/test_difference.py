from dataclasses import replace

import pytest

import otel_opscope as opscope
from otel_opscope.data.difference import since
from otel_opscope.data.distribution import Distribution, Spread
from otel_opscope.data.profile import Aggregates, Peaks
from otel_opscope.data.rows import BrickRow, DropRow


def brick(name, *durations_ns, **sums):
    count, total_ns = len(durations_ns), sum(durations_ns)
    buckets = tuple((-ns, durations_ns.count(ns)) for ns in sorted(set(durations_ns))[::-1])
    return BrickRow(
        model="m",
        step="decode",
        name=name,
        category="Other",
        clock="host",
        duration=Distribution(count, total_ns, min(durations_ns), max(durations_ns), buckets),
        spread=Spread(count, total_ns, sum(ns * ns for ns in durations_ns)),
        **sums,
    )


EARLIER = Aggregates(
    bricks=(brick("A", 10, 20, flops=7), brick("Idle", 5)), wall_ns=100, overhead_ns=3
)


def test_what_was_added_comes_back_exactly():
    added = Aggregates(
        bricks=(brick("A", 5, 20, 30, flops=4, bytes=9, sampled=True), brick("New", 8)),
        dropped=(DropRow(what="span", reason="full", count=2),),
        peaks=(Peaks("cpu", "x", "float32", 1e9),),
        wall_ns=50,
        overhead_ns=1,
    )
    assert since(Aggregates.merge([EARLIER, added]), EARLIER) == added


def test_old_extremes_and_sums_that_stood_still_are_unknown():
    later = Aggregates.merge([EARLIER, Aggregates(bricks=(brick("A", 15),))])
    (row,) = since(later, EARLIER).bricks
    assert row.duration == Distribution(1, 15, None, None, ((-15, 1),))
    assert row.flops is None


@pytest.mark.parametrize(
    "change",
    [
        {"wall_ns": 99},
        {"bricks": (brick("A", 10, 20, 30, flops=8),)},
        {"bricks": (brick("A", 10, flops=8), brick("Idle", 5))},
        {"bricks": (brick("A", 10, 30, 30, flops=8), brick("Idle", 5))},
        {"bricks": (brick("A", 10, 20, 30), brick("Idle", 5))},
    ],
    ids=["wall time", "a row", "a count", "a bucket", "an optional sum"],
)
def test_anything_that_falls_means_a_fresh_start(change):
    later = replace(EARLIER, **{"wall_ns": 200, **change})
    assert since(later, EARLIER) is later


def test_two_snapshots_of_this_process():
    def run(steps):
        for _ in range(steps):
            with opscope.step("decode", model="m") as step:
                opscope.brick("A", flops=10).record(seconds=1e-6)
                step.add_tokens(output=2)
        return opscope.snapshot()

    opscope.reset()
    earlier = run(3)
    recent = since(run(4), earlier)
    assert isinstance(recent, opscope.Profile)
    assert recent.tokens["output"] == 8
    assert [(row.count, row.total_ns, row.flops) for row in recent.bricks] == [(4, 4000, 40)]
