"""Whatever happens to us, and whatever the release is like, the server goes on answering."""

import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError

import pytest
from commands import report
from launching import Launched
from llama_servers import EVERY_STEP, Server, needs_option, row_of, tokens, total
from missing import missing
from otlp_receiver import wait_until
from tiny_gguf import LAYERS, QKV

from otel_opscope.cli.run import preloading
from otel_opscope.engines.llama_cpp import library_path


@pytest.fixture
def shim(tmp_path):
    """The environment in which one part of shim.c is preloaded."""

    def built(part):
        path, source = tmp_path / "shim.so", Path(__file__).with_name("shim.c")
        compiler = shutil.which("cc") or missing("there is no C compiler")
        subprocess.run([compiler, "-shared", "-fPIC", f"-D{part}", source, "-o", path], check=True)
        return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {path}"}

    return built


def test_it_does_nothing_in_other_programs_and_keeps_the_users_preload(tmp_path, tool, shim):
    tool("sh")
    look = 'echo "$LD_PRELOAD"; ls /proc/$$/task | wc -l; ls -l /proc/$$/fd; cat /proc/$$/maps'
    preload = shim("NOTHING")
    with Launched(tmp_path, ["sh", "-c", look], **preload) as shell:
        libraries, threads, rest = shell.hear(), shell.hear(), shell.process.stdout.read()
        assert shell.wait() == 0
    assert libraries.split() == [*preload["LD_PRELOAD"].split(), str(library_path())]
    assert threads == "1"
    assert ("shim.so" in rest, library_path().name in rest) == (True, True)
    assert ("memfd:" in rest, "socket:" in rest) == (False, False)


def test_it_exports_none_of_their_names(tool):
    listed = subprocess.check_output(
        [tool("nm"), "-D", "--defined-only", library_path()], text=True
    )
    names = {line.split()[-1] for line in listed.splitlines() if " T " in line} - {"_init", "_fini"}
    assert names == {"opscope_attach", "opscope_follow", "opscope_hook", "__asan_default_options"}


def test_a_server_that_a_script_starts_is_reached_and_a_kill_loses_nothing(tmp_path, gguf_file):
    through = ["sh", "-c", '"$@" & echo $!; wait', "sh"]
    with Server(tmp_path, gguf_file(), through=through) as server:
        server.complete(tokens(10), 25)
        os.kill(int(server.hear()), signal.SIGKILL)
        server.wait()
    steps = server.saved.steps
    assert (total(steps, "input_tokens"), total(steps, "output_tokens")) == (10, 25)
    assert row_of(server.saved.requests).duration.count == 1


def test_the_server_outlives_the_launcher(tmp_path, gguf_file):
    with Server(tmp_path, gguf_file()) as server:
        before = server.complete(tokens(10), 20)["choices"]
        server.process.kill()
        server.wait()
        assert [server.complete(tokens(10), 20)["choices"] for _ in range(20)] == [before] * 20


def test_a_stopped_launcher_holds_nothing_up_and_counts_what_it_missed(tmp_path, gguf_file):
    """8 MiB hold about 45,000 steps."""
    with Server(tmp_path, gguf_file("one", layers=1), "-c", 1024) as server:
        server.process.send_signal(signal.SIGSTOP)
        for _ in range(260):
            assert server.complete(tokens(5), 200)["usage"]["completion_tokens"] == 200
        server.process.send_signal(signal.SIGCONT)
        profile = server.profile()
    lost = row_of(profile.dropped, what="step", reason="unread").count
    assert 0 < lost == 260 * 200 - total(profile.steps, "count")


@pytest.mark.parametrize(
    ("part", "said", "steps", "has_costs"),
    [
        ("ODD_BATCH", "nothing of it is timed", 0, False),
        ("ODD_TENSOR", "tensors are not as we know them", 40, False),
        ("ODD_PLAN", "CPU back end cannot be reached", 40, True),
        ("ODD_TICKS", "in a way that we do not know", 40, True),
    ],
)
def test_a_release_that_we_do_not_understand(
    tmp_path, gguf_file, shim, part, said, steps, has_costs
):
    with Server(tmp_path, gguf_file(), **shim(part), **EVERY_STEP) as server:
        for _ in range(2):
            assert server.complete(tokens(10), 20)["usage"]["completion_tokens"] == 20
        profile = server.profile()
    assert (server.stderr.count("opscope: llama.cpp:"), said in server.stderr) == (1, True)
    assert (profile.bricks, sum(row.count for row in profile.steps)) == ((), steps)
    assert sum(row.output_tokens for row in profile.steps) == steps
    assert any(row.flops for row in profile.steps) == has_costs


