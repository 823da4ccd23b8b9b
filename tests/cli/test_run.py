import os
import pty
import signal
import socket
import subprocess
import sys

import pytest
from commands import COMMAND, run
from launching import Launched, Program, script
from otlp_receiver import Receiver, attributes, free_port, wait_until

WORK = """
import multiprocessing, os, signal, sys, time
import otel_opscope as opscope

def work(calls):
    for _ in range(calls):
        with opscope.step("decode", model="m") as step, opscope.brick("Op"):
            step.add_tokens(output=1)

def say(*words):
    print(*words, flush=True)
"""


@pytest.fixture
def launch(tmp_path):
    def launch(source, *options, **others):
        (tmp_path / "work.py").write_text(WORK)
        return Launched(tmp_path, script(tmp_path, source), *options, **others)

    return launch


def drops(profile):
    return {row.labels: row.count for row in profile.dropped}


def test_streams_arguments_and_the_exit_code_pass_through(tmp_path):
    command = ["sh", "-c", 'cat; echo "$1" >&2; exit 7', "-", "--port 'a b'"]
    done = subprocess.run(
        [*COMMAND, "run", "--port", "0", "--", *command], input=b"\xff\r\n", capture_output=True
    )
    assert (done.returncode, done.stdout) == (7, b"\xff\r\n")
    assert b"--port 'a b'\n" in done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_command_ended_by_a_signal_is_seen_so(tmp_path, name):
    with Launched(tmp_path, ["sh", "-c", f"kill -{name[3:]} $$"]) as host:
        assert host.wait() == -signal.Signals[name]


def test_signals_reach_the_hosts_own_handlers(launch):
    numbers = [signal.SIGHUP, signal.SIGUSR1, signal.SIGINT, signal.SIGTTIN, signal.SIGTERM]
    source = f"""
        from work import *
        for number in {list(map(int, numbers))}:
            signal.signal(number, lambda number, _: say(number))
        work(2)
        say("ready")
        input()
    """
    with launch(source) as host:
        assert host.hear() == "ready"
        for number in numbers:
            host.process.send_signal(number)
            assert host.hear() == str(int(number))
        host.tell()
        assert (host.wait(), host.saved.tokens["output"]) == (0, 2)


