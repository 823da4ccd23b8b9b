import gc
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from engines.cuda.scenes import (
    answered,
    decode,
    device_bricks,
    drops,
    llama,
    tokens,
    two_kernels,
)
from engines.cuda.stand_in import NODE_PAUSE_NS
from tiny_models import HIDDEN, LAYERS, VOCABULARY, WIDTH
from torch.nn.functional import scaled_dot_product_attention

import otel_opscope as opscope
from otel_opscope.core import device_poller
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.engines.torch import cuda
from otel_opscope.engines.torch.cuda import detailed, graphs
from otel_opscope.engines.torch.cuda.state import gpu

# `two_kernels` with the pause before each, and then with the 20 µs of its launch as well.
WHOLE_NS = 400_000 + 2 * NODE_PAUSE_NS
LAUNCHED_NS = WHOLE_NS + 20_000
GIVEN = torch.empty(8, 64, device="meta")


def test_a_captured_model_has_named_costed_bricks_in_report_metrics_and_spans(pretend):
    machine, seen = pretend(device_timing="full")
    model, given = llama(), tokens()
    with machine.capturing() as graph:
        model(given)
    assert opscope.snapshot().steps == ()
    decode(machine, graph, steps=8, host_seconds=0.003)
    profile = answered(machine)
    bricks = device_bricks(profile)

    gate, product = bricks["GateProjection"], 8 * HIDDEN * WIDTH
    assert (gate.count, gate.flops) == (8 * LAYERS, 8 * LAYERS * 2 * product)
    assert (gate.total_ns, gate.device, gate.dtype) == (
        gate.count * product / 4,
        "cuda:0",
        "float32",
    )
    assert gate.floor_ns == pytest.approx(gate.bytes / 3.35e12 * 1e9, abs=1)
    assert bricks["LmHead"].total_ns == 8 * 8 * HIDDEN * VOCABULARY / 4
    assert bricks["RmsNorm"].count == 8 * (2 * LAYERS + 1)
    assert {"FusedAttention", "RopeEmbedding", "Residual", "Embedding"} < bricks.keys()
    assert drops(profile) == {}

    busy_ns = sum(node.ns for node in graph.graph.nodes.values())
    (row,) = profile.steps
    assert sum(brick.total_ns for brick in bricks.values()) == 8 * busy_ns
    assert row.gpu_ns / row.gpu_steps == busy_ns
    idle_ns = 3_010_000 + NODE_PAUSE_NS * len(graph.graph.nodes)
    assert row.gap_ns / row.gpu_steps == pytest.approx(idle_ns, abs=10_000)  # and the launch
    assert "GateProjection" in profile.report()
    assert seen.metric("opscope_brick_flops_total", brick="GateProjection") == gate.flops
    span = seen.spans("GateProjection")[0]
    assert span.attributes["opscope.clock"] == "device"
    assert span.attributes["opscope.module"] == "model.layers.0.mlp.gate_proj"
    assert span.attributes["opscope.shape"] == f"8x{HIDDEN}x{WIDTH}"
    step = next(s for s in seen.spans("decode") if s.context.span_id == span.parent.span_id)
    assert step.attributes["opscope.gpu_seconds"] == busy_ns / 1e9


def test_a_twin_runs_the_same_kernels_in_the_same_order_once(pretend):
    machine, _ = pretend(device_timing="full")
    model, given = llama(), tokens()
    with machine.capturing() as graph:
        model(given)
    machine.ran.clear()
    decode(machine, graph, steps=4)
    assert (machine.count("cuGraphLaunch"), machine.count("cuGraphInstantiate")) == (2, 1)
    assert machine.ran == [node.name for node in graph.graph.nodes.values()] * 4


