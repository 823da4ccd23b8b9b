"""Watches a scheduler, which also runs the model: from `run_batch` to `process_batch_result`.

Both run in every step with cold caches, so their common path is kept short.
"""

import time
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from otel_opscope.data.rows import SCHEDULING
from otel_opscope.engines.interface import (
    Host,
    Request,
    Step,
    add_upkeep,
    fault,
    guarded,
    host_now,
    is_enabled,
    now,
)
from otel_opscope.engines.scheduler import (
    NO_SAMPLE,
    REPORT_EVERY_NS,
    Batch,
    Flight,
    Scheduler,
    span_in,
)
from otel_opscope.engines.sglang.arrivals import Arrival, arrival_of, features

if TYPE_CHECKING:
    from otel_opscope.engines.sglang.model import RunnersModel
    from otel_opscope.engines.torch.passes import Pass

_HEALTH_CHECK = "HEALTH_CHECK"
# A prompt's samples follow it within a moment, unless their caller has gone.
_SAMPLES_WITHIN_NS = 10_000_000_000
_id_of, _output_of, _ending_of = map(attrgetter, ("rid", "output_ids", "finished_reason"))


@dataclass(slots=True)
class _Followed:
    theirs: Any
    only_reads: bool
    """Whether its caller gets no tokens, though SGLang gives it one."""
    written: int = 0
    told: int = 0
    """How many of those its request knows of."""


