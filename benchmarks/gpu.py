"""The overhead and the accuracy of device timing for a Llama on a GPU, beside torch.profiler."""

import argparse
import gzip
import json
import os
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.exporting import exporting
from benchmarks.gpu_worker import Worker
from benchmarks.pairing import Ratio, judged, ratio
from otel_opscope.data.vocabulary import identify_brick

STEPS_A_TURN = {"graph": 10, "eager": 2}
SHARES = {"graph": 1, "eager": 0.4}  # of `--seconds`
TOLERANCES = {"graph": 0.1, "eager": 0.2}
Row = tuple[str, str]  # a finding, and "met", "MISSED" or something else


class Bench(NamedTuple):
    """Four processes: one left alone, one for each level of timing, and one for the profiler."""

    plain: Worker
    events: Worker
    full: Worker
    peer: Worker
    options: argparse.Namespace


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def _ratios(
    plain: Worker, others: list[Worker], mode: str, seconds: float, **options: bool
) -> list[Ratio]:
    times, until = {each: [] for each in (plain, *others)}, time.monotonic() + seconds
    while time.monotonic() < until or len(times[plain]) < 4:
        for each in random.sample(list(times), len(times)):
            own = {} if each is plain else options
            times[each].append(each("seconds", mode, STEPS_A_TURN[mode], **own))
    return [ratio(times[each], times[plain]) for each in others]


def _over(found: Ratio, before: Ratio) -> Ratio:
    """Two processes differ a little, even when neither is instrumented."""
    return Ratio(found.value / before.value, found.low / before.high, found.high / before.low)


def overhead(bench: Bench) -> Iterator[Row]:
    plain, seconds = bench.plain, bench.options.seconds
    ours = {"events": bench.events, "full": bench.full}
    workers = list(ours.values())
    for each in (plain, *workers, bench.peer):
        for mode in STEPS_A_TURN:
            each("seconds", mode, 10)
    before = {
        mode: _ratios(plain, workers, mode, seconds * SHARES[mode] / 3) for mode in STEPS_A_TURN
    }
    bench.events("watch", "events", budget=0)
    (found,) = _ratios(plain, [bench.events], "graph", seconds / 6)
    yield f"graph decode, only counted: {_over(found, before['graph'][0]):.4f}", "noted"
    for mode in STEPS_A_TURN:
        for level, worker in ours.items():
            worker("watch", level)
            worker("seconds", mode, 10 * STEPS_A_TURN[mode])  # a first twin is made only once
        found = map(_over, _ratios(plain, workers, mode, seconds * SHARES[mode]), before[mode])
        for (level, worker), slowed in zip(ours.items(), found, strict=True):
            detailed, bricks, dropped = worker("outcome")
            # A method that did not run has no overhead, which says nothing.
            wanted = "LmHead" if level == "full" else "CudaGraph" if mode == "graph" else None
            has_run = detailed > 1 and (wanted is None or wanted in bricks)
            has_run &= not any(each.startswith(("twin", "device_timing")) for each in dropped)
            yield (
                f"{mode} decode, {level}: {slowed:.4f}, with {detailed} steps detailed, "
                f"{worker('own_share'):.2%} by our own count, and drops {dropped}; target 1.01",
                judged(slowed, 1.01) if has_run else "MISSED",
            )
    bench.full("shut_down")
    (found,) = _ratios(plain, [bench.full], "graph", seconds / 8)
    found = _over(found, before["graph"][1])
    yield f"graph decode after shutdown: {found:.4f}; target 1.00", judged(found, 1.005)
    for mode in STEPS_A_TURN:
        (theirs,) = _ratios(plain, [bench.peer], mode, seconds / 30, profiled=True)
        yield f"{mode} decode under torch.profiler: {theirs.value:.2f}", "noted"


def compared(mode: str, ours: dict[str, float], truth: dict[str, float]) -> Iterator[Row]:
    whole, own_whole = sum(truth.values()), sum(ours.values())
    if not (whole and own_whole):
        yield f"{mode}: no device time from {'us' if whole else 'torch.profiler'}", "MISSED"
        return
    for brick, ns in sorted(truth.items(), key=lambda pair: -pair[1]):
        if ns > 0.05 * whole:
            error, limit = ours.get(brick, 0) / ns - 1, TOLERANCES[mode]
            finding = f"{mode} {brick}: {error:+.1%} of {ns / 1e3:,.0f} µs; target {limit:.0%}"
            yield finding, _verdict(abs(error) <= limit)
    points: Counter[str] = Counter()
    for brick in {*ours, *truth}:
        share = ours.get(brick, 0) / own_whole - truth.get(brick, 0) / whole
        points[identify_brick(brick)[1]] += 100 * share
    for category, off in sorted(points.items()):
        yield f"{mode} share of {category}: {off:+.1f} points; target 3", _verdict(abs(off) <= 3)


