"""Watches SGLang's scheduler, which also runs the model.

A step lasts from `run_batch` to `process_batch_result`. Both run with cold caches, so their common
path is kept short. A health check is no step and no request; the server's warm-up request is both.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from otel_opscope.data.rows import SCHEDULING
from otel_opscope.engines.interface import (
    Request,
    Step,
    add_upkeep,
    fault,
    host_now,
    is_enabled,
    now,
)
from otel_opscope.engines.scheduler import (
    NO_SAMPLE,
    Batch,
    Flight,
    Scheduler,
    Watcher,
    open_queued_request,
    span_in,
)
from otel_opscope.engines.sglang.arrivals import arrival_of, features

if TYPE_CHECKING:
    from otel_opscope.engines.sglang.model import RunnersModel
    from otel_opscope.engines.torch.passes import Pass

_id_of, _output_of, _ending_of = map(attrgetter, ("rid", "output_ids", "finished_reason"))


def _is_health_check(theirs: Any) -> bool:
    return bool(theirs.rid.startswith("HEALTH_CHECK"))


@dataclass(slots=True)
class _Followed:
    """One of SGLang's requests, which is to us a sequence."""

    theirs: Any
    only_reads: bool
    """Whether its caller gets no tokens, though SGLang gives it one."""
    written: int = 0
    told: int = 0
    """How many of those its request knows of."""