class SchedulerWatcher:
    def __init__(self, scheduler: Any, name: str, model: "RunnersModel | None") -> None:
        self._scheduler, self._model, self._host = scheduler, model, Host("sglang")
        self._counted, self._requests, self._flight = Host.model(name), Scheduler(), Flight()
        self._followed: dict[str, _Followed] = {}
        self._steady: list[Any] = []
        """Those of the last result, if all are past their first token. Theirs is counted as one."""
        self._steady_ids: list[str] = []
        self._steady_lengths: list[int] = []
        self._report_at_ns = self._preempted = self._choosing_ns = 0
        self._drafts: int = getattr(scheduler.server_args, "speculative_num_draft_tokens", 0) or 0
        self._pass: Pass | None = None
        # On a device, taking in a result begins with the wait for it, which is the step's time.
        self._waits_inside = scheduler.device != "cpu"
        self._choose_theirs = scheduler.get_next_batch_to_run
        self._run_theirs, self._take_theirs = scheduler.run_batch, scheduler.process_batch_result
        self._host.replace(scheduler, "get_next_batch_to_run", self._choose)
        self._host.replace(scheduler, "run_batch", self._run)
        self._host.replace(scheduler, "process_batch_result", self._take)
        with features.trying("aborts"):
            self._host.wrap(scheduler.request_retirer, "send_abort_output", self._abort)

    def add(self, theirs: Any) -> None:
        if (id := theirs.rid).startswith(_HEALTH_CHECK):
            return
        if (known := self._followed.get(id)) and known.theirs is theirs:  # SGLang says "retracted"
            self._preempted += 1
            self._end_steady()
            return
        self._settle(id)
        arrival, generates = arrival_of(theirs), self._scheduler.is_generation
        only_reads = not (generates and theirs.sampling_params.max_new_tokens)
        # A prompt with several samples first comes alone, to be put in the cache.
        prompt_tokens = 0 if arrival.family and not only_reads else len(theirs.origin_input_ids)
        opening, size = partial(self._open_request, arrival), arrival.samples + bool(arrival.family)
        self._requests.admit(id, prompt_tokens, opening, family=arrival.family, family_size=size)
        self._followed[id], self._report_at_ns = _Followed(theirs, only_reads), 0

    def stop(self) -> None:
        self._flight.answered(self._scheduler.forward_ct, now())
        for id in list(self._followed):
            self._settle(id)
        self._requests.end_all()
        self._counted.unload()
        self._host.undo()

    def _choose(self, *args: Any, **kwargs: Any) -> Any:
        """The loop comes here even while it is idle."""
        called_ns = now()
        plan = self._choose_theirs(*args, **kwargs)
        self._choosing_ns = now() - called_ns
        if called_ns > self._report_at_ns:
            self._report()
        return plan

    def _run(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        since_ns, step = host_now(), None
        try:
            step = self._begin(batch, number := self._scheduler.forward_ct + 1)
        except Exception as error:
            fault(error)
        add_upkeep(since_ns)
        try:
            result = self._run_theirs(batch, *args, **kwargs)
        except BaseException as error:
            if step:
                self._issued(step)
                step.input_tokens = step.cached_tokens = None
                self._flight.answered(number, now(), error)
            raise
        if step:
            self._issued(step)
        return result

    def _begin(self, theirs: Any, number: int) -> Step | None:
        mode, lengths = theirs.forward_mode, None
        if not (theirs.reqs and is_enabled()) or theirs.reqs[0].rid.startswith(_HEALTH_CHECK):
            return None
        try:
            if mode.is_decode():
                batch, lengths = self._read_decode(theirs)
            elif mode.is_extend():
                batch, lengths = self._read_extend(theirs)
            else:  # nothing is computed
                return None
        except Exception as error:
            features.failed("batches", error)
            batch = Batch("forward")
        step = batch.begin(self._counted)
        self._flight.add(number, step, True)
        step.input_tokens = batch.input_tokens
        if (model := self._model) and lengths:
            try:
                self._pass = self._charge(model, step, lengths, theirs.reqs)
            except Exception as error:
                features.failed("step_cost", error)
        return step

    def _charge(
        self, model: "RunnersModel", step: Step, lengths: list[Any], requests: list[Any]
    ) -> "Pass | None":
        """`lengths` are pairs of cached and new tokens, or totals where each has one new token."""
        if is_plain := step.kind == "decode" and not self._drafts:
            model.charge_decode(step, lengths, step.context_tokens or 0, includes_new=True)
        else:
            rows = {"forward": 0, "decode": self._drafts}.get(step.kind, 1) * len(lengths)
            model.charge(step, lengths, rows)
        if model.passes_over(step):
            return None
        pairs = [(each - 1, 1) for each in lengths] if is_plain else lengths
        return model.begin(step, pairs, requests)

    def _read_decode(self, theirs: Any) -> tuple[Batch, list[Any]]:
        ids = self._steady_ids if theirs.reqs == self._steady else list(map(_id_of, theirs.reqs))
        if not self._drafts:
            lengths = theirs.seq_lens_cpu.tolist()
            return self._requests.read_decode(ids, sum(lengths)), lengths
        pairs = [(each.seqlen - 1, self._drafts) for each in theirs.reqs]
        return self._requests.read_decode(ids, sum(map(sum, pairs))), pairs

    def _read_extend(self, theirs: Any) -> tuple[Batch, list[Any]]:
        lengths = list(zip(theirs.prefix_lens, theirs.extend_lens, strict=True))
        decoding = set(map(_id_of, theirs.decoding_reqs or ()))
        rows = zip(map(_id_of, theirs.reqs), lengths, strict=True)
        batch = self._requests.read_batch((id, *both, id not in decoding) for id, both in rows)
        features.check("step_cost", sum(theirs.extend_lens), theirs.extend_num_tokens)
        batch, self._report_at_ns = features.trusted(batch or Batch("forward")), 0
        if not self._scheduler.is_generation:
            batch = batch._replace(kind="forward")
        return batch, [] if "step_cost" in features.given_up else lengths

    def _issued(self, step: Step) -> None:
        with guarded:
            if running := self._pass:
                self._pass = None
                running.end()
            step.stop_issuing()
            self._flight.issue(None, now())

    def _take(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        called_ns = now()
        returned = self._take_theirs(batch, *args, **kwargs)
        done_ns, since_ns = now(), host_now()
        try:
            at_ns, number = done_ns if self._waits_inside else called_ns, batch.forward_iter
            try:
                written, finished = self._take_outputs(batch.reqs, at_ns)
            except Exception as error:
                features.failed("output_tokens", error)
                written, finished = None, [each.rid for each in batch.reqs if each.finished()]
            if step := self._flight.land(number, at_ns):
                self._counted.add_phase(SCHEDULING, step.kind, self._choosing_ns + done_ns - at_ns)
                drafts = self._drafts and step.kind == "decode"
                counts = self._count_drafts(batch, *args, **kwargs) if drafts else {}
                step.end(None, None, None, written, **counts)
            elif written and is_enabled():
                features.miss("output_tokens", "a result belongs to no batch that we saw")
            for id in finished:
                self._settle(id)
            if done_ns > self._report_at_ns:
                self._report()
        except Exception as error:
            fault(error)
        add_upkeep(since_ns)
        return returned

    def _take_outputs(self, requests: list[Any], at_ns: int) -> tuple[int, list[str]]:
        """How many tokens go out, and who has finished. None is past a stop or the limit."""
        lengths = list(map(len, map(_output_of, requests)))
        if requests == self._steady and not any(map(_ending_of, requests)):
            written, self._steady_lengths = sum(lengths) - sum(self._steady_lengths), lengths
            return written, []
        self._end_steady()
        written, finished, is_steady = 0, [], True
        for theirs, total in zip(requests, lengths, strict=True):
            if (
                followed := self._followed.get(theirs.rid)
            ) is None or followed.theirs is not theirs:
                is_steady = False
                continue
            if theirs.finished_reason is not None:
                finished.append(theirs.rid)
                total = len(theirs.output_ids_through_stop)
            if total > followed.written and not followed.only_reads:
                written, followed.written = written + total - followed.written, total
                if not followed.told:
                    followed.told = total
                    self._requests.wrote(theirs.rid, total, at_ns)
            is_steady &= bool(followed.told) and total == followed.written
        if is_steady and not finished:
            self._steady, self._steady_lengths = requests.copy(), lengths
            self._steady_ids = list(map(_id_of, requests))
        return written, finished

    def _end_steady(self) -> None:
        for id, written in zip(self._steady_ids, self._steady_lengths, strict=True):
            self._followed[id].written = written
        self._steady, self._steady_ids, self._steady_lengths = [], [], []

    def _count_drafts(self, batch: Any, result: Any) -> dict[str, Any]:
        with features.trying("draft_tokens"):
            accepted, proposed = result.num_correct_drafts, (self._drafts - 1) * len(batch.reqs)
            return {"accepted_drafts": accepted, "rejected_drafts": max(0, proposed - accepted)}
        return {}

    def _abort(self, original: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        """For a request that is in no batch."""
        self._settle(message.rid)
        return original(message, *args, **kwargs)

    def _settle(self, id: str) -> None:
        """An abort is no failure, unless SGLang gives the caller an error for it."""
        if id not in self._followed:
            return
        self._end_steady()
        followed = self._followed.pop(id)
        theirs, sequence, self._report_at_ns = followed.theirs, self._requests.sequences[id], 0
        if followed.written > followed.told:
            self._requests.wrote(id, followed.written - followed.told, now())
        reason, error = None, ""
        with features.trying("finish_reasons"):
            ending = theirs.finished_reason.to_json() if theirs.finished_reason else {}
            error = str(int(ending.get("status_code") or 0) or "")
            reason = None if ending.get("type") == "abort" else ending.get("type")
        if reason and not sequence.job.family:
            with features.trying("self_check"):
                request = sequence.job.request
                prompt_tokens = len(theirs.origin_input_ids)
                features.check("input_tokens", request.input_tokens or 0, prompt_tokens)
                features.check("cached_tokens", request.cached_tokens or 0, theirs.cached_tokens)
        features.withdraw_from(sequence.job.request)
        if followed.only_reads:
            reason = NO_SAMPLE
        self._requests.finish(id, error, reason)

    def _open_request(self, arrival: Arrival) -> Request:
        operation = "text_completion" if self._scheduler.is_generation else "embeddings"
        # It began in the front end, with which we share only the wall clock.
        age_ns = max(0, round((time.time() - (arrival.unix_seconds or time.time())) * 1e9))
        request = self._counted.request(
            operation, parent=span_in(arrival.headers or {}), start_ns=now() - age_ns, waiting=True
        )
        request.response_id = arrival.response_id
        return request

    def _report(self) -> None:
        since_ns, preempted, self._preempted = host_now(), self._preempted, 0
        with features.trying("requests"):
            # Some end in no batch, as when their cache has been sent to another server.
            for id in [id for id, each in self._followed.items() if each.theirs.finished_reason]:
                self._settle(id)
            self._requests.abandon_idle(now() - _SAMPLES_WITHIN_NS)
        self._report_at_ns = now() + REPORT_EVERY_NS
        with features.trying("load"):
            active, queued = len(self._followed), len(self._scheduler.waiting_queue)
            used = self._scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage()
            self._counted.load(
                active=active, waiting=min(active, queued), cache_used=used, preempted=preempted
            )
        add_upkeep(since_ns)
