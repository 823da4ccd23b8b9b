"""The adapter's arithmetic, on plain stand-ins for vLLM's records."""

import pickle
import time
from types import SimpleNamespace

import pytest
from opentelemetry import trace

from otel_opscope.engines.interface import Model, open_step
from otel_opscope.engines.scheduler import MAX_IN_FLIGHT, Batch, Flight
from otel_opscope.engines.vllm import arrivals
from otel_opscope.engines.vllm.batches import Note, Tokens, features, note_on, pin_note
from otel_opscope.engines.vllm.ranks import records
from otel_opscope.engines.vllm.requests import Requests
from otel_opscope.engines.vllm.worker import Worker

MS = 1_000_000


class Theirs(SimpleNamespace):
    pooling_params = trace_headers = status = None
    resumable, num_output_tokens = False, 0

    def is_finished(self):
        return self.status is not None


def arrive(requests, name, prompt=4, samples=1, **more):
    theirs = Theirs(request_id=name, num_prompt_tokens=prompt, arrival_time=time.time(), **more)
    arrivals.label(theirs, samples)
    requests.add(theirs)
    return theirs


def finish(requests, theirs, status="FINISHED_STOPPED"):
    theirs.status = SimpleNamespace(name=status)
    requests.settle(theirs.request_id)


def batch(number, kind, *earlier):
    scheduled = SimpleNamespace(num_scheduled_tokens={"a": 1} if kind else {})
    pin_note(scheduled, Note(number, kind and Batch(kind, 1, 10, 0, 0), list(earlier)))
    return scheduled


@pytest.mark.parametrize(
    ("tensor", "pipeline", "ranks", "recording"),
    [(1, 1, 1, [0]), (4, 1, 4, [0]), (2, 3, 6, [4]), (2, 1, 4, [0, 2])],
)
def test_one_rank_of_each_engine_records(tensor, pipeline, ranks, recording):
    parallel = SimpleNamespace(
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        prefill_context_parallel_size=1,
    )
    config = SimpleNamespace(parallel_config=parallel)
    assert [rank for rank in range(ranks) if records(config, rank)] == recording


def test_a_prompt_counts_once_through_chunks_a_preemption_and_streamed_input(seen):
    requests = Requests(Model("tiny"))
    arrive(requests, "a", prompt=40)
    sequence = requests.sequences["a"]
    assert [sequence.reach(position) for position in (16, 32, 16, 45)] == [16, 16, 0, 8]
    arrive(requests, "a", prompt=5, resumable=True)
    arrive(requests, "a", prompt=1)  # the stream's end
    assert sequence.reach(60) == 5
    requests.end_all()


def test_a_request_waits_for_a_sample_that_arrives_after_the_first_has_ended(seen):
    requests = Requests(Model("tiny"))
    finish(requests, arrive(requests, "0_a_b", samples=2))
    assert seen.metric("opscope_requests_active") == 1
    second = arrive(requests, "1_a_b", samples=2)
    assert requests.sequences["1_a_b"].reach(4) == 0
    finish(requests, second)
    assert seen.metric("gen_ai_server_request_duration_seconds_count") == 1


def test_a_request_whose_caller_left_waits_for_no_more_samples(seen):
    requests = Requests(Model("tiny"))
    finish(requests, arrive(requests, "0_a", samples=2))
    requests.abandon_sample("1_a")
    assert seen.metric("opscope_requests_active") == 0


def test_a_request_whose_status_cannot_be_read_is_still_let_go(seen, monkeypatch):
    monkeypatch.setattr(features, "_said", set())
    requests = Requests(Model("tiny"))
    arrive(requests, "a").status = "with no name"
    requests.settle("a")
    assert (requests.sequences, seen.metric("opscope_requests_active")) == ({}, 0)
    assert seen.metric("opscope_dropped_total", reason="unsupported") == 1


