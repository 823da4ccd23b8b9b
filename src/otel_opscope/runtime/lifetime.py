"""The ledger's totals with what resets took out of them, so that no exported counter falls."""

import time
from collections.abc import Callable

from otel_opscope.data.profile import Aggregates
from otel_opscope.timers.ledger import ledger
from otel_opscope.timers.reading import read_profile

_TRIES = 2
_SLICE_SECONDS, _REST_SECONDS = 0.001, 0.002


class Lifetime:
    def __init__(self) -> None:
        self._retired: Aggregates | None = None

    def retire(self, profile: Aggregates) -> None:
        """The caller has held the ledger's lock since it took these out."""
        self._retired = Aggregates.merge([self._retired or Aggregates(), profile])

    def read(self, *, close_up: bool) -> Aggregates:
        """Without the lock, which the serving thread needs. A reset meanwhile means a new try."""
        for _ in range(_TRIES):
            retired, profile = self._retired, read_profile(close_up=close_up, pause=_pauses())
            with ledger.lock:
                if retired is self._retired:
                    break
        else:
            with ledger.lock:
                retired, profile = self._retired, read_profile(close_up=close_up)
        return profile if retired is None else Aggregates.merge([retired, profile])


def _pauses() -> Callable[[], None]:
    """Under the GIL the serving thread waits for as long as we work, so we work in slices."""
    rest_at = time.perf_counter() + _SLICE_SECONDS

    def pause() -> None:
        nonlocal rest_at
        if time.perf_counter() > rest_at:
            time.sleep(_REST_SECONDS)
            rest_at = time.perf_counter() + _SLICE_SECONDS

    return pause
