"""Our overhead on `llama-server` with SmolLM2 as Q4_K_M, and how right its bricks are.

For tok/s, three servers take turns of 10 ms. The launcher's processor time is then charged as if
the server had lost it. Categories' shares are held against `perf`'s.
"""

import argparse
import json
import os
import random
import re
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy

import otel_opscope as opscope
from benchmarks.exporting import SCRAPE_SECONDS, exporting, free_port, scrape
from benchmarks.pairing import Ratio, judged, ratio
from benchmarks.servers import answers, launcher

_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("LLAMA_CHECKS") or _CACHES / "otel-opscope" / "llama-cpp")
MODEL, BY_CATEGORY = (f"{CACHE}/SmolLM2-135M-Instruct-{x}.gguf" for x in ("Q4_K_M", "by-category"))
_TURN_SECONDS, _BLOCKS, _WARM_UP_SECONDS, _RUN_SECONDS, _RUNS = 0.01, 25, 5, 2, 6
_MEMORY_LIMIT = 8 << 30
# In BY_CATEGORY, each category's weights have a type of their own, and so a kernel of their own.
_FUNCTIONS = {
    "Attention": "q5_0|flash_attn|rope|set_rows|soft_max",
    "FFN": "q4_1|q8_1|glu",
    "Norm": "rms_norm",
    "Other": "q8_0_q8_0|get_rows|sampler|apply_binary|forward_add",
}


class Server:
    """It generates without end, but only while it is given a turn."""

    def __init__(self, stack: ExitStack, tools: Path, threads: int, *, is_ours: bool) -> None:
        self._port, self.metrics_port = free_port(), free_port()
        options = ["-m", MODEL, "--port", self._port, "-t", threads, "-c", 1024, "-np", 1]
        prefix = launcher(str(self.metrics_port)) if is_ours else ()
        process = subprocess.Popen(
            [*prefix, tools / "llama-server", *map(str, options)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT,) * 2),
        )
        stack.callback(process.wait)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)
        while not answers(f"http://127.0.0.1:{self._port}/health"):
            if process.poll() is not None:
                sys.exit("the server did not start")
            time.sleep(0.05)
        self.launcher = self._pid = process.pid
        if is_ours:
            self._pid = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
        self.seconds, self.arrivals = 0.0, []
        """For each token, the seconds that the server had been given by then."""
        self._ask()
        os.kill(self._pid, signal.SIGSTOP)

    def _ask(self) -> None:
        asked = {"prompt": "Salt is", "n_predict": 256, "ignore_eos": True, "seed": 0}
        body = json.dumps(asked | {"stream": True})
        head = "POST /completion HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        self._stream = socket.create_connection(("127.0.0.1", self._port))
        self._stream.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())

    def token_seconds(self, start: float, end: float) -> float:
        """Between two readings of `seconds`. A token that straddles one counts in part."""
        done = numpy.interp([start, end], self.arrivals, range(len(self.arrivals)))
        return (end - start) / (done[1] - done[0])

    def pin(self, cores: list[int]) -> None:
        for thread in os.listdir(f"/proc/{self._pid}/task"):
            os.sched_setaffinity(int(thread), cores)

    def run_for(self, seconds: float) -> None:
        start = time.perf_counter()
        os.kill(self._pid, signal.SIGCONT)
        while (left := start + seconds - time.perf_counter()) > 0:
            if select.select([self._stream], [], [], left)[0]:
                received = self._stream.recv(1 << 16)
                at = self.seconds + time.perf_counter() - start
                self.arrivals += [at] * received.count(b'"stop":false')
                if not received or b'"stop":true' in received:
                    self._stream.close()
                    self._ask()
        os.kill(self._pid, signal.SIGSTOP)
        self.seconds += time.perf_counter() - start


