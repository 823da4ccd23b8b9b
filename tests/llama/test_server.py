"""An unmodified `llama-server` under `opscope run`. Tokens are checked against its own `usage`."""

from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest
from llama_servers import (
    EVERY_STEP,
    PEAKS,
    BareServer,
    Server,
    has_option,
    needs_option,
    row_of,
    tokens,
    total,
)
from otlp_receiver import Receiver, attributes
from tiny_gguf import (
    CHOSEN,
    END,
    EXPERTS,
    HEAD,
    HEADS,
    KEY_HEADS,
    LAYERS,
    LETTERS,
    QKV,
    VOCABULARY,
    WIDE,
    WIDTH,
    WINDOW,
    q8_bytes,
)

REQUESTS = "gen_ai_server_request_duration_seconds_count"
PAIR_FLOPS = 4 * HEAD * HEADS


def assert_tokens_equal_usage(metric, answers, **labels):
    for kind, field in (("input", "prompt_tokens"), ("output", "completion_tokens")):
        used = sum(answer["usage"][field] for answer in answers)
        assert metric("opscope_tokens_total", type=kind, **labels) == used
    assert metric(REQUESTS) == len(answers)


def ask_many_ways(server):
    only_ends = [[END, 1000]]
    answers = [server.complete(tokens(40), 12), server.complete(tokens(2), 1)]
    answers.append(server.complete(tokens(9), 20, logit_bias=only_ends))
    answers.append(server.complete(tokens(40), 12, stop=[answers[0]["choices"][0]["text"][4:6]]))
    answers.append(server.complete(tokens(11), 20, grammar='root ::= "ab" [a-z]', logit_bias=[]))
    answers.append(server.complete(tokens(12), 9, temperature=1.5, seed=7, n_probs=2))
    answers.append(server.complete(tokens(700, 3), 3))  # in two micro-batches
    return answers


@pytest.mark.parametrize("threads", [1, 2])
def test_answers_are_the_same_and_tokens_equal_usage(tmp_path, gguf_file, threads):
    with BareServer(tmp_path, gguf_file(), "-t", threads) as bare:
        expected = ask_many_ways(bare)
    with Server(tmp_path, gguf_file(), "-t", threads, **EVERY_STEP) as server:
        answers = ask_many_ways(server)
        assert [each["choices"] for each in answers] == [each["choices"] for each in expected]
        assert len({each["choices"][0]["finish_reason"] for each in answers}) == 2
        metric = server.settled(len(answers))
        assert_tokens_equal_usage(metric, answers, model="tiny")
        profile = server.profile()
    assert all(row.detailed == row.count for row in profile.steps)
    assert total(profile.steps, "count", step="prefill") == len(answers)  # and no warm-up
    assert (profile.dropped, "opscope: llama.cpp" in server.stderr) == ((), False)


def test_parallel_slots_a_cached_prompt_and_a_refused_one(tmp_path, gguf_file):
    with Server(tmp_path, gguf_file(), "--alias", "chat", **PEAKS) as server:
        with ThreadPoolExecutor(6) as pool:
            answers = [
                *pool.map(lambda n: server.complete(tokens(20 + n, n), 150 + 50 * n), range(6))
            ]
        for count in (50, 80, 80):
            answers.append(server.complete(tokens(count, 9), 5, cache_prompt=True, id_slot=0))
        with pytest.raises(HTTPError):
            server.complete(tokens(5000), 1, grammar="not a grammar")
        metric = server.settled(len(answers))
    assert_tokens_equal_usage(metric, answers, model="chat")
    computed = sum(answer["timings"]["prompt_n"] for answer in answers)
    cached = metric("opscope_cached_tokens_total")
    assert cached == metric("opscope_tokens_total", type="input") - computed >= 50 + 79
    steps = metric("opscope_step_duration_seconds_count")
    assert steps < metric("opscope_tokens_total", type="output")  # so slots shared steps
    assert metric("opscope_step_floor_seconds_total") > 0
    assert metric("opscope_host_seconds_total", state="running") is not None


