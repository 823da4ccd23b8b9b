"""What a report says of a batching server."""

import otel_opscope as opscope
from otel_opscope.data.rows import EVEN_ROUTING, SCHEDULING
from otel_opscope.engines.interface import Model


def test_a_mixed_step_is_rated_by_all_the_tokens_that_it_computed(seen):
    step = Model("m").steps("mixed").begin()
    step.end(3, 200, 100, 2, cached_tokens=62, wall_ns=10**9)
    assert "m mixed: 40.0 tok/s" in seen.profile.report()


def test_the_schedulers_time_and_an_estimate_are_named(seen):
    model = Model("m")
    model.note_waste((), [EVEN_ROUTING])
    with opscope.step("decode", model="m"), opscope.brick("MoeExperts", flops=1, bytes=1):
        seen.clock.advance(0.010)
    model.add_phase(SCHEDULING, "decode", 2_000_000)
    text = " ".join(seen.profile.report().split())
    assert "The scheduler takes 2.00 ms for each step, or 20.0% of its time." in text
    assert "The bytes and floor of MoeExperts are an estimate" in text
