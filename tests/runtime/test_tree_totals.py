from otel_opscope.data.distribution import Distribution
from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow
from otel_opscope.runtime.tree.messages import Handover
from otel_opscope.runtime.tree.totals import Totals


def worker(names):
    labels = {"model": "m", "step": "decode", "category": "FFN", "clock": "host"}
    rows = tuple(BrickRow(name=name, **labels, duration=Distribution(1, 10)) for name in names)
    return Handover(Aggregates(bricks=rows), [], {}, {}, {}, (), "native", [])


def test_workers_with_ever_new_names_leave_a_bounded_number_of_series_and_exact_totals():
    totals = Totals()
    for number in range(100):
        totals = totals.with_gone(worker(["Common", f"Op{number}"]), max_label_sets=2)
    counts = {row.name: row.count for row in totals.profile.bricks}
    # The limit is 10 caps: "Common" and 19 others.
    assert (len(counts), counts["Common"], counts["_other"]) == (21, 100, 81)
    assert [(row.what, row.count) for row in totals.profile.dropped] == [("label_set", 81)]
