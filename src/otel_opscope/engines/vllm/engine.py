"""Watches vLLM's scheduler, which alone knows the requests and the tokens that their callers get.

A step is one scheduled batch. If the scheduler runs ahead, context lengths assume that the drafts
in flight are accepted.
`_schedule` and `_update` run in every step with cold caches, so their common path is kept short.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from otel_opscope.data.rows import SCHEDULING
from otel_opscope.engines.interface import add_upkeep, fault, host_now, is_enabled, now
from otel_opscope.engines.scheduler import Batch, Flight, Row, Watcher
from otel_opscope.engines.vllm.batches import Note, Tokens, cached_lengths, features, pin_note
from otel_opscope.engines.vllm.ranks import model_name
from otel_opscope.engines.vllm.requests import Requests
from otel_opscope.engines.vllm.worker import Worker

_UNKNOWN = Batch("forward")
_NO_DRAFTS: tuple[int | None, int | None] = None, None


class SchedulerWatcher(Watcher):
    _requests: Requests

    def __init__(self, scheduler: Any, config: Any, worker: Worker | None, is_alone: bool) -> None:
        """`worker` is None if it is in another process, or, with `is_alone`, if none is timed."""
        super().__init__(features, model_name(config), worker.flight if worker else Flight())
        self._scheduler, self._worker, self._is_alone = scheduler, worker, is_alone
        self._schedule_theirs = scheduler.schedule
        self._update_theirs = scheduler.update_from_output
        self._pools = config.model_config.runner_type == "pooling"
        self._requests, self._number = Requests(self._counted), 0
        if worker:
            worker.ends_own_steps = False
        self._untold: list[Tokens] = []
        # On the instance, since the operator may have chosen a scheduler class of their own.
        self._host.replace(scheduler, "schedule", self._schedule)
        self._host.replace(scheduler, "update_from_output", self._update)
        for name, notice in (
            ("add_request", self._added),
            ("finish_requests", self._finished),
            ("shutdown", lambda *_, **__: self._stop(self._number)),
        ):
            with features.trying("requests"):
                self._host.wrap(scheduler, name, partial(self._followed_by, notice))

    def _schedule(self, *args: Any, **kwargs: Any) -> Any:
        called_ns = now()
        scheduled = self._schedule_theirs(*args, **kwargs)
        spent_ns, since_ns = now() - called_ns, host_now()
        try:
            self._number = number = self._number + 1
            try:
                batch = self._read_batch(scheduled)
            except Exception as error:
                features.failed("batches", error)
                batch = _UNKNOWN if scheduled.num_scheduled_tokens else None
            scheduled._opscope_batch = batch and (number, batch.input_tokens, spent_ns)
            if worker := self._worker:
                worker.next_batch = batch and (number, batch)
            else:
                self._send(scheduled, number, batch)
        except Exception as error:
            fault(error)
        add_upkeep(since_ns)
        return scheduled

    def _read_batch(self, scheduled: Any) -> Batch | None:
        requests = self._requests
        if scheduled.finished_req_ids or scheduled.preempted_req_ids:
            for request_id in scheduled.finished_req_ids:
                requests.settle(request_id)
            self._preempted += len(scheduled.preempted_req_ids or ())
            self._report()
        if not (new := scheduled.total_num_scheduled_tokens):
            return None
        if not (scheduled.scheduled_new_reqs or requests.prefill_lengths):
            running = scheduled.scheduled_cached_reqs
            return requests.read_decode(running.req_ids, sum(running.num_computed_tokens) + new)
        batch = features.trusted(requests.read_batch(self._rows(scheduled)) or _UNKNOWN)
        self._report()
        return batch._replace(kind="forward") if self._pools else batch

    def _rows(self, scheduled: Any) -> Iterator[Row]:
        prefill_lengths, lengths = self._requests.prefill_lengths, scheduled.num_scheduled_tokens
        for admitted in scheduled.scheduled_new_reqs:
            prefill_lengths[admitted.req_id] = len(admitted.prefill_token_ids)
        for id, cached in cached_lengths(scheduled):
            length = prefill_lengths.get(id, 0)
            if length and cached + lengths[id] >= length:
                del prefill_lengths[id]
            yield id, cached, lengths[id], cached < length

    def _send(self, scheduled: Any, number: int, batch: Batch | None) -> None:
        """Tells a worker apart of a batch. It times the step; ours has its requests and tokens."""
        pin_note(scheduled, Note(number, batch, self._untold))
        self._untold = []
        if batch and is_enabled():
            step = batch.begin(self._counted)
            step.is_counted_elsewhere = not self._is_alone
            step.set_aside()
            self._flight.add(number, step)

    def _update(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        called_ns, drafts = now(), _NO_DRAFTS
        if getattr(scheduler_output, "scheduled_spec_decode_tokens", None):
            since_ns = host_now()
            with features.trying("draft_tokens"):
                drafts = self._drafts(scheduler_output, *args, **kwargs)
            add_upkeep(since_ns)
        by_client = self._update_theirs(scheduler_output, *args, **kwargs)
        spent_ns, since_ns = now() - called_ns, host_now()
        try:
            try:
                written, finished = self._requests.take_outputs(by_client, called_ns)
            except Exception as error:
                features.failed("output_tokens", error)
                written, finished = None, list(self._requests.sequences)
            if pinned := scheduler_output._opscope_batch:
                number, input_tokens, choosing_ns = pinned
                if step := self._flight.land(number, called_ns):
                    self._counted.add_phase(SCHEDULING, step.kind, choosing_ns + spent_ns)
                    step.end(
                        *(None, None, input_tokens, written),
                        accepted_drafts=drafts[0],
                        rejected_drafts=drafts[1],
                    )
                    if step.is_counted_elsewhere:
                        step.count_tokens_alone(*drafts)
                if not self._worker:
                    self._untold.append(Tokens(number, input_tokens or 0, written or 0))
            if finished or called_ns > self._report_at_ns:
                for request_id in finished:
                    self._requests.settle(request_id)
                self._report()
        except Exception as error:
            fault(error)
        add_upkeep(since_ns)
        return by_client

    def _drafts(self, scheduled: Any, model_runner_output: Any) -> tuple[int, int]:
        """Counts accepted and rejected drafts, before the scheduler cuts them at a stop token."""
        output, proposed = model_runner_output, scheduled.scheduled_spec_decode_tokens
        # A scheduler that runs ahead leaves room for drafts which the drafter may not fill.
        drafted = getattr(output, "num_drafted_tokens_per_req", None)
        accepted = total = 0
        for at, (id, sampled) in enumerate(
            zip(output.req_ids, output.sampled_token_ids or (), strict=False)
        ):
            request = self._scheduler.requests.get(id)
            if sampled and id in proposed and request is not None and not request.is_finished():
                accepted += len(sampled) - 1
                total += len(proposed[id]) if drafted is None else int(drafted[at])
        return accepted, max(0, total - accepted)

    def _followed_by(self, notice: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        since_ns = host_now()
        with features.trying("requests"):
            notice(result, *args, **kwargs)
        add_upkeep(since_ns)
        return result

    def _added(self, result: None, request: Any, *_: object, **__: object) -> None:
        held = self._scheduler.requests.get(request.request_id)
        if held is not None and not held.is_finished():  # or it has only ended a streamed prompt
            self._requests.add(request)
        self._report()

    def _finished(self, finished: Any, request_ids: Any, *_: object, **__: object) -> None:
        for request in finished:
            self._requests.settle(request.request_id)
        for request_id in request_ids if isinstance(request_ids, list) else ():
            self._requests.abandon_sample(request_id)
        self._report()

    def _read_load(self) -> tuple[int, int, float]:
        running, waiting = self._scheduler.get_request_counts()
        return running + waiting, waiting, self._scheduler.get_kv_cache_usage()
