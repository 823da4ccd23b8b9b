"""A `llama-server` gets what any server gets: Prometheus's rules, the dashboards and the page."""

import json
import shutil
import subprocess
import time
from importlib.util import find_spec
from urllib.parse import urlencode

import pytest
from browser import CHROMIUM, chromium
from commands import ROOT, run
from grafana.packages import SOURCES, installed
from grafana.views import DASHBOARDS, View
from launching import Program, get
from llama_servers import PEAKS, Server, tokens
from missing import missing
from otlp_receiver import free_port, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory, gguf_file):
    with Server(tmp_path_factory.mktemp("server"), gguf_file(), **PEAKS) as running:
        for start in range(3):
            running.complete(tokens(20, start), 50)
        running.settled(3)
        yield running


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """Its address, once it has scraped some seconds of traffic and applied our rules to them."""
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    program = shutil.which("prometheus") or missing("no prometheus binary on the PATH")
    for rules in (ROOT / "collector" / "rules").glob("*.yml"):
        (folder / rules.name).write_text(rules.read_text())
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["*.yml"],
        "scrape_configs": [
            {"job_name": "llama", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        ],
    }
    (folder / "config.json").write_text(json.dumps(config))
    command = [program, "--config.file=config.json", f"--web.listen-address=127.0.0.1:{port}"]
    with Program(folder, command) as running:
        running.wait_for(f"{(url := f'http://127.0.0.1:{port}')}/-/ready")

        def has_rates():
            server.complete(tokens(30), 100, cache_prompt=True)
            time.sleep(0.2)
            # Panels that compare with an earlier time need several samples.
            has_history = ask(url, "count_over_time(opscope_uptime_seconds[1m]) > 5")
            return has_history and all(ask(url, f"{each} > 0") for each in RATES)

        wait_until(has_rates, 120)
        yield url


RATES = (
    "step:opscope_steps:rate5m",
    "brick:opscope_seconds:rate5m",
    "instance:opscope_sequence_tokens:rate5m",
)


def ask(url, query):
    return json.loads(get(f"{url}/api/v1/query?{urlencode({'query': query})}"))["data"]["result"]


def test_the_rules_have_what_their_alerts_judge_and_none_fires(prometheus):
    judged = "step:opscope_seconds_per_advance:rate5m step:opscope_between_seconds:rate5m"
    judged += " brick:opscope_seconds_per_call:rate5m brick:opscope_seconds_per_floor:rate5m"
    for rule in (*judged.split(), "instance:opscope_working_seconds:rate5m"):
        wait_until(lambda rule=rule: ask(prometheus, f"{rule} > 0"))
    assert ask(prometheus, 'ALERTS{alertstate="firing"}') == []


def test_the_dashboards(prometheus, tmp_path):
    for name in ("node_modules", "prometheus"):
        (tmp_path / name).symlink_to(installed() / name)
    variables = {"window": "1m", "silence": "1m", "baseline": "1s"}
    asked = {"url": prometheus, "time": time.time(), "quotes": False, "variables": variables}
    questions = "".join(
        json.dumps({"view": {"dashboard": DASHBOARDS[x], **asked}}) + "\n" for x in DASHBOARDS
    )
    viewer = ["node", shutil.copy(SOURCES / "viewer.cjs", tmp_path)]
    answers = subprocess.run(viewer, input=questions, capture_output=True, text=True, check=True)
    views = dict(
        zip(DASHBOARDS, map(View, map(json.loads, answers.stdout.splitlines())), strict=True)
    )
    empty = {
        title
        for name in ("overview", "roofline")
        for title, panel in views[name].items()
        if not panel.numbers
    }
    unseen = {"Time to first token", "Request waiting", "Preemptions"}
    assert unseen <= empty <= unseen | {"Firing alerts", "Draft tokens"}
    assert 0 < views["overview"]["Cache hits and accepted drafts"].latest["tiny cached"] < 1
    assert views["fleet"]["Step time against the median"].numbers


def test_why_and_the_page(server):
    url = f"http://127.0.0.1:{server.port}"
    assert json.loads(run("why", url, "--format", "json").out)["cause"]["kind"]
    if not (CHROMIUM and find_spec("playwright")):
        missing("chromium or playwright is not installed")
    with chromium() as browser:
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.goto(url)
        page.locator("h1", has_text="tok/s").wait_for(timeout=60_000)
        shown = page.inner_text("body")
    assert ("the hardware allows" in shown, "QkvProjection" in shown, faults) == (True, True, [])
