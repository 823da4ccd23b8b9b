"""The check for real GPUs, as far as it can run without one."""

import os
import select
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny_models import HEADS, HIDDEN, KEY_HEADS, LAYERS, VOCABULARY, WIDTH


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    return __import__("benchmarks", fromlist=["gpu", "gpu_check", "gpu_model", "gpu_worker"])


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        ((9, {"LmHead", "CudaGraph"}, {}), "met"),
        ((9, {"CudaGraph"}, {}), "MISSED"),
        ((9, {"LmHead", "CudaGraph"}, {"twin no_cuda_bindings": 1}), "MISSED"),
        ((1, {"LmHead", "CudaGraph"}, {}), "MISSED"),
    ],
)
def test_overhead_is_met_only_if_twins_ran(benchmarks, outcome, verdict):
    def worker():
        return lambda name, *_, **__: outcome if name == "outcome" else 1.0

    bench = benchmarks.gpu.Bench(*(worker() for _ in range(4)), SimpleNamespace(seconds=0))
    rows = benchmarks.gpu.overhead(bench)
    assert next(rows)[1] == "noted"
    assert next(rows)[0].startswith("graph decode, events: 1.0000")
    finding, found = next(rows)
    assert (finding.partition(":")[0], found) == ("graph decode, full", verdict)


CHECKING = """
import sys
from benchmarks import gpu_check
gpu_check.prepare = lambda site: None
gpu_check.PARTS = {"tests": [("-c", sys.argv.pop())]}
sys.exit(gpu_check.main())
"""
WITH_A_WORKER = "import os, time; os.fork() or time.sleep(90); os.write(1, b'found'); "


def assert_no_worker_is_left(output):
    assert select.select([output], [], [], 30)[0]  # a worker would hold the pipe open
    assert output.read() == b""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.parametrize(("ending", "seconds"), [("time.sleep(90)", 0), ("os._exit(3)", 30)])
def test_a_part_that_hangs_or_dies_fails_and_leaves_no_worker(benchmarks, ending, seconds):
    check, (reading, writing) = benchmarks.gpu_check, os.pipe()
    with open(reading, "rb", buffering=0) as output:
        with check.started("-c", WITH_A_WORKER + ending, stdout=writing) as part:
            os.close(writing)
            assert output.read(5) == b"found"
            assert not check.passes(part, time.monotonic() + seconds)
        assert_no_worker_is_left(output)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_a_check_that_is_interrupted_leaves_no_worker_on_the_gpu(benchmarks, ending):
    part = WITH_A_WORKER + "time.sleep(90)"
    with benchmarks.gpu_check.started("-c", CHECKING, part, stdout=subprocess.PIPE) as check:
        assert check.stdout.read(5) == b"found"
        check.send_signal(ending)
        assert_no_worker_is_left(check.stdout)
        assert check.wait(30)


def test_the_benchmarks_worker_still_fits_our_code(benchmarks, pretend, monkeypatch):
    machine, _ = pretend()
    sizes = (LAYERS, HIDDEN, WIDTH, HEADS, KEY_HEADS, VOCABULARY)
    model, worker = benchmarks.gpu_model, benchmarks.gpu_worker
    monkeypatch.setattr(model, "SIZES", dict(zip(model.SIZES, sizes, strict=True)))
    monkeypatch.setattr(model, "DEVICE", "cpu")
    monkeypatch.setattr(model, "CONTEXT", 4)
    monkeypatch.setattr(worker, "edges_of", lambda _: [])  # it loads the real driver
    monkeypatch.setattr(torch.cuda, "synchronize", machine.synchronize)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    machine.plays = "cpu"
    arm = worker.Arm()
    busy_ns = sum(node.ns for node in arm.graph.graph.nodes.values())
    assert busy_ns < arm.gpu_ns("graph") < 1.25 * busy_ns  # with its launch and its pauses
    for mode in ("eager", "graph"):
        bricks, dropped = arm.bricks(mode, steps=8)
        assert (bricks["LmHead"], dropped) == (model.BATCH * HIDDEN * VOCABULARY / 4, {})
    assert len(arm.twin_runs(2)["runs"]) == 2
    assert "LmHead" in {brick for brick, *_ in arm.eager_stretches()}
