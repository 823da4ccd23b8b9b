import gc
import hashlib
import json
import os
import sys
import threading
import time

import pytest
from commands import refusal
from otlp_receiver import wait_until
from runtime.rig import run_script

import otel_opscope as opscope
from otel_opscope.core.host import host_meter
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import Op
from otel_opscope.core.steps import new_counter
from otel_opscope.data.difference import since
from otel_opscope.data.host import HostTimes
from otel_opscope.data.profile import Aggregates
from otel_opscope.ops import allowance, scheduling
from otel_opscope.report.diff.profiles import compare_saves
from otel_opscope.testing import capture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives the evidence")
natively = pytest.mark.skipif(
    recorder.NAME != "native", reason="only C can time collections safely"
)
MS = 1_000_000


def burn(ms):
    until = time.thread_time_ns() + ms * MS
    while time.thread_time_ns() < until:
        hashlib.sha256(bytes(100_000)).digest()  # which gives up the GIL


def step(ms=0):
    with opscope.step():
        burn(ms)


def on_threads(count, work):
    threads = [threading.Thread(target=work) for _ in range(count)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)


def added_by(work):
    step()
    before = opscope.snapshot()
    work()
    return since(opscope.snapshot(), before).host


def test_a_thread_for_each_request_keeps_its_time_after_it_ends():
    def requests():
        for _ in range(40):
            on_threads(1, lambda: step(5))

    start_ns = time.process_time_ns()
    host = added_by(requests)
    assert 200 * MS <= host.running_ns <= time.process_time_ns() - start_ns
    assert host.python_running_ns < host.running_ns / 2
    assert len(host_meter._stepping) < 40


def test_other_threads_are_apart_even_if_they_ended_unseen():
    def work():
        known = allowance.thread_ids()
        on_threads(1, lambda: burn(200))
        wait_until(lambda: allowance.thread_ids() <= known)

    host = added_by(work)
    assert host.running_ns < 100 * MS < host.python_running_ns


def test_a_thread_that_python_has_let_go_of_does_not_become_a_native_one(monkeypatch):
    burnt, over = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (burn(300), burnt.set(), over.wait()), daemon=True)
    added_by(lambda: (thread.start(), burnt.wait()))
    others = [each for each in threading.enumerate() if each is not thread]
    with monkeypatch.context() as patch:
        patch.setattr(threading, "enumerate", lambda: others)  # as it is just after `join`
        patch.setattr(host_meter, "_listed_at_ns", -(10**18))
        host = added_by(step)
        assert thread.native_id not in host_meter._native
    over.set()
    assert host.native_running_ns < 300 * MS


def test_threads_on_one_core_wait_for_each_other():
    core, barrier = {min(os.sched_getaffinity(0))}, threading.Barrier(4)

    def pinned():
        os.sched_setaffinity(0, core)  # of this thread alone
        step()
        barrier.wait()
        step(60)

    assert added_by(lambda: on_threads(4, pinned)).waiting_ns > 4 * 60 * MS


def test_idle_threads_lend_no_cores_to_a_host_that_pins_itself(tmp_path):
    source = """
        import os, threading, time
        import otel_opscope as opscope

        threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        with opscope.step():
            pass
        host = opscope.snapshot().host
        print(host.core_ns / host.watched_ns)
    """
    assert run_script(tmp_path, source).stdout == "1.0\n"


