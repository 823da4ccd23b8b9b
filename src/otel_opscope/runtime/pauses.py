"""Cuts our background work into slices, since the serving thread waits while we hold the GIL."""

import time
from collections.abc import Callable

_SLICE_SECONDS, _REST_SECONDS = 0.001, 0.002


def pauses() -> Callable[[], None]:
    """Returns a function to call often in one piece of work. It rests once a slice is used up."""
    rest_at = time.perf_counter() + _SLICE_SECONDS

    def pause() -> None:
        nonlocal rest_at
        if time.perf_counter() > rest_at:
            time.sleep(_REST_SECONDS)
            rest_at = time.perf_counter() + _SLICE_SECONDS

    return pause