def launchers_share(server: Server, seconds: float) -> float:
    """Its CPU time for each second in which the server runs unhindered, and is scraped."""
    clock, scrapes = ~server.launcher << 3 | 2, max(1, round(seconds / SCRAPE_SECONDS))
    server.run_for(_WARM_UP_SECONDS)  # the exporters are imported with the first spans
    scrape(server.metrics_port)
    before = time.clock_gettime(clock)
    for _ in range(scrapes):
        server.run_for(SCRAPE_SECONDS)
        scrape(server.metrics_port)
    return (time.clock_gettime(clock) - before) / (scrapes * SCRAPE_SECONDS)


def speed(tools: Path, threads: int, seconds: float) -> tuple[float, bool]:
    """Returns a token's seconds too.

    Three servers take turns far shorter than the machine's noise, and are compared over the
    same rounds. The launcher's time is then added, as if it had to take that from the server.
    """
    with ExitStack() as stack:
        stack.enter_context(exporting())
        share = launchers_share(Server(stack, tools, threads, is_ours=True), seconds / 2)
    with ExitStack() as stack:
        stack.enter_context(exporting())
        servers = [Server(stack, tools, threads, is_ours=each == 2) for each in range(3)]
        for server in servers:
            server.pin(sorted(os.sched_getaffinity(0))[-threads:])
        until, rounds = time.monotonic() + seconds / 2, []
        while time.monotonic() < until:
            os.kill(servers[2].launcher, signal.SIGSTOP)
            for server in random.sample(servers, 3):
                server.run_for(_TURN_SECONDS)
            os.kill(servers[2].launcher, signal.SIGCONT)
            time.sleep(_TURN_SECONDS / 5)
            rounds.append([server.seconds for server in servers])
    rounds = rounds[len(rounds) // _BLOCKS : -len(rounds) // _BLOCKS : len(rounds) // _BLOCKS]
    bare, control, ours = (
        [server.token_seconds(start[at], end[at]) for start, end in pairwise(rounds)]
        for at, server in enumerate(servers)
    )
    inside, same, each = ratio(bare, ours), ratio(bare, control), sum(bare) / len(bare)
    whole = Ratio(*(value / (1 + share) for value in inside))
    verdict = judged(Ratio(1 / whole.value, 1 / whole.high, 1 / whole.low), 1 / 0.99)
    verdict = verdict if same.low <= 1 <= same.high else "void: the control excludes 1"
    print(f"  tok/s, of bare ({1 / each:.1f} tok/s): {whole:.4f}; at least 0.99: {verdict}")
    print(f"    without the launcher's {share:.2%} of a core: {inside:.4f}")
    print(f"    control: {same:.4f}", flush=True)
    return each, verdict != "MISSED"


def _decode(tools: Path, model: str, threads: int, tokens: int, every: int, *under: str) -> tuple:
    """The step and the bricks of a run of `llama-bench` that details one step in `every`."""
    with tempfile.NamedTemporaryFile(suffix=".json") as saved:
        bench = [tools / "llama-bench", "-m", model, "-p", 0, "-n", tokens, "-r", 1, "-t", threads]
        bench += ["--no-warmup", "--delay", 1]  # until the launcher has done its imports
        subprocess.run(
            [*launcher("0", "--save", saved.name), *under, *map(str, bench)],
            env={**os.environ, "OPSCOPE_TRACE_EVERY": str(every)},
            capture_output=True,
            check=True,
        )
        profile = opscope.load(saved.name)
    return profile.steps[0], profile.bricks


def sums(tools: Path, threads: int, tokens: int) -> tuple[dict[str, float], bool]:
    """Every other step is detailed. Also returns each brick's FLOPs a token."""
    ops, plain, vague, whole = [], [], [], []
    for _ in range(_RUNS):
        step, bricks = _decode(tools, MODEL, threads, tokens, 2)
        ns = {row.name: row.total_ns / step.represented for row in bricks}
        detailed_ns = step.represented_ns / step.represented * step.detailed + step.detailing_ns
        plain.append((step.total_ns - detailed_ns) / (step.count - step.detailed))
        whole.append(sum(ns.values()))
        ops.append(whole[-1] - ns["Unattributed"])
        vague.append(
            sum(ns[x.name] for x in bricks if x.category == "Other" and x.name != "LmHead")
        )
    found, other = ratio(ops, plain), ratio(vague, whole)
    is_met = found.low >= 0.95 and found.high <= 1.05
    verdict = "met" if is_met else "MISSED" if abs(found.value - 1) > 0.05 else "undecided"
    print(f"  a detailed step's ops, of a plain step: {found:.3f}; 0.95 to 1.05: {verdict}")
    print(f"  Other, but for the head: {other:.2%}; under 5%: {judged(other, 0.05)}")
    return {
        row.name: (row.flops or 0) / step.represented for row in bricks
    }, verdict != "MISSED" and other.low <= 0.05


def shares(tools: Path, threads: int, tokens: int) -> bool:
    """A sample in a function that all ops use, such as a barrier, goes with the one before."""
    with tempfile.NamedTemporaryFile() as data:
        perf = ("perf", "record", "-q", "-e", "cpu-clock", "-F", "10000", "-o", data.name, "--")
        _, bricks = _decode(tools, BY_CATEGORY, threads, tokens, 1, *perf)
        script = ("perf", "script", "-i", data.name, "-F", "pid,tid,ip,sym")
        lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    functions = [found[2] for found in re.finditer(r"^\s*(\d+)/\1\s+\w+ (.*)", lines, re.M)]
    named = {
        x: next((c for c, words in _FUNCTIONS.items() if re.search(words, x)), None)
        for x in set(functions)
    }
    products = [at for at, function in enumerate(functions) if "vec_dot" in function]
    theirs, ours, category = Counter[str](), Counter[str](), "Other"
    for function in functions[products[0] : products[-1]]:
        theirs[category := named[function] or category] += 1
    for row in bricks:
        ours[row.category] += row.total_ns
    pairs = {
        x: (100 * ours[x] / ours.total(), 100 * theirs[x] / theirs.total()) for x in _FUNCTIONS
    }
    worst = max(abs(our - their) for our, their in pairs.values())
    print(f"  shares, from perf's: {worst:.1f} points; 3: {'met' if worst <= 3 else 'MISSED'}")
    print(
        "    "
        + ", ".join(f"{x} {our:.1f} against {their:.1f}" for x, (our, their) in pairs.items())
    )
    return worst <= 3


def flops_equal(ours: dict[str, float]) -> bool:
    from benchmarks import smollm

    smollm.generating(opscope.instrument(smollm.load()), 3)()
    profile = opscope.snapshot()
    step = next(row for row in profile.steps if row.step == "decode")
    products = [row for row in profile.bricks if re.search("Projection|LmHead", row.name)]
    theirs = {row.name: row.flops / step.represented for row in products if row.step == "decode"}
    is_equal = bool(theirs) and theirs.items() <= ours.items()
    totals = f"{sum(map(ours.get, theirs)):,.0f}, and {sum(theirs.values()):,.0f} in transformers"
    print(f"product FLOPs a token: {totals}; all equal: {'met' if is_equal else 'MISSED'}")
    return is_equal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=180, help="for tok/s, at each count")
    parser.add_argument(
        "--tools", type=Path, default=CACHE / "newest" / "bin", help="another build"
    )
    parser.add_argument("--only-speed", action="store_true")
    chosen = parser.parse_args()
    script = Path(__file__).parents[1] / "checks" / "llama_cpp.sh"
    subprocess.run([script, sys.executable, "models"], check=True)
    results, flops = [], {}
    for threads in chosen.threads:
        print(f"{threads} thread{'s' * (threads > 1)}", flush=True)
        each, is_met = speed(chosen.tools, threads, chosen.seconds)
        results.append(is_met)
        if not chosen.only_speed:
            tokens = 2 * round(_RUN_SECONDS / each / 2) + 1
            flops, is_met = sums(chosen.tools, threads, tokens)
            if not shutil.which("perf"):
                print("  shares: not measured, as perf is not installed")
            results += [
                is_met,
                not shutil.which("perf") or shares(chosen.tools, threads, 2 * tokens),
            ]
    return int(not all([*results, not flops or flops_equal(flops)]))


if __name__ == "__main__":
    sys.exit(main())
