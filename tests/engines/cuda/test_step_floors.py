"""A step's cost and floor on a GPU, which need no twin."""

import pytest
import torch
import transformers
from engines.cuda.scenes import answered, decode, tokens
from tiny_models import CACHE, HEAD_SIZE, HIDDEN, KEY_HEADS, LAYERS, VOCABULARY, WIDTH, ids, tiny
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

import otel_opscope as opscope
from otel_opscope.engines.torch.first_call_hook import instrumented_as
from otel_opscope.ops.step_cost import Work

H100_BYTES_A_NS = 3350
META_AS_H100 = {"peak_bytes_per_second": H100_BYTES_A_NS * 1e9}
WEIGHTS = LAYERS * HIDDEN * (2 * HIDDEN + 2 * KEY_HEADS * HEAD_SIZE + 3 * WIDTH)
WEIGHTS += HIDDEN * VOCABULARY
EACH_PAIR = LAYERS * 4 * HIDDEN


def captured_decode(machine, rows=8, **changes):
    model = opscope.instrument(tiny(**changes).to("meta"))
    given = {
        CACHE: transformers.DynamicCache(),
        "attention_mask": torch.empty(rows, 1, 1, 1, dtype=torch.bool, device="meta"),
    }
    with machine.capturing() as graph:
        model(tokens(rows), **given)
    return graph


def step_of(machine, graph, **counts):
    opscope.reset()
    with opscope.step("decode", **counts):
        graph.replay()
    return answered(machine).steps[0]


@pytest.mark.parametrize("level", ["events", "full"])
def test_a_replayed_decode_has_a_gpu_time_a_gap_and_a_floor(pretend, level):
    machine, _ = pretend(device_timing=level, trace_every=4, **META_AS_H100)
    decode(machine, captured_decode(machine), steps=9, context_tokens=4000, host_seconds=0.001)
    profile = answered(machine)
    (row,) = profile.steps
    # Norms, rotations and activations add about a hundredth.
    assert row.flops / 9 == pytest.approx(2 * 8 * WEIGHTS + 4000 * EACH_PAIR, rel=0.02)
    least = 4 * (WEIGHTS + LAYERS * 2 * 4000 * KEY_HEADS * HEAD_SIZE)
    assert least < row.bytes / 9 < 1.25 * least  # and the activations
    assert row.floor_ns == pytest.approx(row.bytes / H100_BYTES_A_NS, abs=9)
    assert (row.floored_steps, row.gap_ns / row.gpu_steps) == (9, pytest.approx(1e6, rel=0.1))
    assert "the hardware allows" in profile.report()
    assert machine.count("cuGraphClone") == 0 or level == "full"


def test_a_step_that_does_not_wait_for_the_gpu_is_not_said_to_beat_its_roof(pretend):
    machine, _ = pretend(peak_bytes_per_second=5e9)
    graph = captured_decode(machine)
    step_of(machine, graph, context_tokens=4000)
    report = opscope.snapshot().report()
    assert "end before the GPU has done their work" in report
    assert "beats the roof" not in report


def test_its_attention_follows_the_context_and_without_one_it_has_no_cost(pretend):
    machine, _ = pretend()
    graph = captured_decode(machine)
    short, long = (step_of(machine, graph, context_tokens=each) for each in (100, 900))
    assert long.flops - short.flops == 800 * EACH_PAIR
    assert (step_of(machine, graph).flops, step_of(machine, graph).floor_ns) == (None, None)


def test_a_sliding_window_gives_a_cost_only_where_the_sum_of_contexts_tells_it(pretend):
    machine, _ = pretend()
    graph = captured_decode(machine, rows=2, family="mistral", sliding_window=32)
    flops = [
        step_of(machine, graph, sequences=sequences, context_tokens=context).flops
        for sequences, context in ((2, 30), (1, 100), (2, 100))
    ]
    assert flops[1:] == [flops[0] + 2 * EACH_PAIR, None]