def accuracy(bench: Bench) -> Iterator[Row]:
    """All in one process, and the profiler last, since it leaves the process slower."""
    worker = bench.peer
    whole = {mode: worker("gpu_ns", mode) for mode in ("graph", "prefill", "eager")}
    in_a_row_ns = worker("replay_ns")
    found = {mode: worker("bricks", mode) for mode in ("eager", "graph")}
    recording = worker("twin_runs") | {"eager_stretches": worker("eager_stretches")}
    truth, kernels = worker("kernel_ns")
    if path := bench.options.record:
        recording |= {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
        recording |= {"cupti": kernels["graph"], "eager_cupti": kernels["eager"]}
        path.write_bytes(gzip.compress(json.dumps(recording).encode()))
    types = Counter(kind for _, _, kind in recording["edges"])
    yield f"the graph has {len(recording['nodes'])} nodes, and edges {dict(types)}", "noted"
    yield f"{len(recording['runs'])} runs of its twin", _verdict(bool(recording["runs"]))
    for mode in ("graph", "eager"):
        bricks, dropped = found[mode]
        yield f"{mode} drops: {dropped}", "noted"
        yield from compared(mode, bricks, truth[mode])
    for mode, ns in whole.items():
        true_ns = in_a_row_ns if mode == "graph" else sum(truth[mode].values())
        if ns is None:  # eager decode leaves the GPU waiting, so events alone cannot tell
            yield f"{mode} GPU time, events: unknown", _verdict(mode == "eager")
        else:
            error = ns / true_ns - 1
            finding = f"{mode} GPU time, events: {error:+.1%} of {true_ns / 1e3:,.0f} µs"
            yield f"{finding}; target 10%", _verdict(abs(error) <= 0.1)


def tokens(bench: Bench) -> Iterator[Row]:
    expected = bench.plain("tokens")
    for level, worker in (("events", bench.events), ("full", bench.full)):
        worker("watch", level, trace_every=2)
        for name, found in worker("tokens").items():
            yield f"{name} tokens are identical, {level}", _verdict(found == expected[name])


def memory(bench: Bench) -> Iterator[Row]:
    plain, ours, graphs = bench.plain, bench.full, bench.options.graphs
    ours("watch", "full", trace_every=1, budget=0)
    (theirs, their_seconds), (used, own_seconds) = (
        each("many_graphs", graphs) for each in (plain, ours)
    )
    more = [round((own - other) / 1e6) for own, other in zip(used, theirs, strict=True)]
    yield f"MB more, once captured and as the first graphs run: {more[:12]}", "noted"
    yield (
        f"{graphs} graphs: at most {max(more):+} MB, and "
        f"{(own_seconds - their_seconds) / graphs * 1e3:+.0f} ms for each capture; target 64 MB",
        _verdict(max(more) <= 64 and "LmHead" in ours("outcome")[1]),
    )


# `overhead` needs processes that nothing has instrumented yet.
MEASURES = {each.__name__: each for each in (accuracy, overhead, tokens, memory)}


def rows(bench: Bench) -> Iterator[Row]:
    for name in (each for each in MEASURES if each in bench.options.measure):
        start = time.monotonic()
        try:
            yield from MEASURES[name](bench)
        except Exception:
            yield f"{name} failed: {traceback.format_exc()}", "MISSED"
        yield f"{name} took {time.monotonic() - start:.0f} s", "noted"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=35, help="for graph decode's overhead")
    parser.add_argument("--graphs", type=int, default=200)
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--record", type=Path, help="a .json.gz for the twin's and CUPTI's times")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "this benchmark needs an NVIDIA GPU\n")
    print(f"GPU ({torch.cuda.get_device_name()}, torch {torch.__version__})", flush=True)
    missed = False
    with exporting():
        os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces every start and stop
        os.environ["OTEL_METRIC_EXPORT_INTERVAL"] = "15000"
        with ExitStack() as running:
            workers = [running.enter_context(closing(Worker())) for _ in range(4)]
            for worker in workers:  # they start side by side, and must be quiet before any is timed
                worker("seconds", "graph", 1)
            for finding, verdict in rows(Bench(*workers, options)):
                print(f"  {finding}: {verdict}", flush=True)
                missed |= verdict == "MISSED"
    sys.exit(missed)


if __name__ == "__main__":
    main()
