"""The example server, with several workers, by both ways in."""

import json
import subprocess
import sys

import pytest
from commands import ROOT
from launching import BIN, Launched, Program, hub_model
from load_generator import ask, usage_of
from otlp_receiver import Receiver, attributes, free_port, wait_until

pytest.importorskip("sentence_transformers")
EXAMPLES = ROOT / "examples"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def model():
    hub_model(MODEL)


def load(server, port, requests):
    url = f"http://127.0.0.1:{port}"
    server.wait_for(f"{url}/health")
    options = ["--url", url, "--route", "embeddings", "--requests", str(requests), "--seconds", "0"]
    command = [sys.executable, EXAMPLES / "load_generator.py", *options]
    totals = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (totals["requests"], totals["failures"]) == (requests, 0)
    return totals["prompt_tokens"]


def test_two_uvicorn_workers_make_one_scrape_and_one_file(tmp_path):
    port = free_port()
    options = ["--app-dir", EXAMPLES, "--workers", 2, "--timeout-worker-healthcheck", 300]
    command = [BIN / "uvicorn", "embedding_server:app", "--port", port, *options]
    with Launched(tmp_path, command) as server:
        wait_until(lambda: server.stderr.count("Application startup complete") == 2, 400)
        tokens = load(server, port, 24)
        assert server.metric("opscope_tokens_total", model=MODEL, type="input") == tokens
        assert server.metric("opscope_brick_flops_total", brick="QkvProjection") > 0
        assert server.stop() == 0
        saved = server.saved
    assert (saved.tokens, saved.dropped) == ({"input": tokens, "output": 0}, ())
    assert [(row.operation, row.count) for row in saved.requests] == [("embeddings", 24)]


def test_under_the_stock_launcher_one_trace_leads_from_http_to_bricks(tmp_path):
    port, metrics_port, trace_id = free_port(), free_port(), "1234" * 8
    workers = ["--preload", "-w", 2, "-k", "uvicorn.workers.UvicornWorker", "--timeout", 300]
    command = [
        *(BIN / "opentelemetry-instrument", "--logs_exporter", "none", BIN / "gunicorn"),
        *("--pythonpath", EXAMPLES, "-b", f"127.0.0.1:{port}", *workers, "embedding_server:app"),
        "--no-control-socket",
    ]
    settings = {"OPSCOPE_PORT": str(metrics_port), "OPSCOPE_TRACE_EVERY": "1"}
    with (
        Receiver() as receiver,
        Program(tmp_path, command, port=metrics_port, **receiver.environment, **settings) as server,
    ):
        tokens = load(server, port, 8)
        headers = {"traceparent": f"00-{trace_id}-{'a' * 16}-01"}
        answer = ask(f"http://127.0.0.1:{port}", "embeddings", {"input": "hello"}, headers)
        tokens += usage_of(answer)["prompt_tokens"]
        assert server.metric("opscope_tokens_total", type="input") == tokens
        assert server.stop() == 0
    spans = {span.span_id: span for span in receiver.spans if span.trace_id.hex() == trace_id}
    span = next(each for each in spans.values() if each.name == "QkvProjection")
    path = []
    while span := spans.get(span.parent_span_id):
        if attributes(span).get("opscope.kind") != "brick":
            path.append(span.name)
    assert path == ["forward", f"embeddings {MODEL}", "POST /v1/embeddings"]
