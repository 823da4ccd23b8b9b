"""Runs as steps: their items, tokens and floors, by every way of running."""

import gc
import queue
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from onnx_graphs import (
    FLOAT,
    RELEASE,
    chain,
    model,
    needs_profiler,
    node,
    onnxruntime,
    random,
    session,
    text,
    transformer,
    transformer_flops,
)
from opentelemetry import context as otel_context

import otel_opscope as opscope
from otel_opscope.core.native import recorder
from otel_opscope.core.patches import held_patches
from otel_opscope.engines.interface import Host
from otel_opscope.engines.onnxruntime import sessions
from otel_opscope.testing import capture

OrtValue = onnxruntime.OrtValue


def with_values(served, feed):
    values = {name: OrtValue.ortvalue_from_numpy(each) for name, each in feed.items()}
    return served.run_with_ort_values(None, values)[0].numpy()


def with_vector(served, feed):
    native = onnxruntime.capi._pybind_state
    given, results = native.OrtValueVector(), native.OrtValueVector()
    for each in feed.values():
        given.push_back(OrtValue.ortvalue_from_numpy(each)._ortvalue)
    cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    options = onnxruntime.RunOptions() if RELEASE < (1, 25) else None  # which those must have
    served.run_with_ortvaluevector(options, list(feed), given, ["y"], results, [cpu])
    return results[0].numpy()


def binding(bind):
    def run(served, feed):
        bound = served.io_binding()
        for name, each in feed.items():
            bind(bound, name, each)
        bound.bind_output("y")
        served.run_with_iobinding(bound)
        return bound.copy_outputs_to_cpu()[0]

    return run


def by_pointer(bound, name, each):
    bound.bind_input(name, "cpu", 0, each.dtype.type, each.shape, each.ctypes.data)


def asynchronously(served, feed):
    done = queue.Queue()
    served.run_async(None, feed, lambda *told: done.put(told), "mine")
    results, data, failure = done.get(timeout=60)
    assert data == "mine"
    return failure or results[0]


WAYS = {
    "run": lambda served, feed: served.run(None, feed)[0],
    "lists": lambda served, feed: served.run(None, {k: v.tolist() for k, v in feed.items()})[0],
    "values": with_values,
    "vector": with_vector,
    "bound arrays": binding(lambda bound, name, each: bound.bind_cpu_input(name, each)),
    "bound values": binding(
        lambda bound, name, x: bound.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(x))
    ),
    "async": asynchronously,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_running_counts_alike_and_gives_the_same_output(live, way):
    served, feed = session(transformer(), threads=2), text(5, 3)
    expected = served.run(None, feed)[0]
    opscope.instrument(served, "m")
    for _ in range(2):
        assert numpy.array_equal(WAYS[way](served, feed), expected)
    (row,) = live.profile.steps
    assert (row.labels, row.count, row.sequences) == (("m", "forward"), 2, 4)
    assert (row.input_tokens, row.padding_tokens) == (16, 4)


@needs_profiler
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_running_has_bricks(live, way):
    WAYS[way](opscope.instrument(session(transformer(), threads=2)), text(5, 3))
    assert live.brick("FusedAttention").count == 1
    assert live.profile.steps[0].flops == transformer_flops(10, 5 * 8)


def python_calls_of_ours(work):
    calls, ours = [], str(Path(opscope.__file__).parent)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        work()
    finally:
        sys.setprofile(None)
    return [each.co_name for each in calls if each.co_filename.startswith(ours)]


@needs_profiler
@pytest.mark.skipif(recorder.NAME != "native", reason="the recorder itself is Python")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("source", "feed"), [(transformer, text(5, 3)), (chain, {"x": random(3, 8)})]
)
def test_a_known_batch_makes_no_python_call(monkeypatch, threads, source, feed):
    monkeypatch.setattr("otel_opscope.engines.onnxruntime.runs.until_emptying_ns", lambda: 10**15)
    with capture(trace_every=10**6):
        served = opscope.instrument(session(source(), threads))
        for _ in range(20):
            served.run(None, feed)
        calls = [python_calls_of_ours(lambda: served.run(None, feed)) for _ in range(20)]
    assert calls.count([]) >= 10  # a run that is held up is slow, and so is looked at


