"""A recording's overhead on a generating server, against the seconds before and after it."""

import argparse
import json
import random
import time
from collections.abc import Callable
from urllib.request import ProxyHandler, Request, build_opener

import torch

import otel_opscope as opscope
from benchmarks import smollm
from benchmarks.exporting import exporting, free_port, get
from benchmarks.pairing import judged, ratio
from benchmarks.steps import small_llama
from otel_opscope.data.difference import since

TOKENS = 32


def _post(url: str) -> None:
    build_opener(ProxyHandler({})).open(Request(url, method="POST")).close()


def _seconds(work: Callable[[], object]) -> float:
    """This thread's processor time, which leaves out the readings at a window's two ends."""
    start = time.thread_time()
    work()
    return time.thread_time() - start


def _measure(title: str, model: torch.nn.Module, requests: int, seconds: float) -> None:
    """A turn is so many requests, which take a second or two."""
    opscope.start(port=(port := free_port()))
    url, generate = f"http://127.0.0.1:{port}/record", smollm.generating(model, TOKENS)
    opscope.instrument(model.eval())
    generate()
    times: dict[str, list[float]] = {"recorded": [], "usual": [], "control": []}
    before, until = opscope.snapshot(), time.monotonic() + seconds
    while time.monotonic() < until:
        for arm in random.sample(list(times), len(times)):
            if arm == "recorded":
                _post(f"{url}?seconds=300")
            times[arm].append(_seconds(lambda: [generate() for _ in range(requests)]))
            if arm == "recorded":
                _post(f"{url}?stop")
                while json.loads(get(url))["seconds_left"] is not None:
                    time.sleep(0.005)
    counted = sum(row.recording_ns for row in since(opscope.snapshot(), before).steps) / 1e9
    window = opscope.load(f"{url}/profile").steps
    opscope.shutdown()
    found = ratio(times["recorded"], times["usual"])
    print(f"{title}: recorded / usual {found:.3f}; at most 1.10: {judged(found, 1.10)}")
    print(f"  control {ratio(times['control'], times['usual']):.3f}")
    print(f"  by our counter {1 + counted / (sum(times['recorded']) - counted):.3f}")
    detailed, steps = (sum(getattr(row, name) for row in window) for name in ("detailed", "count"))
    print(f"  the last recording detailed {detailed} of {steps} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="for each model")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    with exporting():
        _measure("two-layer Llama", small_llama(), 25, seconds)
        _measure("SmolLM2", smollm.load(), 1, seconds)


if __name__ == "__main__":
    main()
