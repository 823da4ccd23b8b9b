"""The ledger's totals with what resets took out of them, so that no exported counter falls."""

from otel_opscope.core.ledger import ledger
from otel_opscope.core.reading import read_profile
from otel_opscope.data.profile import Aggregates
from otel_opscope.runtime.pauses import pauses

_TRIES = 2


class Lifetime:
    def __init__(self) -> None:
        self._retired: Aggregates | None = None

    def retire(self, profile: Aggregates) -> None:
        """Keeps what a reset took out. The caller has held the ledger's lock since it did that."""
        self._retired = Aggregates.merge([self._retired or Aggregates(), profile])

    def read(self, *, close_up: bool) -> Aggregates:
        """Reads the totals without the lock, which steps need. After a reset it tries again."""
        for _ in range(_TRIES):
            retired, pause = self._retired, pauses()
            profile = read_profile(close_up=close_up, pause=pause)
            pause()  # or our last slice would run on into the caller's first
            with ledger.lock:
                if retired is self._retired:
                    break
        else:
            with ledger.lock:
                retired, profile = self._retired, read_profile(close_up=close_up)
        return profile if retired is None else Aggregates.merge([retired, profile])
