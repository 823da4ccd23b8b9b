"""The only tests that show anything about a real device."""

import copy
import gc
import multiprocessing
import subprocess
import sys
import time

import pytest
import torch
from engines.cuda.scenes import device_bricks, drops
from otlp_receiver import free_port
from tiny_models import exactly, ids, tiny
from torch import nn

import otel_opscope as opscope
from otel_opscope.core import device_poller
from otel_opscope.engines.torch import cuda
from otel_opscope.engines.torch.cuda import watching
from otel_opscope.engines.torch.cuda.state import gpu
from otel_opscope.ops.datasheets import find_data_sheet
from otel_opscope.testing import capture

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (torch.version.cuda and torch.cuda.is_available()), reason="no GPU"),
]
ROWS, WIDTH = 8192, 8192  # a step of some milliseconds, beside which our own Python is brief
FLOPS = 2 * ROWS * WIDTH * WIDTH


@pytest.fixture(scope="module", autouse=True)
def first_graph():
    """All graphs share the generator's tensors, which must not be made in inference mode."""
    graph, _ = captured(lambda: torch.ones(1, device="cuda"))
    return graph


@pytest.fixture
def full(caplog, without_gradients):
    torch._dynamo.reset()
    gpu.failed = False
    with capture(device_timing="full", trace_every=3) as seen:
        cuda.start()
        yield seen
        answered()
        faults = [each.exc_info[1] for each in caplog.get_records("call") if each.exc_info]
        assert (gpu.failed, faults) == (False, [])
    cuda.stop()


def answered():
    torch.cuda.synchronize()
    assert device_poller.collect(10)
    return opscope.snapshot()


def layers():
    torch.manual_seed(0)
    parts = nn.Linear(WIDTH, WIDTH, False), nn.ReLU(), nn.Linear(WIDTH, WIDTH, False)
    given = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    return nn.Sequential(*parts).to("cuda", torch.bfloat16), given


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def steps(work, count=10):
    for _ in range(count):
        with opscope.step("decode", sequences=1, context_tokens=1):
            work()
            torch.cuda.synchronize()


def plain_ns(work, count=50):
    work()
    torch.cuda.synchronize()
    start_ns = time.perf_counter_ns()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter_ns() - start_ns) / count


@pytest.mark.parametrize("graphed", [True, False])
def test_a_products_time_is_that_of_many_in_a_row(full, graphed):
    model, given = layers()
    expected, product_ns = model(given), plain_ns(lambda: model[0](given))
    opscope.instrument(model)
    graph, result = captured(lambda: model(given)) if graphed else (None, None)
    opscope.reset()
    for _ in range(12):
        if graph:
            result.zero_()
        steps(graph.replay if graph else lambda: model(given), 1)
        assert torch.equal(result if graph else model(given), expected)
    profile = answered()
    linear = device_bricks(profile, "decode")["Linear"]
    assert linear.total_ns / linear.count == pytest.approx(product_ns, rel=0.25)
    assert (linear.flops / linear.count, linear.dtype) == (FLOPS, "bfloat16")
    assert next(row for row in profile.steps if row.step == "decode").gap_ns is not None
    assert "device" in {span.attributes.get("opscope.clock") for span in full.spans("Linear")}


def assert_twins_ran(brick):
    profile = answered()
    assert drops(profile) == {}
    assert device_bricks(profile, "decode")[brick].samples >= 2
    assert "CudaGraph" not in device_bricks(profile)


def test_a_graph_with_a_programmatic_edge_has_a_twin(full):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("programmatic launches need Hopper")
    from engines.cuda.early_launch import add_one

    from benchmarks.gpu_model import edges_of

    values = torch.zeros(1 << 26, device="cuda")

    def work():
        for name in ("First", "Second"):
            with opscope.brick(name, device="cuda"):
                add_one(values)
                add_one(values)

    graph, _ = captured(work)
    edges = edges_of(watching._graphs[graph].blueprint.graph)
    assert [kind for _, _, kind in edges] == ["programmatic"] * 3
    steps(graph.replay, 12)
    assert values.unique().tolist() == [4 * 13]
    assert_twins_ran("Second")


