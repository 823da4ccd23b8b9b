"""Details many early steps for `opscope run --report`, and keeps each kind's cold first apart."""

from collections import Counter
from typing import Any

from otel_opscope.core.governor import Governor
from otel_opscope.core.ledger import ledger
from otel_opscope.core.reading import read_profile
from otel_opscope.core.steps import Step
from otel_opscope.data.profile import Aggregates

# Up to so many steps of a kind, one in so many is detailed. After that the budget decides.
_DETAIL_EVERY = {9: 1, 137: 4}
_BY_STEP = ("steps", "bricks", "thunks", "phases", "kernels")


class WarmUp:
    def __init__(self) -> None:
        self.profile = Aggregates()
        """The first step of each model and kind."""
        self._ended: Counter[tuple[str, str]] = Counter()

    def step_ended(self, step: Step, governor: Governor) -> None:
        labels = (step.scope.model, step.scope.kind)
        with ledger.lock:
            self._ended[labels] += 1
            ended = self._ended[labels]
            if ended == 1:
                self.profile = Aggregates.merge(
                    [self.profile, only(read_profile(close_up=False), {labels})]
                )
            every = next((n for until, n in _DETAIL_EVERY.items() if ended < until), None)
            if every:
                governor.detail_every[step.scope.kind], step.scope.countdown = every, 1
            else:
                governor.detail_every.pop(step.scope.kind, None)


def only(profile: Aggregates, kinds: set[tuple[str, str]]) -> Aggregates:
    """The rows of these models' kinds of step."""
    tables: dict[str, Any] = {
        table: tuple(row for row in getattr(profile, table) if (row.model, row.step) in kinds)
        for table in _BY_STEP
    }
    return Aggregates(**tables)
