"""Device time on NVIDIA GPUs. These calls never raise, import torch or start CUDA.

`driver` makes every CUDA call. `parts`, `layout` and `readings` are pure. See docs/guides/gpu.md.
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
