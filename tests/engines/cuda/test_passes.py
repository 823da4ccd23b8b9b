import pytest
import torch
from engines.cuda.scenes import answered, device_bricks, drops, llama, tokens
from tiny_models import HIDDEN, LAYERS, WIDTH, exactly, ids, tiny
from torch import nn

import otel_opscope as opscope
from otel_opscope.engines.torch.passes import InstrumentedModel, Pass
from otel_opscope.export.catalogue import METRICS, Reading

GATE_NS = 8 * HIDDEN * WIDTH / 4


def forwards(machine, model, given, count):
    for _ in range(count):
        model(given)
        machine.synchronize()


def test_eager_bricks_have_the_devices_time_and_not_the_launches(pretend):
    machine, seen = pretend(device_timing="full", trace_every=3)
    machine.event_ns = 3000
    forwards(machine, llama(), tokens(), 6)
    profile = answered(machine)
    gate = device_bricks(profile)["GateProjection"]
    assert (gate.count, gate.samples) == (6 * LAYERS, 3 * LAYERS)
    assert (gate.total_ns, gate.flops) == (gate.count * GATE_NS, gate.count * 8 * GATE_NS)
    thunks = {row.name: row for row in profile.thunks}
    assert thunks["GateProjection"].total_ns == gate.count * 20_000
    assert {row.clock for row in profile.bricks} == {"device"}
    assert drops(profile) == {}
    assert "encode-bound" in profile.report()
    assert seen.spans("prefill")[-1].attributes["opscope.bottleneck"] == "encode"
    # With no phases, these are all that OpscopeEncodeBound has to go by.
    exported = {each.name: dict(each.points(Reading(profile))) for each in METRICS}
    (wall,), (gap,), (encode,) = (
        exported[f"opscope.step.{name}"].values() for name in ("gpu_known", "gap", "encode")
    )
    assert wall > gap > wall / 2
    assert encode > gap / 2


def test_the_pause_before_each_eager_kernel_is_taken_off(pretend):
    machine, _ = pretend(device_timing="full")
    machine.event_ns, machine.pause_ns = 1300, 900

    class Chain(nn.Module):
        def forward(self, x):
            return x.sin().cos().exp().neg()

    model = opscope.instrument(nn.Sequential(Chain(), nn.Linear(64, 64, False)).to("meta"))
    model(torch.empty(8, 64, device="meta"))
    bricks = device_bricks(answered(machine))
    assert {name: row.total_ns for name, row in bricks.items()} == {"Chain": 8000, "Linear": 8192}


def test_the_gap_is_that_of_a_step_which_we_did_not_slow(pretend):
    machine, _ = pretend(device_timing="full", trace_every=2)
    model = opscope.instrument(
        nn.Sequential(*(nn.Linear(64, 64, False) for _ in range(5))).to("meta")
    )
    given = torch.empty(8, 64, device="meta")
    for _ in range(4):
        with opscope.step("decode"):
            model(given)
            machine.synchronize()
    (row,) = answered(machine).steps
    each_ns = 8 * 64 * 64 // 4
    assert row.total_ns > 2_000_000
    assert (row.gpu_ns / row.gpu_steps, row.gap_ns / row.gpu_steps) == (
        5 * each_ns,
        5 * 20_000 + each_ns - 5 * each_ns,
    )


def test_by_default_a_model_that_leaves_the_gpu_waiting_has_only_thunks(pretend):
    machine, _ = pretend()
    model, given = llama(), tokens()
    with opscope.step(), opscope.phase("model", device="cuda"):
        model(given)
    profile = answered(machine)
    assert (profile.bricks, profile.steps[0].gap_ns, profile.phases[0].gpu.count) == ((), None, 0)
    assert "GateProjection" in {row.name for row in profile.thunks}
    assert machine.count("spin") == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("rows", "is_known"), [(1024, True), (8, False)])
def test_by_default_a_step_has_a_gpu_time_if_the_gpu_never_waited_for_long(
    pretend, compiled, rows, is_known
):
    machine, _ = pretend()
    model = opscope.instrument(
        nn.Sequential(*(nn.Linear(64, 64, False) for _ in range(50))).to("meta")
    )
    model = torch.compile(model, backend="eager") if compiled else model
    for _ in range(6):
        with opscope.step("prefill"):
            machine.clock.advance(0.004)
            model(torch.empty(rows, 64, device="meta"))
            machine.synchronize()
    profile = answered(machine)
    (row,) = profile.steps
    assert (profile.bricks, drops(profile), machine.count("spin")) == ((), {}, 0)
    assert machine.count("record") <= 6 * 6
    if is_known:
        # What the device did while the host was still issuing cannot all be told from idling.
        busy_ns, issuing_ns = 50 * rows * 64 * 64 // 4, 51 * 20_000
        assert busy_ns - issuing_ns <= row.gpu_ns / row.gpu_steps <= busy_ns
        assert 4e6 <= row.gap_ns / row.gpu_steps <= 4e6 + issuing_ns + 20_000
    else:
        assert (row.gpu_ns, row.gap_ns) == (None, None)


@pytest.mark.parametrize(("is_told", "gpu_ns"), [(False, None), (True, 50e6)])
def test_work_on_a_stream_that_we_came_to_late_is_not_shown_as_gap(pretend, is_told, gpu_ns):
    """SGLang schedules on one stream, and runs its model on another."""
    machine, _ = pretend()
    model = nn.Sequential(nn.Linear(64, 64)).to("meta")
    instrumented = InstrumentedModel(model, "served")
    for _ in range(5):
        with opscope.step("prefill") as step:
            running = Pass(instrumented)
            running.begin(step.kind, None, None, on_host=False, compiled=True)
            with machine.on(0, stream=7):
                if is_told:
                    running.device.follow_current_stream()
                machine.kernel("the model", 50_000_000)
                running.forward_returned(samples=True)
            running.end()
            step.stop_issuing()
            machine.synchronize()
    (row,) = answered(machine).steps
    assert (row.gpu_ns and row.gpu_ns / row.gpu_steps) == gpu_ns


