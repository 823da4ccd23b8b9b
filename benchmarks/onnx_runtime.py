"""What we cost MiniLM on ONNX Runtime, and how true its bricks are. Then ResNet-50 and SmolLM2.

Each of MiniLM's batches has two rows, one of them padded, and is the shortest that takes 4 ms.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download

import otel_opscope as opscope
from benchmarks.exporting import SCRAPE_SECONDS, exporting, free_port
from benchmarks.pairing import Ratio, difference, in_turns, judged, ratio
from otel_opscope.core.ledger import ledger
from otel_opscope.testing import capture

Feed = dict[str, numpy.ndarray]
FILES = {"float": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
NATIVE = onnxruntime.capi._pybind_state.InferenceSession
BARE_RUN = vars(NATIVE)["run"]
SHORTEST_SECONDS, RUNS_A_TURN, WARM_UP_SECONDS = 0.004, 4, 9
PEAKS = {"peak_flops_per_second": 1e11, "peak_bytes_per_second": 1e10}  # any will do
# The peer's categories come from MiniLM's node names, which ours do not.
CATEGORIES = (
    ("Attention", "QuantizeLinear_kernel"),
    ("Norm", "LayerNorm"),
    ("Other", "^/embeddings|output/Add_kernel"),
    ("FFN", r"Gelu|\d/(intermediate|output)/"),
    ("Attention", ""),
)
_SCRAPE = "import sys; from benchmarks.exporting import scrape; scrape(int(sys.argv[1]))"


def minilm(kind: str) -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", FILES[kind])


def load(path: str, threads: int = 1, **settings: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # in another's turn
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(path, options)


def text(*lengths: int) -> Feed:
    mask = numpy.array([numpy.arange(max(lengths)) < each for each in lengths], "int64")
    return {"input_ids": 2000 * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def shortest_length(session: Any) -> int:
    def seconds(length: int) -> float:
        return min(timeit.repeat(partial(session.run, None, text(length, 1)), number=1, repeat=25))

    return next(each for each in itertools.count(4, 2) if seconds(each) >= SHORTEST_SECONDS)


def within(value: float, low: float, high: float) -> str:
    return "met" if low <= value <= high else "MISSED"


def cost(kind: str, threads: int, seconds: float) -> None:
    """With one thread, the arms share a session. A pool is changed for good, so they cannot."""
    arms, port = ("bare", "control", "ours"), free_port()
    if threads == 1:
        sessions = dict.fromkeys(arms, (load(minilm(kind)),))
    else:
        sessions = {arm: tuple(load(minilm(kind), threads) for _ in range(4)) for arm in arms}
    length = shortest_length(sessions["bare"][0])
    feeds = [text(length, each) for each in range(1, length + 1)]
    work = {arm: zip(itertools.cycle(feeds), _in_turn(sessions[arm])) for arm in arms}
    clock = time.thread_time if threads == 1 else time.perf_counter
    opscope.reset()
    opscope.start(port=port, push_metrics=False, **PEAKS)
    for session in sessions["ours"]:
        opscope.instrument(session)
    ours, spent, scrapers = vars(NATIVE)["run"], Counter[str](), list[Any]()

    def turn(arm: str) -> float:
        NATIVE.run = ours if arm == "ours" else BARE_RUN
        runs, start = list(itertools.islice(work[arm], RUNS_A_TURN)), clock()
        for feed, session in runs:
            session.run(None, feed)
        spent[arm] += (taken := clock() - start)
        if spent["ours"] > SCRAPE_SECONDS * (len(scrapers) + 0.5):
            scrapers.append(subprocess.Popen([sys.executable, "-c", _SCRAPE, str(port)]))
            scrapers[-1].wait()
        return taken

    in_turns({"ours": partial(turn, "ours")}, WARM_UP_SECONDS)
    at_first, others = opscope.snapshot().overhead_ns, _our_threads_seconds()
    # Our threads work by the wall clock, so their share is taken while our arm runs alone.
    alone = in_turns({"ours": partial(turn, "ours")}, SCRAPE_SECONDS)
    share = (_our_threads_seconds() - others) / sum(alone["ours"])
    before = opscope.snapshot().overhead_ns
    times = in_turns({arm: partial(turn, arm) for arm in arms}, seconds)
    profile = opscope.snapshot()
    NATIVE.run = ours
    for session in sessions["ours"]:
        opscope.uninstrument(session)
    opscope.shutdown()
    bare = [(a + b) / 2 for a, b in zip(times["bare"], times["control"], strict=True)]
    found = Ratio(*(each + share for each in ratio(times["ours"], bare)))
    control = ratio(times["control"], times["bare"])
    verdict = judged(found, 1.01) if control.low <= 1 <= control.high else "void: see the control"
    run_ms, (row,) = statistics.median(bare) / RUNS_A_TURN * 1e3, profile.steps
    print(f"MiniLM, {kind}, {threads} thread(s), runs of {run_ms:.1f} ms, exporting and scraped")
    print(f"  ours / bare: {found:.4f}; target 1.01: {verdict}\n  control: {control:.4f}")
    counted = (profile.overhead_ns - before) / 1e9 / sum(bare)
    extra = difference(times["ours"], bare).value / RUNS_A_TURN
    print(f"  a plain step adds {extra * 1e6:.0f} µs")
    print(f"  by our overhead counter: {1 + counted:.4f}; our other threads: {share:.4f}")
    print(f"  before that, {at_first / 1e6:.0f} ms in the first {WARM_UP_SECONDS} s")
    print(f"  of {row.count:,} steps, {row.detailed} were detailed, {row.floored_steps:,} floored")


def _in_turn(sessions: tuple[Any, ...]) -> Iterator[Any]:
    return itertools.cycle([each for each in sessions for _ in range(RUNS_A_TURN)])


def _our_threads_seconds() -> float:
    """The processor time of Python's threads other than this one. A pool's are not Python's."""
    others = set(sys._current_frames()) - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in others)


