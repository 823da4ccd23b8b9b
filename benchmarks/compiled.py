"""Bricks inside SmolLM2 under torch.compile: their overhead, and how true they are."""

import argparse
import os
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch._inductor.async_compile import shutdown_compile_workers
from torch._inductor.codecache import PyCodeCache
from torch.utils.flop_counter import FlopCounterMode

import otel_opscope as opscope
from benchmarks import generation, smollm
from benchmarks.exporting import exporting
from benchmarks.lockstep import TOKENS
from benchmarks.pairing import judged, ratio
from otel_opscope.testing import capture

_PEAKS = {"peak_flops_per_second": 1e12, "peak_bytes_per_second": 1e11}
_FORWARD = "the forward"
_Range = torch._C._profiler._RecordFunctionFast


def compiled_model() -> tuple[Any, int]:
    """With the FLOPs of a generation's products, as torch counts them before it is compiled."""
    model = smollm.load()
    model.generation_config.cache_implementation = "static"
    model.generation_config.max_cache_len = smollm.PROMPT.numel() + TOKENS
    with FlopCounterMode(display=False) as counter:
        smollm.generating(model, TOKENS)()
    model.forward = torch.compile(model.forward, dynamic=False)
    start = time.monotonic()
    smollm.generating(model, 4)()
    shutdown_compile_workers()  # before we fork
    print(f"  compiled, or loaded from the cache, in {time.monotonic() - start:.0f} s", flush=True)
    return model, counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def _overhead(model: Any, seconds: float) -> None:
    with exporting():
        arms = {"plain": generation.Plain(), "again": generation.Plain()}
        arms["ours"] = generation.Watched()
        times, own = generation._compare(model, arms, seconds, "default settings")
    plain = [(a + b) / 2 for a, b in zip(times["plain"], times["again"], strict=True)]
    found = ratio(times["ours"], plain)
    print(f"  opscope / uninstrumented: {found:.4f}; target 1.01: {judged(found, 1.01)}")
    later = ratio(times["ours"][TOKENS:], plain[TOKENS:])
    print(f"    after the first request, which has the credit for early steps: {later:.4f}")
    print(f"    control, uninstrumented twice: {ratio(times['again'], times['plain']):.4f}")
    print(
        f"    by our overhead counter: {1 + own['overhead'] / sum(plain):.4f}; {len(plain):,} steps"
        f" each of {1e3 * statistics.mean(plain):.1f} ms, {own['detailed']} detailed,"
        f" {own['scrapes']} scrapes, {own['dropped']} drops"
    )


class _Taking(list[opscope.TakenStep]):
    """A streamer, which is called after each step."""

    def put(self, tokens: object) -> None:
        if (step := opscope.take_step()) and step.kind == "decode":
            self.append(step)

    def end(self) -> None:
        pass


def _sum_of_bricks(model: Any, requests: int) -> None:
    steps = _Taking()
    with capture(trace_every=2, **_PEAKS):
        for _ in range(requests):
            smollm.generating(model, TOKENS, streamer=steps)()
    pairs = [
        (sum(each.self_ns for each in detailed.regions), plain.wall_ns)
        for plain, detailed in pairwise(steps)
        if detailed.regions and not plain.regions
    ]
    found = ratio(*zip(*pairs, strict=True))
    verdict = "met" if found.low >= 0.9 and found.high <= 1.1 else "MISSED"
    print(f"  a detailed step's bricks / a plain step: {found:.3f}; target 0.9 to 1.1: {verdict}")


