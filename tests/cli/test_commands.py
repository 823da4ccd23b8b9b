import json
import subprocess
import sys

import pytest

import otel_opscope as opscope
from otel_opscope.cli.main import COMMANDS, _parser, main


def run(*arguments):
    command = [sys.executable, "-m", "otel_opscope", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["profile"], "invalid choice: 'profile'"),
        (["demo", "--batch", "0"], "--batch: must be from 1"),
        (["report", "no-such-file.json"], "no-such-file.json: No such file"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(arguments, cause):
    done = run(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_option_and_the_exit_status_within_80_columns(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("NO_COLOR", "1")
    command = _parser(name)._subparsers._group_actions[0].choices[name]
    text = command.format_help()
    assert [action.dest for action in command._actions if not action.help] == []
    assert "\nexit status: " in text
    assert [line for line in text.splitlines() if len(line) > 80] == []


def test_a_command_runs_without_its_docstring():
    command = [sys.executable, "-B", "-OO", "-m", "otel_opscope", "stack", "--help"]
    assert b"--force" in subprocess.run(command, capture_output=True, check=True).stdout


def test_report_reads_a_saved_profile(tmp_path, capsys):
    opscope.step("decode", model="tiny").record(0.004, output_tokens=2)
    opscope.snapshot().save(tmp_path / "run.json")
    assert main(["report", str(tmp_path / "run.json")]) == 0
    assert capsys.readouterr().out.startswith("tiny decode: 500 tok/s")
    copy = tmp_path / "new" / "copy.json"
    assert main(["report", str(tmp_path / "run.json"), "--format", "JSON", "-o", str(copy)]) == 0
    assert json.loads(copy.read_text())["tokens"] == {"input": 0, "output": 2}


def test_a_missing_torch_is_named_with_its_cure(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["demo"]) == 2
    assert "needs torch: pip install 'otel-opscope[demo]'" in capsys.readouterr().err