def test_a_twin_records_the_graphs_own_event(full):
    (model, given), event = layers(), torch.cuda.Event(enable_timing=True, external=True)
    graph, _ = captured(lambda: (model(given), event.record(), model(given)))
    assert "event_record" in {node.kind for node in watching._graphs[graph].blueprint.nodes}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(12):
        start.record()
        steps(graph.replay, 1)
        end.record()
        end.synchronize()
        assert min(start.elapsed_time(event), event.elapsed_time(end)) > 0.5
    assert_twins_ran("Linear")


def test_a_capture_that_breaks_inside_an_op_has_a_twin_for_each_piece(full):
    (model, given), pieces, side = layers(), [], torch.cuda.Stream()
    expected, pool = model(model(given)), torch.cuda.graph_pool_handle()

    def begin():
        pieces.append(torch.cuda.CUDAGraph())
        pieces[-1].capture_begin(pool=pool)

    torch.cuda.synchronize()
    with torch.library._scoped_library("opscope_test", "DEF") as ops, torch.cuda.stream(side):
        ops.define("attend(Tensor(a!) out) -> ()")
        ops.impl("attend", lambda _: pieces[-1].capture_end() or begin(), "CUDA")
        model(given)
        begin()
        torch.ops.opscope_test.attend(hidden := model(given))
        result = model(hidden)
        pieces[-1].capture_end()
    torch.cuda.synchronize()
    assert torch._C._len_torch_dispatch_stack() == 0
    for _ in range(12):
        result.zero_()
        steps(lambda: [piece.replay() for piece in pieces], 1)
        assert torch.equal(result, expected)
    assert_twins_ran("Linear")


@pytest.mark.parametrize("how", ["eager_step", "graphed_step", "compiled_step"])
def test_by_default_a_busy_gpu_has_its_time_gap_and_floor(how, without_gradients):
    torch._dynamo.reset()
    model, given = layers()
    model = nn.Sequential(*(copy.deepcopy(each) for each in [*model] * 8))
    with capture(trace_every=2):
        opscope.instrument(model)
        called = torch.compile(model) if how == "compiled_step" else model
        work = captured(lambda: model(given))[0].replay if "graph" in how else lambda: called(given)
        steps(work, 6)
        answered()
        opscope.reset()
        start_ns = time.perf_counter_ns()
        steps(lambda: (time.sleep(0.01), work()), 12)
        busy_ns = (time.perf_counter_ns() - start_ns) / 12 - 10e6
        (row,) = answered().steps
    opscope.uninstrument(model)
    assert row.gpu_steps >= 3
    assert row.gpu_ns / row.gpu_steps == pytest.approx(busy_ns, rel=0.2)
    assert row.gap_ns / row.gpu_steps == pytest.approx(10e6, rel=0.25)
    assert row.flops / row.count == pytest.approx(16 * FLOPS, rel=0.01)
    if find_data_sheet(torch.cuda.get_device_name()):
        assert 0.25 * busy_ns < row.floor_ns / row.count < busy_ns


def test_by_default_a_graph_and_a_users_brick_are_timed_whole():
    model, given = layers()
    whole_ns = plain_ns(lambda: model(given))
    with capture():
        cuda.start()
        steps(captured(lambda: model(given))[0].replay)
        for _ in range(10):
            with opscope.phase("p", device="cuda"), opscope.brick("Mine", device="cuda"):
                model(given)
        profile = answered()
    cuda.stop()
    for row in (device_bricks(profile)[name] for name in ("CudaGraph", "Mine")):
        assert (row.count, row.total_ns / 10) == (10, pytest.approx(whole_ns, rel=0.5))
    assert profile.phases[0].gpu.count == 10


def test_a_side_stream_gives_the_same_result(full):
    (model, given), side = layers(), torch.cuda.Stream()

    def forked():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            other = given.sin()
        own = given.cos()
        torch.cuda.current_stream().wait_stream(side)
        return model(own + other)

    graph, result = captured(forked)
    for _ in range(9):
        given.add_(1)
        steps(graph.replay, 1)
        assert torch.equal(result, forked())
    assert "aten::sin" in device_bricks(answered())