@contextmanager
def _shown_to_the_profiler(model: Any) -> Iterator[None]:
    """By itself it sees no fused kernel, unless the model is compiled for it."""

    def ranged(name: str, target: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _Range(name):
                return target(*args, **kwargs)

        return call

    scopes = [vars(each) for each in PyCodeCache.modules]
    kernels = [(names, name, names[name]) for names in scopes for name in names if "cpp_f" in name]
    for names, name, kernel in kernels:
        names[name] = ranged(name, kernel)
    model._compiled_call_impl = ranged(_FORWARD, model._call_impl)
    yield
    model._compiled_call_impl = None
    for names, name, kernel in kernels:
        names[name] = kernel


def _category_of(event: Any, config: Any) -> str | None:
    """By the widths of a product, and by the words in a kernel's name."""
    if event.name == "aten::mm":
        sizes = {size for shape in event.input_shapes[:2] for size in shape}
        if config.vocab_size in sizes:
            return None
        return "FFN" if config.intermediate_size in sizes else "Attention"
    words = {"Norm": "^cpp_.*rsqrt", "FFN": "^cpp_.*silu", "Attention": "attention|^cpp_.*view"}
    return next((name for name, each in words.items() if re.search(each, event.name)), None)


def _profiled_shares(model: Any) -> dict[str, float]:
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or it announces every start and stop
    with _shown_to_the_profiler(model), torch.profiler.profile(record_shapes=True) as profiler:
        smollm.generating(model, 8)()
    forwards = [each for each in profiler.events() if each.name == _FORWARD][1:]
    times, waiting = Counter[str](), list(forwards)
    while waiting:
        if category := _category_of(event := waiting.pop(), model.config):
            times[category] += event.cpu_time_total
        else:
            waiting += event.cpu_children
    whole = sum(each.cpu_time_total for each in forwards)
    return {**{k: v / whole for k, v in times.items()}, "Other": 1 - times.total() / whole}


def _shares(model: Any, rounds: int) -> None:
    gaps: dict[str, list[tuple[float, float]]] = {}
    for _ in range(rounds):
        with capture(**_PEAKS) as seen:
            smollm.generating(opscope.instrument(model), 8)()
        opscope.uninstrument(model)
        ours = Counter[str]()
        for row in seen.profile.bricks:
            ours[row.category] += row.total_ns * (row.step == "decode" and row.name != "Sampling")
        for name, theirs in _profiled_shares(model).items():
            gaps.setdefault(name, []).append((100 * ours[name] / ours.total(), 100 * theirs))
    print("  shares of a decoding forward, ours and torch.profiler's; target within 3 points:")
    for name, pairs in sorted(gaps.items()):
        mine, peer = map(statistics.mean, zip(*pairs, strict=True))
        error = 2 * statistics.stdev(a - b for a, b in pairs) / len(pairs) ** 0.5
        verdict = "met" if abs(mine - peer) <= 3 else "MISSED"
        print(f"    {name}: {mine:.1f}%, {peer:.1f}%; {mine - peer:+.1f} ± {error:.1f}: {verdict}")


def _costs(model: Any, eager_flops: int) -> None:
    with capture(**_PEAKS) as seen:
        smollm.generating(model, TOKENS)()
    bricks = seen.profile.bricks
    flops = sum(row.flops or 0 for row in bricks if row.name.endswith(("Projection", "Head")))
    verdict = "met" if abs(flops / eager_flops - 1) <= 0.01 else "MISSED"
    print(f"  FLOPs of products: {flops:,}; eager, by torch: {eager_flops:,}; to 1%: {verdict}")
    decoding = [row for row in bricks if row.step == "decode"]
    whole_ns = sum(row.total_ns for row in decoding)
    share = sum(row.costed_ns or 0 for row in decoding) / whole_ns
    verdict = "met" if share >= 0.85 else "MISSED"
    print(f"  decoding time in bricks with a floor: {share:.1%}; target 85%: {verdict}")
    rest = (f"{x.name} {x.total_ns / whole_ns:.1%}" for x in decoding if not x.costed_ns)
    print(f"    without: {', '.join(rest)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=480, help="for the overhead")
    parser.add_argument("--overhead-only", action="store_true", help="end after that")
    seconds = (options := parser.parse_args()).seconds
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    print("Compiled generation (SmolLM2-135M, Inductor, a static cache)", flush=True)
    model, eager_flops = compiled_model()
    if seconds:
        _overhead(model, seconds)
    if options.overhead_only:
        return
    os.environ["OTEL_SDK_DISABLED"] = "true"  # a span for every kernel would slow the steps
    opscope.instrument(model)
    _sum_of_bricks(model, requests=4)
    _costs(model, eager_flops)
    _shares(model, rounds=6)


if __name__ == "__main__":
    main()