@pytest.mark.parametrize(
    ("status", "error"), [("FINISHED_ABORTED", None), ("FINISHED_ERROR", "FINISHED_ERROR")]
)
def test_only_an_error_is_a_failure(seen, status, error):
    requests = Requests(Model("tiny"))
    finish(requests, arrive(requests, "a"), status)
    assert seen.spans("text_completion tiny")[0].attributes.get("error.type") == error


@pytest.mark.parametrize(
    ("last", "reasons"), [("FINISHED_LENGTH_CAPPED", ("length", "stop")), ("FINISHED_ABORTED", ())]
)
@pytest.mark.parametrize(("given", "id"), [("cmpl-9f-0", "cmpl-9f"), ("chatcmpl-7", "chatcmpl-7")])
def test_a_request_has_its_id_cached_tokens_and_each_samples_reason(seen, given, id, last, reasons):
    requests = Requests(Model("tiny"))
    first, second = (arrive(requests, f"{n}_a", 40, 2, external_req_id=given) for n in (0, 1))
    (request,) = requests.read_batch([("0_a", 16, 8, True), ("1_a", 16, 8, True)]).requests
    requests.read_batch([("0_a", 24, 16, True), ("1_a", 24, 16, True)])
    finish(requests, second)
    finish(requests, first, last)
    assert (request.response_id, request.cached_tokens, request.finish_reasons) == (id, 16, reasons)
    assert (request.ended, first.trace_headers) == (True, None)


@pytest.mark.parametrize(
    ("header", "parent"),
    [(None, 7), (f"00-{1:032x}-{8:016x}-01", 7), (f"00-{2:032x}-{8:016x}-01", 8), ("junk", 7)],
    ids=["no_header", "its_own_callers", "another_trace", "junk"],
)
def test_the_parent_is_the_current_span_unless_the_caller_names_another_trace(header, parent):
    headers = header and {"traceparent": header}
    theirs = Theirs(trace_headers=headers)
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 7, False))):
        arrivals.label(theirs, 1)
    assert arrivals.take_label(theirs).parent.span_id == parent
    assert theirs.trace_headers == headers


def test_a_note_needs_none_of_our_code_to_unpickle():
    pickled = pickle.dumps(batch(2, "decode", Tokens(1, 7, 1)))
    assert b"otel_opscope" not in pickled
    assert note_on(pickle.loads(pickled)).earlier == [Tokens(batch=1, input=7, output=1)]


def test_a_worker_apart_times_steps_to_their_results_and_hears_of_tokens_later(seen):
    class Pending:
        def __init__(self, seconds):
            self.seconds = seconds

        def get_output(self):
            seen.clock.advance(self.seconds)
            return "tokens"

    def issue(scheduled, seconds):
        worker.execute(lambda: seen.clock.advance(0.001), scheduled)
        return worker.sample(lambda: Pending(seconds))

    worker = Worker("tiny")
    first, second = issue(batch(1, "prefill"), 0.050), issue(batch(2, "decode"), 0.010)
    assert open_step() is None
    assert [first.get_output(), second.get_output()] == ["tokens"] * 2
    assert worker.execute(lambda: "empty", batch(3, None, Tokens(1, 7, 1), Tokens(2, 0, 1)))
    found = {
        row.step: (row.total_ns, row.represented_input_tokens, row.represented_output_tokens)
        for row in seen.profile.steps
    }
    assert found == {"prefill": (51 * MS, 7, 1), "decode": (11 * MS, 0, 1)}
    assert {row.output_tokens for row in seen.profile.steps} == {None}  # the engine counts them


def test_results_that_never_come_do_not_pile_up(seen):
    flight = Flight()
    for number in range(MAX_IN_FLIGHT + 3):
        step = Batch("decode", 1, 1, 0, 0).begin(Model("tiny"))
        step.set_aside()
        flight.add(number, step)
    assert seen.profile.steps[0].count == 3
    flight.answered(number, seen.clock())
    assert seen.profile.steps[0].count == MAX_IN_FLIGHT + 3