def test_by_default_a_graph_is_timed_whole_and_nothing_else_is_touched(pretend):
    machine, _ = pretend()
    graph = two_kernels(machine)
    decode(machine, graph, steps=3, host_seconds=0.001)
    profile = answered(machine)
    assert {name: row.total_ns for name, row in device_bricks(profile).items()} == {
        "CudaGraph": 3 * LAUNCHED_NS
    }
    assert (profile.steps[0].gpu_ns, profile.steps[0].gap_ns) == (3 * LAUNCHED_NS, 3_000_000)
    assert [(row.name, row.total_ns) for row in profile.thunks] == [("GraphLaunch", 60_000)]
    asking = {"cuThreadExchangeStreamCaptureMode", "query", "elapsed_time"}
    assert {name for name, _ in machine.calls} == {"replay", "record", *asking}


def test_when_off_no_call_is_made(pretend):
    machine, _ = pretend(device_timing="off")
    decode(machine, two_kernels(machine))
    with opscope.phase("p", device="cuda"), opscope.brick("Op", device="cuda"):
        pass
    assert [name for name, _ in machine.calls] == ["replay"]


@pytest.fixture
def repeatable(pretend, monkeypatch):
    """Takes out what varies: our thread's turns, its real CPU time, and the governor's draws."""
    monkeypatch.setattr(device_poller, "_poller", device_poller._Poller())
    monkeypatch.setattr(device_poller, "_poll", lambda: None)
    monkeypatch.setattr(detailed, "time", SimpleNamespace(thread_time_ns=lambda: 0))
    monkeypatch.setattr("otel_opscope.runtime.overhead.cpu_ns", lambda: 0)

    def start(**settings):
        started = pretend(**settings)
        ledger.governor._random.seed(0)
        return started

    return start


def test_the_budget_details_few_steps_and_they_count_for_the_rest(repeatable):
    machine, _ = repeatable(device_timing="full", trace_every=None, budget=0.2)
    ledger.governor._for_early_ns = 0  # as once the credit for early steps is spent
    graph = two_kernels(machine)
    for _ in range(200):
        decode(machine, graph, steps=3)
        device_poller.collect()
    profile = answered(machine)
    (row,), first = profile.steps, device_bricks(profile)["first"]
    assert row.total_ns < 1.2 * 600 * 420_000
    assert 3 <= row.detailed == first.samples < 15
    assert first.count == row.represented == pytest.approx(600, abs=130)
    assert first.total_ns / first.count == pytest.approx(300_000, rel=0.04)


@pytest.mark.parametrize("context_tokens", [100, 5000, None])
def test_attention_costs_what_the_context_at_replay_allows(pretend, context_tokens):
    machine, _ = pretend(device_timing="full")
    query, cache = (torch.empty(8, 4, n, 32, device="meta") for n in (1, 1024))
    mask = torch.empty(8, 1, 1, 1024, dtype=torch.bool, device="meta")
    with torch.inference_mode(), machine.capturing() as graph:
        scaled_dot_product_attention(query, cache, cache, mask)
    decode(machine, graph, steps=3, context_tokens=context_tokens)
    row = device_bricks(answered(machine))["FusedAttention"]
    assert row.flops == (context_tokens and 2 * 4 * 32 * 4 * context_tokens)
    assert row.bytes == (context_tokens and 2 * 4 * 2 * 32 * 4 * (8 + context_tokens))


class ServersOwnParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("kind", [torch.nn.Parameter, ServersOwnParameter])
def test_compiled_products_are_named_by_their_weights_and_nothing_compiles_again(pretend, kind):
    machine, _ = pretend(device_timing="full")
    model, given, compiled = llama(), tokens(), []
    with machine.capturing():  # its weights are first seen before this one is replaced
        machine.kernel("first")
    down = model.model.layers[0].mlp.down_proj
    down.weight = kind(down.weight.data.clone(), requires_grad=False)

    def backend(code, _):
        compiled.append(code)
        return code.forward

    layer = torch.compile(model.model.layers[0].mlp, backend=backend)
    hidden = model.model.embed_tokens(given)
    layer(hidden)
    with machine.capturing() as graph:
        machine.kernel("triton_red_fused_add_mean_mul_pow_rsqrt_0")
        layer(hidden)
    decode(machine, graph, steps=3)
    bricks = device_bricks(answered(machine))
    assert len(compiled) == 1
    assert bricks["DownProjection"].flops == 2 * 2 * 8 * HIDDEN * WIDTH
    assert bricks["triton_red_fused_add_mean_mul_pow_rsqrt"].category == "Norm"