def test_probabilities_backend_sampling_and_a_shifted_context(tmp_path, gguf_file):
    """A chat's grammar accepts its template's end, just after logits were read for `n_probs`."""
    options = ["--chat-template", "chatml", "--jinja", "-c", 1024]
    options += ["--context-shift"] * has_option("--context-shift")
    text = {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    chat = {"messages": [{"role": "user", "content": "hi"}], "response_format": text}
    with Server(tmp_path, gguf_file(), *options) as server:
        answers = [
            server.complete(tokens(12), 9, n_probs=2),
            server.post("/v1/chat/completions", max_tokens=4, temperature=0, **chat),
            server.complete(tokens(12), 9, backend_sampling=True),
            server.complete(tokens(240), 60, n_discard=1),
        ]
        assert answers[-1]["usage"]["total_tokens"] > 1024 / 4
        assert_tokens_equal_usage(server.settled(len(answers)), answers)


def test_requests_fail_when_the_cache_is_full(tmp_path, gguf_file):
    needs_option("--kv-unified")
    with Server(tmp_path, gguf_file(), "--kv-unified", "-c", 512) as server:
        with pytest.raises(HTTPError):
            server.post("/v1/completions", prompt=["a" * 200, "b" * 200], ignore_eos=True)
        server.complete(tokens(10), 2)
        server.settled(3)
        requests = server.profile().requests
    assert {row.error: row.duration.count for row in requests} == {"LlamaDecodeError": 2, "": 1}


def test_what_needs_a_requests_arrival_is_absent(tmp_path, gguf_file):
    with (
        Receiver() as receiver,
        Server(tmp_path, gguf_file(), **receiver.environment, **EVERY_STEP) as server,
    ):
        timings = server.complete(tokens(300), 30)["timings"]
        metric = server.settled(1)
        request = row_of(server.profile().requests)
    assert not metric("gen_ai_server_time_to_first_token_seconds_count")
    assert (metric("opscope_requests_waiting"), request.waiting.count) == (None, 0)
    assert 0 < request.prefill.total_ns / 1e6 <= timings["prompt_ms"]
    assert 0 < request.decode.total_ns / 1e6 <= timings["predicted_ms"] + timings["prompt_ms"]

    (root,) = (span for span in receiver.spans if span.name.startswith("text_completion"))
    told = attributes(root)
    assert (told["gen_ai.usage.input_tokens"], told["gen_ai.usage.output_tokens"]) == (300, 30)
    assert "opscope.waiting_seconds" not in told
    by_id = {span.span_id: span for span in receiver.spans}
    heads = [span for span in receiver.spans if span.name == "LmHead"]
    assert len(heads) >= 29
    for brick in heads:
        step = by_id[brick.parent_span_id]
        assert step.parent_span_id == root.span_id
        assert root.start_time_unix_nano <= step.start_time_unix_nano < brick.start_time_unix_nano
        assert brick.end_time_unix_nano <= step.end_time_unix_nano <= root.end_time_unix_nano


def test_every_sample_counts(tmp_path, gguf_file):
    needs_option("--backend-sampling")  # older ones refuse `n`
    with Server(tmp_path, gguf_file()) as server:
        answers = [server.complete(tokens(20), most, n=3, temperature=1) for most in (10, 1)]
        metric = server.settled(2)
    assert [len(answer["choices"]) for answer in answers] == [3, 3]
    assert metric("opscope_tokens_total", type="output") == 3 * 10 + 3 * 1
    assert (metric("opscope_tokens_total", type="input"), metric(REQUESTS)) == (2 * 20, 2)


@pytest.mark.parametrize("attention", ["fused", "apart"])
def test_bricks_and_steps_cost_what_arithmetic_says(tmp_path, gguf_file, attention):
    options = ["-fa"] * (attention == "fused")
    if has_option("--flash-attn [on"):
        options = ["-fa", "on" if options else "off"]
    with Server(tmp_path, gguf_file(), *options, **EVERY_STEP) as server:
        server.complete(tokens(20), 11)
        profile = server.profile()

    def of(name, field="flops", step="decode"):
        return total(profile.bricks, field, name=name, step=step)

    assert of("QkvProjection") == 10 * LAYERS * 2 * QKV
    assert of("QkvProjection", step="prefill") == 20 * LAYERS * 2 * QKV
    assert of("OutputProjection") == 10 * LAYERS * 2 * WIDTH * WIDTH
    for name in ("GateProjection", "UpProjection", "DownProjection"):
        assert of(name) == 10 * LAYERS * 2 * WIDTH * WIDE
        assert of(name, "bytes") == 10 * LAYERS * (q8_bytes(WIDTH * WIDE) + 4 * (WIDTH + WIDE))
    assert of("LmHead") == 10 * of("LmHead", step="prefill") == 10 * 2 * WIDTH * VOCABULARY
    assert (of("RmsNorm", "count"), of("RmsNorm")) == (10 * 5, 10 * 5 * 4 * WIDTH)
    assert of("Embedding", "bytes") == 10 * (q8_bytes(WIDTH) + 4 + 4 * WIDTH)
    assert of("KvCache", "bytes") == 10 * LAYERS * 2 * KEY_HEADS * HEAD * (4 + 2)
    assert of("Sampling", "count") == 10
    names = ["FusedAttention"] if attention == "fused" else ["AttentionScore", "AttentionOutput"]
    for step, pairs in (("prefill", sum(range(1, 21))), ("decode", sum(range(21, 31)))):
        assert sum(of(name, step=step) for name in names) == LAYERS * PAIR_FLOPS * pairs
        whole = row_of(profile.steps, step=step)
        assert whole.flops == total(profile.bricks, "flops", step=step)
        sampling = of("Sampling", "bytes", step)
        assert whole.bytes == pytest.approx(
            total(profile.bricks, "bytes", step=step) - sampling, 0.01
        )
        assert total(profile.bricks, "total_ns", step=step) == whole.represented_ns
    layers = {part.name for part in profile.close_up.layers if part.brick == "GateProjection"}
    assert layers == {"blk.0.ffn_gate", "blk.1.ffn_gate"}
    others = {row.name for row in profile.bricks if row.category == "Other"}
    assert others == {"Embedding", "LmHead", "Residual", "Sampling", "Unattributed"}


def test_a_mixture_of_experts_reads_only_those_that_were_chosen(tmp_path, gguf_file):
    with Server(tmp_path, gguf_file("moe", experts=EXPERTS), **EVERY_STEP) as server:
        server.complete(tokens(2), 11)
        server.complete(tokens(200), 1)
        profile = server.profile()
    shapes = [part for part in profile.close_up.shapes if part.brick == "MoeExperts"]
    assert {part.flops // part.calls for part in shapes if part.step == "decode"} == {
        CHOSEN * 2 * WIDTH * WIDE
    }
    expert = q8_bytes(WIDTH * WIDE)
    products = row_of(profile.bricks, name="MoeExperts", step="decode", dtype="int8")
    activations = 4 * (2 * (WIDTH + CHOSEN * WIDE) + CHOSEN * (WIDE + WIDTH))
    assert products.flops == 10 * LAYERS * 3 * CHOSEN * 2 * WIDTH * WIDE
    assert products.bytes == 10 * LAYERS * (3 * CHOSEN * expert + activations)
    # The last layer has one row. The first has 2, and then 200, which reach nearly all experts.
    prompts = row_of(profile.bricks, name="MoeExperts", step="prefill", dtype="int8")
    read = (prompts.bytes - (2 + 200 + 2) * activations) / (3 * expert)
    assert read == int(read)
    assert 4 * CHOSEN < read <= 4 * CHOSEN + EXPERTS
    assert (
        total(profile.bricks, "flops", name="MoeRouter", step="decode")
        > 10 * LAYERS * 2 * WIDTH * EXPERTS
    )
    assert row_of(profile.steps, step="decode").flops == total(
        profile.bricks, "flops", step="decode"
    )
    others = {row.name for row in profile.bricks if row.category == "Other"}
    assert others == {"Embedding", "LmHead", "Residual", "Sampling", "Unattributed"}


def test_a_sliding_window_counts_only_the_keys_in_reach(tmp_path, gguf_file):
    with Server(tmp_path, gguf_file("gemma", family="gemma2"), **EVERY_STEP) as server:
        server.complete(tokens(100), 11)
        profile = server.profile()
    products = ("FusedAttention", "AttentionScore", "AttentionOutput")
    flops = sum(
        row.flops for row in profile.bricks if row.name in products and row.step == "decode"
    )
    assert flops == PAIR_FLOPS * (10 * WINDOW + sum(range(101, 111)))
    assert row_of(profile.steps, step="decode").flops == total(
        profile.bricks, "flops", step="decode"
    )


def test_embeddings(tmp_path, gguf_file):
    with Server(tmp_path, gguf_file("bert", family="bert"), "--embeddings", **EVERY_STEP) as server:
        inputs = [tokens(10)], [tokens(20), tokens(30, 1)]
        answers = [server.post("/v1/embeddings", input=each) for each in inputs]
        metric = server.settled(3)
        profile = server.profile()
    assert metric("opscope_tokens_total", type="input") == 60
    assert sum(answer["usage"]["prompt_tokens"] for answer in answers) == 60
    assert not metric("opscope_tokens_total", type="output")
    assert metric(REQUESTS, gen_ai_operation_name="embeddings") == 3
    step = row_of(profile.steps)
    assert (step.step, step.flops) == ("forward", total(profile.bricks, "flops"))
    assert total(profile.bricks, "flops", name="QkvProjection") == 60 * LAYERS * 3 * WIDTH * (
        2 * WIDTH + 1
    )
    products = ("FusedAttention", "AttentionScore", "AttentionOutput")
    flops = sum(row.flops for row in profile.bricks if row.name in products)
    assert flops == LAYERS * PAIR_FLOPS * (10**2 + 20**2 + 30**2)


def test_speculative_decoding(tmp_path, gguf_file):
    """The draft has the same weights, but proposes letters that the requests forbid."""
    draft = ["-md", gguf_file("small"), "--draft-p-min", 0]
    if has_option("--spec-type"):
        draft += ["--spec-type", "draft-simple", "-td", 1]
    with Server(tmp_path, gguf_file(), *draft) as server:
        answers = [
            server.complete(
                tokens(30, n), 60, logit_bias=[[x, False] for x in LETTERS[:4]], cache_prompt=True
            )
            for n in range(3)
        ]
        metric = server.settled(len(answers))
    assert_tokens_equal_usage(metric, answers)
    drafted, accepted = (
        sum(each["timings"][name] for each in answers) for name in ("draft_n", "draft_n_accepted")
    )
    assert 0 < accepted < drafted
    assert metric("opscope_draft_tokens_total", model="tiny", outcome="accepted") == accepted
    assert (
        metric("opscope_draft_tokens_total", model="tiny", outcome="rejected") == drafted - accepted
    )
    assert metric("opscope_step_duration_seconds_count", model="small (draft)") >= drafted / 2
