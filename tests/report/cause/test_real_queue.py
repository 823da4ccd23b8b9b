"""A burst of requests to transformers' continuous batching, on a clock that the model moves."""

import pytest
import transformers
from tiny_models import tiny

import otel_opscope as opscope
from otel_opscope.engines.transformers.batching import wrappers
from otel_opscope.export.catalogue import Reading
from otel_opscope.runtime.history import History

pytestmark = pytest.mark.skipif(
    not wrappers(), reason="this transformers has another continuous batching"
)
BATCH, BURST = 4, 40
# A step takes 100 s, and 10 s for each position. A request has a prompt of two, and three tokens.
ALONE, IN_A_FULL_BATCH = 120 + 110 + 110, 180 + 140 + 140


def manager_for(model):
    manager = model.init_continuous_batching(
        generation_config=transformers.GenerationConfig(eos_token_id=-1, do_sample=False),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=64, page_size=16, max_batch_tokens=32, max_requests_per_batch=BATCH
        ),
    )
    manager.warmup()
    return manager


def test_why_names_the_queue_and_not_the_full_batches(seen):
    models = [opscope.instrument(tiny(), name="m") for _ in range(2)]
    quiet, crowded = map(manager_for, models)  # only a new one takes a whole burst before a step
    opscope.reset()  # their warm-ups took no time
    for model in models:
        # So slow a model leaves no weight to the host's evidence, which is in real time.
        model.model.embed_tokens.register_forward_pre_hook(
            lambda _, args: seen.clock.advance(100 + 10 * args[0].numel())
        )
    history = History(lambda: Reading(seen.profile), lambda: seen.clock() / 1e11)

    quiet.start()
    try:
        for _ in range(24):
            history.read_now()
            quiet.add_request([3, 4], max_new_tokens=3)
            assert not quiet.get_result(timeout=30).error
    finally:
        quiet.stop(block=True)
    assert history.why(10).cause.kind == "none"

    for _ in range(BURST):
        crowded.add_request([3, 4], max_new_tokens=3)
    crowded.start()
    try:
        assert not any(crowded.get_result(timeout=30).error for _ in range(BURST))
    finally:
        crowded.stop(block=True)

    waited = (BURST / BATCH - 1) / 2 * IN_A_FULL_BATCH
    found = history.why(47).cause
    assert found.kind == "load"
    assert found.slower == pytest.approx((waited + IN_A_FULL_BATCH) / ALONE - 1)
    assert f"waiting went from 0 ns to {waited:,.0f} s, prefill went from 120 s to 180 s" in (
        found.evidence
    )
    assert "sequences a step went from 1.00 to 4.00" in found.evidence
    assert found.evidence.endswith("add capacity, or let it take larger batches.")