@needs_profiler
@pytest.mark.parametrize("way", ["run", "bound arrays"])
@pytest.mark.parametrize("dtype", ["int64", "int32", "bool", "float32"])
def test_known_batches_count_masks_of_any_type_and_layout(sampled, way, dtype):
    feed = {"input_ids": random(2, 6, dtype="int64"), "attention_mask": random(2, 6, dtype=dtype)}
    nodes = [node("Gather", "w,input_ids", "x"), node("MatMul", "x,v")]
    served = opscope.instrument(session(model(nodes, feed, w=random(100, 8), v=random(8, 4))))
    for kept in [*range(1, 7)] * 10:
        wide = numpy.full((2, 12), -0.0).astype(dtype)
        wide[0], wide[1, :kept] = 1, 256
        for mask in (wide[:, :6], wide[:, :6].copy(), wide[:, :6].copy("F")):
            WAYS[way](served, feed | {"attention_mask": mask})
    (row,) = sampled.profile.steps
    assert (row.count, row.sequences, row.flops) == (180, 360, 180 * 12 * 2 * 8 * 4)
    assert (row.input_tokens, row.padding_tokens) == (180 * 6 + 30 * 21, 30 * 15)


def test_a_mask_of_one_row_stands_for_every_row(sampled):
    served, one = opscope.instrument(session(transformer())), text(3, width=8)
    for _ in range(40):
        served.run(None, one)
    for _ in range(20):
        served.run(None, one | {"input_ids": numpy.ones((4, 8), "int64")})
    (row,) = sampled.profile.steps
    assert (row.sequences, row.input_tokens, row.padding_tokens) == (120, 120 * 3, 120 * 5)


def test_a_bound_mask_that_was_copied_counts_as_it_was_bound(sampled):
    served = opscope.instrument(session(transformer()))
    bound, mask = served.io_binding(), numpy.ones((2, 16), "int64")[:, :8]
    bound.bind_cpu_input("input_ids", numpy.ones((2, 8), "int64"))
    bound.bind_cpu_input("attention_mask", mask)
    bound.bind_output("y")
    mask[:, 4:] = 0
    for _ in range(20):
        served.run_with_iobinding(bound)
    (row,) = sampled.profile.steps
    assert (row.input_tokens, row.padding_tokens) == (20 * 16, 0)


def test_a_mask_behind_a_pointer_gives_items_and_no_tokens(live):
    binding(by_pointer)(opscope.instrument(session(transformer())), text(5, 3))
    (row,) = live.profile.steps
    assert (row.sequences, row.input_tokens, row.padding_tokens) == (2, None, None)


def test_a_model_without_tokens_has_items(live):
    opscope.instrument(session(chain())).run(None, {"x": random(3, 8)})
    (row,) = live.profile.steps
    assert (row.labels, row.items, row.input_tokens) == (("net", "forward"), 3, None)


def test_a_batch_on_the_second_axis_is_known_by_its_name(live):
    served = session(model([node("Relu", "x")], {"x": (FLOAT, ["time", "batch_size", 4])}))
    opscope.instrument(served).run(None, {"x": random(9, 2, 4)})
    assert live.profile.steps[0].sequences == 2


def test_a_decoder_has_a_prefill_and_decodes(sampled):
    served = opscope.instrument(session(transformer(cached=True)), "m")
    served.run(None, text(6, 3, past=0))  # only scored, so it gives no token
    served.run(None, text(5, 3, past=0))
    for past in (5, 6, 7):
        served.run(None, text(past + 1, past - 1, past=past))
    rows = {row.step: row for row in sampled.profile.steps}
    prefill, decode = rows["prefill"], rows["decode"]
    assert (prefill.count, prefill.input_tokens, prefill.output_tokens) == (2, 9 + 8, 2)
    assert (decode.count, decode.output_tokens, decode.context_tokens) == (3, 6, 10 + 12 + 14)