def draws(machine):
    torch.rand(4, device="meta")


def reduces_with_its_own_kernel(machine):
    with torch.library._scoped_library("opscope_test", "FRAGMENT") as library:
        library.define("push_all_reduce(Tensor(a!) out) -> ()")
        library.impl("push_all_reduce", lambda _: machine.kernel("push"), "Meta")
        torch.ops.opscope_test.push_all_reduce(GIVEN)


@pytest.mark.parametrize(
    ("issue", "reason"),
    [
        (draws, "random"),
        (reduces_with_its_own_kernel, "collective"),
        (lambda machine: machine.kernel("attn_res_lamport_push_kernel"), "collective"),
        (lambda machine: machine.kernel("ncclDevKernel_AllReduce_Sum_bf16"), "collective"),
        (lambda machine: machine.kernel("", kind="HOST"), "host_node"),
        (lambda machine: machine.kernel("", kind="MEM_ALLOC"), "mem_alloc_node"),
        (lambda machine: machine.kernel("", kind="CONDITIONAL"), "conditional_node"),
        (lambda machine: machine.kernel("", kind="WAIT_EVENT"), "wait_event_node"),
        (lambda machine: setattr(torch.cuda.CUDAGraph, "draws", 4), "random"),
    ],
)
def test_an_unsafe_graph_is_timed_whole_with_a_counted_reason(pretend, issue, reason):
    machine, _ = pretend(device_timing="full")
    with machine.capturing() as graph:
        machine.kernel("first")
        machine.kernel("second")
        issue(machine)
    decode(machine, graph, steps=4)
    profile = answered(machine)
    assert (machine.count("replay"), machine.count("cuGraphLaunch")) == (4, 0)
    assert {name: row.count for name, row in device_bricks(profile).items()} == {"CudaGraph": 4}
    assert drops(profile) == {("twin", reason): 1}


def test_a_graph_loses_its_twin_once_its_handle_is_taken(pretend):
    machine, _ = pretend(device_timing="full")
    graph = two_kernels(machine)
    decode(machine, graph, steps=3)
    assert graph.raw_cuda_graph_exec() == 1
    decode(machine, graph, steps=3)
    assert drops(answered(machine)) == {("twin", "may_be_updated"): 1}
    assert (machine.count("cuGraphLaunch"), machine.runnables) == (1, {})


def test_a_twin_records_the_graphs_own_event_and_sglang_may_upload_it(pretend):
    machine, _ = pretend(device_timing="full")
    with machine.capturing() as graph:
        machine.kernel("first", 300_000)
        machine.kernel("the host's event", 0, kind="EVENT_RECORD")
        machine.kernel("second", 100_000)
    module = {"__name__": "sglang.srt.model_executor.runner_backend.full_cuda_graph_backend"}
    exec("def _upload_cuda_graph(graph): return graph.raw_cuda_graph_exec()", module)
    assert module["_upload_cuda_graph"](graph) == 1
    decode(machine, graph, steps=4)
    assert (drops(answered(machine)), machine.count("cuGraphLaunch")) == ({}, 2)
    assert machine.ran == ["first", "the host's event", "second"] * 4


def test_a_twin_has_every_edge_of_its_graph(pretend):
    """So a programmatic edge, which cannot be removed as a plain one can, is no obstacle."""
    machine, _ = pretend(device_timing="full")
    decode(machine, graph := two_kernels(machine), steps=3)
    (twin,) = machine.runnables.values()
    edges = {(twin.nodes[a].name, twin.nodes[b].name) for a, b in twin.edges}
    assert edges == {
        ("first", "second"),
        ("", "first"),
        ("first", ""),
        ("", "second"),
        ("second", ""),
    }
    assert len(graph.graph.edges) == 1


