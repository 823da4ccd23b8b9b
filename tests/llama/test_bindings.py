"""llama-cpp-python, which has to be compiled: `make test-llama` does that."""

from contextlib import closing

import pytest
from launching import Launched, script
from llama_servers import row_of, tokens, total
from tiny_gguf import END, LAYERS, QKV

import otel_opscope as opscope
from otel_opscope.testing import capture

llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")


@pytest.fixture
def load(gguf_file, request):
    def loaded(path=None, **options):
        usual = {"n_threads": 1, "n_threads_batch": 1, "verbose": False}
        model = llama_cpp.Llama(str(path or gguf_file()), **usual | options)
        request.addfinalizer(model.close)
        request.addfinalizer(lambda: opscope.uninstrument(model))
        return model

    return loaded


def ask_many_ways(model):
    model.reset()
    asked = [(tokens(20), 10, {}), (tokens(30), 5, {}), (tokens(9, 4), 5, {END: 1000})]
    asked += [(tokens(12, 2), 1, {}), (tokens(12, 2), 4, {})]  # whose logits are cached too
    return [
        model(prompt, max_tokens=most, temperature=0, logit_bias=bias)
        for prompt, most, bias in asked
    ]


def test_instrument_gives_the_same_answers_and_tokens_equal_to_usage(load):
    model, other = load(), load()
    before = (llama_cpp.Llama.generate, llama_cpp.llama_cpp.llama_decode)
    expected = ask_many_ways(model)
    with capture():
        assert opscope.instrument(model, "mine") is model
        answers = ask_many_ways(model)
        ask_many_ways(other)
        profile = opscope.snapshot()
        opscope.uninstrument(model)
        ask_many_ways(model)
        assert opscope.snapshot().steps == profile.steps
    assert (llama_cpp.Llama.generate, llama_cpp.llama_cpp.llama_decode) == before
    assert [each["choices"] for each in answers] == [each["choices"] for each in expected]
    for ours, theirs in (("input_tokens", "prompt_tokens"), ("output_tokens", "completion_tokens")):
        assert total(profile.steps, ours) == sum(each["usage"][theirs] for each in answers)
    assert total(profile.steps, "cached_tokens") >= 20 + 12
    assert ({row.model for row in profile.steps}, profile.dropped) == ({"mine"}, ())
    request = row_of(profile.requests)
    assert (request.duration.count, request.first_token.count) == (5, 4)
    decode = row_of(profile.steps, step="decode")
    projections = row_of(profile.bricks, step="decode", name="QkvProjection")
    assert projections.flops == decode.represented * LAYERS * 2 * QKV > 0


def test_a_stream_that_is_left_an_error_and_calls_by_hand(load):
    model = opscope.instrument(load(n_ctx=256))
    with closing(model(tokens(10), max_tokens=50, temperature=0, stream=True)) as stream:
        next(stream), next(stream)
    assert total(opscope.snapshot().steps, "output_tokens", model="tiny") == 2
    with pytest.raises(ZeroDivisionError):
        list(model.generate(tokens(5, 1), stopping_criteria=lambda *_: 1 / 0))
    assert {row.error for row in opscope.snapshot().requests} == {"", "ZeroDivisionError"}
    opscope.reset()
    model.reset()
    model.eval(tokens(7))
    for _ in range(3):
        model.eval([model.sample(temp=0)])
    steps = opscope.snapshot().steps
    assert (total(steps, "input_tokens"), total(steps, "output_tokens")) == (7, 3)


def test_an_abandoned_stream_does_not_end_a_later_one(load):
    model = opscope.instrument(load())
    first, second = (model(tokens(10, n), max_tokens=6, temperature=0, stream=True) for n in (0, 1))
    next(first), next(second)
    first.close()
    list(second)
    profile = opscope.snapshot()
    assert (total(profile.steps, "input_tokens"), total(profile.steps, "output_tokens")) == (20, 7)
    assert row_of(profile.requests).duration.count == 2


def test_embeddings(load, gguf_file):
    model = opscope.instrument(load(gguf_file("bert", family="bert"), embedding=True))
    usage = model.create_embedding(["one", "three"])["usage"]
    profile = opscope.snapshot()
    assert row_of(profile.steps, step="forward").input_tokens == usage["prompt_tokens"]
    assert row_of(profile.requests, operation="embeddings").duration.count == 2


def test_opscope_run_finds_models_in_forked_workers_too(tmp_path, gguf_file):
    source = f"""
        import os, llama_cpp
        model = llama_cpp.Llama({str(gguf_file())!r}, n_threads=1, n_threads_batch=1, verbose=False)
        model({tokens(10)}, max_tokens=5, temperature=0)
        worker = os.fork()
        model({tokens(20, 1)}, max_tokens=7, temperature=0)
        if worker:
            os.waitpid(worker, 0)
    """
    with Launched(tmp_path, script(tmp_path, source)) as program:
        assert program.wait() == 0
    steps = program.saved.steps
    assert (total(steps, "input_tokens"), total(steps, "output_tokens")) == (10 + 2 * 20, 5 + 2 * 7)
    assert row_of(program.saved.requests, model="tiny").duration.count == 3
    assert program.saved.bricks
