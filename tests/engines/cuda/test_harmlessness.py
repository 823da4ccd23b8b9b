import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from engines.cuda.scenes import answered, decode, device_bricks, drops, two_kernels
from torch.utils._python_dispatch import _disable_current_modes

import otel_opscope as opscope
from otel_opscope.core import device_poller
from otel_opscope.core.patches import held_patches
from otel_opscope.engines.torch import cuda
from otel_opscope.engines.torch.cuda import graphs
from otel_opscope.engines.torch.cuda.readback import read_back
from otel_opscope.engines.torch.cuda.state import gpu

FORKING = """
import os, sys, types
sys.modules["torch"] = types.ModuleType("torch")
from otel_opscope.engines.torch.cuda.driver import DeviceEvent

class Native:
    def __del__(self, write=os.write, getpid=os.getpid, parent=os.getpid()):
        write(1, b"parent " if getpid() == parent else b"child ")

dropped, kept_to_the_end = DeviceEvent(0, Native()), DeviceEvent(0, Native())
dropped.copied = Native()
if os.fork():
    os.wait()
del dropped
"""


def patched():
    return [each for each in held_patches() if each.purpose == "CUDA graphs"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_child_never_destroys_its_parents_events():
    ran = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert (ran.stdout.split(), ran.stderr) == (["parent"] * 3, "")


def test_asking_about_events_is_legal_during_a_capture_that_we_cannot_see(pretend):
    machine, _ = pretend()
    graph = two_kernels(machine)
    machine.foreign_capture = True
    decode(machine, graph, steps=2)
    assert device_bricks(answered(machine))["CudaGraph"].count == 2
    assert set(map(int, machine.modes.values())) == {0}


@pytest.mark.parametrize("level", ["events", "full"])
def test_without_the_bindings_a_graph_is_timed_whole(pretend, level):
    machine, _ = pretend(device_timing=level)
    gpu.driver.api = None
    decode(machine, two_kernels(machine), steps=4)
    assert device_bricks(answered(machine))["CudaGraph"].count == 4


def test_captures_are_noticed_where_the_host_has_put_in_a_subclass(pretend, monkeypatch):
    machine, _ = pretend()
    cuda.stop()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Own", (torch.cuda.CUDAGraph,), {}))
    cuda.start()
    with machine.capturing():
        assert len(gpu.capturing) == 1


def test_shutdown_undoes_every_patch_and_frees_the_twins_and_start_brings_them_back(
    pretend, monkeypatch
):
    monkeypatch.setenv("OPSCOPE_DEVICE_TIMING", "full")
    machine, _ = pretend()
    graph = two_kernels(machine)
    decode(machine, graph, steps=4)
    answered(machine)
    assert (len(patched()), len(machine.graphs), len(machine.runnables)) == (5, 1, 1)
    opscope.shutdown()
    assert (patched(), machine.graphs, machine.runnables) == ([], {}, {})
    machine.calls.clear()
    decode(machine, graph, steps=4)
    with opscope.phase("p", device="cuda"), opscope.brick("Mine", device="cuda"):
        graph.replay()
    assert [name for name, _ in machine.calls] == ["replay"] * 5
    opscope.start(trace_every=1)
    decode(machine, graph, steps=4)
    assert drops(answered(machine)) == {("twin", "capture_not_seen"): 1}
    decode(machine, two_kernels(machine), steps=4)
    assert (len(patched()), machine.count("cuGraphLaunch")) == (5, 2)


def test_a_forked_child_that_shuts_down_frees_none_of_its_parents_twins(pretend, monkeypatch):
    machine, _ = pretend(device_timing="full")
    decode(machine, graph := two_kernels(machine), steps=4)
    answered(machine)
    monkeypatch.setattr(graphs, "os", SimpleNamespace(getpid=lambda: -1))
    machine.calls.clear()
    opscope.shutdown()
    graph.replay()
    assert machine.calls == [("replay", ())]


@pytest.mark.parametrize("has_bindings", [True, False])
def test_after_shutdown_only_the_bindings_may_ask_a_device(pretend, has_bindings):
    machine, _ = pretend()
    machine.plays, gpu.driver.api = "cpu", gpu.driver.api if has_bindings else None
    opscope.shutdown()
    counts = read_back(torch.tensor([3]))
    machine.synchronize()
    assert (counts and counts.values()) == ([3] if has_bindings else None)


def test_one_thread_reads_every_steps_events_until_shutdown(pretend):
    machine, _ = pretend()
    graph, readers = two_kernels(machine), set()

    class Answered(threading.Event):
        def settle(self, patient):
            readers.add(threading.current_thread())
            self.set()
            return True

    for _ in range(3):
        decode(machine, graph)
        device_poller.ask(answer := Answered())
        assert answer.wait(30)
        next(iter(readers)).join(0.05)  # time to end, if it were going to
    (reader,) = readers
    answered(machine)
    opscope.shutdown()
    reader.join(30)
    assert not reader.is_alive()


def test_the_bindings_are_imported_before_any_step(pretend):
    pretend()
    cuda.stop()
    del gpu.driver.api
    cuda.start()
    assert vars(gpu.driver)["api"].__name__ == "cuda.bindings.driver"


def test_a_capture_leaves_alone_the_mode_that_its_step_put_in(pretend):
    """Inference mode puts torch's dispatch keys back as it found them, with or without a mode."""
    machine, _ = pretend(device_timing="full")
    depths = []

    def backend(code, _):
        def run(*given):
            with torch.inference_mode():
                depths.append(torch._C._len_torch_dispatch_stack())
                two_kernels(machine)
                depths.append(torch._C._len_torch_dispatch_stack())
            return code.forward(*given)

        return run

    model = opscope.instrument(torch.nn.Sequential(torch.nn.Linear(4, 4)).to("meta"))
    compiled = torch.compile(model, backend=backend)
    for _ in range(5):
        compiled(torch.empty(8, 4, device="meta"))
    assert depths[-2:] == [2, 2]  # one is the stand-in's
    assert torch._C._len_torch_dispatch_stack() == 1


def test_a_capture_may_end_inside_an_inference_mode_that_began_after_it(pretend):
    machine, _ = pretend(device_timing="full")
    graph = torch.cuda.CUDAGraph()
    # The stand-in's own mode would hide a dispatch key that was left without one.
    with torch.inference_mode(False), _disable_current_modes():
        graph.capture_begin()
        with torch.inference_mode():
            machine.kernel("first")
            graph.capture_end()
        assert torch.ones(2).sum() == 2
        graph.replay()
        assert torch._C._len_torch_dispatch_stack() == 0
