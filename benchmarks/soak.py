"""`transformers serve` under load, with us and without, through outages of the Collector."""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import otel_opscope as opscope
from collector.local import programs
from collector.local.services import ROOT, Stack
from otel_opscope.cli.demo import DEFAULT_MODEL

TARGET_MB = 5
_SCRAPE_SECONDS = 15
_WARM_UP_SHARE = 0.2
_OUTAGES = 4
_BATCHING = ("--continuous-batching", "--cb-num-blocks", "64", "--cb-max-batch-tokens", "256")


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def answers(port: str, path: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
        return bool(response.read())
    return False


def megabytes(pid: int) -> float:
    """The anonymous memory of a process and its descendants. Mapped files come and go."""
    folder = Path(f"/proc/{pid}")
    fields = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    children = (pid for each in folder.glob("task/*/children") for pid in each.read_text().split())
    return int(fields["RssAnon"].split()[0]) / 1000 + sum(megabytes(int(pid)) for pid in children)


def start_server(
    undo: ExitStack, launcher: list[str], environment: dict[str, str]
) -> tuple[subprocess.Popen[bytes], str]:
    port = free_port()
    serve = [str(Path(sys.executable).with_name("transformers")), "serve", DEFAULT_MODEL]
    server = subprocess.Popen(
        [*launcher, *serve, "--host", "127.0.0.1", "--port", port, *_BATCHING],
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30)),
    )
    undo.callback(server.wait)
    undo.callback(server.terminate)
    while not answers(port, "/health"):
        if server.poll() is not None:
            sys.exit("the server did not start")
        time.sleep(1)
    return server, port


def start_load(undo: ExitStack, port: str, seconds: float) -> subprocess.Popen[bytes]:
    options = ["--url", f"http://127.0.0.1:{port}", "--seconds", str(seconds), "--max-tokens", "16"]
    command = [sys.executable, str(ROOT / "examples/load_generator.py"), *options]
    load = subprocess.Popen(command, stdout=subprocess.PIPE)
    undo.callback(load.kill)
    return load


def growth(sizes: list[float]) -> float:
    """From the first fifth after warm-up to the last, by medians, since batches come and go."""
    warm = sizes[int(len(sizes) * _WARM_UP_SHARE) :]
    fifth = max(1, len(warm) // 5)
    return statistics.median(warm[-fifth:]) - statistics.median(warm[:fifth])


def soak(minutes: float, folder: Path) -> None:
    saved, metrics_port, rounds = folder / "saved.json", free_port(), minutes * 60 / _SCRAPE_SECONDS
    with ExitStack() as undo:
        stack = undo.enter_context(Stack(folder))
        stack.start("jaeger")
        stack.start("collector")
        launcher = [sys.executable, "-m", "otel_opscope", "run", "--port", metrics_port]
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": stack.url("collector", 4318)}
        ours, port = start_server(undo, [*launcher, "--save", str(saved), "--"], endpoint)
        peer, peer_port = start_server(undo, [], {})
        load, _ = (start_load(undo, each, minutes * 60) for each in (port, peer_port))
        sizes, is_up, start = [], True, time.monotonic()
        while load.poll() is None:
            sizes.append((megabytes(ours.pid), megabytes(peer.pid)))
            if not answers(metrics_port, "/metrics"):
                sys.exit("a scrape failed")
            if (wanted := int(len(sizes) / rounds * (2 * _OUTAGES + 1)) % 2 == 0) != is_up:
                (stack.start if wanted else stack.kill)("collector")
                is_up = wanted
            time.sleep(max(0, start + len(sizes) * _SCRAPE_SECONDS - time.monotonic()))
        sent = json.loads(load.communicate()[0])
    profile = opscope.load(saved)
    counted = sum(row.count for row in profile.requests)
    usage = {"input": sent["prompt_tokens"], "output": sent["completion_tokens"]}
    is_exact = (sent["failures"], counted, profile.tokens) == (0, sent["requests"], usage)
    print(f"requests: {sent['requests']} answered, {sent['failures']} failed, {counted} counted")
    print(f"tokens: {usage} in the answers, {profile.tokens} counted")
    print(f"  nothing lost: {'met' if is_exact else 'MISSED'}")
    print("dropped:", {" ".join(row.labels): row.count for row in profile.dropped})
    with_us, without = (growth(list(each)) for each in zip(*sizes, strict=True))
    verdict = "met" if with_us < TARGET_MB else "MISSED"
    print(f"growth of all processes, launcher included: {with_us:+.1f} MB")
    print(f"  target {TARGET_MB} MB: {verdict}. Without us: {without:+.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    programs.build_missing()
    with tempfile.TemporaryDirectory() as folder:
        soak(minutes, Path(folder))
