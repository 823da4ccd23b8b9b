import otel_opscope as opscope
from otel_opscope.core.models import Model
from otel_opscope.core.reading import read_gauges

PARTS = ("waiting", "prefill", "decode", "other_prefill")


def parts_ms(seen):
    return [
        tuple(
            None if (s := span.attributes.get(f"opscope.{part}_seconds")) is None else s * 1000
            for part in PARTS
        )
        for span in seen.spans()
        if span.attributes["opscope.kind"] == "request"
    ]


def run(seen, kind, ms, served, writing):
    with opscope.step(kind, model="m", requests=served):
        seen.clock.advance(ms / 1000)
        for request in writing:
            request.add_tokens(output=1)


def test_a_prefill_between_its_steps_is_another_requests(seen):
    first = opscope.request("m", waiting=True).start()
    seen.clock.advance(0.004)
    run(seen, "prefill", 16, [first], [first])
    second = opscope.request("m", waiting=True).start()
    run(seen, "decode", 8, [first], [first])
    run(seen, "prefill", 64, [second], [second])
    run(seen, "decode", 8, [first, second], [first, second])
    first.end()
    second.end()
    assert parts_ms(seen) == [(4, 16, 16, 64), (8, 64, 8, 0)]
    (row,) = seen.profile.requests
    extremes = [(each.min_ns, each.max_ns) for each in (row.waiting, row.prefill, row.decode)]
    assert extremes == [(4e6, 8e6), (16e6, 64e6), (8e6, (8 + 64 + 8) * 1e6)]
    lines = [line.split() for line in seen.profile.report().splitlines()]
    header = next(at for at, line in enumerate(lines) if "operation" in line)
    assert lines[header][-3:] == ["waiting", "prefill", "decode"]
    assert list(map(float, lines[header + 1][-6::2])) == [6, 40, 44]


def test_a_wait_is_absent_without_a_queue_and_a_first_token_without_an_arrival(seen):
    request = Model("m").request()
    request.has_arrival = False
    run(seen, "prefill", 16, [request], [request])
    run(seen, "decode", 8, [request], [request])
    request.end()
    (row,) = seen.profile.requests
    means = [each.mean_ns for each in (row.waiting, row.first_token, row.prefill, row.decode)]
    assert means == [None, None, 16e6, 8e6]
    assert parts_ms(seen) == [(None, 16, 8, 0)]


def test_the_report_sets_cached_against_computed_and_accepted_against_rejected(seen):
    Model("plain").steps("prefill").begin().end(1, 50, 50, 1)
    Model("m").steps("prefill").begin().end(1, 100, 100, 1, cached_tokens=75)
    Model("m").steps("decode").begin().end(1, 101, 0, 2, accepted_drafts=1, rejected_drafts=4)
    table = seen.profile.report().partition("prompt tokens cached")[2].split("\n\n")[0]
    rows = [line.split() for line in table.splitlines()[1:]]
    assert rows == [["m", "75", "(75.0%)", "25", "1", "(20.0%)", "4"]]


def test_a_mixed_step_holds_decoding_up_by_what_it_takes_above_a_decode_step(seen):
    first = opscope.request("m").start()
    run(seen, "prefill", 16, [first], [first])
    run(seen, "decode", 8, [first], [first])
    second = opscope.request("m").start()
    run(seen, "mixed", 40, [first, second], [first, second])
    first.end()
    second.end()
    assert parts_ms(seen) == [(0, 16, 16, 32), (0, 40, 0, 0)]


def test_its_own_second_prompt_is_not_another_requests(seen):
    with opscope.request("m") as request:
        run(seen, "prefill", 16, [request], [request])
        seen.clock.advance(0.008)
        run(seen, "prefill", 32, [request], [request])
    assert parts_ms(seen) == [(0, 16, 40, 0)]


def test_what_no_step_showed_is_absent(seen):
    with opscope.request("m"):
        seen.clock.advance(0.004)
    with opscope.request("m", waiting=True):
        seen.clock.advance(0.004)
    assert parts_ms(seen) == [(None, None, None, None), (4, None, None, None)]


def test_engines_reports_add_up_and_end_with_them():
    first, second = Model("m"), Model("m")
    first.load(active=3, waiting=1, cache_used=0.5, preempted=2)
    second.load(active=4, waiting=0, cache_used=0.25, preempted=1)
    gauges = read_gauges(0)
    assert (gauges.requests_active, gauges.requests_waiting) == ({"m": 7}, {"m": 1})
    assert gauges.cache_used == {"m": [0.5, 0.25]}
    first.unload()
    second.unload()
    assert read_gauges(0).requests_active == {}
    assert [row.preemptions for row in opscope.snapshot().models] == [3]
