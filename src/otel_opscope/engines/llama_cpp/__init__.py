"""llama.cpp. A library in native/ tells what happens in it, and `replay` counts that afterwards.

`opscope run` imports this before every command, so it imports next to nothing.
"""

from pathlib import Path

MISSING = (
    "llama.cpp cannot be timed, as our library for it was not built. It needs Linux on x86-64 or "
    "ARM64, and a C compiler when otel-opscope is installed"
)


def library_path() -> Path | None:
    return min(Path(__file__).with_name("native").glob("_hooks*.so"), default=None)