def test_ctrl_c_in_a_terminal_arrives_once(tmp_path):
    source = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
        print("ready", flush=True)
        while signal.sigwait([signal.SIGINT, signal.SIGUSR1]) == signal.SIGINT:
            print("interrupted", flush=True)
        print("done", flush=True)
    """
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    command = script(tmp_path, source)
    with Launched(tmp_path, command, preparation=lambda: os.open(name, os.O_RDWR)) as host:
        assert host.hear() == "ready"
        # Stopped, the launcher could pass it on only after the host had taken its own.
        host.process.send_signal(signal.SIGSTOP)
        os.write(keyboard, b"\x03")
        assert host.hear() == "interrupted"
        host.process.send_signal(signal.SIGCONT)
        host.process.send_signal(signal.SIGUSR1)
        assert (host.hear(), host.wait()) == ("done", 0)
    os.close(keyboard)
    os.close(terminal)


def test_killing_the_launcher_leaves_no_server_running(launch):
    with launch("from work import *; work(1); say('ready'); time.sleep(999)") as host:
        assert host.hear() == "ready"
        host.process.kill()
        assert host.process.stdout.read() == ""  # the last writer has gone


def test_a_process_without_torch_loads_nothing_and_keeps_its_sitecustomize(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("MINE = True")
    source = """
        import sys, sitecustomize
        print(sitecustomize.MINE, sorted({"torch", "otel_opscope"} & set(sys.modules)))
        print(any("bootstrap" in folder for folder in sys.path))
    """
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    with Launched(tmp_path, script(tmp_path, source), "--report", PYTHONPATH=path) as host:
        assert (host.hear(), host.hear()) == ("True []", "False")
        assert host.hear().startswith("Nothing was timed")


def test_a_fork_neither_loses_nor_doubles(launch):
    source = """
        from work import *
        work(10)
        if (child := os.fork()) == 0:
            work(20)
            os._exit(0)
        work(5)
        os.waitpid(child, 0)
        say("ready")
        input()
    """
    with launch(source) as host:
        assert host.hear() == "ready"
        assert host.metric("opscope_brick_duration_seconds_count") == 35
        host.tell()
        assert (host.wait(), host.saved.bricks[0].count, drops(host.saved)) == (0, 35, {})


def test_children_of_each_kind_count_once(launch):
    source = """
        from work import *
        import subprocess
        if __name__ == "__main__":
            work(1)
            for calls, method in ((10, "fork"), (100, "spawn"), (1000, "forkserver")):
                child = multiprocessing.get_context(method).Process(target=work, args=(calls,))
                child.start()
                child.join()
            subprocess.run(["sh", "-c", f"{sys.executable} -c 'import work; work.work(10000)'"])
    """
    with launch(source) as host:
        assert (host.wait(), host.saved.tokens["output"], drops(host.saved)) == (0, 11111, {})


@pytest.mark.parametrize(("how", "lost"), [("kill", 1), ("terminate", None)])
def test_no_counter_falls_when_a_worker_dies_and_its_gauges_clear(launch, how, lost):
    source = f"""
        from work import *
        def serve():
            work(7)
            with opscope.request("m"), opscope.step("prefill"):
                say("busy")
                time.sleep(999)
        if __name__ == "__main__":
            child = multiprocessing.Process(target=serve)
            child.start()
            input()
            child.{how}()
            child.join()
            say(child.exitcode)
            input()
    """
    with launch(source) as host:
        assert host.hear() == "busy"
        wait_until(lambda: host.metric("opscope_requests_active") == 1)
        assert host.metric("opscope_step_running_seconds") > 0
        host.tell()
        assert host.hear() == ("-9" if how == "kill" else "-15")
        wait_until(lambda: host.metric("opscope_requests_active") == 0)
        assert host.metric("opscope_step_running_seconds") == 0
        assert host.metric("opscope_tokens_total", type="output") == 7
        assert host.metric("opscope_dropped_total", what="process", reason="killed") == lost


def test_a_frozen_worker_keeps_its_numbers_and_is_counted_as_late(launch):
    with launch("from work import *; work(3); say(os.getpid()); input()") as host:
        worker = int(host.hear())
        wait_until(lambda: host.metric("opscope_tokens_total") == 3)
        os.kill(worker, signal.SIGSTOP)
        assert host.metric("opscope_tokens_total") == 3
        assert host.metric("opscope_dropped_total", what="handover", reason="late") >= 1


def test_the_hosts_own_start_reset_and_shutdown_count_nothing_twice(launch):
    source = """
        from work import *
        from prometheus_client import generate_latest
        work(1)
        opscope.start(port=int(os.environ["OPSCOPE_PORT"]), max_label_sets=500)
        work(10)
        opscope.reset()
        work(100)
        say(opscope.snapshot().tokens["output"], b"opscope" in generate_latest())
        opscope.shutdown()
        work(1000)
    """
    with launch(source) as host:
        assert (host.hear(), host.wait(), host.saved.tokens["output"]) == ("100 False", 0, 1111)
        assert "not served" not in host.stderr


def test_the_tree_pushes_as_one_instance(launch):
    source = """
        from work import *
        if __name__ == "__main__":
            work(2)
            child = multiprocessing.get_context("spawn").Process(target=work, args=(3,))
            child.start()
            child.join()
    """
    settings = {"OTEL_METRICS_EXPORTER": "otlp", "OPSCOPE_TRACE_EVERY": "1"}
    with Receiver() as receiver, launch(source, **receiver.environment, **settings) as host:
        assert host.wait() == 0
    assert len({attributes(each)["service.instance.id"] for each in receiver.resources}) == 1
    assert sum(span.name == "decode" for span in receiver.spans) == 5
    (steps,) = (each for each in receiver.metrics if each.name == "opscope.step.duration")
    (point,) = steps.histogram.data_points
    assert point.count == 5
    assert {each.span_id for each in point.exemplars} <= {span.span_id for span in receiver.spans}
    assert point.exemplars


def test_the_tree_pushes_under_the_applications_resource_and_names_its_host(launch):
    source = """
        from work import *
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        resource = Resource.create({"service.name": "chat"})
        trace.set_tracer_provider(TracerProvider(resource=resource))
        work(1)
    """
    pushing = {"OPSCOPE_PUSH_METRICS": "on"}
    with Receiver() as receiver, launch(source, **receiver.environment, **pushing) as host:
        assert host.wait() == 0
    resource = receiver.pushes[-1][0]
    assert (resource["service.name"], resource["host.name"]) == ("chat", socket.gethostname())
    assert resource["service.instance.id"].startswith(f"{socket.gethostname()}-")


def test_the_operators_instance_id_names_the_whole_tree(launch):
    source = "from work import *; work(1); os.wait() if os.fork() else work(1)"
    named = {"OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod-7", "OPSCOPE_TRACE_EVERY": "1"}
    with Receiver() as receiver, launch(source, **receiver.environment, **named) as host:
        assert host.wait() == 0
    assert [attributes(each)["service.instance.id"] for each in receiver.resources] == ["pod-7"] * 2


def test_a_taken_port_is_one_warning_and_the_host_runs_on(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with launch("from work import *; work(2)", port=port) as host:
            assert (host.wait(), host.saved.tokens["output"]) == (0, 2)
            assert host.stderr.count(f"port {port}") == 1


def test_a_connection_without_the_secret_adds_nothing(launch):
    source = """
        from work import *
        import subprocess
        port, _, rest = os.environ["OPSCOPE_HUB"].split(":", 2)
        other = {**os.environ, "OPSCOPE_HUB": f"{port}:{'0' * 32}:{rest}"}
        subprocess.run([sys.executable, "-c", "import work; work.work(50)"], env=other, check=True)
        work(1)
    """
    with launch(source) as host:
        assert (host.wait(), host.saved.tokens["output"]) == (0, 1)


def test_the_report_shows_warm_up_apart(launch):
    source = """
        from work import *
        opscope.step("prefill", model="m").record(0.5, input_tokens=9)
        for seconds in (3, 0.01, 0.01):
            opscope.step("decode", model="m").record(seconds, output_tokens=1)
    """
    with launch(source, "--report") as host:
        report = host.process.stdout.read()
        assert host.saved.tokens == {"input": 9, "output": 3}
    assert "20.0 ms, 2 tokens, 100 tok/s" in report
    assert "Warm-up, not counted above: 1 decode step in 3.00 s." in report
    assert "Ran only once, so shown with its warm-up: prefill." in report


def test_when_disabled_the_command_runs_untouched(tmp_path):
    command = [*COMMAND, "run", "--port", free_port(), "--", "sh", "-c", "echo [$OPSCOPE_ATTACH]"]
    with Program(tmp_path, command, OPSCOPE_ENABLED="0") as host:
        assert (host.hear(), host.wait()) == ("[]", 0)


def test_merely_installing_instruments_nothing():
    source = "import sys; assert not [name for name in sys.modules if 'opscope.' in name]"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "no command"),
        (("--save", "/", "--", "true"), "/: it is a folder"),
        (("--save", "not-made-yet/", "--", "true"), "not-made-yet/: it is a folder"),
        (("--save", f"{__file__}/run.json", "--", "true"), "no file can be made in"),
    ],
)
def test_bad_usage_is_one_line_before_anything_runs(arguments, cause):
    outcome = run("run", *arguments)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err


def test_a_missing_program_is_one_line():
    done = subprocess.run([*COMMAND, "run", "no-such-program"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "opscope run: no-such-program: No such file or directory\n",
    )


def test_a_launcher_inside_another_sees_its_command_end(tmp_path):
    with Launched(tmp_path, [*COMMAND, "run", "--port", "0", "--", "sh", "-c", "exit 7"]) as host:
        assert host.process.wait(60) == 7


def test_a_pool_that_replaces_and_then_terminates_its_workers_loses_nothing(launch):
    source = """
        from work import *
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=3) as pool:
            pool.map(work, [5] * 7, chunksize=1)
    """
    with launch(source) as host:
        assert (host.wait(), host.saved.tokens["output"], drops(host.saved)) == (0, 35, {})


def test_a_sigterm_during_the_last_handover_loses_nothing_and_still_ends_the_process(launch):
    source = """
        from work import *
        import signal
        from otel_opscope.runtime.tree import messages
        framed = messages.framed
        def signal_first(handover):
            if not handover.is_last:
                return b""
            signal.raise_signal(signal.SIGTERM)
            return framed(handover)
        messages.framed = signal_first
        work(3)
    """
    with launch(source) as host:
        assert host.wait() == -signal.SIGTERM
        assert (host.saved.tokens["output"], drops(host.saved)) == (3, {})


def test_one_failed_handover_is_counted_and_loses_nothing(launch):
    source = """
        from work import *
        import threading
        from otel_opscope.runtime.tree import messages
        framed, failed = messages.framed, threading.Event()
        def fail_once(*_):
            messages.framed = framed
            failed.set()
            raise MemoryError
        messages.framed = fail_once
        work(1)
        failed.wait()
        work(2)
    """
    with launch(source) as host:
        assert (host.wait(), host.saved.tokens["output"]) == (0, 3)
        assert drops(host.saved) == {("measurement", "internal_error"): 1}
