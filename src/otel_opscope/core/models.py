"""A model as an engine sees it: what its steps, requests and load are counted under."""

from collections.abc import Iterable

from otel_opscope.core.label_sets import EngineLoad
from otel_opscope.core.ledger import ledger
from otel_opscope.core.requests import Request, open_request
from otel_opscope.core.sites import PHASE, named_site
from otel_opscope.core.steps import StepCounter, new_counter, open_step

_replaced: dict[str, str] = {}  # by the `model_name` that took its place
ledger.on_shutdown.append(_replaced.clear)


def chosen_name(found: str) -> str:
    """Gives the label for a model that we found, which the setting `model_name` may replace.

    It replaces the first name that is found, wherever that is found again. Other models keep their
    own, since sums of different models under one name would mean nothing.
    """
    wanted = ledger.settings.model_name
    return wanted if wanted and _replaced.setdefault(wanted, found) == found else found


class Model:
    def __init__(self, name: str) -> None:
        self.name = name
        self._counters: dict[str, StepCounter] = {}

    def steps(self, kind: str) -> StepCounter:
        """Gives the counter for a kind of step. Keep it: it stays good across resets and forks."""
        counters = self._counters
        return counters.get(kind) or counters.setdefault(kind, new_counter(self.name, kind))

    def request(
        self,
        operation: str = "text_completion",
        *,
        parent: object = None,
        start_ns: int | None = None,
        waiting: bool = False,
    ) -> Request:
        """Opens a request. `parent` is the span context of wherever it was handed over from."""
        return Request((operation, "self_hosted", self.name), waiting, start_ns, parent, True)

    def note_steps_elsewhere(self) -> None:
        """Notes that other models' steps serve its requests, so it has no time between steps."""
        with ledger.lock:
            ledger.activity(self.name).has_steps_elsewhere = True

    def add_time_between_steps(self, ns: int) -> None:
        """Counts that time for an engine that tells of its steps late, so our clock cannot say."""
        with ledger.lock:
            activity = ledger.activity(self.name)
            activity.has_steps_elsewhere = True
            activity.told_between_steps_ns += ns

    def add_phase(self, name: str, kind: str, ns: int) -> None:
        """Counts work that goes with one step of that kind, inside it or not."""
        if ledger.enabled:
            sums = ledger.regions.get((PHASE, (self.name, kind, name)))
            (sums or ledger.resolve(ledger.scope(self.name, kind), named_site(PHASE, name))).add(ns)

    def add_output(self, tokens: int, sequences: int) -> None:
        """Counts what the open request wrote, once it is known that the caller gets it."""
        if step := open_step():  # they all ran inside it
            step.imply_tokens(0, tokens)
        elif ledger.enabled:
            with ledger.lock:
                has_decoded = (self.name, "decode") in ledger.scopes
                first = min(tokens, sequences) if has_decoded else tokens
                for kind, written in (("prefill", first), ("decode", tokens - first)):
                    if written:
                        ledger.scope(self.name, kind).add_more(output_tokens=written)
            if (request := open_request()) and not request.counts_own_tokens:
                request.count_tokens(0, tokens, sequences, None)

    def load(
        self,
        *,
        active: int | None = None,
        waiting: int | None = None,
        cache_used: float | None = None,
        preempted: int | None = None,
    ) -> None:
        """Takes what a scheduler says of its queue and cache. Several of one name add up.

        `active` includes `waiting`, and both stand in for the requests that we count ourselves.
        With `active` alone, how many wait is unknown. `cache_used` is a share of 1, and `preempted`
        is how many since the last report.
        """
        if not ledger.enabled:
            return
        with ledger.lock:
            activity = ledger.activity(self.name)
            activity.engines[id(self)] = EngineLoad(active, waiting, cache_used)
            if preempted is not None:
                activity.preemptions = (activity.preemptions or 0) + preempted

    def unload(self) -> None:
        """Withdraws the last `load`, once the model's scheduler has stopped."""
        with ledger.lock:
            if activity := ledger.activities.get(self.name):
                activity.engines.pop(id(self), None)

    def note_waste(self, standing: Iterable[str], seen: Iterable[str]) -> None:
        """Notes wasteful settings: `standing` ones hold until the next note, `seen` ones stay."""
        with ledger.lock:
            ledger.close_ups.note_waste(self.name, standing, seen)
