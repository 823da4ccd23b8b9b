"""Times llama.cpp, in its own programs and in llama-cpp-python.

A small C library in native/ runs inside llama.cpp's process. It redirects some of llama.cpp's
calls, and writes times, counts and shapes into shared memory, the `ring`. `replay` reads those
events afterwards and counts steps, tokens and requests, and `details` makes bricks of them. The
reader is the launcher of `opscope run`, or for llama-cpp-python the calling thread (`bindings`).

The program never waits for the reader: steps that do not fit in the ring are counted as dropped.
The library is built without llama.cpp's headers, so it checks each layout before relying on it. On
a release that it does not understand it gives steps only, or nothing, and says so once. Static
builds cannot be reached, nor other bindings that load llama.cpp after they start.

`opscope run` imports this module before every command, so it imports next to nothing.
"""

from pathlib import Path

MISSING = (
    "llama.cpp cannot be timed, as our library for it was not built. It needs Linux on x86-64 or "
    "ARM64, and a C compiler when otel-opscope is installed"
)


def library_path() -> Path | None:
    return min(Path(__file__).with_name("native").glob("_hooks*.so"), default=None)
