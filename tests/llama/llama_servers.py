"""Runs llama.cpp's own programs, which are taken from PATH."""

import json
import shutil
import subprocess
import urllib.request
from functools import cache

import pytest
from commands import samples_in
from launching import Launched, Program, get
from missing import missing
from otlp_receiver import free_port, wait_until
from tiny_gguf import LETTERS, VOCABULARY

from otel_opscope.engines.llama_cpp import MISSING, library_path

PEAKS = {"OPSCOPE_PEAK_FLOPS_PER_SECOND": "1e12", "OPSCOPE_PEAK_BYTES_PER_SECOND": "1e11"}
EVERY_STEP = {"OPSCOPE_TRACE_EVERY": "1", **PEAKS}
_PLAIN_TEXT = [[token, False] for token in range(VOCABULARY) if token not in LETTERS]


def find_tool(name):
    if library_path() is None:
        missing(MISSING)
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH; conda-forge has llama.cpp")
    return shutil.which(name) or pytest.skip(f"{name} is not on the PATH")


@cache
def _help():
    return subprocess.run(
        [find_tool("llama-server"), "--help"], capture_output=True, text=True
    ).stdout


def has_option(option):
    return option in _help()


def needs_option(option):
    if not has_option(option):
        pytest.skip(f"this release of llama-server has no {option}")


def tokens(count, start=0):
    """A prompt of so many tokens."""
    return [1, *(LETTERS[(start + 7 * at) % 26] for at in range(count - 1))]


class _Asking:
    url = ""

    def post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)

    def complete(self, prompt, most, **more):
        usual = {"temperature": 0, "logit_bias": _PLAIN_TEXT, "cache_prompt": False}
        if isinstance(prompt, list):  # old releases take only text
            prompt = bytes(token - 3 for token in prompt[1:]).decode()
        return self.post("/v1/completions", prompt=prompt, max_tokens=most, **usual | more)

    def _command(self, model, options):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        usual = ["--host", "127.0.0.1", "--port", port, "-c", 4096, "-t", 1, "-np", 4]
        return [find_tool("llama-server"), "-m", model, *usual, *options]


class BareServer(_Asking, Program):
    def __init__(self, folder, model, *options):
        super().__init__(folder, self._command(model, options))
        self.wait_for(f"{self.url}/health")


class Server(_Asking, Launched):
    def __init__(self, folder, model, *options, through=(), **environment):
        super().__init__(folder, [*through, *self._command(model, options)], **environment)
        self.wait_for(f"{self.url}/health")
        self.wait_for(f"http://127.0.0.1:{self.port}/metrics")

    def settled(self, requests):
        """A function for the sum of a metric, once so many requests have been counted."""

        def text():
            found = get(f"http://127.0.0.1:{self.port}/metrics")
            ended = sum(samples_in(found, "gen_ai_server_request_duration_seconds_count"))
            return (
                ended >= requests
                and not any(samples_in(found, "opscope_requests_active"))
                and found
            )

        found = wait_until(text)
        return lambda name, **labels: (
            sum(each) if (each := samples_in(found, name, **labels)) else None
        )

    def profile(self):
        """Stops it."""
        self.stop()
        return self.saved


def row_of(rows, **labels):
    (found,) = (row for row in rows if all(getattr(row, k) == v for k, v in labels.items()))
    return found


def total(rows, field, **labels):
    chosen = [row for row in rows if all(getattr(row, k) == v for k, v in labels.items())]
    assert chosen, labels
    return sum(getattr(row, field) or 0 for row in chosen)
