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
from llama_servers import EVERY_STEP, Server, tokens
from missing import missing
from otlp_receiver import free_port, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory, gguf_file):
    """Within the budget, so tiny a model may have no step detailed for minutes, by chance."""
    with Server(tmp_path_factory.mktemp("server"), gguf_file(), **EVERY_STEP) as running:
        for start in range(3):
            running.complete(tokens(20, start), 50)
        running.settled(3)
        yield running


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """The address of one that scrapes the server every second, and has our rules."""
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
        yield url


def ask(url, query, at=""):
    asked = urlencode({"query": query, "time": at})
    return json.loads(get(f"{url}/api/v1/query?{asked}"))["data"]["result"]


def load_until_positive(server, url, queries):
    """Gives the server work until all are above 0 as of one good scrape, and returns its time.

    Asked at any later time, the load may have left a window, or a slow scrape have failed.
    """

    def scraped_at():
        server.complete(tokens(30), 100, cache_prompt=True)
        time.sleep(0.2)
        for newest in ask(url, "timestamp(opscope_uptime_seconds)"):
            at = float(newest["value"][1])
            return all(ask(url, f"{each} > 0", at) for each in queries) and at
        return None

    return wait_until(scraped_at, 180)  # the rules run every 30 s


def test_the_rules_have_what_their_alerts_judge_and_none_fires(server, prometheus):
    judged = """
        step:opscope_steps step:opscope_seconds_per_advance step:opscope_between_seconds
        brick:opscope_seconds brick:opscope_seconds_per_call brick:opscope_seconds_per_floor
        instance:opscope_sequence_tokens instance:opscope_working_seconds
    """
    at = load_until_positive(server, prometheus, [f"{rule}:rate5m" for rule in judged.split()])
    assert ask(prometheus, 'ALERTS{alertstate="firing"}', at) == []


def test_the_dashboards(server, prometheus, tmp_path):
    for name in ("node_modules", "prometheus"):
        (tmp_path / name).symlink_to(installed() / name)
    growing = (
        'opscope_brick_duration_seconds_count{step="prefill"}',
        'opscope_brick_duration_seconds_count{step="decode"}',
        "opscope_cached_tokens_total",
        "gen_ai_server_request_duration_seconds_count",
    )
    # Panels look back 2 s, and some compare with 1 s before that.
    rates = [f"rate({each}[1m] offset {ago}s)" for each in growing for ago in (1, 3)]
    at = load_until_positive(server, prometheus, rates)
    variables = {"window": "1m", "silence": "1m", "baseline": "1s"}
    asked = {"url": prometheus, "time": at, "quotes": False, "variables": variables}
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
