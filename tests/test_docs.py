import re
from pathlib import Path

import pytest
import torch
from commands import run
from tiny_models import ids, tiny

import otel_opscope as opscope
from otel_opscope.export import catalogue
from otel_opscope.runtime.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def catalogue_rows():
    for metric in catalogue.METRICS:
        name = metric.prometheus_name + "_total" * (metric.kind == "counter")
        labels = ", ".join(label.replace(".", "_") for label in metric.labels)
        yield f"| `{name}` | {metric.kind} | {labels} | {metric.description} |"
    for name, attributes in vars(catalogue).items():
        if name.endswith("_ATTRIBUTES"):
            yield from (f"| `{each.name}` | {each.description} |" for each in attributes)


def test_the_reference_lists_exactly_the_catalogue():
    lines = (ROOT / "docs/reference/metrics.md").read_text().splitlines()
    assert [line for line in lines if line.startswith("| `")] == list(catalogue_rows())


def test_every_command_and_public_function_is_described():
    commands = re.findall(r"^    (\w+) ", run("--help").out, re.M)
    page = (ROOT / "docs/reference/commands.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)", page.partition("\n## ")[0], re.M)) == sorted(commands)
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in opscope.__all__ if f"`{name}" not in page] == ["__version__"]


def test_every_setting_is_described():
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert [name for name in vars(Settings()) if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def with_examples(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@with_examples("python")
def test_the_python_examples_run_and_time_something(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny()
    given = {  # what the examples leave to the reader
        **{"opscope": opscope, "torch": torch, "model": model, "batches": [ids(1, 3)] * 9},
        "inputs": {"input_ids": ids(1, 3), "max_new_tokens": 2},
    }
    for example in blocks(page, "python"):
        exec(example.replace("9464", "0"), dict(given))
    if page.name == "formats.md":
        assert opscope.load("trace.json").bricks
    elif page.name == "timers.md":
        assert "Scan" in capsys.readouterr().out
    else:
        assert opscope.snapshot().steps


@with_examples("sh")
def test_the_shell_examples_name_real_commands_options_and_targets(page):
    lines = [line for example in blocks(page, "sh") for line in example.splitlines()]
    for line in (each.partition(" #")[0] for each in lines):
        for target in re.findall(r"^make ([\w-]+)", line):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        for command, rest in re.findall(r"(?:^| )opscope (\w+)(.*)", line):
            usage = run(command, "--help")
            options = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest.partition(" -- ")[0]))
            assert (usage.status, {each for each in options if each not in usage.out}) == (0, set())
