"""Counts callers' requests. To vLLM each sample of a prompt is a request; to us, a sequence.

Stop strings are found by the front end, so the tokens that the engine writes before it hears of one
are counted too. Beam search reaches the engine as many requests of one token.
"""

from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

from otel_opscope.engines.interface import Model, now
from otel_opscope.engines.scheduler import Scheduler, Sequence, open_queued_request
from otel_opscope.engines.vllm.arrivals import take_label
from otel_opscope.engines.vllm.batches import features

# vLLM's own name for the failure, of which it gives no type.
_FAILED = "FINISHED_ERROR"
# An abort has none here: the front end also aborts a request in which it finds a stop string.
_REASONS = {
    "FINISHED_STOPPED": "stop",
    "FINISHED_LENGTH_CAPPED": "length",
    "FINISHED_IGNORED": "length",
    "FINISHED_REPETITION": "repetition",
    _FAILED: "error",
}
_outputs_of, _id_of, _tokens_of, _reason_of = map(
    attrgetter, ("outputs", "request_id", "new_token_ids", "finish_reason")
)
_COMPLETE = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")


class Requests(Scheduler):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self._theirs: dict[str, Any] = {}
        self.prefill_lengths: dict[str, int] = {}
        """The lengths of those in prefill. After a preemption, their output is read again too."""
        self._unreported: dict[str, int] = {}
        """Of those that have written their first tokens, how many they have written since."""
        self._steady: list[str] = []
        self._steady_steps = 0
        """How many steps in a row gave each of `_steady` one token. They are added later."""
        self._streamed: set[str] = set()
        """Those whose prompts come in parts. vLLM keeps no totals for them."""

    def add(self, theirs: Any) -> None:
        id, arrival = theirs.request_id, take_label(theirs)
        if known := self.sequences.get(id):
            if theirs.resumable:  # more of a streamed prompt; any other only marks its end
                known.unread += theirs.num_prompt_tokens
            return
        index, family = _sample_of(id) if arrival.samples else ("0", None)
        unread = theirs.num_prompt_tokens if index == "0" else 0
        about = theirs.pooling_params is None, theirs.arrival_time, arrival.parent
        opening = partial(open_queued_request, self._model, *about, arrival.response_id)
        self.admit(id, unread, opening, family=family, family_size=arrival.samples or 1)
        self._theirs[id] = theirs
        if theirs.resumable:
            self._streamed.add(id)

    def take_outputs(self, by_client: Any, at_ns: int) -> tuple[int | None, list[str]]:
        """How many tokens go out, and who has finished. Rejected drafts are not among them."""
        outputs = [*chain.from_iterable(map(_outputs_of, by_client.values()))]
        ids, counts = [*map(_id_of, outputs)], [*map(len, map(_tokens_of, outputs))]
        finished: list[str] = []
        if ids == self._steady and counts.count(1) == len(ids):
            self._steady_steps += 1
        else:
            self._end_steady()
            for id, count, output in zip(ids, counts, outputs, strict=True):
                if id in self._unreported:
                    self._unreported[id] += count
                else:
                    self._take_first(id, count, output, at_ns)
            self._steady = ids if all(map(self._unreported.__contains__, ids)) else []
        if (reasons := [*map(_reason_of, outputs)]).count(None) < len(ids):
            finished = [id for id, each in zip(ids, reasons, strict=True) if each is not None]
        return None if "output_tokens" in features.given_up else sum(counts), finished

    def _end_steady(self) -> None:
        for id in self._steady if self._steady_steps else ():
            self._unreported[id] += self._steady_steps
        self._steady, self._steady_steps = [], 0

    def _take_first(self, id: str, count: int, output: Any, at_ns: int) -> None:
        if count and (sequence := self.sequences.get(id)):
            self._unreported[id] = 0
            self.wrote(id, count, at_ns)
            stats, cached = (
                getattr(output, "prefill_stats", None),
                sequence.job.request.cached_tokens,
            )
            if stats and cached is not None and not sequence.job.family:
                features.check("cached_tokens", cached, stats.num_cached_tokens)

    def settle(self, id: str) -> None:
        """Lets go of a sequence if vLLM has finished with it. An abort is no failure."""
        if (theirs := self._theirs.get(id)) is None or theirs.is_finished():
            self.prefill_lengths.pop(id, None)
        if theirs and theirs.is_finished():
            del self._theirs[id]
            self._end_steady()
            if written := self._unreported.pop(id, 0):
                self.wrote(id, written, now())
            status = ""
            with features.trying("finish_reasons"):
                status = theirs.status.name
            if status in _COMPLETE and id not in self._streamed:
                self._check(self.sequences[id], theirs)
            self._streamed.discard(id)
            reason = _REASONS.get(status) if theirs.pooling_params is None else None
            self.finish(id, _FAILED if status == _FAILED else "", reason)

    def end_all(self) -> None:
        self._end_steady()
        for id, written in self._unreported.items():
            self.wrote(id, written, now())
        super().end_all()

    def _check(self, sequence: Sequence, theirs: Any) -> None:
        request = sequence.job.request
        with features.trying("self_check"):
            features.check("output_tokens", round(sequence.written), theirs.num_output_tokens)
            if not sequence.job.family:
                features.check("input_tokens", request.input_tokens or 0, theirs.num_prompt_tokens)
        features.withdraw_from(request)

    def abandon_sample(self, id: str) -> None:
        self.abandon(_sample_of(id)[1])


def _sample_of(request_id: str) -> tuple[str, str]:
    """vLLM names a sample `INDEX_PARENT`."""
    index, _, family = request_id.partition("_")
    return index, family
