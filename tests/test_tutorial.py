"""Follows docs/tutorial.md with the page's own commands, and checks what it says they show.

Only ports differ, and nothing is installed.
"""

import json
import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from launching import BIN, Program, hub_model
from otlp_receiver import free_port

import otel_opscope as opscope

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.S | re.M)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A busy machine's peaks cannot be measured. With these low ones, reading the weights stays a large
# part of a step's time, as it is for the reader, even when other tests hold the step up.
PEAKS = {"OPSCOPE_PEAK_FLOPS_PER_SECOND": "1e11", "OPSCOPE_PEAK_BYTES_PER_SECOND": "5e9"}
MOST_INCIDENTS = 3


class Reader:
    """Runs the page's blocks in a folder that stands for the clone."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "examples").symlink_to(ROOT / "examples")

    def _terminal(self, block):
        for written, typed in {
            "opscope run": f"opscope run --port {self._own_port}",
            "127.0.0.1:9464": f"127.0.0.1:{self._own_port}",
            "transformers serve": f"transformers serve --port {self._server_port}",
            "load_generator.py": f"load_generator.py --url http://localhost:{self._server_port}",
        }.items():
            block = block.replace(written, typed)
        path = f"{BIN}:{os.environ['PATH']}"
        return Program(self._folder, ["bash", "-c", block], PATH=path, **PEAKS)

    @contextmanager
    def serving(self, block):
        self._own_port, self._server_port = free_port(), free_port()
        with self._terminal(f"exec {block}") as server:
            server.wait_for(f"http://localhost:{self._server_port}/health")
            assert f"Uvicorn running on http://localhost:{self._server_port}" in server.stderr
            yield server

    def live_profile(self):
        return opscope.load(f"http://127.0.0.1:{self._own_port}")

    def run(self, block):
        """What the block prints after the load generator's one line."""
        with self._terminal(block) as terminal:
            load, printed = json.loads(terminal.hear()), terminal.process.stdout.read()
            assert (terminal.wait(), load["failures"]) == (0, 0), printed
        return printed


def without_figures(line):
    """The pieces of a line that are the same on every machine."""
    return re.split(r"\s*(?:\.\.\.|[-+±≤]?\b\d[\d.,:]*%?(?: [mµn]?s\b)?)\s*", line)


def assert_shows(printed, *beginnings):
    """The page's lines of output that begin so were printed, though with other figures."""
    shown = [line for language, text in BLOCKS if not language for line in text.splitlines()]
    for beginning in beginnings:
        (line,) = (each for each in shown if each.startswith(beginning))
        pattern = ".*".join(map(re.escape, without_figures(" ".join(line.split()))))
        assert re.search(pattern, re.sub(" +", " ", printed)), f"{line}\nis not in\n{printed}"


def first_table(printed, heading):
    """Each row's cells by their headings, by the row's name."""
    table = printed[printed.index(f"\n{heading}  ") + 1 :].partition("\n\n")[0]
    headings, *rows = (re.split(" {2,}", line) for line in table.splitlines())
    return {row[0]: dict(zip(headings, row, strict=False)) for row in rows}


def decode_section(printed):
    return printed[printed.index(f"== {MODEL} decode") :]


def check_report(report):
    decode = decode_section(report)
    assert re.match(rf"{MODEL} decode: .* allows .*floors cover .*; biggest loss: ", report), report
    assert f"== {MODEL} prefill" in report
    assert_shows(decode, "==", "It reaches", "Shares rest", "Categories", "Bricks by lost time")
    assert_shows(decode, "brick                time", "* Batch more", "  The steps are")
    assert_shows(report, "model  ", f"{MODEL}  chat")
    assert report.splitlines()[-1].startswith("Roofs of")
    assert set(first_table(decode, "category")) >= {"FFN", "Attention", "Norm"}

    bricks = first_table(decode, "brick")
    # 49,152 tokens by 576 features, at 2 FLOPs and 4 bytes for each weight.
    assert (bricks["LmHead"]["FLOPs"], bricks["LmHead"]["bytes"]) == ("56.6 M", "113 MB")
    assert {bricks[name]["bottleneck"] for name in ("LmHead", "GateProjection")} == {"memory"}
    assert bricks["AttentionGlue"]["lost"].startswith("≤")


def had_its_core(profile):
    host = profile.host
    return (host.waiting_ns or 0) + (host.stolen_ns or 0) < host.running_ns / 4


def check_diff(diff, *, undisturbed):
    decode = decode_section(diff)
    assert_shows(decode, "Also differs", "brick                before")
    bricks = first_table(decode, "brick")
    assert bricks["LmHead"]["work"].startswith("-")
    if undisturbed:  # or another test's use of the core is part of the change
        assert re.match(r"Cause \(load\): .* times the tok/s in all, but is .* slower", diff), diff
        assert (bricks["total"]["change"][0], bricks["total"]["verdict"]) == ("-", "load"), diff


def check_why(why):
    answer, comparison = why.splitlines()[:2]
    size, start = r"is [\d,]+% slower", r"(since|from) \d\d:\d\d:\d\d"
    cause, advice = "because something else is taking its cores", "find it with `top`"
    for text in (answer, PAGE):
        assert re.search(rf"Cause \(cpu_contention\): .*{size} .*{start}.*{cause}.*{advice}", text)
    assert comparison.startswith("Before is")


def test_a_reader_sees_what_the_page_says(tmp_path):
    if not hasattr(pytest.importorskip("transformers.cli.serving.model_manager"), "EngineClient"):
        pytest.skip("this transformers has another server")
    if not hasattr(os, "sched_getaffinity") or 0 not in os.sched_getaffinity(0):
        pytest.skip("the tutorial needs Linux's core 0")
    hub_model(MODEL)
    commands = (text for language, text in BLOCKS if language == "sh")
    install, serve, report, serve_batches, diff, incident = commands
    assert "pip install" in install
    reader = Reader(tmp_path)

    with reader.serving(serve) as server:
        check_report(reader.run(report))
        server.process.send_signal(signal.SIGINT)
        server.wait()

    with reader.serving(serve_batches):
        compared = reader.run(diff)
        runs = opscope.load(tmp_path / "before.json"), reader.live_profile()
        check_diff(compared, undisturbed=all(map(had_its_core, runs)))
        for _ in range(MOST_INCIDENTS):
            why = reader.run(incident)
            if why.startswith("Cause (cpu_contention)"):
                break
            reader.run(diff)  # another test had the core, so the server lacks a healthy past
        check_why(why)
