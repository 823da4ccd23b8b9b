"""ONNX Runtime's profiler can crash, leak and litter. None of that may reach the host."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy
import pytest
from launching import script
from onnx_graphs import (
    INT64,
    chain,
    graph,
    model,
    needs_profiler,
    node,
    onnx,
    onnxruntime,
    random,
    session,
)

import otel_opscope as opscope
from otel_opscope.engines.onnxruntime import bridge, model_file, pool, profiler, sessions
from otel_opscope.testing import capture

FEED = {"x": random(3, 8)}
PREAMBLE = """
    import os, sys, threading
    import otel_opscope as opscope
    from onnx_graphs import chain, random, session
"""


def output_of(folder, source, first="", status=0):
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = script(folder, first + PREAMBLE + source)
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode, done.stderr) == (status, "")
    return done.stdout.strip()


def reason_for_steps_only(seen, served, **given):
    opscope.instrument(served).run(None, FEED, **given)
    (row,) = seen.profile.steps
    assert (row.count, row.items, row.flops) == (1, 3, None)
    assert (seen.profile.bricks, seen.profile.thunks) == ((), ())
    return " ".join(seen.profile.report().split())


@pytest.fixture
def release(monkeypatch):
    bridge.why_unusable.cache_clear()
    yield lambda version: monkeypatch.setattr(onnxruntime, "__version__", version)
    bridge.why_unusable.cache_clear()


@needs_profiler
def test_the_first_profile_spares_runs_that_are_under_way(tmp_path):
    source = """
    served, large = session(chain(2, 256), threads=2), {"x": random(2048, 256)}
    began, stop = threading.Event(), threading.Event()

    def serve(served):
        while not stop.is_set():
            began.set()
            served.run(None, large)

    opscope.start(trace_every=1)
    for name in "abcde":
        served = session(chain(2, 256), threads=2)
        began.clear(), stop.clear()
        threads = [threading.Thread(target=serve, args=[served]) for _ in range(2)]
        for thread in threads:
            thread.start()
        began.wait()
        opscope.instrument(served, name).run(None, {"x": random(1, 256)})
        stop.set()
        for thread in threads:
            thread.join()
    print(*sorted({row.model for row in opscope.snapshot().bricks if row.name == "Linear"}))
    """
    assert output_of(tmp_path, source) == "a b c d e"


@needs_profiler
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="we cannot see a pool's threads")
def test_the_first_profile_spares_async_runs_that_began_before_instrument(tmp_path):
    source = """
    import queue
    from otel_opscope.engines.onnxruntime import pool

    pool._DRAINING_SECONDS, large, failures = 60, {"x": random(2048, 256)}, queue.Queue()
    opscope.start(trace_every=1)
    for name in "abcde":
        served = session(chain(16, 256), threads=3)
        for _ in range(3):
            served.run_async(None, large, lambda *told: failures.put(told[2]), None)
        opscope.instrument(served, name).run(None, {"x": random(1, 256)})
        assert [failures.get_nowait() for _ in range(3)] == [""] * 3
    print(*sorted({row.model for row in opscope.snapshot().bricks if row.name == "Linear"}))
    """
    assert output_of(tmp_path, source) == "a b c d e"


@needs_profiler
def test_no_run_is_profiled_while_an_earlier_callback_may_have_runs_queued(live, monkeypatch):
    monkeypatch.setattr(pool, "_DRAINING_SECONDS", 0)
    served, called, may_return = session(chain(), threads=2), threading.Event(), threading.Event()
    served.run_async(None, FEED, lambda *_: called.set() or may_return.wait(60), None)
    called.wait(60)
    opscope.instrument(served).run(None, FEED)
    may_return.set()
    assert [(row.what, row.reason) for row in live.profile.dropped] == [("detail", "busy")]
    assert (live.profile.steps[0].count, live.profile.bricks) == (1, ())
    while pool._is_foreign_thread_busy():  # freeing the pool would wait for it, holding the GIL
        pass


@needs_profiler
def test_a_host_on_gevent_has_bricks(tmp_path):
    pytest.importorskip("gevent")
    first = """
    from gevent import monkey
    monkey.patch_all()"""
    source = """
    opscope.instrument(session(chain(), threads=2)).run(None, {"x": random(1, 8)})
    print(*(row.count for row in opscope.snapshot().bricks if row.name == "Linear"))
    """
    assert output_of(tmp_path, source, first) == "2"


def test_a_run_waits_again_if_another_takes_the_gate_as_it_leaves(monkeypatch):
    gate, waits = pool.Pool(served := session(chain(), threads=2), exists=True, is_new=True), []

    def wait_at_gate():
        gate.release(False)
        waits.append(len(waits) == 0 and gate.hold())
        return True

    assert gate.hold()
    monkeypatch.setattr(gate, "_wait_at_gate", wait_at_gate)
    gate.wait()
    assert waits == [True, False]
    del served


def entries_logged(served, feed, folder):
    """By this thread, as ONNX Runtime itself tells of them. Asking empties the log."""
    served.run(None, feed, bridge.profiling_to(str(folder / "log")))
    (path,) = folder.glob("log*")
    first = json.loads(path.read_text())[0]["args"]
    path.unlink()
    return len(first["thread_scheduling_stats"]["main_thread"]["block_size"])


@needs_profiler
@pytest.mark.parametrize("is_instrumented", [True, False])
def test_the_pools_log_does_not_grow_for_ever(sampled, tmp_path, monkeypatch, is_instrumented):
    served, feed = opscope.instrument(session(chain(2, 128), threads=2)), {"x": random(64, 128)}
    served.run(None, feed)
    if not is_instrumented:
        opscope.uninstrument(served)
    logged = []
    for every_ns in (10**15, 0):
        monkeypatch.setattr(pool, "EMPTY_LOG_EVERY_NS", every_ns)
        sessions._sessions[id(served._sess)].until_chore_ns = every_ns
        for _ in range(50):
            served.run(None, feed)
        logged.append(entries_logged(served, feed, tmp_path))
    assert logged[0] > 50  # or ONNX Runtime has mended it
    assert logged[1] <= 2


@needs_profiler
def test_no_file_is_left_behind(live, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    served = session(model([node("Reshape", "x,to")], FEED | {"to": numpy.array([1])}), threads=2)
    opscope.instrument(served).run(None, FEED | {"to": numpy.array([24])})
    with pytest.raises(Exception, match="cannot be reshaped"):
        served.run(None, FEED | {"to": numpy.array([5])})
    assert (live.profile.steps[0].detailed, list(tmp_path.iterdir())) == (1, [])


@needs_profiler
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit()", 0),
        ("opscope.start(); os._exit(0)", 0),
        ("opscope.start(); signal.raise_signal(signal.SIGTERM)", -15),
    ],
)
def test_nor_by_a_process_that_ends_during_a_profiled_run(tmp_path, monkeypatch, ending, status):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    source = f"""
    import signal
    from otel_opscope.engines.onnxruntime.profiler import Profile

    has_file = threading.Event()
    Profile.read = lambda *_: has_file.set() or threading.Event().wait()
    served = opscope.instrument(session(chain()))
    threading.Thread(target=served.run, args=[None, dict(x=random(1, 8))], daemon=True).start()
    has_file.wait()
    if not os.fork():  # its end must leave its parent's file alone
        opscope.shutdown()
        os._exit(0)
    os.wait()
    print(sum(name.startswith("opscope-") for name in os.listdir(os.environ["TMPDIR"])), flush=True)
    {ending}
    """
    assert output_of(tmp_path, source, status=status) == "1"
    assert list(folder.glob("opscope-*")) == []


@needs_profiler
def test_with_nowhere_to_write_there_are_steps_and_a_counted_drop(live, monkeypatch):
    monkeypatch.setattr(profiler, "_memory_folder", lambda: os.devnull)
    monkeypatch.setattr(pool.Pool, "hold", lambda _: pytest.fail("other runs would wait in vain"))
    opscope.instrument(session(chain(), threads=2)).run(None, FEED)
    assert [(row.what, row.reason) for row in live.profile.dropped] == [("detail", "no_file")]
    assert (live.profile.steps[0].detailed, live.profile.bricks) == (0, ())
    assert "Set TMPDIR" in " ".join(live.profile.report().split())


@needs_profiler
def test_a_huge_profile_is_not_read_or_asked_for_again(live, monkeypatch):
    monkeypatch.setattr(profiler, "MAX_PROFILE_BYTES", 100)
    monkeypatch.setattr("otel_opscope.engines.onnxruntime.runs._LONGEST_REST_NS", 0)
    served = opscope.instrument(session(chain()))
    for _ in range(3):
        served.run(None, FEED)
    assert [(row.reason, row.count) for row in live.profile.dropped] == [("too_large", 1)]


@needs_profiler
def test_a_fault_of_ours_changes_no_output_and_is_not_repeated_on_each_run(monkeypatch):
    served = session(chain())
    expected = served.run(None, FEED)[0]
    monkeypatch.setattr("otel_opscope.engines.onnxruntime.bricks.calls_in", lambda *_: 1 / 0)
    with capture() as seen:
        opscope.instrument(served)
        assert all(numpy.array_equal(served.run(None, FEED)[0], expected) for _ in range(5))
    assert [(row.reason, row.count) for row in seen.profile.dropped] == [("internal_error", 1)]
    assert (seen.profile.steps[0].count, seen.profile.bricks) == (5, ())


@needs_profiler
def test_a_callers_options_are_obeyed(live):
    served, options = session(chain()), onnxruntime.RunOptions()
    assert "RunOptions" in reason_for_steps_only(live, served, run_options=options)
    options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        served.run(None, FEED, options)


def test_the_hosts_own_profile_is_whole(live, tmp_path):
    served = session(chain(), enable_profiling=True, profile_file_prefix=str(tmp_path / "own"))
    assert "profiler on" in reason_for_steps_only(live, served)
    events = json.loads(Path(served.end_profiling()).read_text())
    assert [event["args"]["op_name"] for event in events if event["cat"] == "Node"] == [
        "MatMul"
    ] * 2


def test_a_provider_on_a_device_has_no_bricks_and_no_floor(live):
    served = session(chain())
    served._providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert "CUDAExecutionProvider may run on a device" in reason_for_steps_only(live, served)


@needs_profiler
def test_a_loop_is_not_profiled_since_it_may_turn_any_number_of_times(live):
    inputs = {"turn": (INT64, []), "go": (onnx.TensorProto.BOOL, []), "x0": FEED["x"]}
    body = graph([node("Sin", "x0", "x1"), node("Identity", "go", "on")], inputs, ["on", "x1"])
    served = session(model([node("Loop", "n,,x", body=body)], FEED, n=numpy.array(2)))
    assert "has a loop" in reason_for_steps_only(live, served)


def test_a_pool_that_other_threads_would_log_for_is_not_profiled(live):
    served = session(chain(), threads=2, execution_mode=onnxruntime.ExecutionMode.ORT_PARALLEL)
    assert "ORT_PARALLEL" in reason_for_steps_only(live, served)


def test_a_forest_or_a_vocabulary_is_not_read_value_by_value(monkeypatch):
    values = {"nodes_values": [0.5] * 1000, "nodes_treeids": [1] * 1000, "modes": ["LEAF"] * 1000}
    nodes = [node("TreeEnsembleRegressor@ai.onnx.ml", "x", name="/forest/trees", **values)]
    source, reads = model(nodes, FEED, words=numpy.array(["word"] * 1000)), []
    monkeypatch.setattr(
        model_file, "_varint", lambda x, f=model_file._varint: reads.append(1) or f(x)
    )
    (found,) = model_file.ModelFile(source).nodes
    assert (found.module, found.op, len(reads) < 200) == ("forest", "TreeEnsembleRegressor", True)


def test_an_old_release_has_steps_only(live, release):
    release("1.24.4")
    assert "Use 1.25 or later" in reason_for_steps_only(live, session(chain()))


@needs_profiler
def test_an_untested_release_is_tried_in_a_child_first(live, release, monkeypatch):
    monkeypatch.setattr(bridge, "NEWEST_TESTED", (1, 24))
    opscope.instrument(session(chain())).run(None, FEED)
    assert live.brick("Linear").count == 2


@needs_profiler
def test_a_release_that_crashes_the_child_has_steps_only(live, release, monkeypatch, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import ctypes; ctypes.string_at(0)")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(bridge, "profiling_to", lambda _: pytest.fail("it was tried here"))
    release("1.99.0")
    assert "failed a trial" in reason_for_steps_only(live, session(chain()))


@needs_profiler
def test_the_child_sends_no_telemetry(monkeypatch, tmp_path):
    seen = str(tmp_path / "seen")
    spy = f"import os; open({seen!r}, 'w').write(os.environ['ORT_DISABLE_TELEMETRY'])"
    (tmp_path / "onnxruntime.py").write_text(spy)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "yes")
    assert (bridge._passes_in_a_child(), (tmp_path / "seen").read_text()) == (False, "1")


@needs_profiler
def test_a_forked_worker_has_bricks_and_exits(tmp_path):
    source = """
    opscope.start(trace_every=1)
    served = opscope.instrument(session(chain()))
    pooled = opscope.instrument(session(chain(), threads=2))
    for _ in range(2):
        pooled.run(None, {"x": random(1, 8)})
    del pooled
    if not (child := os.fork()):
        own = opscope.instrument(session(chain(), threads=2))
        for each in (served, own, own):
            each.run(None, {"x": random(1, 8)})
        print(sum(row.count for row in opscope.snapshot().bricks if row.name == "Linear"))
        sys.exit()
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert output_of(tmp_path, source) == "6"
