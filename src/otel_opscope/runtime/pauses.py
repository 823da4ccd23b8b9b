"""Under the GIL the serving thread waits for as long as we work, so we work in slices."""

import time
from collections.abc import Callable

_SLICE_SECONDS, _REST_SECONDS = 0.001, 0.002


def pauses() -> Callable[[], None]:
    """What to call often during one piece of work. It rests once a slice is used up."""
    rest_at = time.perf_counter() + _SLICE_SECONDS

    def pause() -> None:
        nonlocal rest_at
        if time.perf_counter() > rest_at:
            time.sleep(_REST_SECONDS)
            rest_at = time.perf_counter() + _SLICE_SECONDS

    return pause
