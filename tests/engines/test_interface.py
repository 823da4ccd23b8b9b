"""The engine that docs/design.md shows, used as a new engine would be."""

import re
from pathlib import Path

import pytest

from otel_opscope.core.patches import held_patches
from otel_opscope.engines.interface import Host
from otel_opscope.testing import FakeClock, capture

DESIGN = (Path(__file__).parents[2] / "docs/design.md").read_text()
ROWS = [[1, 2, 3, 4]] * 3


@pytest.fixture
def runner():
    exec(re.search(r"```python\n(.*?)\ninstall\(host :=", DESIGN, re.S)[1], engine := {})
    original = engine["Runner"].run
    engine["install"](host := Host("adder"))
    yield engine["Runner"]()
    host.undo()
    assert engine["Runner"].run is original


def test_every_step_counts_and_sampled_ops_stand_for_the_rest(runner):
    with capture(clock=FakeClock(), trace_every=10) as seen:
        assert [runner.run(ROWS) for _ in range(30)] == [[10] * 3] * 30
    (row,), brick = seen.profile.steps, seen.brick("Linear")
    assert (row.model, row.count, row.sequences, row.detailed) == ("adder", 30, 90, 4)
    assert (brick.count, brick.flops, brick.bytes) == (30, 30 * 2 * 3 * 4, 30 * 4 * (12 + 4 + 3))


def test_the_librarys_failure_is_the_callers_and_the_patch_is_listed(runner):
    with capture() as seen, pytest.raises(TypeError):
        runner.run([None])
    assert (seen.profile.steps[0].count, seen.profile.dropped) == (1, ())
    assert [str(each)[-10:] for each in held_patches() if each.purpose == "adder"] == ["Runner.run"]
