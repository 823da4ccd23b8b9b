"""Device time on NVIDIA GPUs. These calls never raise, import torch or start CUDA.

At the level `events`, a detailed step only records events, and a graph is one brick. At `full`,
each op is a brick: a graph is replaced by its *twin*, a copy with events between its bricks
(`capture`, `graphs`, `replays`), and other code runs behind spin kernels (`timeline`).

A replay that is not timed takes no lock and makes no CUDA call of ours. Events are read later, on a
thread of ours, and a step's spans wait for them. The first CUDA error on our side turns device
timing off for good (`state`).

`driver` makes every CUDA call. `parts`, `layout` and `readings` are pure.
"""

import sys

from otel_opscope.engines.interface import guarded


def start() -> None:
    """Notices graph captures and replays from now on, except between `shutdown()` and `start()`."""
    with guarded:
        if getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None):
            from otel_opscope.engines.torch.cuda import watching

            watching.start()


def stop() -> None:
    """Undoes `start`, and frees the twins."""
    with guarded:
        if watching := sys.modules.get(f"{__name__}.watching"):
            watching.stop()
