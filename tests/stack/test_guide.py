"""The backend guide's commands for a server and the stack, with `make stack` in Docker's place.

Only ports differ, and nothing is installed. Prometheus scrapes at its real pace.
"""

import json
import os
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
from launching import BIN, Program, hub_model
from live import eventually, get
from otlp_receiver import free_port

from collector.local.services import KINDS, ROOT

OVERVIEW = json.loads((ROOT / "grafana/dashboards/opscope-overview.json").read_text())
# Nothing fires, and only a server with a scheduler of its own reports the others.
RIGHTLY_EMPTY = {"Firing alerts", "Cache in use", "Preemptions"}
RIGHTLY_EMPTY |= {"Prompt tokens", "Draft tokens", "Cache hits and accepted drafts"}


def guide_commands():
    """The lines of the section's first two blocks."""
    section = (ROOT / "docs/guides/backend.md").read_text().partition("## The bundled stack")[2]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.S)[:2]
    return [line.partition("  #")[0] for block in blocks for line in block.splitlines()]


@contextmanager
def make_stack(folder):
    """Gives each service's address, by the title that is printed."""
    # --old-file keeps make from installing into the environment that runs this test.
    command = ["make", "-sC", ROOT, "stack", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/.dev"]
    with Program(folder, [*command, f"ARGS=--free-ports --folder={folder}"]) as stack:
        try:
            lines = iter(stack.hear, "")
            urls = dict(next(lines).rsplit(maxsplit=1) for _ in range(5))
            yield urls
        finally:
            os.killpg(stack.process.pid, signal.SIGTERM)
            stack.process.stdout.read()  # open until the services have stopped


def answers(prometheus, path, expression):
    """With each variable as the dashboard opens."""
    chosen = {
        each["name"]: each.get("allValue") or each.get("current", {}).get("value") or each["query"]
        for each in OVERVIEW["templating"]["list"]
    }
    query = re.sub(r"\$(\w+)", lambda name: chosen[name[1]], expression)
    return get(f"{prometheus}/api/v1/{path}", query=query).json()["data"]


def empty_panels(prometheus):
    return {
        panel["title"]
        for panel in OVERVIEW["panels"]
        if panel["type"] != "row"
        and not any(answers(prometheus, "query", t["expr"])["result"] for t in panel["targets"])
    }


def hanging_from_the_root(spans):
    """Jaeger's and Grafana's viewers take a span's first reference for its parent."""
    children = {}
    for span in spans:
        parent = next((each["spanID"] for each in span["references"]), None)
        children.setdefault(parent, []).append(span)
    reached = list(children.get(None, [])[:1])
    for span in reached:
        reached += children.get(span["spanID"], [])
    return reached


def test_they_fill_the_overview_and_an_exemplar_leads_to_a_whole_trace(program, tmp_path):
    for name, *_ in KINDS.values():
        program(name)
    if not hasattr(pytest.importorskip("transformers.cli.serving.model_manager"), "EngineClient"):
        pytest.skip("this transformers has another server")
    install, compose, first_export, second_export, serve, load = guide_commands()
    assert (install.split()[:2], compose) == (["pip", "install"], "docker compose up -d")
    hub_model(serve.split()[-1])
    port, path = free_port(), f"{BIN}:{os.environ['PATH']}"

    with ExitStack() as running:

        def shell(*lines, **environment):
            command = ["sh", "-c", "\n".join([f"cd '{ROOT}'", *lines])]
            return running.enter_context(Program(tmp_path, command, PATH=path, **environment))

        urls = running.enter_context(make_stack(tmp_path))
        prometheus, jaeger = urls["Prometheus"], urls["Jaeger's API"]
        exports = f"{first_export}\n{second_export}"
        exports = exports.replace("http://localhost:4318", urls["OTLP over HTTP"])
        server = shell(
            exports, f"{serve} --port {port}", OPSCOPE_PORT="0", OPSCOPE_MEASURE_PEAKS="on"
        )
        server.wait_for(f"http://localhost:{port}/health")
        shell(f"{load} --url http://localhost:{port}")

        def rest():
            time.sleep(2)  # the model needs the processor more than our queries do

        ended = "rate(gen_ai_server_request_duration_seconds_count[5m]) > 0"
        eventually(lambda: answers(prometheus, "query", ended)["result"], "requests", rest)
        eventually(lambda: empty_panels(prometheus) <= RIGHTLY_EMPTY, "the overview", rest)
        (speed,) = (panel for panel in OVERVIEW["panels"] if panel["title"] == "Speed now")
        rates, allowed, *_ = (answers(prometheus, "query", t["expr"]) for t in speed["targets"])
        assert {row["metric"]["step"] for row in rates["result"]} >= {"decode"}
        # Measuring peaks may be refused on a busy machine, which leaves only the floors unknown.
        has_peaks = answers(prometheus, "query", "opscope_device_peak_bytes_per_second")["result"]
        assert allowed["result"] or not has_peaks

        series = 'opscope_brick_duration_seconds_bucket{job="chat", step="decode"}'
        found = eventually(lambda: answers(prometheus, "query_exemplars", series), "an exemplar")
        ids = min(found[0]["exemplars"], key=lambda each: each["timestamp"])["labels"]

        def finished_trace():
            traces = get(f"{jaeger}/api/traces/{ids['trace_id']}").json()["data"]
            spans = traces[0]["spans"] if traces else []
            # A request's span is sent last.
            tags = (tag for span in spans for tag in span["tags"])
            return ("opscope.kind", "request") in ((t["key"], t["value"]) for t in tags) and spans

        spans = eventually(finished_trace, "the trace")
        reached = {span["spanID"] for span in hanging_from_the_root(spans)}
        assert reached == {span["spanID"] for span in spans} >= {ids["span_id"]}
