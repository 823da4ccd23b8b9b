"""What must hold of any live server. Expected values are its own, transformers' or arithmetic's."""

import itertools
import json
import random
import signal

import pytest
from live_servers import HEAD, HEADS, HIDDEN, KEY_HEADS, LAYERS, RANK, VOCABULARY, WIDE, greedy

PRODUCTS = {
    "QkvProjection": HIDDEN * (HEADS + 2 * KEY_HEADS) * HEAD,
    "OutputProjection": HEADS * HEAD * HIDDEN,
    "GateUpProjection": HIDDEN * 2 * WIDE,
    "DownProjection": WIDE * HIDDEN,
}
EACH_POSITION = LAYERS * 2 * sum(PRODUCTS.values()) + (2 * LAYERS + 1) * 4 * HIDDEN  # and norms
EACH_PAIR, EACH_LOGITS = LAYERS * 4 * HEAD * HEADS, 2 * HIDDEN * VOCABULARY
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
_seeds = itertools.count()


def new_prompt(length):
    """It has no prefix that any cache holds."""
    seed = next(_seeds)
    return [seed + 1, *random.Random(seed).choices(range(VOCABULARY), k=length - 1)]


def flops(prompt, output, cached=0):
    """The last token is never read."""
    length = prompt + output - 1
    pairs = sum(range(cached + 1, length + 1))
    return (length - cached) * EACH_POSITION + pairs * EACH_PAIR + output * EACH_LOGITS


def words(answer, sample=0):
    return answer["choices"][sample]["text"].split()


def usage(*answers):
    return tuple(sum(x["usage"][f"{y}_tokens"] for x in answers) for y in ("prompt", "completion"))


def tokens(counted):
    return tuple(counted("opscope_tokens_total", type=each) for each in ("input", "output"))


def counting(server, ask):
    before = server.scrape()
    answers = ask()
    return answers, server.scrape() - before


class LiveChecks:
    """A subclass has the fixture `server`, and names the server's own metrics."""

    prefix: str
    preemptions: str
    cached: str

    def theirs(self, counted):
        return tuple(counted(f"{self.prefix}:{x}_tokens_total") for x in ("prompt", "generation"))

    def test_requests_at_the_same_time(self, server, oracle):
        asked = [(new_prompt(length), count) for length, count in ((7, 9), (3, 2), (20, 6), (1, 1))]
        answers, counted = counting(server, lambda: server.complete_together(asked))
        assert list(map(words, answers)) == [greedy(oracle, *each) for each in asked]
        assert tokens(counted) == usage(*answers) == self.theirs(counted) == (31, 18)
        assert counted("gen_ai_server_request_duration_seconds_count") == 4
        assert counted("opscope_step_flops_total") == sum(flops(len(x), n) for x, n in asked)

    def test_every_step_has_bytes_and_a_floor(self, server):
        _, counted = counting(server, lambda: server.complete(new_prompt(5), 4))
        weights = 4 * (LAYERS * sum(PRODUCTS.values()) + HIDDEN * VOCABULARY)
        moved = counted("opscope_step_bytes_total", step="decode")
        assert 3 * weights < moved < 3 * weights * 1.05  # a token's rows and context are small
        floor = counted("opscope_step_floor_seconds_total", step="decode")
        assert floor == pytest.approx(moved / server.peak_bytes, rel=0.001)
        assert counted("opscope_phase_duration_seconds_count", phase="scheduling") == 4

    def test_two_samples_are_one_request(self, server):
        ask = lambda: server.complete(new_prompt(9), 5, n=2, temperature=1)  # noqa: E731
        answer, counted = counting(server, ask)
        assert tokens(counted) == usage(answer) == (9, 10)
        assert counted("gen_ai_server_request_duration_seconds_count") == 1

    def test_a_cached_prefix_is_input_and_no_work(self, server, oracle):
        first = new_prompt(40)
        second = [*first[:32], *new_prompt(8)]
        server.complete(first, 1)
        answer, counted = counting(server, lambda: server.complete(second, 3))
        assert words(answer) == greedy(oracle, second, 3)
        assert tokens(counted) == usage(answer) == self.theirs(counted) == (40, 3)
        assert counted("opscope_cached_tokens_total") == counted(self.cached) == 32
        assert counted("opscope_step_flops_total") == flops(40, 3, cached=32)

    def test_a_prompt_in_chunks_counts_once(self, server):
        answer, counted = counting(server, lambda: server.complete(new_prompt(100), 2))
        assert tokens(counted) == usage(answer) == (100, 2)
        assert counted("opscope_step_duration_seconds_count", step="prefill") == 2
        assert counted("opscope_step_flops_total") == flops(100, 2) + EACH_LOGITS

    def test_nothing_past_a_stop_token_counts(self, server, oracle):
        expected = greedy(oracle, prompt := new_prompt(6), 4)
        stop = [int(expected[-1][1:])]
        answer, counted = counting(server, lambda: server.complete(prompt, 50, stop_token_ids=stop))
        assert tokens(counted) == usage(answer) == (6, expected.index(expected[-1]) + 1)

    def test_a_preempted_prompt_counts_once_and_is_computed_twice(self, server, oracle):
        asked = [(new_prompt(28), 60) for _ in range(4)]  # the cache holds about 256 tokens
        answers, counted = counting(server, lambda: server.complete_together(asked))
        assert list(map(words, answers)) == [greedy(oracle, *each) for each in asked]
        assert tokens(counted) == usage(*answers) == self.theirs(counted) == (112, 240)
        assert counted("opscope_preemptions_total") == counted(self.preemptions) > 0
        assert counted("opscope_step_flops_total") > 4 * flops(28, 60)

    def test_a_caller_that_leaves(self, server):
        def leave():
            body = {"model": "tiny", "prompt": new_prompt(5), "max_tokens": 220, "stream": True}
            with server.open("/v1/completions", body | {"temperature": 0}) as response:
                return json.loads(response.readline().removeprefix(b"data: "))

        first, counted = counting(server, leave)
        assert tokens(counted)[0] == 5
        assert len(words(first)) <= tokens(counted)[1] < 220
        # Steps that were under way as it left gave nothing.
        assert 0 <= counted("opscope_step_duration_seconds_count") - tokens(counted)[1] <= 2
        assert counted("gen_ai_server_request_duration_seconds_count") == 1


