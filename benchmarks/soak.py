"""`transformers serve` under load, with us and without, through outages of the Collector."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import otel_opscope as opscope
from benchmarks.servers import Server, answers, free_port, launcher
from collector.local import programs
from collector.local.services import ROOT, Stack

TARGET_MB = 5
_SCRAPE_SECONDS = 15
_WARM_UP_SHARE = 0.2
_OUTAGES = 4
_BATCHING = ("--continuous-batching", "--cb-num-blocks", "64", "--cb-max-batch-tokens", "256")


def start_load(undo: ExitStack, url: str, seconds: float) -> subprocess.Popen[bytes]:
    options = ["--url", url, "--seconds", str(seconds), "--max-tokens", "16"]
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
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": stack.url("collector", 4318)}
        prefix = launcher(metrics_port, "--save", str(saved))
        ours = undo.enter_context(Server(prefix, _BATCHING, endpoint))
        peer = undo.enter_context(Server([], _BATCHING, {}))
        load, _ = (start_load(undo, each.url, minutes * 60) for each in (ours, peer))
        sizes, is_up, start = [], True, time.monotonic()
        while load.poll() is None:
            sizes.append((sum(ours.megabytes()), sum(peer.megabytes())))
            if not answers(f"http://127.0.0.1:{metrics_port}/metrics"):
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