@needs_profiler
def test_every_step_has_its_exact_cost_from_a_few_profiles(sampled, monkeypatch):
    from otel_opscope.engines.onnxruntime.profiler import Profile

    served, read = opscope.instrument(session(transformer())), []
    monkeypatch.setattr(Profile, "options", lambda *x, f=Profile.options: read.append(1) or f(*x))
    draw, expected = numpy.random.default_rng(0), 0
    tokens = positions = 0
    for _ in range(200):
        lengths = draw.integers(1, 12, draw.integers(1, 4)).tolist()
        tokens, positions = tokens + sum(lengths), positions + len(lengths) * max(lengths)
        served.run(None, text(*lengths))
        expected += transformer_flops(len(lengths) * max(lengths), max(lengths) * sum(lengths))
    (row,) = sampled.profile.steps
    assert (row.flops, row.floored_steps, row.detailed) == (expected, 200, 1)
    assert (row.input_tokens, row.padding_tokens) == (tokens, positions - tokens)
    assert len(read) <= 8  # rows or not, times 1, length or its square; and tokens and pairs


@needs_profiler
def test_a_known_shape_with_other_padding_has_its_own_cost(sampled):
    served, lengths = opscope.instrument(session(transformer())), [3] * 30 + [5, 1, 2, 4] * 10
    for length in lengths:
        served.run(None, text(5, length))
    assert sampled.profile.steps[0].flops == sum(
        transformer_flops(10, 5 * (5 + x)) for x in lengths
    )


@needs_profiler
def test_a_decoder_is_charged_the_pairs_that_its_mask_allows(sampled):
    served = opscope.instrument(session(transformer(cached=True)))
    served.run(None, text(5, 3, past=0))
    for past in range(5, 25):
        served.run(None, text(past + 1, past - 1, past=past))
    flops = {row.step: row.flops for row in sampled.profile.steps}
    assert flops["prefill"] == transformer_flops(10, 15 + 6)
    assert flops["decode"] == transformer_flops(40, sum(2 * past for past in range(5, 25)))


@needs_profiler
def test_a_cost_that_depends_on_values_is_withdrawn():
    nodes = [node("Compress", "x,keep", "kept", axis=0), node("MatMul", "kept,w")]
    feeds = [{"x": random(4, 8), "keep": numpy.arange(4) < kept} for kept in (4, 1, 2)]
    served = session(model(nodes, feeds[0], w=random(8, 8)))
    with capture(trace_every=2) as seen:
        opscope.instrument(served)
        for feed in feeds:
            served.run(None, feed)
    assert seen.profile.steps[0].flops == 2 * 8 * 8 * (4 + 1)  # the third was not profiled


@needs_profiler
def test_learning_costs_stays_inside_the_budget(monkeypatch):
    from otel_opscope.engines.onnxruntime.profiler import Profile

    served, read = session(model([node("Relu", "x")], {"x": random(1, 1)})), []
    monkeypatch.setattr(Profile, "options", lambda *x, f=Profile.options: read.append(1) or f(*x))
    with capture(trace_every=10**6, budget=1e-7):
        opscope.instrument(served)
        for size in range(2, 100):
            served.run(None, {"x": random(1, size)})
    assert len(read) == 2  # the first step, and one on credit


def test_our_overhead_is_counted_and_is_less_than_the_time_that_passed(sampled):
    served = opscope.instrument(session(chain()))
    for _ in range(200):
        served.run(None, {"x": random(1, 8)})
    assert 0 < (profile := sampled.profile).overhead_ns < 2 * profile.wall_ns