@natively
def test_a_collection_is_counted_and_belongs_to_no_op():
    step()
    counter, heap = new_counter("m", "forward"), [[] for _ in range(300_000)]
    with capture() as seen:
        opened = counter.begin()
        opened.plan()
        outer = opened.begin_op(Op("Outer"))
        inner = opened.begin_op(Op("Inner"))
        start_ns = time.perf_counter_ns()
        gc.collect()
        paused_ns = time.perf_counter_ns() - start_ns
        inner.end()
        time.sleep(0.01)
        outer.end()
        opened.end()
    del heap
    assert seen.metric("opscope_host_seconds_total", state="gc") >= 0.5 * paused_ns / 1e9
    assert seen.brick("Inner").total_ns < paused_ns / 2
    assert seen.brick("Outer").total_ns >= 10 * MS


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files under a stand-in for /proc. Their totals must not outlast the test."""

    def write(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    monkeypatch.setattr(allowance, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host_meter, "_latest", {})
    return write


CGROUPS = {
    "v1": ("4:cpu,cpuacct:/pod/app", "cgroup cgroup rw,cpu,cpuacct", "throttled_time {}000000"),
    "v2": ("0::/pod/app", "cgroup2 cgroup2 rw", "throttled_usec {}000"),
}


@pytest.fixture(params=CGROUPS)
def throttle(machine, tmp_path, request):
    group, mount, line = CGROUPS[request.param]
    machine("proc/self/cgroup", f"{group}\n")
    machine("proc/self/mountinfo", f"30 20 0:26 / {tmp_path}/cg rw shared:4 - {mount}\n")

    def throttle(pod_ms, own_ms):
        for folder, ms in (("pod", pod_ms), ("pod/app", own_ms)):
            machine(f"cg/{folder}/cpu.stat", f"nr_periods 9\nnr_throttled 3\n{line.format(ms)}\n")

    throttle(70_000, 5_000)
    return throttle


def test_throttling_is_read_from_the_cgroup_and_those_above_it(throttle):
    assert added_by(lambda: throttle(70_300, 5_040)).throttled_ns == 340 * MS


def test_a_quota_is_blamed_and_not_the_brick_that_it_stopped(throttle):
    def serve(steps, stopped_seconds):
        for _ in range(steps):
            with opscope.step("decode", model="m"), opscope.brick("RmsNorm"):
                burn(2)
                time.sleep(stopped_seconds)

    serve(30, 0)
    before, start = opscope.snapshot(), time.monotonic()
    serve(8, 0.05)
    throttle(70_000, 5_000 + round(1000 * (time.monotonic() - start)) - 8 * 2)
    cause = compare_saves(before, opscope.snapshot(), ("a", "b")).cause
    assert (cause.kind, cause.name) == ("cpu_throttled", None)


def test_steal_is_shared_out_by_the_time_run(machine):
    machine("proc/stat", "cpu  100 0 50 900 7 0 0 20 0 0\ncpu0 1 1 1 1 1 1 1 1 0 0\n")

    def work():
        step(20)
        machine("proc/stat", "cpu  160 0 70 999 9 0 0 60 0 0\n")

    host = added_by(work)
    assert host.stolen_ns == host.running_ns * 40 // 80


def test_what_a_platform_does_not_give_is_absent(machine, monkeypatch):
    step()
    monkeypatch.setattr(scheduling, "waiting_ns", lambda thread: None)
    monkeypatch.setattr(host_meter, "_has_waits", False)
    for thread in (*host_meter._stepping.values(), *host_meter._native.values()):
        monkeypatch.setattr(thread, "times", {})
    with capture() as seen:
        step(1)
    assert seen.metric("opscope_host_seconds_total", state="running") >= 0.001
    for state in ("waiting_for_cpu", "throttled"):
        assert seen.metric("opscope_host_seconds_total", state=state) is None
    assert seen.metric("opscope_host_stolen_seconds_total") is None


def test_a_fake_clock_has_no_host(seen):
    step(), step()
    assert seen.profile.host == HostTimes()


def test_a_reset_renews_the_run_and_no_exported_counter_falls():
    with capture() as seen:
        step()
        step(50)
        first = opscope.snapshot()
        assert opscope.snapshot().run_id == first.run_id != ""
        opscope.reset()
        step(1)
        assert seen.metric("opscope_host_seconds_total", state="running") >= 0.051
    assert seen.profile.run_id not in ("", first.run_id)
    assert seen.profile.host.running_ns < first.host.running_ns


def test_the_evidence_is_saved_and_merged_and_a_sum_is_no_run(tmp_path):
    host = HostTimes(running_ns=5, waiting_ns=0, gc_ns=2)
    opscope.Profile(host=host, run_id="a1").save(path := tmp_path / "a.json")
    loaded = opscope.load(path)
    assert (loaded.host, loaded.run_id) == (host, "a1")
    both = Aggregates.merge([loaded, Aggregates(host=HostTimes(running_ns=1), run_id="b2")])
    assert (both.host, both.run_id) == (HostTimes(running_ns=6, waiting_ns=0, gc_ns=2), "")
    for bad in ({"host": {"gc_ns": -1}}, {"host": [1]}, {"run_id": 7}):
        assert min(bad) in refusal(json.loads(path.read_text()) | bad)


def test_a_forked_child_counts_its_own_time_and_threads_end_quietly(tmp_path):
    source = """
        import os, threading, time
        import otel_opscope as opscope

        def step(seconds):
            with opscope.step():
                until = time.thread_time() + seconds
                while time.thread_time() < until:
                    pass

        step(0), step(0.3)
        stepped = threading.Event()
        linger = lambda: (step(0), stepped.set(), time.sleep(99))
        threading.Thread(target=linger, daemon=True).start()
        stepped.wait()
        parents = opscope.snapshot().run_id
        if not os.fork():
            step(0), step(0.05)
            own = opscope.snapshot()
            print(0.05 <= own.host.running_ns / 1e9 < 0.3, own.run_id != parents, flush=True)
            os._exit(0)
        os.wait()
    """
    done = run_script(tmp_path, source, PYTHONWARNINGS="ignore")
    assert (done.stdout, done.stderr) == ("True True\n", "")