def test_captures_that_end_and_begin_inside_an_op_leave_no_mode_behind(pretend):
    machine, _ = pretend(device_timing="full")
    pieces, depths, given = [], set(), torch.empty(8, 64, device="meta")

    def begin():
        pieces.append(torch.cuda.CUDAGraph())
        pieces[-1].capture_begin()

    def attend(_):
        pieces[-1].capture_end()
        begin()

    with torch.library._scoped_library("opscope_test", "FRAGMENT") as library:
        library.define("attend(Tensor(a!) out) -> ()")
        library.impl("attend", attend, "Meta")
        begin()
        for _ in range(5):
            torch.ops.opscope_test.attend(given @ given.T)
            depths.add(torch._C._len_torch_dispatch_stack())
        given.sin()
        pieces[-1].capture_end()
    assert (depths, torch._C._len_torch_dispatch_stack()) == ({2}, 1)  # one is the stand-in's
    decode(machine, *pieces, steps=3)
    assert device_bricks(answered(machine))["aten::sin"].count == 2


def test_a_call_in_which_the_capture_ends_gives_that_graph_none_of_its_cost(pretend):
    machine, _ = pretend(device_timing="full")
    pieces = [torch.cuda.CUDAGraph() for _ in range(2)]

    class Breaks(torch.nn.Linear):
        def forward(self, x):
            machine.kernel("prepares")
            pieces[0].capture_end()
            product = super().forward(x)  # a server runs this between the replays
            pieces[1].capture_begin()
            return product.relu()

    model = opscope.instrument(torch.nn.Sequential(Breaks(64, 64, device="meta")))
    pieces[0].capture_begin()
    with opscope.brick("Scan", device="cuda", flops=7):
        machine.kernel("scans")
        model(GIVEN)
    pieces[1].capture_end()
    decode(machine, *pieces, steps=3)
    bricks = device_bricks(answered(machine))
    assert [(bricks[name].count, bricks[name].flops) for name in ("Linear", "Scan")] == [
        (2, None)
    ] * 2


def test_large_graphs_take_the_place_of_small_ones(pretend, monkeypatch):
    machine, _ = pretend(device_timing="full")
    monkeypatch.setattr(graphs, "MAX_BLUEPRINT_NODES", 10)
    small = [two_kernels(machine) for _ in range(6)]
    with machine.capturing() as large:
        for _ in range(7):
            machine.kernel("decodes")
    decode(machine, *small, large, steps=4)
    profile = answered(machine)
    assert {"decodes", "first", "CudaGraph"} <= device_bricks(profile).keys()
    assert drops(profile)["twin", "too_many_graphs"] == 5
    assert sorted(len(each.nodes) for each in machine.graphs.values()) == [2, 7]


def test_the_step_after_a_twin_spins_only_while_its_stream_is_idle(pretend):
    machine, _ = pretend(device_timing="full", trace_every=4)
    pieces = [two_kernels(machine) for _ in range(33)]
    while not machine.count("cuGraphLaunch"):
        decode(machine, *pieces)
    machine.calls.clear()
    decode(machine, *pieces)
    assert (machine.count("replay"), machine.count("spin")) == (33, 1)


def test_that_spin_is_paid_from_the_budget(repeatable):
    machine, _ = repeatable(device_timing="full", trace_every=None, budget=0.5)
    ledger.governor._for_early_ns = 0  # as once the credit for early steps is spent
    pieces = [two_kernels(machine) for _ in range(4)]
    for _ in range(120):
        with opscope.step("decode"):
            for piece in pieces:
                piece.replay()
                machine.synchronize()
        device_poller.collect()
    detailed, plain_ns = machine.count("cuGraphLaunch") / 4, 4 * 420_000
    assert detailed >= 3
    assert answered(machine).steps[0].total_ns < (1 + 0.25) * 120 * plain_ns


