"""Our overhead for MiniLM on ONNX Runtime, and how true its bricks are. Then ResNet and SmolLM2.

Each of MiniLM's batches has two rows, one of them padded, and is the shortest that takes 4 ms.
Whole requests cannot resolve 1%, so runs are interleaved in one process, under `opscope run`, while
it exports and is scraped. The processor time of our other threads and of the launcher is then
added, as if they had to take it from the runs.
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
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import numpy
import onnx.parser
import onnxruntime
from huggingface_hub import hf_hub_download

import otel_opscope as opscope
from benchmarks.exporting import SCRAPE_SECONDS, exporting, free_port
from benchmarks.pairing import Ratio, difference, in_turns, judged, ratio
from benchmarks.servers import launcher
from otel_opscope.core.ledger import ledger
from otel_opscope.core.patches import held_patches
from otel_opscope.engines.interface import host_now, now
from otel_opscope.engines.onnxruntime import bridge
from otel_opscope.testing import capture

Feed = dict[str, numpy.ndarray]
FILES = {"float": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
NATIVE = onnxruntime.capi._pybind_state.InferenceSession
SHORTEST_SECONDS, RUNS_A_TURN, WARM_UP_SECONDS, LOGGED_SESSIONS = 0.004, 4, 9, 20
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
_TAKE_TURNS = "from benchmarks.onnx_runtime import take_turns; take_turns"


class Turn(NamedTuple):
    seconds: float
    upkeep: float = 0
    """What our own clock says that we took of those."""
    has_rare_work: bool = False
    """Such as a detailed step."""


def minilm(kind: str) -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", FILES[kind])


def load(path: str | bytes, threads: int = 1, spins: bool = True, **settings: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not spins:  # between its runs, which would slow another session's
        options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(path, options)


def text(*lengths: int) -> Feed:
    mask = numpy.array([numpy.arange(max(lengths)) < each for each in lengths], "int64")
    return {"input_ids": 2000 * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def shortest_length(session: Any) -> int:
    def seconds(length: int) -> float:
        return min(timeit.repeat(partial(session.run, None, text(length, 1)), number=1, repeat=25))

    lengths = itertools.count(4, 2)  # each is tried for a while, since the machine has slow spells
    return next(x for x in lengths if all(seconds(x) >= SHORTEST_SECONDS for _ in range(8)))


def within(value: float, low: float, high: float) -> str:
    return "met" if low <= value <= high else "MISSED"


def take_turns(kind: str, threads: int, length: int, seconds: float, port: int) -> None:
    """Runs under `opscope run`, and prints its times. The arms share one session.

    Each run has a new context, as it has in a server's threads.
    """
    session, feeds = load(minilm(kind), threads), [text(length, 1 + x) for x in range(length)]
    work = {arm: itertools.cycle(feeds) for arm in ("bare", "control", "ours")}
    (patch,) = (each for each in held_patches() if str(each).endswith(".InferenceSession.run"))
    clock = time.thread_time if threads == 1 else time.perf_counter
    spent, scrapers = Counter[str](), list[Any]()

    def turn(arm: str) -> Any:
        NATIVE.run = patch.replacement if arm == "ours" else patch._original
        given = list(itertools.islice(work[arm], RUNS_A_TURN))
        detail_ns, upkeep_ns, start = ledger.overhead_ns, now() - host_now(), clock()
        for feed in given:
            copy_context().run(session.run, None, feed)
        spent[arm] += (taken := clock() - start)
        upkeep = (now() - host_now() - upkeep_ns) / 1e9
        found = (
            Turn(taken, upkeep, ledger.overhead_ns > detail_ns) if arm == "ours" else Turn(taken)
        )
        if spent["ours"] > SCRAPE_SECONDS * (len(scrapers) + 0.5):
            scrapers.append(subprocess.Popen([sys.executable, "-c", _SCRAPE, str(port)]))
            scrapers[-1].wait()
        return found

    def others_seconds() -> float:  # the first term is Linux's clock of the launcher's time
        return time.clock_gettime(~os.getppid() << 3 | 2) + _our_threads_seconds()

    def others_share() -> float:
        """They work by the wall clock, so their share is of our arm alone."""
        others, start = others_seconds(), spent["ours"]
        in_turns({"ours": partial(turn, "ours")}, SCRAPE_SECONDS)
        return (others_seconds() - others) / (spent["ours"] - start)

    in_turns({"ours": partial(turn, "ours")}, WARM_UP_SECONDS)
    at_first_ns, young_share = opscope.snapshot().overhead_ns, others_share()
    work.update({arm: itertools.cycle(feeds) for arm in work})  # so that a round has equal work
    turns = in_turns({arm: partial(turn, arm) for arm in work}, seconds)
    print(json.dumps([turns, others_share(), young_share, at_first_ns]))


def steadied(turns: list[Turn], bare: list[Turn]) -> list[float]:
    """The turns' times, without the machine's stalls, which would drown a difference of 1%.

    A stall falls on either arm, so each round's difference is clipped alike on both sides. Our own
    rare work must stay: what we timed is not clipped, nor is a turn with a detailed step.
    """
    apart = [a.seconds - a.upkeep - b.seconds for a, b in zip(turns, bare, strict=True)]
    middle = statistics.median(apart)
    reach = 2 * statistics.median(abs(each - middle) for each in apart)
    # Huber's estimate. Dividing by the share that is not clipped keeps its interval wide enough.
    within_reach = statistics.mean(abs(each - middle) <= reach for each in apart)
    kept = (middle + min(max(each - middle, -reach), reach) / within_reach for each in apart)
    rounds = zip(turns, bare, kept, strict=True)
    return [a.seconds if a.has_rare_work else b.seconds + a.upkeep + each for a, b, each in rounds]


def pools_log_seconds(session: Any, feed: Feed, threads: int, seconds: float) -> Ratio:
    """What a plain run spends on the log that our first profile turns on in its pool.

    It cannot be turned off, and two sessions differ by more than it takes. So we time an entry, in
    a chain of tiny products before and after a profile, and count the entries of the model's run.
    """
    steps = "".join(f"x{at + 1} = MatMul(x{at}, x0)\n" for at in range(256))
    graph = f"chain (float[64, 64] x0) => (float[64, 64] x256) {{ {steps} }}"
    chain = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}')
    source, given = chain.SerializeToString(), {"x0": numpy.eye(64, dtype="float32")}
    other, each_entry = load(source, threads, spins=False), []

    def more_than_other(tried: Any) -> float:
        arms = {each: partial(_last_of, 1, each, given) for each in (tried, other)}
        times = in_turns(arms, seconds / LOGGED_SESSIONS / 2)
        return difference(times[tried], times[other]).value

    for _ in range(LOGGED_SESSIONS):
        before = more_than_other(tried := load(source, threads, spins=False))
        entries = _entries_logged(tried, given)
        each_entry.append((more_than_other(tried) - before) / entries)
    entries = _entries_logged(session, feed)
    return Ratio(*(entries * each for each in difference(each_entry, [0] * LOGGED_SESSIONS)))


def _entries_logged(session: Any, feed: Feed) -> int:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("earlier", "run"):  # the first has all that this thread had logged
            session.run(None, feed, bridge.profiling_to(f"{folder}/{name}"))
        events = json.loads(next(Path(folder).glob("run*")).read_text())
    logs = (each["args"]["thread_scheduling_stats"] for each in events if each["cat"] == "Node")
    return sum(len(each["main_thread"]["block_size"]) for each in logs)


def overhead(kind: str, threads: int, seconds: float) -> None:
    length, port = shortest_length(session := load(minilm(kind), threads, spins=False)), free_port()
    log = Ratio(0, 0, 0)
    if threads > 1:
        log = pools_log_seconds(session, text(length, 1), threads, seconds / 20)
    source = f"{_TAKE_TURNS}{kind, threads, length, seconds, port}"
    peaks = {f"OPSCOPE_{name.upper()}": str(each) for name, each in PEAKS.items()}
    with exporting():
        command = [*launcher(str(port)), sys.executable, "-c", source]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | peaks)
    if done.returncode:
        sys.exit(done.stderr)
    told, share, young_share, at_first_ns = json.loads(done.stdout.partition("\n")[0])
    bare, control, ours = ([Turn(*each) for each in told[x]] for x in ("bare", "control", "ours"))
    bare_times, control_times, our_times = (
        [x.seconds for x in arm] for arm in (bare, control, ours)
    )
    both = _means(bare_times, control_times)
    run_seconds = statistics.median(both) / RUNS_A_TURN
    inside = ratio(_means(steadied(ours, bare), steadied(ours, control)), both)
    found = Ratio(*(a + b / run_seconds + share for a, b in zip(inside, log, strict=True)))
    noise = ratio(steadied(control, bare), bare_times)
    verdict = judged(found, 1.01) if noise.low <= 1 <= noise.high else "void: see the control"
    print(f"MiniLM, {kind}, {threads} thread(s), runs of {run_seconds * 1e3:.1f} ms")
    print(f"  ours / bare: {found:.4f}; target 1.01: {verdict}\n  control: {noise:.4f}")
    print(f"  our threads and launcher: {share:.4f}; the pool's log: {log.value * 1e6:.0f} µs")
    print(f"  the runs alone: {inside.value:.4f}; with the stalls: {ratio(our_times, both):.4f}")
    extra = difference(our_times, bare_times).value / RUNS_A_TURN
    rare = sum(each.has_rare_work for each in ours)
    print(f"  a plain step adds {extra * 1e6:.0f} µs; {rare} of {len(ours):,} turns unclipped")
    print(f"  before that, {at_first_ns / 1e6:.0f} ms in the first {WARM_UP_SECONDS} s")
    print(f"  and {young_share:.4f} for our threads and launcher, while the history was young")


def _means(first: list[float], second: list[float]) -> list[float]:
    return [(a + b) / 2 for a, b in zip(first, second, strict=True)]


def _our_threads_seconds() -> float:
    """The processor time of Python's threads other than this one. A pool's are not Python's."""
    others = set(sys._current_frames()) - {threading.get_ident()}
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in others)