@pytest.mark.parametrize("family", ["bert", "llama", None])
def test_a_replay_with_no_cache_costs_what_the_call_itself_does(pretend, family):
    machine, _ = pretend()
    if family:
        model, given = tiny(family, use_cache=False), ids(2, 5)
    else:
        model, given = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)), torch.ones(3, 8)
    opscope.instrument(model)(given)
    (called,) = opscope.snapshot().steps
    machine.plays = "cpu"  # transformers reads values to make a mask
    with machine.capturing() as graph:
        model(given)
    replayed = step_of(machine, graph)
    assert called.flops
    assert (replayed.flops, replayed.bytes) == (called.flops, called.bytes)


def test_a_replayed_prefill_has_no_cost_since_its_past_is_unknown(pretend):
    machine, _ = pretend()
    model, machine.plays = opscope.instrument(tiny()), "cpu"
    with machine.capturing() as graph:
        model(ids(2, 5), **{CACHE: transformers.DynamicCache()})
    assert step_of(machine, graph, context_tokens=10).flops is None


def test_a_model_that_replays_its_own_graph_is_charged_once(pretend):
    machine, _ = pretend()
    model = opscope.instrument(nn.Sequential(nn.Linear(64, 64, False)).to("meta"))
    given = torch.empty(8, 64, device="meta")
    with machine.capturing() as graph:
        model(given)
    model[0].register_forward_hook(lambda *_: graph.replay())
    model(given)
    assert answered(machine).steps[0].flops == 2 * 8 * 64 * 64


def test_a_replay_leaves_alone_the_cost_that_continuous_batching_gives_its_step(pretend):
    machine, _ = pretend()
    model = opscope.instrument(tiny().to("meta"))
    model.forward = lambda **_: machine.kernel("paged")
    with machine.capturing() as graph:
        model(input_ids=tokens().T, position_ids=tokens().T, read_index=[])
    with opscope.step("decode") as step:
        graph.replay()
        instrumented_as(model).learner.costs.charge(step, Work(8, 100, 100, 0, 0, 8))
    flops = answered(machine).steps[0].flops
    assert flops == pytest.approx(2 * 8 * WEIGHTS + 100 * EACH_PAIR, rel=0.02)


@pytest.mark.parametrize("level", ["events", "full"])
def test_a_model_that_was_cast_since_its_last_call_is_costed_as_it_was_captured(pretend, level):
    machine, _ = pretend(device_timing=level)
    model = opscope.instrument(nn.Sequential(nn.Linear(64, 64, False)).to("meta"))
    model(given := torch.empty(8, 64, device="meta"))
    answered(machine)
    with machine.capturing() as graph:
        model.bfloat16()(given.bfloat16())
    assert step_of(machine, graph).bytes == 2 * 64 * (64 + 2 * 8)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_with_no_graph_has_the_floor_of_its_device(pretend, compiled):
    machine, _ = pretend(**META_AS_H100)
    model = opscope.instrument(nn.Sequential(nn.Linear(64, 64, False)).to("meta"))
    model = torch.compile(model, backend="eager") if compiled else model
    for _ in range(4):
        model(torch.empty(4096, 64, device="meta"))
    (row,) = answered(machine).steps
    moved = 4 * 64 * (64 + 2 * 4096)
    assert (row.flops, row.bytes) == (4 * 2 * 4096 * 64 * 64, 4 * moved)
    assert row.floor_ns == pytest.approx(4 * moved / H100_BYTES_A_NS, abs=4)


def test_weights_on_a_gpu_are_judged_by_its_data_sheet(pretend):
    machine, _ = pretend()

    def on_gpu(*shape):
        held = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return FakeTensor(mode, held, torch.device("cuda:0"))

    mode, model = FakeTensorMode(), nn.Sequential(nn.Linear(4096, 4096, False, device="meta"))
    model[0].weight = nn.Parameter(on_gpu(4096, 4096), requires_grad=False)
    with machine.capturing() as graph:
        opscope.instrument(model)(on_gpu(4096, 4096))
    assert step_of(machine, graph).floor_ns == pytest.approx(2 * 4096**3 / 989.5e3, abs=1)


def test_a_layer_that_runs_twice_is_not_costed_as_if_it_ran_once(pretend):
    """On a GPU, no detailed step would come to correct that."""
    machine, _ = pretend()
    model = opscope.instrument(nn.Sequential(*[nn.Linear(64, 64, False)] * 2).to("meta"))
    model(torch.empty(8, 64, device="meta"))
    assert answered(machine).steps[0].flops is None