def test_the_overhead_that_we_show_is_what_twins_added_to_the_steps(repeatable, monkeypatch):
    """Events are slow here, so that the real time of counting the steps is small beside them."""
    monkeypatch.setattr("engines.cuda.stand_in.EVENT_NODE_NS", event_ns := 2_000_000)
    machine, _ = repeatable(device_timing="full", trace_every=4)
    with machine.capturing() as graph:
        for at in range(200):
            machine.kernel("ab"[at % 2], 10_000)
    before_ns, start_ns = opscope.snapshot().overhead_ns, machine.clock()
    decode(machine, graph, steps=41)
    added_ns = machine.clock() - start_ns - 41 * (20_000 + 200 * (10_000 + NODE_PAUSE_NS))
    assert added_ns > 10 * 200 * event_ns
    assert answered(machine).overhead_ns - before_ns == pytest.approx(added_ns, rel=0.25)


@pytest.mark.parametrize("level", ["events", "full"])
def test_the_few_replays_that_an_autotuner_times_are_left_as_they_are(pretend, level):
    machine, _ = pretend(device_timing=level, trace_every=None)
    graph = two_kernels(machine)
    machine.calls.clear()
    for _ in range(21):  # FlashInfer's: one to warm up, and up to 20 between events of its own
        graph.replay()
    assert machine.calls == [("replay", ())] * 21
    for _ in range(21):
        graph.replay()
    assert machine.count("record")


def test_a_graph_captured_before_we_started_is_timed_whole(pretend):
    machine, _ = pretend(device_timing="full")
    cuda.stop()
    graph = two_kernels(machine)
    cuda.start()
    decode(machine, graph, steps=2)
    profile = answered(machine)
    assert device_bricks(profile)["CudaGraph"].total_ns == 2 * WHOLE_NS
    assert drops(profile) == {("twin", "capture_not_seen"): 1}


@pytest.mark.parametrize(
    "call",
    [
        *("record", "query", "elapsed_time", "spin", "cuStreamGetCaptureInfo", "cuGraphGetNodes"),
        *("cuGraphGetEdges", "cuGraphNodeGetType", "cuGraphClone", "cuGraphNodeFindInClone"),
        *("cuGraphAddEventRecordNode", "cuGraphAddDependencies"),
        *("cuGraphInstantiate", "cuGraphLaunch", "cuGraphDestroy"),
    ],
)
def test_any_cuda_error_turns_timing_off_once_and_serving_goes_on(pretend, caplog, call):
    machine, seen = pretend(device_timing="full")
    machine.failing.add(call)
    with caplog.at_level(logging.WARNING, "otel_opscope"):
        graph = two_kernels(machine)
        decode(machine, graph, steps=4)
        answered(machine)
        calls = len(machine.calls)
        decode(machine, graph, steps=2)
    assert machine.count(call) == 1
    assert machine.ran == ["first", "second"] * 6
    assert [name for name, _ in machine.calls[calls:]] == ["replay"] * 2
    assert caplog.text.count("Device timing failed and is now off") == 1
    assert drops(seen.profile)["device_timing", "error"] == 1
    assert seen.profile.steps[0].count == 6
    assert torch._C._len_torch_dispatch_stack() == 1  # the stand-in's own


