"""What device timing costs a Llama on a GPU, and how true it is, beside torch.profiler."""

import argparse
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import torch

from benchmarks.generation import _sink
from benchmarks.gpu_worker import Worker
from benchmarks.pairing import Ratio, judged, ratio
from otel_opscope.data.vocabulary import identify_brick

STEPS_A_TURN = {"graph": 20, "eager": 4}
TOLERANCES = {"graph": 0.1, "eager": 0.2}
Row = tuple[str, str]  # a finding, and "met", "MISSED" or something else


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def _ratio(worker: Worker, plain: Worker, mode: str, seconds: float, **options: bool) -> Ratio:
    times, until = {worker: [], plain: []}, time.monotonic() + seconds
    while time.monotonic() < until or len(times[plain]) < 4:
        for each in random.sample(list(times), 2):
            own = options if each is worker else {}
            times[each].append(each("seconds", mode, STEPS_A_TURN[mode], **own))
    return ratio(times[worker], times[plain])


def _over(found: Ratio, before: Ratio) -> Ratio:
    """Two processes differ a little, even when neither is instrumented."""
    return Ratio(found.value / before.value, found.low / before.high, found.high / before.low)


def overheads(plain: Worker, ours: Worker, peer: Worker, seconds: float) -> Iterator[Row]:
    for each in (plain, ours, peer):
        for mode, steps in STEPS_A_TURN.items():
            each("seconds", mode, steps)
    before = {mode: _ratio(ours, plain, mode, seconds / 4) for mode in STEPS_A_TURN}
    peer_before = _ratio(peer, plain, "graph", seconds / 12)
    for mode in STEPS_A_TURN:
        ours("watch")
        found = _over(_ratio(ours, plain, mode, seconds), before[mode])
        theirs = _ratio(peer, plain, mode, seconds / 12, profiled=True)
        yield (
            f"{mode} decode: {found:.4f}, with {ours('detailed')} steps detailed and drops "
            f"{ours('dropped')}; torch.profiler {theirs.value:.2f}; target 1.01",
            judged(found, 1.01),
        )
    ours("shut_down")
    found = _over(_ratio(ours, plain, "graph", seconds / 4), before["graph"])
    theirs = _over(_ratio(peer, plain, "graph", seconds / 12), peer_before)
    finding = f"after shutdown: {found:.4f}; torch.profiler {theirs.value:.2f}; target 1.00"
    yield finding, judged(found, 1.005)


def accuracy(mode: str, ours: dict[str, float], truth: dict[str, float]) -> Iterator[Row]:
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


def rows(plain: Worker, ours: Worker, peer: Worker, seconds: float, graphs: int) -> Iterator[Row]:
    yield from overheads(plain, ours, peer, seconds)
    for mode, truth in zip(("eager", "graph"), peer("kernel_ns"), strict=True):
        found, dropped = ours("bricks", mode)
        yield f"{mode} drops: {dropped}", "noted"
        yield from accuracy(mode, found, truth)

    ours("watch", trace_every=2)
    expected, found = plain("tokens"), ours("tokens")
    for name, tokens in expected.items():
        yield f"{name} tokens are identical", _verdict(found[name] == tokens)

    ours("watch", trace_every=1, budget=0)
    (theirs, their_seconds), (used, own_seconds) = (
        each("many_graphs", graphs) for each in (plain, ours)
    )
    yield (
        f"{graphs} graphs: {(used - theirs) / 1e6:+.0f} MB, and "
        f"{(own_seconds - their_seconds) / graphs * 1e3:+.0f} ms for each capture; target 64 MB",
        _verdict(used - theirs <= 64e6),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=50, help="for each main comparison")
    parser.add_argument("--graphs", type=int, default=200)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "this benchmark needs an NVIDIA GPU\n")
    print(f"GPU ({torch.cuda.get_device_name()}, torch {torch.__version__})", flush=True)
    missed = False
    with _sink() as endpoint:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint
        os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
        os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces every start and stop
        os.environ["OTEL_METRIC_EXPORT_INTERVAL"] = "15000"
        with closing(Worker()) as plain, closing(Worker()) as ours, closing(Worker()) as peer:
            for finding, verdict in rows(plain, ours, peer, options.seconds, options.graphs):
                print(f"  {finding}: {verdict}", flush=True)
                missed |= verdict == "MISSED"
    sys.exit(missed)


if __name__ == "__main__":
    main()
