import json
import signal
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from commands import COMMAND, run
from launching import Launched, Program, get, script
from otlp_receiver import free_port, wait_until
from runtime import rig

import otel_opscope as opscope

# Each line that it is told makes a worker that has always been there, and a new one, run 5 steps.
SERVER = """
    import os, sys, time
    import otel_opscope as opscope
    from otel_opscope.runtime.process import process

    def work(model, is_recorded):
        opscope.brick("Hello").record(0)
        while is_recorded and not process.governor.recording:
            time.sleep(0.01)
        for _ in range(5):
            with opscope.step("decode", model=model), opscope.brick("RmsNorm"):
                time.sleep(0.05)

    work("old", False)
    print("ready", flush=True)
    for _ in sys.stdin:
        if not (child := os.fork()):
            work("new", True)
            sys.exit()
        work("old", True)
        os.waitpid(child, 0)
        print("done", flush=True)
"""


def test_it_records_every_process_even_one_that_comes_and_goes_and_ctrl_c_ends_it(tmp_path):
    with Launched(tmp_path, script(tmp_path, SERVER)) as server:
        assert server.hear() == "ready"
        server.wait_for(f"http://127.0.0.1:{server.port}/healthz")
        files = ["-o", "out/profile.json", "--trace", "trace.json"]
        with Program(tmp_path, [*COMMAND, "record", server.port, "--seconds=300", *files]) as ours:
            wait_until(lambda: "Recording for 300 s" in ours.stderr)
            server.tell()
            assert server.hear() == "done"
            ours.process.send_signal(signal.SIGINT)
            printed = ours.process.stdout.read()
            assert ours.wait() == 0
    profile = opscope.load(tmp_path / "out/profile.json")
    assert {row.model: row.count for row in profile.steps} == {"old": 5, "new": 5}
    assert printed.startswith(profile.report())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    by_process = Counter(each["pid"] for each in events if each["name"] == "RmsNorm")
    assert len(by_process) == 2
    assert f"of 10 steps and kept {2 * by_process.total()} calls" in printed


@pytest.fixture
def port():
    opscope.start(port=(chosen := free_port()))
    return chosen


@pytest.mark.parametrize("address", ["{}", "localhost:{}/", "http://127.0.0.1:{}/metrics"])
def test_an_idle_process_is_said_to_be(port, address):
    rig.steps(3)
    outcome = run("record", address.format(port), "--seconds", 0.1)
    assert outcome.status == 0
    assert outcome.out.endswith("Recorded 0.1 s, in which no step ended.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--seconds", "301"], "must be from 0.1 to 300"),
        (["--seconds", "0"], "must be from 0.1 to 300"),
        (["-o", "."], ".: it is a folder"),
        (["-o", "-"], "name a file"),
        (["--trace", f"{__file__}/trace.json"], "no file can be made in"),
        (["-o", "same", "--trace", "./same"], "a file each"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_recorded(port, arguments, cause):
    outcome = run("record", port, *arguments)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
    with pytest.raises(OSError, match="404"):
        get(f"http://127.0.0.1:{port}/record")


def test_a_process_that_is_busy_recording_or_is_gone_is_one_line(port):
    rig.get(port, "/record?seconds=300", "POST")
    busy = run("record", port)
    opscope.shutdown()
    gone = run("record", port)
    assert [(each.status, each.err.count("\n")) for each in (busy, gone)] == [(2, 1)] * 2
    assert "A recording is running" in busy.err
    assert "it does not answer" in gone.err


def test_a_process_that_ends_meanwhile_is_said_to_have_lost_the_recording(port, monkeypatch):
    monkeypatch.setattr("otel_opscope.cli.record.tell", lambda _: opscope.shutdown())
    outcome = run("record", port, "--seconds", "0.1")
    assert (outcome.status, outcome.out) == (2, "")
    assert "if the process has ended, the recording is lost" in outcome.err


@pytest.mark.parametrize(("code", "cause"), [(200, "is not opscope"), (405, "takes no recordings")])
def test_another_kind_of_server_is_one_line(code, cause):
    class Other(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response_only(code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        (serving := Thread(target=other.handle_request)).start()
        outcome = run("record", other.server_port)
        serving.join()
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err