def test_the_hosts_own_errors_reach_it(pretend):
    machine, _ = pretend(device_timing="full")
    with pytest.raises(ZeroDivisionError), machine.capturing():
        machine.kernel("first", 1 // 0)
    graph = two_kernels(machine)
    machine.failing.add("replay")
    with pytest.raises(RuntimeError, match="in replay"):
        decode(machine, graph)
    machine.failing.clear()
    decode(machine, graph, steps=3)
    assert "first" in device_bricks(answered(machine))


def test_nothing_is_asked_or_freed_while_any_capture_runs(pretend):
    machine, _ = pretend(device_timing="full")
    graph = two_kernels(machine)
    decode(machine, graph, steps=2)
    with machine.capturing():
        del graph
        gc.collect(1)
        assert not device_poller.collect()  # the stand-in fails any query here


def test_a_steps_spans_wait_for_the_device_and_the_host_does_not(pretend, monkeypatch):
    machine, seen = pretend()
    graph, start_ns = two_kernels(machine), machine.clock()
    with opscope.step("decode"):
        graph.replay()
    assert machine.clock() - start_ns == 20_000
    assert opscope.take_step().gpu_seconds is None
    with monkeypatch.context() as patched:  # a flush waits for the device for as long as it may
        patched.setattr("otel_opscope.testing._FLUSH_SECONDS", 0.5)
        assert seen.spans() == []
    machine.synchronize()
    assert seen.spans("decode")[0].attributes["opscope.gpu_seconds"] == LAUNCHED_NS / 1e9


@pytest.mark.parametrize("level", ["events", "full"])
def test_readers_see_what_a_step_stands_for_together_with_its_bricks(pretend, level):
    machine, _ = pretend(device_timing=level, trace_every=4)
    graph = two_kernels(machine)
    decode(machine, graph, steps=7)

    def read(profile):
        (row,), bricks = profile.steps, device_bricks(profile)
        timed = sum(bricks[name].count for name in bricks.keys() & {"first", "CudaGraph"})
        return row.count, row.represented, row.represented_output_tokens / 8, timed

    assert read(answered(machine)) == (7, 4, 4, 4)
    with opscope.step("decode", sequences=8, context_tokens=64) as step:
        graph.replay()
        step.add_tokens(output=8)
    assert read(opscope.snapshot()) == (8, 4, 4, 4)
    machine.synchronize()
    machine.clock.advance(1)
    assert read(answered(machine)) == (8, 8, 8, 8)


@pytest.mark.skipif(recorder.NAME != "native", reason="the recorder itself is Python")
@pytest.mark.parametrize("level", ["events", "full"])
def test_a_replay_that_is_not_timed_makes_two_python_calls_and_no_cuda_call(pretend, level):
    machine, _ = pretend(device_timing=level, trace_every=1000)
    graph, calls = two_kernels(machine), []
    decode(machine, graph, steps=40)
    answered(machine)
    decode(machine, graph, steps=2)
    machine.calls.clear()

    def note(frame, event, _):
        if event == "call" and str(frame.f_globals["__name__"]).startswith("otel_opscope."):
            calls.append(frame.f_code.co_name)

    with opscope.step("decode"):
        sys.setprofile(note)
        graph.replay()
        sys.setprofile(None)
    the_stand_ins_clock = {"advance", "to_ns", "__call__"}
    assert [each for each in calls if each not in the_stand_ins_clock] == ["replaying", "replay"]
    assert machine.calls == [("replay", ())]


def test_pieces_and_the_eager_work_between_them_make_one_step(pretend):
    machine, _ = pretend(device_timing="full")
    pieces = two_kernels(machine), two_kernels(machine)
    for _ in range(6):
        with opscope.step("decode"):
            pieces[0].replay()
            machine.kernel("attention", 50_000)
            pieces[1].replay()
            machine.synchronize()
    profile = answered(machine)
    bricks = device_bricks(profile)
    assert (bricks["first"].count, bricks["Unattributed"].total_ns) == (12, 6 * 50_000)
    assert profile.steps[0].gpu_ns / profile.steps[0].gpu_steps == pytest.approx(850_000, rel=0.03)


def test_work_that_cannot_be_told_from_idling_gives_no_gap(pretend):
    machine, _ = pretend()
    graph = two_kernels(machine)
    with opscope.step("decode"):
        graph.replay()
        machine.kernel("logits", 300_000)
        machine.synchronize()
    profile = answered(machine)
    assert (profile.steps[0].gap_ns, list(device_bricks(profile))) == (None, ["CudaGraph"])


def test_replays_outside_steps_count_for_those_since_the_last_one_timed(pretend):
    machine, _ = pretend(device_timing="full", trace_every=5)
    graph = two_kernels(machine)
    for _ in range(21):
        graph.replay()
        machine.synchronize()
    profile = answered(machine)
    first = device_bricks(profile, "none")["first"]
    assert (profile.steps, first.count, first.samples) == ((), 20, 4)
    assert first.total_ns == pytest.approx(20 * 300_000, rel=0.04)


def test_split_kernels_gives_each_kernel_a_span_under_its_brick(pretend):
    machine, seen = pretend(device_timing="full", split_kernels=True)
    with machine.capturing() as graph, opscope.brick("Scan", device="cuda", flops=7):
        machine.kernel("void scan::up<float>(float*)", 300_000)
        machine.kernel("down", 100_000)
    decode(machine, graph, steps=2)
    kept = opscope.core.steps.take_finished()
    decode(machine, graph)
    assert device_bricks(answered(machine))["Scan"].flops == 14
    (scan,), (up,), (down,) = map(seen.spans, ("Scan", "up", "down"))
    assert up.parent.span_id == down.parent.span_id == scan.context.span_id
    assert (up.end_time - up.start_time, down.end_time) == (300_000, scan.end_time)
    assert kept.kernels == [("up", 300_000), ("down", 100_000)]


def test_twins_are_made_late_kept_few_and_freed_with_their_graphs(pretend, monkeypatch):
    machine, _ = pretend(device_timing="full")
    monkeypatch.setattr(graphs, "MAX_TWIN_NODES", 15)  # three twins of 2 kernels and 3 events
    captured = [two_kernels(machine) for _ in range(20)]
    assert (len(machine.graphs), machine.runnables) == (20, {})
    for at in range(20):
        decode(machine, captured[at], steps=4)
        answered(machine)
    assert (machine.count("cuGraphInstantiate"), len(machine.runnables)) == (20, 3)
    captured[-1].reset()
    del captured[:-1]
    gc.collect()
    gpu.free_what_is_unused()
    assert (machine.graphs, machine.runnables) == ({}, {})


def test_a_step_whose_twins_do_not_all_fit_is_timed_all_the_same(pretend, monkeypatch):
    machine, _ = pretend(device_timing="full")
    monkeypatch.setattr(graphs, "MAX_TWIN_NODES", 4)  # and one has 5
    pieces = [two_kernels(machine) for _ in range(3)]
    decode(machine, *pieces, steps=6)
    profile = answered(machine)
    assert (device_bricks(profile)["first"].total_ns, drops(profile)) == (6 * 3 * 300_000, {})
    assert (machine.ran, len(machine.runnables)) == (["first", "second"] * 18, 1)


def test_stopping_puts_torch_back_and_frees_everything(pretend):
    machine, _ = pretend(device_timing="full")
    graph = two_kernels(machine)
    decode(machine, graph, steps=3)
    answered(machine)
    with machine.capturing():
        cuda.stop()
    kind = torch.cuda.CUDAGraph
    methods = [*vars(kind).values(), *vars(kind.__mro__[1]).values()]
    assert [each for each in methods if hasattr(each, "__wrapped__")] == []
    assert (machine.graphs, machine.runnables) == ({}, {})


def test_torchs_real_class_is_patched_and_put_back_without_starting_cuda():
    cuda.stop()
    opscope.start()
    kind, was_started = torch.cuda.CUDAGraph, torch.cuda.is_initialized()
    before = dict(vars(kind)), dict(vars(kind.__mro__[1]))
    cuda.start()
    cuda.start()
    is_patched = hasattr(kind.capture_begin, "__wrapped__")
    assert is_patched == hasattr(kind.__mro__[1].replay, "__wrapped__") == bool(torch.version.cuda)
    cuda.stop()
    assert (dict(vars(kind)), dict(vars(kind.__mro__[1]))) == before
    assert torch.cuda.is_initialized() == was_started


def test_the_real_bindings_accept_the_arguments_of_every_call(pretend):
    real = pytest.importorskip("cuda.bindings.driver")
    try:
        real.cuDriverGetVersion()
    except RuntimeError as error:
        no_driver = type(error)
    else:
        pytest.skip("a real driver would follow the stand-in's handles")
    machine, _ = pretend(device_timing="full")
    decode(machine, two_kernels(machine), steps=3)
    answered(machine)
    cuda.stop()
    made = {(name, len(given)): given for name, given in machine.calls if name.startswith("cu")}
    assert len({name for name, _ in made}) == 15
    for (name, _), given in made.items():
        with pytest.raises(no_driver):  # which comes only once the arguments are converted
            getattr(real, name)(*given)
