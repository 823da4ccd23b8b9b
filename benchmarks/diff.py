"""Whether `opscope diff` finds a slowed brick in real runs, and stays quiet when none is."""

import argparse
import contextlib
import io
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import otel_opscope as opscope
from benchmarks import smollm
from otel_opscope.cli.main import main as command

# Four of SmolLM2-135M's layers.
CONFIG = LlamaConfig(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=4,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=4096,
    pad_token_id=0,
)
REQUESTS, TOKENS = 6, 32
ONE_BRICK, ALL_BRICKS = 0.1, 0.3
MODULES = {
    "DownProjection": "down_proj",
    "RmsNorm": "input_layernorm",
    "LmHead": "lm_head",
    "QkvProjection": "k_proj",
    "GateProjection": "gate_proj",
}


class Outcome(NamedTuple):
    failed: bool
    first: str
    change: float


def _delay(module: Any, seconds: Callable[[float], float]) -> None:
    """Spins after each call, for a time that may depend on the call's own."""
    start = 0.0

    def note_start(*_: object) -> None:
        nonlocal start
        start = time.perf_counter()

    def spin(*_: object) -> None:
        end = time.perf_counter()
        until = end + seconds(end - start)
        while time.perf_counter() < until:
            pass

    module.register_forward_pre_hook(note_start)
    module.register_forward_hook(spin)


def _slow_one(suffix: str, step_seconds: float, model: Any) -> None:
    modules = [module for name, module in model.named_modules() if name.endswith(suffix)]
    for module in modules:
        _delay(module, lambda _: ONE_BRICK * step_seconds / len(modules))


def _slow_all(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "weight"):
            _delay(module, lambda seconds: ALL_BRICKS * seconds)


def _generate(path: Path, alter: Callable[[Any], None] | None) -> None:
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).eval()
    if alter:
        alter(model)
    opscope.start(trace_every=1)
    opscope.instrument(model)
    for _ in range(REQUESTS):
        smollm.generating(model, TOKENS)()
    opscope.snapshot().save(path)


def _run(path: Path, alter: Callable[[Any], None] | None = None) -> Path:
    """A process that shares only its imports with the others. Its cold steps are kept."""
    child = multiprocessing.get_context("fork").Process(target=_generate, args=(path, alter))
    child.start()
    child.join()
    if child.exitcode:
        raise SystemExit(f"the run for {path.name} failed")
    return path


def _diff(before: Path, after: Path) -> Outcome:
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        status = command(["diff", str(before), str(after), "--format=json", "--fail-over=5"])
    found = json.loads(out.getvalue())
    change = found["change_seconds"] / found["before_seconds"]
    return Outcome(status == 1, found["bricks"][0]["name"], change)


def _tell(what: str, outcomes: list[Outcome]) -> int:
    changes, failed = [each.change for each in outcomes], sum(each.failed for each in outcomes)
    print(
        f"  {what}: the step changed by {min(changes):+.1%} to {max(changes):+.1%}, median "
        f"{statistics.median(changes):+.1%}; --fail-over 5 failed {failed} of {len(outcomes)}"
    )
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the profiles here")
    chosen = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    print(f"Diff (a Llama of 4 layers, {REQUESTS * TOKENS} steps a run)", flush=True)
    unchanged, one, every, named = [], [], [], 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = chosen.keep or Path(scratch)
        for pair in range(chosen.pairs):
            first, second = _run(folder / f"{pair}-a.json"), _run(folder / f"{pair}-b.json")
            unchanged.append(_diff(first, second))
            (steps,) = (row for row in opscope.load(second).steps if row.step == "decode")
            brick, suffix = list(MODULES.items())[pair % len(MODULES)]
            slow = partial(_slow_one, suffix, steps.total_ns / steps.count / 1e9)
            one.append(_diff(second, _run(folder / f"{pair}-one.json", slow)))
            named += one[-1].first == brick
            if pair % 2 == 0:
                every.append(_diff(second, _run(folder / f"{pair}-all.json", _slow_all)))

    allowed = chosen.pairs // 20
    _tell(f"one brick slowed by {ONE_BRICK:.0%} of the step", one)
    verdict = "met" if chosen.pairs - named <= allowed else "MISSED"
    print(f"    named first {named} times; target {chosen.pairs - allowed} or more: {verdict}")
    verdict = "met" if _tell("unchanged", unchanged) <= allowed else "MISSED"
    print(f"    target at most {allowed}: {verdict}")
    _tell(f"every module with weights slowed by {ALL_BRICKS:.0%}", every)


if __name__ == "__main__":
    main()
