"""The overhead of a request and its phases, on a MiniLM reranker that scores one short pair."""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
import transformers
from sentence_transformers import CrossEncoder
from torch import nn

from benchmarks.exporting import exporting
from benchmarks.pairing import Ratio, difference, in_turns, judged, ratio
from benchmarks.steps import watched
from otel_opscope.core.patches import held_patches

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIR = ("How many people live in Berlin?", "Berlin has about three and a half million people.")
CALLS_A_TURN = 4


def measure(title: str, model: nn.Module, call: Callable[[], object], seconds: float) -> None:
    """`steps` has the model instrumented, and the library's methods as they were."""
    with watched(model) as arms:
        patches = [each for each in held_patches() if each.purpose == title]

        def turn(arm: str) -> float:
            for patch in patches:  # whatever the arm, since changing a class empties its caches
                patch.release()
                if arm == "ours":
                    patch.hold()
            timed = "ours" if arm == "steps" else arm
            spent = arms.seconds(timed, lambda: [call() for _ in range(CALLS_A_TURN)])
            for patch in patches if arm != "ours" else ():
                patch.hold()
            return spent / CALLS_A_TURN

        names = ("bare", "control", "steps", "ours")
        times = in_turns({name: partial(turn, name) for name in names}, seconds)
    extra = Ratio(*(each * 1e6 for each in difference(times["ours"], times["steps"])))
    found, control = ratio(times["ours"], times["bare"]), ratio(times["control"], times["bare"])
    verdict = judged(found, 1.01) if control.low <= 1 <= control.high else "void: see the control"
    print(f"A call of {statistics.median(times['bare']) * 1e3:.1f} ms through {title}")
    print(f"  its request and phases, µs: {extra:+.0f}")
    print(f"  ours / bare, on the calling thread: {found:.4f}; target 1.01: {verdict}")
    print(f"  control: {control:.4f}", flush=True)


def main() -> None:
    seconds = float(sys.argv[1]) if sys.argv[1:] else 120
    torch.set_num_threads(1)
    ranker, pipe = CrossEncoder(MODEL), transformers.pipeline("text-classification", MODEL)
    with exporting():
        measure("sentence_transformers", ranker, lambda: ranker.predict([PAIR]), seconds)
        classify = {"text": PAIR[0], "text_pair": PAIR[1]}
        measure("transformers pipelines", pipe.model, partial(pipe, classify), seconds)


if __name__ == "__main__":
    main()
