from types import SimpleNamespace

import pytest

from otel_opscope.report.diff.change import Change
from otel_opscope.report.diff.wording import cells


@pytest.mark.parametrize(
    ("before_ns", "after_ns", "work_ns", "shown"),
    [(5e5, 6e5, 0.002, "0 ns"), (5e5, 6e5, -0.3, "0 ns"), (2.0, 3.0, 0.25, "+0.25 ns")],
)
def test_part_of_a_nanosecond_is_shown_only_beside_times_as_small(
    before_ns, after_ns, work_ns, shown
):
    change = Change("Op", "Other", before_ns, after_ns, work_ns)
    assert cells(change, SimpleNamespace(whole=None))[5] == shown
