"""Our overhead on models whose steps are short: a ranker and small Llamas.

Every arm runs the same model object, so that none has a luckier heap. For each turn, our entry and
patches are put in place or taken away. A turn is a few steps, since the machine's speed drifts.
"""

import argparse
import math
import os
import random
import statistics
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, pairwise
from queue import SimpleQueue
from typing import Any

import torch
import transformers
from torch import nn

import otel_opscope as opscope
from benchmarks import smollm
from benchmarks.exporting import SCRAPE_SECONDS, exporting, free_port
from benchmarks.pairing import Ratio, difference, in_turns, judged, ratio
from otel_opscope.core.ledger import ledger
from otel_opscope.core.patches import held_patches
from otel_opscope.core.steps import take_finished
from otel_opscope.engines.torch.compilation import CALL_SLOT

FEW, MANY = 16, 64
# With one, every step would begin cold, where in service the step before has just ended.
TOKENS_A_TURN = 4
RANKER_CALLS_A_TURN = 20
_SCRAPER = """
import sys
from benchmarks.exporting import scrape
for _ in sys.stdin:
    scrape(int(sys.argv[1]))
"""


def ranker() -> nn.Module:
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(512, 512), nn.ReLU())))


def small_llama(layers: int = 2) -> Any:
    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 768}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_attention_heads=4, pad_token_id=0
    )
    return transformers.LlamaForCausalLM(config)


def _layers_for(step_seconds: float) -> int:
    """The most that the small Llama can have, here, before its steps take longer than that."""

    def seconds(layers: int) -> float:
        work = smollm.generating(small_llama(layers).eval(), FEW)
        return statistics.median(timeit.repeat(work, repeat=7, number=1)) / FEW

    return next(each for each in count(2) if seconds(each + 1) > step_seconds)


def _with_clock(original: Callable[..., Any]) -> Callable[..., Any]:
    """The least that a wrapper in Python can do."""
    sums, now = [0, 0], time.perf_counter_ns

    def timed(*args: Any, **kwargs: Any) -> Any:
        start_ns = now()
        result = original(*args, **kwargs)
        sums[0] += now() - start_ns
        sums[1] += 1
        return result

    return timed


class _TimedCriteria(transformers.StoppingCriteriaList):
    __call__ = _with_clock(transformers.StoppingCriteriaList.__call__)


class Arms:
    """Switches one model between `ours`, `wrapper`, and anything else, which is bare."""

    def __init__(self, model: nn.Module, scrape: Callable[[], object]) -> None:
        self.model, self._scrape = opscope.instrument(model.eval()), scrape
        self._slots = {"ours": vars(model)[CALL_SLOT], "wrapper": _with_clock(model._call_impl)}
        self._patches = [each for each in held_patches() if each.purpose == "generate"]
        self._until_scrape = SCRAPE_SECONDS / 2

    def seconds(self, arm: str, work: Callable[[], object]) -> float:
        """This thread's processor time. That of our other threads is added apart."""
        self.select(arm)
        start = time.thread_time()
        work()
        return self.spent(arm, time.thread_time() - start)

    def select(self, arm: str) -> None:
        vars(self.model)[CALL_SLOT] = self._slots.get(arm)

    def spent(self, arm: str, seconds: float) -> float:
        self._until_scrape -= seconds * (arm == "ours")
        if self._until_scrape < 0:
            self._until_scrape += SCRAPE_SECONDS
            self._scrape()
        return seconds

    @contextmanager
    def starting_request(self, arm: str) -> Iterator[None]:
        for patch in self._patches:  # whatever the arm, since changing a class empties its caches
            patch.release()
            if arm == "ours":
                patch.hold()
        if arm == "wrapper":
            make = self.model._get_stopping_criteria
            self.model._get_stopping_criteria = lambda **given: _TimedCriteria(make(**given))
        yield
        vars(self.model).pop("_get_stopping_criteria", None)
        for patch in self._patches if arm != "ours" else ():
            patch.hold()


class Writer(threading.Thread):
    """Generates for ever, in turns. It is its own streamer, which runs between steps."""

    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__(daemon=True)
        self._generate, self._tokens = smollm.generating(model, tokens, streamer=self), tokens
        self._go, self._seconds = SimpleQueue(), SimpleQueue()
        self.start()

    def run(self) -> None:
        torch.set_grad_enabled(False)
        self._wait()
        while True:
            self._written = -1  # the prompt comes first
            self._generate()
            self._pause()

    def turn(self) -> float:
        self._go.put(None)
        return self._seconds.get()

    def put(self, tokens: object) -> None:
        self._written += 1
        if 0 < self._written < self._tokens and self._written % TOKENS_A_TURN == 0:
            self._pause()

    def end(self) -> None:
        pass

    def _pause(self) -> None:
        self._seconds.put(time.thread_time() - self._start)
        self._wait()

    def _wait(self) -> None:
        self._go.get()
        self._start = time.thread_time()