def bricks(title: str, session: Any, feed: Feed, seconds: float) -> Counter[str]:
    """Every fourth step is detailed, and set against the one before. Gives categories' time."""
    plain, summed, by_category = [], [], Counter[str]()
    with capture(trace_every=None, budget=0.0, **PEAKS):
        ledger.governor.detail_every = dict.fromkeys(("forward", "decode"), 4)
        opscope.instrument(session)
        until, before = time.monotonic() + seconds, []
        while time.monotonic() < until or len(plain) < 10:
            session.run(None, feed)
            step = opscope.take_step()
            timed = [each for each in step.regions if each.kind == "brick"]
            if timed and len(before) > 1:  # the one after a detailed step has cold caches
                plain.append(before[-1])
                summed.append(sum(each.self_ns for each in timed))
                for each in timed:
                    by_category[each.category] += each.self_ns
            before = [] if timed else [*before, step.wall_ns]
        rows = opscope.snapshot().bricks
        opscope.uninstrument(session)
    found = ratio(summed, plain, statistics.median)
    floored = sum(row.floored_ns for row in rows) / sum(row.total_ns for row in rows)
    print(f"{title}: a plain step takes {statistics.median(plain) / 1e6:.1f} ms")
    print(f"  bricks / plain step: {found:.3f}; target 0.9 to 1.1: {within(found.value, 0.9, 1.1)}")
    print(f"  in bricks with a floor: {floored:.1%}; target 85%: {within(floored, 0.85, 1)}")
    return by_category


def against_their_profiler(kind: str, feed: Feed, ours: Counter[str], seconds: float) -> None:
    """Its nodes add up to more than a plain run, so we also take that excess evenly off them."""
    with tempfile.TemporaryDirectory() as folder:
        profiled = load(minilm(kind), enable_profiling=True, profile_file_prefix=f"{folder}/peer")
        sessions = {"profiled": profiled, "plain": load(minilm(kind))}
        runs = {name: partial(_thrice, each, feed) for name, each in sessions.items()}
        plain = statistics.median(in_turns(runs, seconds)["plain"])
        events = json.loads(Path(profiled.end_profiling()).read_text())
    times: dict[str, list[float]] = {}
    for event in (each for each in events if each["cat"] == "Node"):
        times.setdefault(event["name"], []).append(event["dur"] / 1e6)
    nodes = {name: statistics.median(each) for name, each in times.items()}
    total = sum(nodes.values())
    print(f"  ONNX Runtime's own profiler, nodes / plain run: {total / plain:.2f}")
    for title, excess in (("as it is", 0), ("less that excess", max(0, total - plain))):
        theirs = Counter[str]()
        for name, each in nodes.items():
            category = next(category for category, words in CATEGORIES if re.search(words, name))
            theirs[category] += each - excess / len(nodes)
        apart = 100 * max(abs(ours[k] / ours.total() - theirs[k] / theirs.total()) for k in theirs)
        print(f"    shares apart, {title}: {apart:.1f} points; target 3: {within(apart, 0, 3)}")


