"""Our overhead on `transformers serve`: tok/s, latency, start-up and memory.

One server runs under `opscope run` and two are bare. A turn is a whole request, so the noise is
larger than the effect; `generation` is the finer measure.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack

from benchmarks.pairing import Ratio, Times, interleave, judged, ratio
from benchmarks.servers import Server, answers, free_port, launcher
from otel_opscope.cli.demo import DEFAULT_MODEL

TOKENS = 64
_OPTIONS = ("--dtype", "float32")
_SCRAPE_SECONDS = 15
_BODY = {
    "model": DEFAULT_MODEL,
    "messages": [{"role": "user", "content": "Write a long essay on the history of salt."}],
    "max_tokens": TOKENS,
    "temperature": 0,
    "stream": True,
    "stream_options": {"include_usage": True},
}


class Client:
    def __init__(self, server: Server, metrics_url: str | None) -> None:
        self._server, self._metrics_url = server, metrics_url
        self._unscraped_seconds = 0.0
        self.gaps: list[float] = []

    def ask(self) -> None:
        """Scrapes fall inside requests, every 15 s of this server's own time."""
        headers = {"Content-Type": "application/json"}
        url = f"{self._server.url}/v1/chat/completions"
        arrivals, tokens, scrapes = [], 0, []
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(_BODY).encode(), headers)
        ) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line[5:])
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
                if any(each["delta"].get("content") for each in event["choices"]):
                    arrivals.append(time.perf_counter())
                    self._unscraped_seconds += arrivals[-1] - arrivals[max(-2, -len(arrivals))]
                if self._metrics_url and self._unscraped_seconds > _SCRAPE_SECONDS:
                    self._unscraped_seconds = 0
                    scrapes.append(threading.Thread(target=answers, args=(self._metrics_url,)))
                    scrapes[-1].start()
        for scrape in scrapes:
            scrape.join()
        if tokens != TOKENS:
            sys.exit(f"an answer had {tokens} tokens, not {TOKENS}")
        self.gaps += (later - earlier for earlier, later in itertools.pairwise(arrivals))


def p99(times: Times) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[-1]


def serve(seconds: float, environment: dict[str, str]) -> None:
    port = free_port()
    with ExitStack() as undo:
        servers = {
            name: undo.enter_context(Server(prefix, _OPTIONS, environment))
            for name, prefix in (("ours", launcher(port)), ("bare", []), ("control", []))
        }
        metrics = {"ours": f"http://127.0.0.1:{port}/metrics"}
        clients = {name: Client(server, metrics.get(name)) for name, server in servers.items()}
        for client in clients.values():
            client.ask()
            client.gaps.clear()
        times = interleave({name: each.ask for name, each in clients.items()}, seconds, "serving")
        sizes = {name: server.megabytes() for name, server in servers.items()}
    print(f"{len(times['ours'])} requests of {TOKENS} tokens each, one server at a time")
    peer = [statistics.mean(pair) for pair in zip(times["bare"], times["control"], strict=True)]
    slower = ratio(times["ours"], peer)
    rate = Ratio(1 / slower.value, 1 / slower.high, 1 / slower.low)
    print(f"  tok/s ÷ bare: {rate:.3f}; target 0.99: {judged(slower, 1 / 0.99)}")
    print(f"  control: {ratio(times['bare'], times['control']):.3f}")
    tail = ratio(times["ours"], times["bare"], p99)
    print(f"  p99 latency ÷ bare: {tail:.3f}; target 1.02: {judged(tail, 1.02)}")
    print(f"  control: {ratio(times['control'], times['bare'], p99):.3f}")
    gaps = ", ".join(f"{name} {1000 * p99(each.gaps):.1f} ms" for name, each in clients.items())
    print(f"  p99 between tokens: {gaps}")
    own, *hosts = sizes["ours"]
    more = [ours - bare for ours, bare in zip(hosts, sizes["bare"], strict=True)]
    verdict = "met" if max(own, *more) <= 40 else "MISSED"
    added = ", ".join(f"{each:+.0f}" for each in more)
    print(
        f"  memory: the launcher {own:.0f} MB, the server's processes {added}; target 40: {verdict}"
    )


def start_up(pairs: int, environment: dict[str, str]) -> None:
    longer = []
    for turn in range(pairs):
        took = {}
        for is_ours in (turn % 2 == 0, turn % 2 == 1):
            with Server(launcher("0") if is_ours else [], _OPTIONS, environment) as server:
                took[is_ours] = server.start_up_seconds
        longer.append(took[True] - took[False])
    median = statistics.median(longer)
    print(
        f"start-up, of about {took[False]:.0f} s: {median:+.2f} s "
        f"({min(longer):+.2f} to {max(longer):+.2f} in {pairs} pairs); "
        f"target 0.5: {'met' if median <= 0.5 else 'MISSED'}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=420)
    parser.add_argument("--starts", type=int, default=5)
    options = parser.parse_args()
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.sink"], stdout=subprocess.PIPE
    ) as sink:
        try:
            endpoint = f"http://127.0.0.1:{int(sink.stdout.readline())}"
            settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
            if options.starts:
                start_up(options.starts, settings)
            if options.seconds:
                serve(options.seconds, settings)
        finally:
            sink.terminate()