def test_a_graph_that_draws_random_numbers_draws_the_same_ones(full):
    def drawn():
        torch.manual_seed(0)
        graph, result = captured(lambda: torch.rand(8, device="cuda"))
        return [steps(graph.replay, 1) or result.tolist() for _ in range(9)]

    watched = drawn()
    assert drops(answered()) == {("twin", "random"): 1}
    cuda.stop()
    assert watched == drawn()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_has_bricks_and_is_not_compiled_again(full, mode):
    model, given = layers()
    compiled = torch.compile(opscope.instrument(model), mode=mode)
    expected = compiled(given).clone()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(12):
            assert torch.equal(compiled(given), expected)
    linear = device_bricks(answered())["Linear"]
    assert linear.flops / linear.count == FLOPS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_gives_the_same_tokens(full, cache):
    model, prompt = tiny(num_hidden_layers=1).cuda(), ids(2, 5).cuda()

    def generated():
        torch.manual_seed(0)
        return model.generate(prompt, do_sample=True, cache_implementation=cache, **exactly(16))

    opscope.instrument(model)
    watched = generated()
    assert "LmHead" in device_bricks(answered(), "decode")
    opscope.uninstrument(model)
    cuda.stop()
    assert torch.equal(watched, generated())


def test_the_host_is_not_made_to_wait(full):
    model, given = layers()
    opscope.instrument(model)
    graph, _ = captured(lambda: model(given))
    steps(lambda: (graph.replay(), model(given)))
    torch.cuda._sleep(4_000_000_000)
    for _ in range(6):
        with opscope.step("decode"), opscope.phase("p", device="cuda"):
            graph.replay()
            model(given)
    assert not torch.cuda.current_stream().query()


def test_captures_succeed_while_answers_are_awaited_and_twins_are_dropped(full):
    model, given = layers()
    for _ in range(4):
        graph, _ = captured(lambda: (time.sleep(0.05), model(given)))
        steps(graph.replay, 4)
        del graph
        gc.collect()
    assert "Linear" in device_bricks(answered())


def test_a_prompts_padding_is_counted_on_a_busy_device():
    model, prompt = opscope.instrument(tiny().cuda()), ids(2, 5).cuda()
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5], device="cuda")
    with capture():
        torch.cuda._sleep(1_000_000_000)
        model(prompt, attention_mask=mask)
        assert answered().tokens["input"] == 8
    opscope.uninstrument(model)


def test_a_child_can_be_forked_while_events_are_awaited(full):
    with opscope.brick("Mine", device="cuda"):
        torch.cuda._sleep(2_000_000_000)
    child = multiprocessing.get_context("fork").Process(target=gc.collect)
    child.start()
    child.join()
    assert child.exitcode == 0


UNAWARE_PROGRAM = """
import torch
weight = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
weight @ weight
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = (weight @ weight).relu()
for _ in range(20):
    graph.replay()
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize(("level", "brick"), [("events", "CudaGraph"), ("full", "Linear")])
def test_opscope_run_gives_device_bricks(tmp_path, monkeypatch, level, brick):
    monkeypatch.setenv("OPSCOPE_DEVICE_TIMING", level)
    monkeypatch.setenv("OPSCOPE_TRACE_EVERY", "3")
    saved = tmp_path / "profile.json"
    run = [sys.executable, "-m", "otel_opscope", "run", "--port", str(free_port()), "--save", saved]
    subprocess.run([*run, "--", sys.executable, "-c", UNAWARE_PROGRAM], check=True)
    assert brick in device_bricks(opscope.load(saved))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_has_its_own_bricks(full):
    model, given = (each.to("cuda:1") for each in layers())
    opscope.instrument(model)
    for _ in range(3):
        model(given)
    torch.cuda.synchronize(1)
    assert {row.device for row in answered().bricks} == {"cuda:1"}