class DetailedChecks:
    """For a server that details every step."""

    def test_each_layer_is_one_brick_with_its_cost(self, server):
        server.complete(new_prompt(3), 3)
        _, counted = counting(server, lambda: server.complete(new_prompt(7), 3))
        for brick, elements in PRODUCTS.items():
            assert counted("opscope_brick_flops_total", brick=brick) == 9 * LAYERS * 2 * elements
        assert counted("opscope_brick_flops_total", brick="LmHead") == 3 * EACH_LOGITS
        assert counted("opscope_brick_flops_total", brick="FusedAttention") == 45 * EACH_PAIR
        calls = {"FusedAttention": 3 * LAYERS, "InputPreparation": 3, "Sampling": 3}
        assert {x: counted("opscope_brick_duration_seconds_count", brick=x) for x in calls} == calls


def check_adapter(server, **options):
    """It is in its layer's brick, and in the cost of a step whose request uses it."""
    adapter = LAYERS * RANK * (HEADS * HEAD + HIDDEN)
    _, plain = counting(server, lambda: server.complete(new_prompt(7), 1))
    assert plain("opscope_step_flops_total") == flops(7, 1)
    _, counted = counting(server, lambda: server.complete(new_prompt(7), 1, **options))
    elements = PRODUCTS["OutputProjection"] + RANK * (HEADS * HEAD + HIDDEN)
    for brick, each in {**PRODUCTS, "OutputProjection": elements}.items():
        assert counted("opscope_brick_flops_total", brick=brick) == 7 * LAYERS * 2 * each
    assert (counted - plain)("opscope_step_flops_total") == 7 * 2 * adapter
    assert (counted - plain)("opscope_step_bytes_total") == 4 * adapter


def check_drafts(server, oracle):
    """Returns what was counted, and the drafts that were accepted and rejected."""
    prompt, bias = new_prompt(6), {5: 100.0, 6: 100.0}
    # With only two words to choose from, the past predicts some of the future.
    answer, counted = counting(server, lambda: server.complete(prompt, 40, logit_bias=bias))
    assert words(answer) == greedy(oracle, prompt, 40, sequence_bias={(x,): bias[x] for x in bias})
    assert tokens(counted) == usage(answer) == (6, 40)
    rows = counted("opscope_brick_flops_total", brick="LmHead") / EACH_LOGITS
    pairs = counted("opscope_brick_flops_total", brick="FusedAttention") / EACH_PAIR
    expected = (5 + rows) * EACH_POSITION + rows * EACH_LOGITS + pairs * EACH_PAIR
    assert counted("opscope_step_flops_total") == expected
    drafts = [counted("opscope_draft_tokens_total", outcome=x) for x in ("accepted", "rejected")]
    assert min(drafts) > 0
    return counted, *drafts


def check_shutdown(server, number=signal.SIGTERM):
    """The last request ends just before it, and nobody has scraped since."""
    before = tokens(server.scrape())
    body = {"model": "tiny", "prompt": new_prompt(4), "max_tokens": 3, "temperature": 0}
    with server.open("/v1/completions", body, traceparent=f"00-{TRACE}-{CALLER}-01") as response:
        answer = json.load(response)
    profile = server.stop(number)
    after = [
        sum(getattr(x, y) or 0 for x in profile.steps) for y in ("input_tokens", "output_tokens")
    ]
    assert after == [before[0] + 4, before[1] + 3]
    assert [each for each in profile.dropped if each.reason not in ("sampled", "budget")] == []
    assert "opscope leaves out" not in server.log.read_text()
    [span] = (
        x for x in server.receiver.spans if x.trace_id.hex() == TRACE and x.name.startswith("text_")
    )
    assert span.parent_span_id.hex() == CALLER
    ids = [x.value.string_value for x in span.attributes if x.key == "gen_ai.response.id"]
    assert ids == [answer["id"]]
