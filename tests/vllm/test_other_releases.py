"""The real scheduler, changed as a later release might change it."""

from types import SimpleNamespace

import pytest
from real_engines import ask, drain, engine_for, request_spans, tokens
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from otel_opscope.engines.vllm import hooks
from otel_opscope.engines.vllm.batches import features
from otel_opscope.engines.vllm.engine import SchedulerWatcher
from otel_opscope.testing import capture

ALL_TOKENS = {"prefill": (7, 1), "decode": (0, 2)}


@pytest.fixture
def seen(plugged_in):
    with capture() as captured:
        yield captured
    features.__init__(features.server)


def serve(llama, requests=1, prepare=lambda engine: None):
    with engine_for(llama) as engine:
        prepare(engine)
        for name in map(str, range(requests)):
            ask(engine, name, 7, 3)
            assert drain(engine) == {(name, 0): [8, 9, 10]}


def left_out(seen, caplog):
    counted = {row.what for row in seen.profile.dropped if row.reason == "unsupported"}
    assert caplog.text.count("opscope leaves out") == len(counted)
    assert all(f"opscope leaves out `{each}`" in caplog.text for each in counted)
    return counted


def test_without_its_load_all_else_is_counted(llama, seen, caplog, monkeypatch):
    monkeypatch.setattr(Scheduler, "get_kv_cache_usage", None)
    serve(llama)
    assert (left_out(seen, caplog), tokens(seen.profile)) == ({"load"}, ALL_TOKENS)
    assert seen.metric("opscope_cache_used_ratio") is None


def test_a_batch_that_cannot_be_read_is_still_a_step(llama, seen, caplog, monkeypatch):
    schedule = Scheduler.schedule

    def renaming(*args):
        scheduled = schedule(*args)
        scheduled.__class__ = type("Renamed", (type(scheduled),), {"finished_req_ids": property()})
        return scheduled

    monkeypatch.setattr(Scheduler, "schedule", renaming)
    serve(llama)
    assert (left_out(seen, caplog), tokens(seen.profile)) == ({"batches"}, {"forward": (None, 3)})
    assert "QkvProjection" in {row.name for row in seen.profile.bricks}


def test_without_its_worker_the_engine_times_the_steps(llama, seen, monkeypatch):
    monkeypatch.setattr(hooks, "_hooked", {"requests"})
    monkeypatch.setattr(hooks, "_worker_of", lambda _: None)
    serve(llama)
    assert (tokens(seen.profile), seen.profile.bricks) == (ALL_TOKENS, ())


def test_a_count_that_keeps_disagreeing_is_given_up(llama, seen, caplog, monkeypatch):
    def with_one_more(request):  # only once it has finished, so that it runs as before
        return len(request.output_token_ids) + request.is_finished()

    monkeypatch.setattr(Request, "num_output_tokens", property(with_one_more))
    serve(llama, requests=5)
    assert left_out(seen, caplog) == {"output_tokens"}
    assert "it counted 3 where the server says 4" in caplog.text
    assert seen.metric("opscope_dropped_total", reason="disagrees") == 3
    assert seen.metric("opscope_tokens_total", type="input") == 5 * 7
    assert seen.metric("opscope_tokens_total", type="output") == 3 * 3
    assert "gen_ai.usage.output_tokens" not in request_spans(seen)[-1].attributes


def test_with_a_worker_apart_output_counts_where_input_is_given_up(llama, seen, monkeypatch):
    monkeypatch.setattr(hooks, "SchedulerWatcher", lambda *x: SchedulerWatcher(*x[:2], None, False))
    features.given_up.add("input_tokens")
    serve(llama)
    assert seen.metric("opscope_tokens_total", type="output") == 3


def test_a_step_with_a_draft_model_has_no_cost_and_says_why(llama, seen, caplog, monkeypatch):
    runner = property(lambda _: SimpleNamespace(get_draft_model=object), lambda *_: None)
    monkeypatch.setattr("counting_worker.CountingWorker.model_runner", runner, raising=False)
    serve(llama)
    assert (left_out(seen, caplog), tokens(seen.profile)) == ({"step_cost"}, ALL_TOKENS)
    assert seen.metric("opscope_step_flops_total") is None
    assert "no formula for its DraftModel" in caplog.text


def test_a_brick_that_loses_its_cost_is_warned_of(llama, seen, caplog, monkeypatch):
    packed = property(lambda _: "nvfp4", lambda *_: None)
    serve(llama, prepare=lambda _: monkeypatch.setattr(Attention, "kv_cache_dtype", packed, False))
    assert (left_out(seen, caplog), tokens(seen.profile)) == ({"FusedAttention_cost"}, ALL_TOKENS)
    assert seen.brick("FusedAttention", step="prefill").flops is None