Requests = dict[str, list[list[float]]]


def in_lockstep(arms: Arms, names: tuple[str, ...], tokens: int, seconds: float) -> Requests:
    """The times of each request's turns. The first has its start, and the last its end."""
    writers = [Writer(arms.model, tokens) for _ in names]
    times: Requests = {name: [] for name in names}
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        drawn = list(zip(random.sample(names, len(names)), writers, strict=True))
        for name, writer in random.sample(drawn, len(drawn)):
            arms.select(name)
            with arms.starting_request(name):
                times[name].append([arms.spent(name, writer.turn())])
        for _ in range(tokens // TOKENS_A_TURN - 1):
            for name, writer in random.sample(drawn, len(drawn)):
                arms.select(name)
                times[name][-1].append(arms.spent(name, writer.turn()))
    return times


def _other_threads_seconds() -> float:
    """The processor time of all but those that run the model."""
    writers = [each for each in threading.enumerate() if isinstance(each, Writer)]
    theirs = sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in writers)
    return time.process_time() - time.thread_time() - theirs


@contextmanager
def watched(model: nn.Module, **settings: Any) -> Iterator[Arms]:
    """Another process scrapes us, every 15 s of our arm's own time."""
    port = free_port()
    command = [sys.executable, "-c", _SCRAPER, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as scraper:
        opscope.reset()
        opscope.start(port=port, push_metrics=False, **settings)
        try:
            yield (arms := Arms(model, partial(scraper.stdin.write, b"\n")))
            arms.select("ours")
        finally:
            opscope.uninstrument(model)
            opscope.shutdown()


def _in_microseconds(found: Ratio, steps: int = 1) -> Ratio:
    return Ratio(*(each / steps * 1e6 for each in found))


def _turns(arms: Arms, names: tuple[str, ...], work: Any) -> dict[Any, Callable[[], float]]:
    return {name: partial(arms.seconds, name, work) for name in names}


def plain_forward(seconds: float) -> None:
    given = torch.randn(8, 512)
    with watched(ranker()) as arms:
        names = ("bare", "control", "wrapper", "ours")
        times = in_turns(_turns(arms, names, partial(arms.model, given)), seconds)
    extra = {name: _in_microseconds(difference(times[name], times["bare"])) for name in names[1:]}
    limit = max(20.0, 3 * extra["wrapper"].value)
    print(f"A plain forward step of {statistics.median(times['bare']) * 1e3:.2f} ms, extra µs")
    print(f"  control: {extra['control']:+.1f}\n  a bare wrapper: {extra['wrapper']:+.1f}")
    print(f"  ours: {extra['ours']:+.1f}; target {limit:.0f}: {judged(extra['ours'], limit)}")


def plain_decode(seconds: float) -> None:
    with watched(small_llama()) as arms:
        times = in_lockstep(arms, ("bare", "control", "wrapper", "ours"), MANY, seconds)

    def extra(name: str, peer: str, turns: slice, steps: int = TOKENS_A_TURN) -> Ratio:
        ours, theirs = ([t for each in times[arm] for t in each[turns]] for arm in (name, peer))
        return _in_microseconds(difference(ours, theirs), steps)

    later = slice(FEW // TOKENS_A_TURN, -1)
    step_ms = (
        statistics.median(t for each in times["bare"] for t in each[later]) / TOKENS_A_TURN * 1e3
    )
    print(f"A plain decode step of {step_ms:.2f} ms, extra µs for each token after the first {FEW}")
    print(f"  control: {extra('control', 'bare', later):+.1f}")
    print(f"  bare wrappers: {extra('wrapper', 'bare', later):+.1f}")
    above = extra("ours", "wrapper", later)
    print(f"  ours, above those: {above:+.1f}; target 20: {judged(above, 20)}")
    ends = sum(extra("ours", "bare", turn, 1).value for turn in (slice(1), slice(-1, None)))
    request = ends - 2 * TOKENS_A_TURN * extra("ours", "bare", later).value
    print(f"  a request, beside its steps: {request:+.0f}")


def _alone(arms: Arms, work: Callable[[], object], seconds: float) -> tuple[float, float]:
    """Our other threads' time, and the overhead counter, as shares of a busy model's time."""
    others, counted = _other_threads_seconds(), opscope.snapshot().overhead_ns
    spent = 0.0
    while spent < seconds:
        spent += arms.seconds("ours", work)
    others = _other_threads_seconds() - others
    return others / spent, (opscope.snapshot().overhead_ns - counted) / 1e9 / spent


def everything(title: str, model: Any, work: Any, turns: Any, limit: float, seconds: float) -> None:
    """Our threads work by the wall clock, so their share is taken while the model runs alone."""
    work()
    with watched(model) as arms:
        at_first, _ = _alone(arms, work, SCRAPE_SECONDS)
        others, counted = _alone(arms, work, SCRAPE_SECONDS * min(4, math.ceil(seconds / 60)))
        times = turns(arms, ("bare", "control", "ours"))
        profile = opscope.snapshot()
    bare = [(a + b) / 2 for a, b in zip(times["bare"], times["control"], strict=True)]
    found = Ratio(*(each + others for each in ratio(times["ours"], bare)))
    control = ratio(times["control"], times["bare"])
    verdict = judged(found, limit) if control.low <= 1 <= control.high else "void: see the control"
    print(f"All our overhead on {title}, exporting and scraped")
    print(f"  ours / bare: {found:.4f}; target {limit}: {verdict}\n  control: {control:.4f}")
    print(f"  a bare turn or request takes {statistics.median(bare) * 1e3:.1f} ms")
    print(f"  of which our other threads: {others:.4f}, and {at_first:.4f} in the first 15 s")
    share = counted / (found.value - 1)
    print(f"  by our overhead counter: {1 + counted:.4f}, {share:.0%} of that; target 67%")
    steps = sum(row.count for row in profile.steps)
    print(f"  {sum(row.detailed for row in profile.steps)} of {steps:,} steps were detailed")


def whole_ranker(seconds: float) -> None:
    model, given = ranker(), torch.randn(8, 512)

    def calls() -> None:
        for _ in range(RANKER_CALLS_A_TURN):
            model(given)

    def turns(arms: Arms, names: tuple[str, ...]) -> dict[str, list[float]]:
        return in_turns(_turns(arms, names, calls), seconds)

    everything("the ranker", model, calls, turns, 1.03, seconds)


def whole_llama(seconds: float, layers: int = 2) -> None:
    def turns(arms: Arms, names: tuple[str, ...]) -> dict[str, list[float]]:
        times = in_lockstep(arms, names, FEW, seconds)
        return {name: list(map(sum, times[name])) for name in names}

    model, title = small_llama(layers), f"a Llama of {layers} layers, at {FEW} tokens a request"
    everything(title, model, smollm.generating(model, FEW), turns, 1.01, seconds)


def five_ms_llama(seconds: float) -> None:
    whole_llama(seconds, _layers_for(0.005))


def detailed_step(seconds: float) -> None:
    """A third of the steps are detailed. A streamer's clock readings lie between two steps."""
    stamps: list[tuple[float, str, float]] = []

    class Stamping:
        def put(self, tokens: object) -> None:
            ended = time.thread_time()
            step = take_finished()
            level = "plain" if not (step and step.is_due) else "detailed" if step.weight else "due"
            stamps.append((ended, level, time.thread_time()))

        def end(self) -> None:
            pass

    plain, detailed = [], []
    with watched(smollm.load(), budget=0.0) as arms:
        ledger.governor.detail_every["decode"] = 3
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            stamps.clear()
            smollm.generating(arms.model, MANY, streamer=Stamping())()
            steps = [(b[1], b[0] - a[2]) for a, b in pairwise(stamps[3:])]
            for neighbours in map(dict, zip(steps[::2], steps[1::2], strict=False)):
                if neighbours.keys() == {"plain", "detailed"}:
                    plain.append(neighbours["plain"])
                    detailed.append(neighbours["detailed"])
    found = ratio(detailed, plain)
    print(
        f"A detailed step of SmolLM2, whose plain one takes {statistics.median(plain) * 1e3:.0f} ms"
    )
    print(f"  detailed / plain: {found:.3f}; target 1.05: {judged(found, 1.05)}")


PARTS = {
    "forward": (plain_forward, 15),
    "decode": (plain_decode, 60),
    "ranker": (whole_ranker, 60),
    "llama": (whole_llama, 480),
    "5ms": (five_ms_llama, 480),
    "detailed": (detailed_step, 180),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--scale", type=float, default=1, help="of each part's time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    with exporting():
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # or a turn may find cold caches
        for part, seconds in map(PARTS.__getitem__, options.parts or PARTS):
            part(seconds * options.scale)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