def test_a_brick_in_which_the_host_waited_is_left_out_and_counted(pretend):
    machine, _ = pretend(device_timing="full")

    class Waits(nn.Module):
        def forward(self, x):
            machine.synchronize()
            machine.clock.advance(0.005)
            return x + 1

    model = opscope.instrument(nn.Sequential(Waits(), nn.Linear(64, 64, False)).to("meta"))
    model(torch.empty(8, 64, device="meta"))
    profile = answered(machine)
    assert {name: row.total_ns for name, row in device_bricks(profile).items()} == {"Linear": 8192}
    assert (drops(profile), profile.steps[0].gap_ns) == ({("device_time", "uncertain"): 1}, None)


def test_a_compiled_model_has_bricks_and_thunks_and_is_compiled_once(pretend):
    machine, _ = pretend(device_timing="full")
    model, compiled = llama().model.layers[0].mlp, []

    def backend(code, _):
        compiled.append(code)
        return code.forward

    opscope.instrument(model)
    forwards(machine, torch.compile(model, backend=backend), torch.empty(8, 64, device="meta"), 6)
    profile = answered(machine)
    gate = device_bricks(profile)["GateProjection"]
    assert (len(compiled), gate.count, gate.total_ns) == (1, 6, 6 * GATE_NS)
    assert {row.name: row.total_ns for row in profile.thunks}["UpProjection"] == 6 * 20_000


def test_ops_on_the_hosts_own_tensors_are_no_bricks_of_the_device(pretend):
    machine, _ = pretend(device_timing="full")
    lengths = torch.ones(64, 64)

    def backend(code, _):
        def run(*given):
            (lengths @ lengths).cumsum(0) + torch.arange(64)  # as a server prepares its batch
            return code.forward(*given)

        return run

    model = opscope.instrument(nn.Sequential(nn.Linear(64, 64, False)).to("meta"))
    forwards(machine, torch.compile(model, backend=backend), torch.empty(8, 64, device="meta"), 6)
    profile = answered(machine)
    assert {row.name: row.count for row in profile.thunks} == {"Linear": 6}
    assert list(device_bricks(profile)) == ["Linear"]


@pytest.mark.parametrize(("level", "brick"), [("full", "fused"), ("events", "CudaGraph")])
def test_a_compiled_model_that_captures_and_replays_its_own_graph(pretend, level, brick):
    machine, _ = pretend(device_timing=level)
    graphs = []

    def backend(code, _):
        def run(*given):
            if not graphs:
                with machine.capturing() as graph:
                    machine.kernel("fused", 500_000)
                graphs.append(graph)
            graphs[0].replay()
            return (given[0],)

        return run

    class Doubles(nn.Module):
        def forward(self, x):
            return x * 2

    model = torch.compile(opscope.instrument(Doubles()), backend=backend)
    forwards(machine, model, torch.empty(8, 64, device="meta"), 8)
    profile = answered(machine)
    row = device_bricks(profile)[brick]
    assert profile.steps[0].count == 8
    assert row.count >= 7
    assert row.total_ns / row.count == pytest.approx(500_000, rel=0.05)


def test_a_models_error_leaves_nothing_behind(pretend):
    machine, _ = pretend(device_timing="full")
    model = opscope.instrument(nn.Sequential(nn.Linear(64, 64, False)).to("meta"))
    with pytest.raises(RuntimeError):
        model(torch.empty(8, 63, device="meta"))
    model(torch.empty(8, 64, device="meta"))
    assert device_bricks(answered(machine))["Linear"].total_ns == 8192


def test_a_phase_round_a_detailed_model_has_its_busy_time(pretend):
    machine, _ = pretend(device_timing="full", trace_every=3)
    model = opscope.instrument(nn.Sequential(nn.Linear(64, 64, False)).to("meta"))
    given = torch.empty(8, 64, device="meta")
    for _ in range(3):
        with opscope.step(), opscope.phase("model", device="cuda"):
            model(given)
        machine.synchronize()
    (phase,) = answered(machine).phases
    assert (phase.count, phase.gpu.count, phase.gpu.total_ns) == (3, 1, 8192)
    assert phase.gap.total_ns == 20_000 - 8192


@pytest.mark.parametrize("compiled", [False, True])
def test_generation_gives_the_same_tokens_and_follows_the_context(pretend, monkeypatch, compiled):
    """Tokens need values, so here the CPU plays the GPU."""
    model, prompt = tiny(num_hidden_layers=1), ids(2, 5)

    def generated():
        torch.manual_seed(0)
        options = {"cache_implementation": "static", "do_sample": True, "disable_compile": True}
        return model.generate(prompt, **options, **exactly(9))

    expected = generated()
    machine, _ = pretend(device_timing="full")
    machine.plays = "cpu"
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    if compiled:
        model.compile(backend="eager")
    opscope.instrument(model)
    assert torch.equal(generated(), expected)
    profile = answered(machine)
    bricks = device_bricks(profile, "decode")
    assert bricks["GateProjection"].total_ns / bricks["GateProjection"].count == GATE_NS / 4
    assert bricks["Sampling"].count == bricks["LmHead"].count == bricks["FusedAttention"].count
    (row,) = (each for each in profile.steps if each.step == "decode")
    assert row.gap_ns > 0
    # Each timed step stands for itself and the step before, whose context was a token shorter.
    each_key = 4 * HIDDEN
    assert bricks["FusedAttention"].flops == pytest.approx(each_key * row.context_tokens, rel=0.2)