def test_a_failed_run_raises_as_ever_and_counts_no_tokens(sampled):
    served, feed = opscope.instrument(session(transformer(), threads=2)), text(4)
    beyond = {**feed, "input_ids": feed["input_ids"] + 1000}
    for given in (beyond, feed, *[feed] * 30, beyond):
        if given is feed:
            served.run(None, given)
        else:
            with pytest.raises(Exception, match="out of data bounds"):
                served.run(None, given)
    assert "out of data bounds" in asynchronously(served, beyond)
    (row,) = sampled.profile.steps
    assert (row.count, row.sequences, row.input_tokens) == (34, 31, 31 * 4)


@pytest.mark.parametrize("wrong", [None, "text", 3, [], numpy.ones(3, "int64"), numpy.int64(1)])
@pytest.mark.parametrize("name", ["input_ids", "attention_mask"])
def test_a_wrong_input_gets_the_same_answer_as_without_us(live, name, wrong):
    def outcome():
        try:
            return served.run(None, {**text(3), name: wrong})[0].tolist()
        except Exception as error:
            return type(error), str(error)

    served = session(transformer())
    expected = outcome()
    opscope.instrument(served)
    assert outcome() == expected


@needs_profiler
def test_runs_inside_the_users_step_belong_to_it(live):
    served = opscope.instrument(session(transformer()))
    with opscope.step("search", model="mine"), opscope.brick("Embed both"):
        served.run(None, text(3))
        served.run(None, text(4))
    (row,) = live.profile.steps
    assert (row.labels, row.input_tokens) == (("mine", "search"), 7)
    assert row.flops == transformer_flops(7, 9 + 16)
    assert live.brick("FusedAttention", model="mine").count == 2


@needs_profiler
def test_the_profilers_time_is_overhead_and_no_part_of_a_step_or_a_users_brick(live, monkeypatch):
    from otel_opscope.engines.onnxruntime.profiler import Profile

    monkeypatch.setattr(Profile, "read", lambda *x, f=Profile.read: time.sleep(0.3) or f(*x))
    served = opscope.instrument(session(chain()))
    served.run(None, {"x": random(1, 8)})
    assert live.profile.steps[0].total_ns < 0.3e9 <= live.profile.overhead_ns
    with opscope.brick("Mine"):
        served.run(None, {"x": random(1, 8)})
    assert live.brick("Mine").total_ns + live.brick("Unattributed").total_ns < 0.3e9


@needs_profiler
def test_the_profilers_time_does_not_make_later_steps_seem_slow(sampled, monkeypatch):
    from otel_opscope.core.ledger import ledger
    from otel_opscope.engines.onnxruntime.profiler import Profile

    monkeypatch.setattr(Profile, "read", lambda *x, f=Profile.read: time.sleep(0.05) or f(*x))
    opscope.instrument(session(chain()), "m").run(None, {"x": random(1, 8)})
    assert ledger.scope("m", "forward").pace.typical_ns == sampled.profile.steps[0].total_ns


def test_a_request_gets_the_tokens_of_its_runs(live):
    served = opscope.instrument(session(transformer(), threads=2), "m")
    with opscope.request(model="m"):
        served.run(None, text(3))
        asynchronously(served, text(4))
    (span,) = (each for each in live.spans() if "gen_ai.usage.input_tokens" in each.attributes)
    assert span.attributes["gen_ai.usage.input_tokens"] == 7


@pytest.mark.parametrize("alive", [1, 3, 20])
def test_each_context_takes_its_own_plain_step(sampled, alive):
    served = opscope.instrument(session(chain()))
    feeds = {rows: {"x": random(rows, 8)} for rows in range(1, alive + 1)}
    for turn in range(20):
        contexts = {rows: Context() for rows in feeds}
        for rows, context in contexts.items():
            context.run(served.run, None, feeds[rows])
        assert Context().run(opscope.take_step) is None
        if turn % 2:  # or else the contexts end with their steps untaken
            for rows, context in contexts.items():
                assert context.run(opscope.take_step).sequences == rows
    assert sampled.profile.steps[0].sequences == 20 * sum(feeds)