def bricks(
    title: str, session: Any, feed: Feed, seconds: float, peer: Any = None
) -> tuple[Counter[str], float]:
    """Gives categories' time, and a plain step's seconds.

    Every fourth step is detailed, and set against the one before. Then it is the peer's turn.
    """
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
            if timed and peer:
                _last_of(3, peer, feed)
            before = [] if timed else [*before, step.wall_ns]
        rows = opscope.snapshot().bricks
        opscope.uninstrument(session)
    found = ratio(summed, plain, statistics.median)
    floored = sum(row.floored_ns for row in rows) / sum(row.total_ns for row in rows)
    print(f"{title}: a plain step takes {statistics.median(plain) / 1e6:.1f} ms")
    print(f"  bricks / plain step: {found:.3f}; target 0.9 to 1.1: {within(found.value, 0.9, 1.1)}")
    print(f"  in bricks with a floor: {floored:.1%}; target 85%: {within(floored, 0.85, 1)}")
    return by_category, statistics.median(plain) / 1e9


def against_their_profiler(kind: str, session: Any, feed: Feed, seconds: float) -> None:
    """Its nodes add up to more than a plain run, so we also take that excess evenly off them."""
    with tempfile.TemporaryDirectory() as folder:
        profiled = load(minilm(kind), enable_profiling=True, profile_file_prefix=f"{folder}/peer")
        title = "MiniLM, {}, {} by {}".format(kind, *feed["input_ids"].shape)
        ours, plain = bricks(title, session, feed, seconds, profiled)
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


def _last_of(runs: int, session: Any, feed: Feed) -> float:
    """The last run's time. Earlier ones drive another session's weights out of the caches."""
    return timeit.repeat(partial(session.run, None, feed), number=1, repeat=runs)[-1]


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
            against_their_profiler(kind, session, feed, 1.5 * seconds)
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


OVERHEADS = {"float": ("float", 1, 100), "int8": ("int8", 1, 100), "pool": ("int8", 2, 200)}
BRICKS = {"minilm": of_minilm, "resnet": of_resnet, "smollm": of_smollm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join([*OVERHEADS, *BRICKS])}")
    parser.add_argument("--scale", type=float, default=1, help="of each part's time")
    options = parser.parse_args()
    for part in options.parts or [*OVERHEADS, *BRICKS]:
        if part in OVERHEADS:
            kind, threads, seconds = OVERHEADS[part]
            overhead(kind, threads, seconds * options.scale)
        else:
            import torch  # only now, since `take_turns` is to run without it

            torch.set_num_threads(1)
            with torch.no_grad():
                BRICKS[part](6 * options.scale)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