def _thrice(session: Any, feed: Feed) -> float:
    """The last one's time, when the other session's weights have left the caches."""
    return timeit.repeat(partial(session.run, None, feed), number=1, repeat=3)[-1]


def against_eager(session: Any, feed: Feed, model: Any, call: Callable[[], object]) -> None:
    products = re.compile("Projection|LmHead|Linear|Conv|FusedAttention")
    with capture() as seen:
        opscope.instrument(session, "onnx").run(None, feed)
        opscope.instrument(model, "eager")
        call()
        for each in (session, model):
            opscope.uninstrument(each)
    rows = [row for row in seen.profile.bricks if products.search(row.name)]
    ours, eager = (sum(x.flops for x in rows if x.model == name) for name in ("onnx", "eager"))
    found = ours / eager
    print(f"  product FLOPs / eager's: {found:.4f}; target 1%: {within(found, 0.99, 1.01)}")


def of_minilm(seconds: float) -> None:
    import torch
    from transformers import AutoModel, logging

    name = "sentence-transformers/all-MiniLM-L6-v2"
    logging.set_verbosity_error()
    model = AutoModel.from_pretrained(name, add_pooling_layer=False)
    for kind in FILES:
        session = load(minilm(kind))
        length = shortest_length(session)
        for feed in (text(length, length // 2), text(*range(36, 65, 4))):
            title = "MiniLM, {}, {} by {}".format(kind, *feed["input_ids"].shape)
            against_their_profiler(kind, feed, bricks(title, session, feed, seconds), seconds / 3)
            given = {name: torch.tensor(each) for name, each in feed.items()}
            against_eager(session, feed, model, partial(model, **given))


def _exported(model: Any, feed: Feed, axes: dict[str, dict[int, str]], folder: str) -> Any:
    import torch

    given, path = tuple(map(torch.tensor, feed.values())), f"{folder}/model.onnx"
    warnings.simplefilter("ignore")  # of tracing, and of what transformers will rename
    names = {"input_names": list(feed), "dynamic_axes": axes}
    torch.onnx.export(model.eval(), given, path, dynamo=False, opset_version=18, **names)
    return load(path)


def of_resnet(seconds: float) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    feed = {"pixel_values": numpy.ones((1, 3, 224, 224), "float32")}
    with tempfile.TemporaryDirectory() as folder:
        session = _exported(model, feed, {"pixel_values": {0: "batch"}}, folder)
        bricks("ResNet-50, 1 image", session, feed, seconds)
        against_eager(session, feed, model, partial(model, torch.tensor(feed["pixel_values"])))


def of_smollm(seconds: float) -> None:
    import torch
    from transformers import DynamicCache

    from benchmarks import smollm

    class WithCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = smollm.load()

        def forward(self, ids: Any, mask: Any, *past: Any) -> Any:
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(*past[2 * layer : 2 * layer + 2], layer)
            logits = self.inner(ids, mask, past_key_values=cache).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    model, names = WithCache(), [f"past.{at}.{each}" for at in range(30) for each in "kv"]
    feed = {
        "input_ids": numpy.ones((1, 1), "int64"),
        "attention_mask": numpy.ones((1, 65), "int64"),
    }
    feed |= dict.fromkeys(names, numpy.zeros((1, 3, 64, 64), "float32"))
    axes = {"attention_mask": {1: "length"}, **{name: {2: "past"} for name in names}}
    with tempfile.TemporaryDirectory() as folder:
        session = _exported(model, feed, axes, folder)
        bricks("SmolLM2-135M, a decode at 65 tokens", session, feed, seconds)
        given = map(torch.tensor, feed.values())
        against_eager(session, feed, model.inner, partial(model, *given))


COSTS = {"float": ("float", 1), "int8": ("int8", 1), "pool": ("int8", 2)}
BRICKS = {"minilm": of_minilm, "resnet": of_resnet, "smollm": of_smollm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join([*COSTS, *BRICKS])}")
    parser.add_argument("--scale", type=float, default=1, help="of each part's time")
    options = parser.parse_args()
    for part in options.parts or [*COSTS, *BRICKS]:
        if part in COSTS:
            with exporting():
                cost(*COSTS[part], 90 * options.scale)
        else:
            import torch  # only now, so that the costs are those of a process without it

            torch.set_num_threads(1)
            with torch.no_grad():
                BRICKS[part](6 * options.scale)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