def test_a_context_that_has_ended_is_not_held_through_its_trace(sampled):
    served, feed, held = opscope.instrument(session(chain())), {"x": random(3, 8)}, []

    def serve(context):
        otel_context.attach(otel_context.set_value("task", context))
        served.run(None, feed)

    for _ in range(40):
        held.append(weakref.ref(context := Context()))
        context.run(serve, context)
    del context
    opscope.flush()
    gc.collect()
    assert [each() for each in held[20:]] == [None] * 20


@needs_profiler
def test_threads_keep_their_bricks_apart(live):
    served = opscope.instrument(session(chain(3), threads=2))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda rows: served.run(None, {"x": random(rows, 8)}), range(1, 41)))
    (row,) = live.profile.steps
    assert (row.count, row.detailed, live.profile.dropped) == (40, 40, ())
    assert live.brick("Linear").flops == row.flops == 3 * 2 * 8 * 8 * sum(range(1, 41))


def test_a_method_taken_earlier_is_seen_and_so_is_a_new_provider(live):
    served = session(chain())
    run = served.run
    opscope.instrument(served, "m")
    run(None, {"x": random(1, 8)})
    served.set_providers(["CPUExecutionProvider"])
    run(None, {"x": random(1, 8)})
    assert [(row.model, row.count) for row in live.profile.steps] == [("m", 2)]


def test_uninstrument_undoes_it_and_other_sessions_are_left_alone(live):
    served, other = opscope.instrument(session(chain())), session(chain())
    for each in (served, other):
        each.run(None, {"x": random(1, 8)})
    opscope.uninstrument(served)
    served.run(None, {"x": random(1, 8)})
    assert live.profile.steps[0].count == 1
    assert [each for each in held_patches() if each.purpose == "onnxruntime"] == []


def test_a_session_and_its_inputs_are_freed(live):
    served, given = opscope.instrument(session(chain(), threads=2)), random(1, 8)
    WAYS["bound arrays"](served, {"x": given})
    served.run(None, {"x": given})
    held = [weakref.ref(each) for each in (served, served._sess, given)]
    gc.disable()
    try:
        del served, given
        assert ([each() for each in held], sessions._sessions) == ([None] * 3, {})
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("hub/models--org--name/snapshots/1f/onnx/model.onnx", "org/name"),
        ("hub/models--org--name/snapshots/1f/onnx/model_q4.onnx", "org/name/model_q4"),
        ("repository/ranker/3/model.onnx", "ranker"),
        ("whisper/onnx/encoder_model.onnx", "whisper/encoder_model"),
        ("weights/yolo.onnx", "yolo"),
    ],
)
def test_sessions_are_found_and_named(live, tmp_path, path, name):
    (file := tmp_path / path).parent.mkdir(parents=True)
    file.write_bytes(chain())
    sessions.install(host := Host("onnxruntime"))
    served = session(file)
    served.run(None, {"x": random(1, 8)})
    host.undo()
    served.run(None, {"x": random(1, 8)})
    assert [(row.model, row.count) for row in live.profile.steps] == [(name, 1)]


def test_sentence_transformers_on_a_session_makes_requests(live):
    """Its real back end, optimum, needs an older transformers than ours."""
    torch = pytest.importorskip("torch")
    from otel_opscope.engines import sentence_transformers as engine
    from otel_opscope.engines.torch.whole_calls import as_request

    class Embedder(torch.nn.Module):
        backend, model = "onnx", None

        @as_request(engine._Encoding)
        def encode(self):
            return self.model.session.run(None, text(3))

    embedder = Embedder()
    embedder.model = SimpleNamespace(session=opscope.instrument(session(transformer()), "m"))
    embedder.encode()
    (row,) = live.profile.requests
    assert (row.operation, row.model, row.count) == ("embeddings", "m", 1)