class SchedulerWatcher(Watcher):
    def __init__(
        self,
        scheduler: Any,
        name: str,
        model: "RunnersModel | None",
        drafting: Callable[[], Any] | None = None,
    ) -> None:
        """`drafting` returns the options of speculative decoding, which SGLang may adapt."""
        super().__init__(features, name, Flight())
        self._scheduler, self._model, self._drafting = scheduler, model, drafting
        self._requests = Scheduler()
        self._followed: dict[str, _Followed] = {}
        self._steady: list[Any] = []
        """The last result's requests, if all are past their first token. Only their sum is read."""
        self._steady_ids: list[str] = []
        self._steady_outputs: list[Any] = []
        self._steady_lengths: list[int] = []
        self._steady_decode: tuple[Any, tuple[Request, ...]] | None = None
        """SGLang's mode and our requests, once those have decoded together without drafts."""
        self._decodes = self._counted.steps("decode")
        self._choosing_ns = self._drafts = 0
        """`_drafts` is how many positions of each sequence the latest decode step verifies."""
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
        if _is_health_check(theirs):
            return
        id = theirs.rid
        if (known := self._followed.get(id)) and known.theirs is theirs:  # SGLang says "retracted"
            self._preempted += 1
            self._end_steady()
            return
        self._settle(id)
        arrived, headers, family, samples, response_id = arrival_of(theirs)
        generates = self._scheduler.is_generation
        only_reads = not (generates and theirs.sampling_params.max_new_tokens)
        # A prompt with several samples first comes alone, to be put in the cache. Its cached tokens
        # are those of that reading, where `usage` calls nearly the whole prompt cached.
        prompt_tokens = 0 if family and not only_reads else len(theirs.origin_input_ids)
        about = generates, arrived or time.time(), span_in(headers or {}), response_id
        opening, size = partial(open_queued_request, self._counted, *about), samples + bool(family)
        self._requests.admit(id, prompt_tokens, opening, family=family, family_size=size)
        self._followed[id], self._report_at_ns = _Followed(theirs, only_reads), 0

    def stop(self) -> None:
        for id in list(self._followed):
            self._settle(id)
        self._stop(self._scheduler.forward_ct)

    def _choose(self, *args: Any, **kwargs: Any) -> Any:
        """Times the choice of a batch, and reports the load: the loop comes here even if idle."""
        called_ns = now()
        plan = self._choose_theirs(*args, **kwargs)
        self._choosing_ns = now() - called_ns
        if called_ns > self._report_at_ns:
            since_ns = host_now()
            self._report()
            add_upkeep(since_ns)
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
        if not is_enabled():
            return None
        steady = self._steady_decode
        if steady and theirs.forward_mode is steady[0] and theirs.reqs == self._steady:
            lengths = theirs.seq_lens_cpu.tolist()
            step = self._decodes.begin(steady[1])
            step.sequences, step.context_tokens = len(lengths), sum(lengths)
            step.input_tokens = step.cached_tokens = 0
        else:
            batch, lengths = self._read(theirs)
            if batch is None:
                return None
            step = batch.begin(self._counted)
            step.input_tokens = batch.input_tokens
        self._flight.add(number, step, True)
        if (model := self._model) and lengths:
            try:
                self._pass = model.begin(step, theirs, lengths, self._drafts)
            except Exception as error:
                features.failed("step_cost", error)
        return step

    def _read(self, theirs: Any) -> tuple[Batch | None, list[Any]]:
        """The batch and its sequences' lengths. There is no batch where nothing is computed."""
        mode = theirs.forward_mode
        if not all(map(_is_health_check, theirs.reqs)):
            try:
                if mode.is_decode():
                    return self._read_decode(theirs)
                if mode.is_extend():
                    return self._read_extend(theirs)
            except Exception as error:
                features.failed("batches", error)
                return Batch("forward"), []
        return None, []

    def _read_decode(self, theirs: Any) -> tuple[Batch, list[Any]]:
        is_steady = theirs.reqs == self._steady
        ids = self._steady_ids if is_steady else list(map(_id_of, theirs.reqs))
        if not self._drafting:
            lengths = theirs.seq_lens_cpu.tolist()
            batch = self._requests.read_decode(ids, sum(lengths))
            if is_steady:
                self._steady_decode = theirs.forward_mode, batch.requests
            return batch, lengths
        # Each draft is taken to see all those before it, so a tree's attention reads a little high.
        # With overlap, the lengths lag by one step.
        self._drafts = self._drafting().speculative_num_draft_tokens
        pairs = [(each.seqlen - 1, self._drafts) for each in theirs.reqs]
        return self._requests.read_decode(ids, sum(map(sum, pairs))), pairs

    def _read_extend(self, theirs: Any) -> tuple[Batch, list[Any]]:
        lengths = list(zip(theirs.prefix_lens, theirs.extend_lens, strict=True))
        decoding = set(map(_id_of, theirs.decoding_reqs or ()))
        rows = (
            (x.rid, y) for x, y in zip(theirs.reqs, lengths, strict=True) if not _is_health_check(x)
        )
        batch = self._requests.read_batch((id, *both, id not in decoding) for id, both in rows)
        features.check("step_cost", sum(theirs.extend_lens), theirs.extend_num_tokens)
        batch, self._report_at_ns = features.trusted(batch or Batch("forward")), 0
        if not self._scheduler.is_generation:
            batch = batch._replace(kind="forward")
        return batch, [] if "step_cost" in features.given_up else lengths

    def _issued(self, step: Step) -> None:
        try:
            if running := self._pass:
                self._pass = None
                running.end()
            step.stop_issuing() if step.device else step.set_aside()
            self._flight.issue(None, now())
        except Exception as error:
            fault(error)

    def _take(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        called_ns = now()
        try:
            return self._take_theirs(batch, *args, **kwargs)
        finally:  # Ctrl-C may come after the tokens have gone out
            self._count_result(called_ns, batch, args[0] if args else kwargs.get("result"))

    def _count_result(self, called_ns: int, batch: Any, result: Any) -> None:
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
                if self._drafts and step.kind == "decode":
                    step.end(None, None, None, written, **self._count_drafts(batch, result))
                else:
                    step.end(None, None, None, written)
            elif written and is_enabled():
                features.miss("output_tokens", "a result belongs to no batch that we saw")
            for id in finished:
                self._settle(id)
            if done_ns > self._report_at_ns:
                self._report()
        except Exception as error:
            fault(error)
        add_upkeep(since_ns)

    def _take_outputs(self, requests: list[Any], at_ns: int) -> tuple[int, list[str]]:
        """How many tokens go out, and who has finished. Those past a stop or limit are left out."""
        if requests == self._steady and not any(map(_ending_of, requests)):
            lengths = list(map(len, self._steady_outputs))
            written, self._steady_lengths = sum(lengths) - sum(self._steady_lengths), lengths
            return written, []
        self._end_steady()
        outputs = list(map(_output_of, requests))
        written, finished, is_steady, lengths = 0, [], True, list(map(len, outputs))
        for theirs, total in zip(requests, lengths, strict=True):
            followed = self._followed.get(theirs.rid)
            if followed is None or followed.theirs is not theirs:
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
            self._steady_ids, self._steady_outputs = list(map(_id_of, requests)), outputs
        return written, finished

    def _end_steady(self) -> None:
        for id, written in zip(self._steady_ids, self._steady_lengths, strict=True):
            self._followed[id].written = written
        self._steady, self._steady_ids, self._steady_lengths = [], [], []
        self._steady_outputs, self._steady_decode = [], None

    def _count_drafts(self, batch: Any, result: Any) -> dict[str, Any]:
        """Every slot of a draft tree but its root is a draft, even if it was left empty."""
        with features.trying("draft_tokens"):
            slots = result.speculative_num_draft_tokens or self._drafts
            accepted, proposed = result.num_correct_drafts, (slots - 1) * len(batch.reqs)
            return {"accepted_drafts": accepted, "rejected_drafts": max(0, proposed - accepted)}
        return {}

    def _abort(self, original: Any, message: Any, *args: Any, **kwargs: Any) -> Any:
        """Ends a request that is in no batch. Only the message may say why, as after a timeout."""
        self._settle(message.rid, message.finished_reason)
        return original(message, *args, **kwargs)

    def _settle(self, id: str, ending: dict[str, Any] | None = None) -> None:
        """Ends a sequence. An abort is no failure, unless its caller gets an HTTP error for it."""
        if id not in self._followed:
            return
        self._end_steady()
        followed = self._followed.pop(id)
        theirs, sequence, self._report_at_ns = followed.theirs, self._requests.sequences[id], 0
        if followed.written > followed.told:
            self._requests.wrote(id, followed.written - followed.told, now())
        reason, error = None, ""
        with features.trying("finish_reasons"):
            ending = ending or (theirs.finished_reason.to_json() if theirs.finished_reason else {})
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

    def _read_load(self) -> tuple[int, int, float]:
        active, queued = len(self._followed), len(self._scheduler.waiting_queue)
        used = self._scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage()
        return active, min(active, queued), used

    def _report(self) -> None:
        with features.trying("requests"):
            # Some end in no batch, as when their cache has been sent to another server.
            for id in [id for id, each in self._followed.items() if each.theirs.finished_reason]:
                self._settle(id)
        super()._report()
