"""llama.cpp's other programs, and `opscope doctor` on them."""

import json
import subprocess

import pytest
from commands import run
from launching import Launched
from llama_servers import PEAKS, row_of, total
from tiny_gguf import LAYERS, QKV

from otel_opscope.cli.run import preloading
from otel_opscope.engines.llama_cpp.programs import program_of


@pytest.mark.parametrize("name", ["llama-cli", "llama-completion"])
def test_a_prompt_on_the_command_line(tmp_path, tool, gguf_file, name):
    options = ["-p", "hello", "-n", 12, "-t", 1, "--temp", 0, "--ignore-eos", "-c", 512, "-st"]
    command = [tool(name), "-m", gguf_file(), *options]
    with Launched(tmp_path, command, "--report", **PEAKS) as program:
        program.process.stdin.close()
        said = program.process.stdout.read()
        assert program.wait() == 0
    assert "tiny decode:" in said
    assert "QkvProjection" in said
    assert total(program.saved.steps, "output_tokens") == 12
    assert row_of(program.saved.requests).duration.count == 1


def test_llama_bench(tmp_path, tool, gguf_file):
    options = ["-p", 24, "-n", 16, "-r", 3, "-t", 1, "-o", "json"]
    with Launched(tmp_path, [tool("llama-bench"), "-m", gguf_file(), *options]) as program:
        results = json.loads(program.process.stdout.read())
        assert program.wait() == 0
    profile = program.saved
    prefill, decode = (row_of(profile.steps, model="tiny", step=x) for x in ("prefill", "decode"))
    assert (prefill.input_tokens, profile.requests) == (24 * (3 + 1), ())  # one run warms up
    assert decode.output_tokens == decode.count == 16 * 3
    assert decode.total_ns <= sum(results[1]["samples_ns"])
    projections = row_of(profile.bricks, step="decode", name="QkvProjection")
    assert projections.flops == decode.represented * LAYERS * 2 * QKV


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("llama-server -m /m/Qwen3-Q4_0-00001-of-00003.gguf", "Qwen3-Q4_0"),
        ("/bin/llama-server -m a.gguf --alias chat,other", "chat"),
        ("llama-server -hf ggml-org/gemma-3-1b-it-GGUF", "ggml-org/gemma-3-1b-it-GGUF"),
        ("llama-server --model /blobs/sha256-0f3a", "own"),
        ("llama-bench -m a.gguf,b.gguf", "own"),
        ("llama-bench -m a.gguf -m b.gguf", "own"),
        ("other -m a.gguf", "own"),
    ],
)
def test_a_models_name(command, name):
    assert program_of(command.split()).name_of(0, "own", False) == name


@pytest.fixture
def doctor(monkeypatch):
    monkeypatch.setenv("OPSCOPE_PORT", "0")
    for slow in ("_patches", "_libraries"):
        monkeypatch.setattr(f"otel_opscope.cli.doctor.checks.{slow}", tuple)
    monkeypatch.setattr("otel_opscope.cli.doctor.checks._version", lambda package: None)

    def first_finding(*command):
        outcome = run("doctor", "--", *command)
        return outcome.status, outcome.out.splitlines()[0]

    return first_finding


def test_doctor_says_whether_a_program_can_be_reached(doctor, tool, tmp_path, monkeypatch):
    server = tool("llama-server")
    reached = "it can be reached, and its batches are as we know them"
    assert doctor(server, "-m", "x.gguf") == (0, f"ok    llama.cpp in {server}: {reached}")
    assert doctor("no-such-program") == (1, "FAIL  no-such-program: no such program can be run")
    assert "does not link llama.cpp itself" in doctor("sh")[1]

    source = b'const char *name = "llama_model_loader"; int main() { return !name; }'
    subprocess.run([tool("cc"), "-xc", "-", "-o", tmp_path / "whole"], input=source, check=True)
    status, text = doctor(tmp_path / "whole")
    assert (status, "linked statically" in text) == (1, True)

    monkeypatch.setattr(preloading, "library_path", lambda: None)
    status, text = doctor(server)
    assert (status, "was not built" in text) == (1, True)
