"""The adapter's arithmetic, on plain stand-ins for SGLang's records. tests/sglang has the real."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace as Record

import pytest

from otel_opscope.engines.sglang.arrivals import LABEL
from otel_opscope.engines.sglang.engine import SchedulerWatcher


class Request:
    finished_reason = None
    cached_tokens = 0

    def __init__(self, id, prompt, limit, arrival=None):
        self.rid, self.origin_input_ids, self.output_ids = id, [0] * prompt, []
        self.sampling_params = Record(max_new_tokens=limit)
        self.time_stats = Record(**{LABEL: arrival})

    @property
    def output_ids_through_stop(self):
        return self.output_ids[: self.sampling_params.max_new_tokens]

    def end(self, **reason):
        self.finished_reason = Record(to_json=lambda: reason)


class Scheduler:
    device, is_generation, forward_ct, waiting_queue = "cpu", True, 0, ()
    pool_stats_observer = Record(get_pool_stats=lambda: Record(get_max_pool_usage=float))

    def __init__(self):
        self.request_retirer = Record(send_abort_output=lambda *_: None)
        watcher = SchedulerWatcher(self, "tiny", None)
        self.add, self.stop = watcher.add, watcher.stop

    def get_next_batch_to_run(self):
        pass

    def run_batch(self, batch):
        self.forward_ct = batch.forward_iter = self.forward_ct + 1

    def process_batch_result(self, batch, result):
        for each in batch.reqs:
            each.output_ids.append(1)
            if len(each.output_ids) >= each.sampling_params.max_new_tokens:
                each.end(type="length")
        self.after_sending()

    def after_sending(self):
        pass

    def step(self, *requests, reads=False):
        lengths = [len(each.origin_input_ids + each.output_ids) for each in requests]
        batch = Record(reqs=[*requests], seq_lens_cpu=Record(tolist=lambda: lengths))
        batch.forward_mode = Record(is_decode=lambda: not reads, is_extend=lambda: reads)
        batch.prefix_lens, batch.extend_lens = [0] * len(lengths), lengths
        batch.decoding_reqs, batch.extend_num_tokens = None, sum(lengths)
        self.process_batch_result(batch, self.run_batch(batch))


@pytest.fixture
def server(seen):
    yield (scheduler := Scheduler())
    scheduler.stop()


def usage(seen):
    assert seen.profile.dropped == ()
    spans = seen.spans("text_completion tiny")
    return [[x.attributes[f"gen_ai.usage.{y}_tokens"] for y in ("input", "output")] for x in spans]


def test_tokens_survive_changes_of_batch_and_a_retraction(seen, server):
    a, b = Request("a", 7, 9), Request("b", 3, 6)
    for each in (a, b):
        server.add(each)
    server.step(a, b, reads=True)
    for _ in range(3):
        server.step(a, b)
    server.add(b)
    for _ in range(5):
        server.step(a)
    server.step(b, reads=True)
    server.step(b)
    assert usage(seen) == [[7, 9], [3, 6]]
    assert [seen.metric("opscope_tokens_total", type=x) for x in ("input", "output")] == [10, 15]
    assert seen.metric("opscope_preemptions_total") == 1


def test_a_caller_that_leaves_before_its_samples_ends_when_its_prompt_did(seen, server):
    alone = Request("a", 7, 0, (None, None, "family", 2))
    server.add(alone)
    seen.clock.advance(1)
    server.step(alone, reads=True)
    assert usage(seen) == []
    seen.clock.advance(11)
    server.get_next_batch_to_run()
    assert usage(seen) == [[7, 0]]
    seconds = seen.metric("gen_ai_server_request_duration_seconds_sum")
    assert seconds == pytest.approx(1, abs=0.01)


def test_requests_that_end_in_no_batch_are_let_go(seen, server):
    refused, sent_on = Request("a", 7, 9), Request("b", 3, 9)
    for each in (refused, sent_on):
        server.add(each)
    refused.end(type="abort", status_code=503)
    server.request_retirer.send_abort_output(Record(rid="a", finished_reason=None), refused)
    sent_on.end(type="abort")
    server.get_next_batch_to_run()
    errors = [span.attributes.get("error.type") for span in seen.spans("text_completion tiny")]
    assert (errors, seen.metric("opscope_requests_active")) == (["503", None], 0)


def test_tokens_that_went_out_just_before_ctrl_c_are_counted(seen, server):
    server.add(last := Request("a", 7, 1))
    server.after_sending = lambda: signal.default_int_handler(signal.SIGINT, None)
    with pytest.raises(KeyboardInterrupt):
        server.step(last, reads=True)
    assert usage(seen) == [[7, 1]]
    assert seen.metric("opscope_tokens_total", type="output") == 1


def test_a_timeout_in_the_queue_is_an_error_though_only_its_message_says_so(seen, server):
    server.add(late := Request("a", 7, 9))
    late.end(type="abort")
    message = Record(rid="a", finished_reason={"type": "abort", "status_code": 503})
    server.request_retirer.send_abort_output(message, late)
    assert seen.spans("text_completion tiny")[0].attributes["error.type"] == "503"


def test_a_health_check_is_no_step_and_hides_no_request_in_its_batch(seen, server):
    alone, first, real = (
        Request("HEALTH_CHECK_1", 1, 1),
        Request("HEALTH_CHECK_2", 1, 1),
        Request("a", 7, 1),
    )
    for each in (alone, first, real):
        server.add(each)
    server.step(alone, reads=True)
    server.step(first, real, reads=True)
    assert usage(seen) == [[7, 1]]
    assert [(x.count, x.input_tokens, x.output_tokens) for x in seen.profile.steps] == [(1, 7, 1)]


@pytest.mark.parametrize("environment", [{}, {"OPSCOPE_ATTACH": "1", "OPSCOPE_ENABLED": "off"}])
def test_the_plugin_is_inert_unless_asked_for(environment):
    program = """
import sys, threading
from otel_opscope.runtime.attach.sglang_plugin import register
finders = list(sys.meta_path)
register()
assert (sys.meta_path, threading.active_count()) == (finders, 1)
assert "otel_opscope.engines.sglang" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | environment, check=True)
