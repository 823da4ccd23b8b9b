"""Our overhead on SmolLM2's generation, beside that of torch.profiler and of a span per module.

Forked workers share the weights and one CPU, and take turns of one step in random order. Two are
uninstrumented: their mean is the peer, and their ratio is the control. Totals are compared from
the first instrumented step on, so they hold the credit for early steps.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import otel_opscope as opscope
from benchmarks import smollm
from benchmarks.exporting import SCRAPE_SECONDS, exporting, free_port, get, scrape
from benchmarks.lockstep import TOKENS, Arm, Worker
from benchmarks.pairing import interleave, ratio
from otel_opscope.runtime import history, server

LARGE_BUDGET = 0.2


class Plain(Arm):
    def prepare(self, model: Any) -> None:
        """Thawing wakes idle threads, as service never does. So the control has them too."""
        server.History = partial(history.History, clock=lambda: 0.0)  # no reading is ever due
        opscope.start(port=0, push_metrics=False)


class Watched(Arm):
    def __init__(self, **settings: float) -> None:
        self.port, self._settings = free_port(), settings

    def prepare(self, model: Any) -> None:
        # By the wall clock it would also be read for the time that the worker is frozen.
        server.History = partial(history.History, clock=time.process_time)
        opscope.start(port=self.port, push_metrics=False, **self._settings)
        opscope.instrument(model)

    def figures(self) -> dict[str, float]:
        profile = opscope.snapshot()
        return {
            "overhead": profile.overhead_ns / 1e9,
            "detailed": sum(row.detailed for row in profile.steps),
            "dropped": sum(row.count for row in profile.dropped),
        }


class Profiled(Arm):
    def around_generation(self) -> AbstractContextManager[object]:
        os.environ["KINETO_LOG_LEVEL"] = "6"  # or it announces every start and stop
        return torch.profiler.profile(record_shapes=True, with_flops=True)


class SpanPerModule(Arm):
    def prepare(self, model: Any) -> None:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        tracer = provider.get_tracer("peer")
        for name, module in model.named_modules():
            if name:  # `generate` reads the signature of the root's forward
                module.forward = tracer.start_as_current_span(name)(module.forward)


def _compare(
    model: Any, arms: dict[str, Arm], seconds: float, title: str
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Each arm's step times, and the figures of the one called `ours`, which is also scraped."""
    with ThreadPoolExecutor(1) as scraper, ExitStack() as running:
        workers = {name: running.enter_context(Worker(model, arm)) for name, arm in arms.items()}
        turns = {name: worker.step for name, worker in workers.items()}
        if not isinstance(ours := arms.get("ours"), Watched):
            return interleave(turns, seconds, title), {}
        scrapes, own_seconds = [], 0.0

        def scraped_step() -> None:
            nonlocal own_seconds
            if own_seconds >= SCRAPE_SECONDS * (len(scrapes) + 0.5):
                scrapes.append(scraper.submit(scrape, ours.port))
            start = time.perf_counter()
            workers["ours"].step()
            own_seconds += time.perf_counter() - start

        times = interleave({**turns, "ours": scraped_step}, seconds, title)
        answered = sum(bool(each.result()) for each in scrapes if each.done())
        return times, {**workers["ours"].figures(), "scrapes": answered}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=480, help="for the main comparison")
    parser.add_argument("--no-peers", action="store_true", help="end after that")
    seconds = (options := parser.parse_args()).seconds
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    model = smollm.load()
    print(
        f"Generation (SmolLM2-135M, {TOKENS} tokens a request, exporting and scraped)", flush=True
    )
    with exporting() as endpoint:
        arms = {"plain": Plain(), "again": Plain(), "ours": Watched()}
        times, own = _compare(model, arms, seconds, "default settings")
        plain = [(a + b) / 2 for a, b in zip(times["plain"], times["again"], strict=True)]
        found, control = ratio(times["ours"], plain), ratio(times["again"], times["plain"])
        verdict = "met" if found.value <= 1.01 else "MISSED"
        print(f"  opscope / uninstrumented: {found:.4f}; target for the estimate 1.01: {verdict}")
        print(f"  control, uninstrumented twice: {control:.4f}")
        print(f"  by our overhead counter: {1 + own['overhead'] / sum(plain):.4f}")
        print(
            f"  {len(plain):,} steps each at {len(plain) / sum(plain):.1f} tok/s; "
            f"{own['detailed']} detailed, {int(get(endpoint)) / 1e3:,.0f} kB of spans, "
            f"{own['scrapes']} scrapes, {own['dropped']} drops",
            flush=True,
        )
        if options.no_peers:
            return

        arms = {"plain": Plain(), "ours": Watched(budget=LARGE_BUDGET)}
        times, own = _compare(model, arms, seconds / 8, f"a budget of {LARGE_BUDGET}")
        print(
            f"  at a budget of {LARGE_BUDGET}: {ratio(times['ours'], times['plain']):.3f}; "
            f"by our overhead counter: {1 + own['overhead'] / sum(times['plain']):.3f}",
            flush=True,
        )

        peers = {"torch.profiler": Profiled(), "a span per module": SpanPerModule()}
        times, _ = _compare(model, {"plain": Plain(), **peers}, seconds / 8, "peers")
        for name in peers:
            print(f"  {name} / uninstrumented: {ratio(times[name], times['plain']):.2f}")


if __name__ == "__main__":
    main()
