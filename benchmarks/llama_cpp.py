"""What `opscope run` costs `llama-server` on SmolLM2 as Q4_K_M, and how right its bricks are."""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import otel_opscope as opscope
from benchmarks.exporting import SCRAPE_SECONDS, exporting, free_port, scrape
from benchmarks.pairing import Ratio, in_turns, judged, ratio
from benchmarks.servers import answers, launcher

_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("LLAMA_CHECKS") or _CACHES / "otel-opscope" / "llama-cpp")
MODEL, BY_CATEGORY = (f"{CACHE}/SmolLM2-135M-Instruct-{x}.gguf" for x in ("Q4_K_M", "by-category"))
_TURN_SECONDS, _WARM_UP_SECONDS, _RUN_SECONDS, _RUNS = 0.3, 3, 2, 6
_MEMORY_LIMIT = 8 << 30
# In BY_CATEGORY, each category's weights have a type of their own, and so a kernel of their own.
_FUNCTIONS = {
    "Attention": "q5_0|flash_attn|rope|set_rows|soft_max",
    "FFN": "q4_1|q8_1|glu",
    "Norm": "rms_norm",
    "Other": "q8_0_q8_0|get_rows|sampler|apply_binary|forward_add",
}


class Server:
    def __init__(self, stack: ExitStack, tools: Path, threads: int, *, is_ours: bool) -> None:
        port, self._metrics = free_port(), is_ours and free_port()
        self._url, self._unscraped_seconds = f"http://127.0.0.1:{port}", 0.0
        command = [tools / "llama-server", "-m", MODEL, "--port", port, "-t", threads, "-c", 2048]
        self._process = subprocess.Popen(
            [*(launcher(str(self._metrics)) if is_ours else ()), *map(str, command)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT,) * 2),
        )
        stack.callback(self._process.wait)
        stack.callback(self._process.terminate)
        while not answers(f"{self._url}/health"):
            if self._process.poll() is not None:
                sys.exit("the server did not start")
            time.sleep(0.05)

    def generate(self, tokens: int) -> float:
        """Its seconds. Scrapes come every 15 s of this server's own time."""
        asked = {"prompt": "Salt is", "n_predict": tokens, "ignore_eos": True, "seed": 0}
        request = urllib.request.Request(f"{self._url}/completion", json.dumps(asked).encode())
        start = time.perf_counter()
        with urllib.request.urlopen(request) as response:
            assert json.load(response)["tokens_predicted"] == tokens
        self._unscraped_seconds += (seconds := time.perf_counter() - start)
        if self._metrics and self._unscraped_seconds > SCRAPE_SECONDS:
            self._unscraped_seconds = 0
            scrape(self._metrics)
        return seconds

    def launchers_seconds(self) -> float:
        """The CPU time of all its threads, those that have ended too."""
        return time.clock_gettime(~self._process.pid << 3 | 2)


def speed(tools: Path, threads: int, seconds: float) -> tuple[float, bool]:
    """Returns a token's seconds too. The launcher's time is added, as if it had no core to spare."""
    with ExitStack() as stack:
        stack.enter_context(exporting())
        names = ("bare", "control", "ours")
        servers = {x: Server(stack, tools, threads, is_ours=x == "ours") for x in names}
        each = min(server.generate(4) for server in servers.values() for _ in range(2)) / 4
        tokens = max(3, round(_TURN_SECONDS / each))
        arms = {name: (lambda x=server: x.generate(tokens)) for name, server in servers.items()}
        servers["ours"].generate(round(_WARM_UP_SECONDS / each))
        scrape(servers["ours"]._metrics)
        time.sleep(1)  # the exporters are imported with the first spans
        before = servers["ours"].launchers_seconds()
        times = in_turns(arms, seconds)
        added = (servers["ours"].launchers_seconds() - before) / len(times["ours"])
    whole = ratio(times["bare"], [turn + added for turn in times["ours"]])
    control = ratio(times["bare"], times["control"])
    verdict = judged(Ratio(*(1 / x for x in (whole.value, whole.high, whole.low))), 1 / 0.99)
    if not control.low <= 1 <= control.high:
        verdict = "void: the control excludes 1"
    each = sum(times["bare"]) / len(times["bare"]) / tokens
    print(f"  tok/s, of bare ({1 / each:.1f} tok/s): {whole:.4f}; at least 0.99: {verdict}")
    print(
        f"    without the launcher's {added / tokens * 1e6:.0f} µs a token: {ratio(times['bare'], times['ours']):.4f}"
    )
    print(f"    control: {control:.4f}")
    return each, verdict != "MISSED"


def _decode(tools: Path, model: str, threads: int, tokens: int, every: int, *under: str) -> tuple:
    """The step and the bricks of a run of `llama-bench` that details one step in `every`."""
    with tempfile.NamedTemporaryFile(suffix=".json") as saved:
        bench = [tools / "llama-bench", "-m", model, "-p", 0, "-n", tokens, "-r", 1, "-t", threads]
        subprocess.run(
            [*launcher("0", "--save", saved.name), *under, *map(str, bench), "--no-warmup"],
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
    print(
        f"  a detailed step's ops, of a plain step: {found:.3f}; 0.95 to 1.05: {'met' if is_met else 'MISSED'}"
    )
    print(
        f"  Other and Unattributed, but for the head: {other:.2%}; under 5%: {judged(other, 0.05)}"
    )
    return {
        row.name: (row.flops or 0) / step.represented for row in bricks
    }, is_met and other.low <= 0.05


def shares(tools: Path, threads: int, tokens: int) -> bool:
    """A sample in a function that all ops use, such as a barrier, goes with the sample before it."""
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
    print(
        f"  shares against perf's: within {worst:.1f} points; 3: {'met' if worst <= 3 else 'MISSED'}"
    )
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
    totals = f"{sum(ours[name] for name in theirs):,.0f} against transformers' {sum(theirs.values()):,.0f}"
    print(
        f"product FLOPs a token: {totals}; equal in each brick: {'met' if is_equal else 'MISSED'}"
    )
    return is_equal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=180, help="of turns, for each count")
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
