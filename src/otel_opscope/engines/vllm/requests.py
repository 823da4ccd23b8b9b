"""Callers' requests. To the scheduler each sample of a prompt is a request; to us, a sequence."""

import time
from functools import partial
from typing import Any

from otel_opscope.engines.interface import Model, Request, now
from otel_opscope.engines.scheduler import Scheduler, Sequence
from otel_opscope.engines.vllm.arrivals import Arrival, take_label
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
_COMPLETE = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")


class Requests(Scheduler):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self._theirs: dict[str, Any] = {}
        self.prefill_lengths: dict[str, int] = {}
        """Of those in prefill. After a preemption, their own output has to be read again."""
        self._unreported: dict[str, int] = {}
        """Of those that have written their first tokens, how many they have written since."""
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
        opening = partial(self._open_request, theirs, arrival)
        self.admit(id, unread, opening, family=family, family_size=arrival.samples or 1)
        self._theirs[id] = theirs
        if theirs.resumable:
            self._streamed.add(id)

    def take_outputs(self, by_client: Any, at_ns: int) -> tuple[int | None, list[str]]:
        """How many tokens go out, and who has finished. None is a rejected draft or past a stop."""
        written, finished, unreported = 0, [], self._unreported
        for outputs in by_client.values():
            for output in outputs.outputs:
                written += (count := len(output.new_token_ids))
                if (id := output.request_id) in unreported:
                    unreported[id] += count
                else:
                    self._take_first(id, count, output, at_ns)
                if output.finish_reason is not None:
                    finished.append(id)
        return None if "output_tokens" in features.given_up else written, finished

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
            if written := self._unreported.pop(id, 0):
                self.wrote(id, written, now())
            status = theirs.status.name
            if status in _COMPLETE and id not in self._streamed:
                self._check(self.sequences[id], theirs)
            self._streamed.discard(id)
            reason = _REASONS.get(status) if theirs.pooling_params is None else None
            self.finish(id, _FAILED if status == _FAILED else "", reason)

    def end_all(self) -> None:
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

    def _open_request(self, theirs: Any, arrival: Arrival) -> Request:
        operation = "text_completion" if theirs.pooling_params is None else "embeddings"
        # It began in the front end, with which we share only the wall clock.
        age_ns = max(0, round((time.time() - theirs.arrival_time) * 1e9))
        request = self._model.request(
            operation, parent=arrival.parent, start_ns=now() - age_ns, waiting=True
        )
        request.response_id = arrival.response_id
        return request


def _sample_of(request_id: str) -> tuple[str, str]:
    """vLLM names a sample `INDEX_PARENT`."""
    index, _, family = request_id.partition("_")
    return index, family