def test_a_device_gets_steps_and_a_floor_and_is_not_disturbed(tmp_path, gguf_file, shim):
    with Server(tmp_path, gguf_file(), **shim("DEVICE"), OPSCOPE_TRACE_EVERY="1") as server:
        server.complete(tokens(10), 11)
        profile = server.profile()
    decode = row_of(profile.steps, step="decode")
    assert (profile.bricks, decode.count, decode.detailed, decode.output_tokens) == ((), 10, 0, 10)
    assert decode.flops > 10 * LAYERS * 2 * QKV
    assert decode.floor_ns == pytest.approx(decode.bytes / 2000, rel=0.01)  # 2 TB/s
    assert (profile.dropped, row_of(profile.requests).duration.count) == ((), 1)
    assert "no way to time an op on a GPU" in report(tmp_path / "saved" / "profile.json", "text")
    needs_option("--backend-sampling")  # older ones wait inside `llama_get_logits_ith`
    assert decode.total_ns > 10 * 20e6


def test_a_step_that_hangs_shows_while_it_does(tmp_path, gguf_file, shim):
    with Server(tmp_path, gguf_file(), **shim("HANGS")) as server, ThreadPoolExecutor() as pool:
        server.complete(tokens(10), 2)
        server.settled(1)
        (tmp_path / "hang").touch()
        answer = pool.submit(server.complete, tokens(10), 2)
        try:
            wait_until(lambda: server.metric("opscope_step_running_seconds", step="prefill"))
            assert server.metric("opscope_requests_active") == 1
        finally:
            (tmp_path / "hang").unlink()
        answer.result()
        metric = server.settled(2)
    assert metric("opscope_step_duration_seconds_count") == 4
    assert metric("opscope_step_running_seconds") == 0


def test_the_programs_own_abort_callback_still_aborts(tmp_path, gguf_file, shim):
    with Server(tmp_path, gguf_file(), **shim("ABORTS"), **EVERY_STEP) as server:
        server.complete(tokens(10), 2)
        (tmp_path / "abort").touch()
        with pytest.raises((HTTPError, ConnectionError)):  # some releases crash, without us too
            server.complete(tokens(10), 2)
        profile = server.profile()
    assert (total(profile.steps, "input_tokens"), total(profile.steps, "output_tokens")) == (10, 2)
    assert total(profile.steps, "count", step="prefill") > 1


@pytest.mark.parametrize(
    ("flags", "more", "said"),
    [(["-no-pie", "-fno-pie"], [], "0 0"), ([], ["refused"], "0 0 -1")],
    ids=["at a fixed address", "with a bad batch"],
)
def test_a_users_own_program(tmp_path, tool, gguf_file, flags, more, said):
    linked = subprocess.check_output([tool("ldd"), tool("llama-server")], text=True)
    library = Path(re.search(r"=> (\S*/libllama\.so\S*)", linked)[1])
    source, program = Path(__file__).with_name("caller.c"), tmp_path / "caller"
    flags = [*flags, f"-Wl,-rpath,{library.parent},--allow-shlib-undefined"]
    subprocess.run([tool("cc"), source, library, *flags, "-o", program], check=True)
    with Launched(tmp_path, ["timeout", 30, program, gguf_file(), *more]) as caller:
        assert (caller.process.stdout.read().split(), caller.wait()) == (said.split(), 0)
    steps = caller.saved.steps
    assert total(steps, "context_tokens") == 4 + 7


def test_a_program_that_was_built_with_a_sanitizer_still_starts(tmp_path, tool):
    build = [tool("cc"), "-fsanitize=address", "-xc", "-", "-o", tmp_path / "checked"]
    if subprocess.run(build, input=b"int main() { return 7; }").returncode:
        pytest.skip("this compiler has no AddressSanitizer")
    with Launched(tmp_path, [tmp_path / "checked"], ASAN_OPTIONS="detect_leaks=0") as program:
        assert program.wait() == 7


def test_a_library_that_would_stop_the_shell_is_not_preloaded(tmp_path, tool, monkeypatch):
    source, path = b"extern int of_a_newer_libc; int *used = &of_a_newer_libc;", tmp_path / "new.so"
    subprocess.run([tool("cc"), "-shared", "-xc", "-", "-o", path], input=source, check=True)
    monkeypatch.setattr(preloading, "library_path", lambda: path)
    assert preloading.prepare_preload() is None
    assert "of_a_newer_libc" in preloading.why_not_preloaded()
