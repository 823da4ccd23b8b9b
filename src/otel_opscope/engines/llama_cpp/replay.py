"""Counts one process's steps, tokens and requests, from the events in its ring.

A step is a call of `llama_decode` and the sampling of its outputs, so it is counted only once the
next one comes, or nothing has come for a while. A request begins at the first row of its prompt,
whose position says how much was cached. It ends at its last token, which we learn when its slot is
released or taken by another.

A server's queue cannot be seen, so its requests have no waiting time or time to first token. Its
warm-up is left out, and an image encoder's time is in no step. Tokens are those of `usage`, except
that every sample counts when `n` is above 1, and so does the rest of an accepted draft after a stop
word. A draft model has steps and bricks, but no tokens.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from otel_opscope.engines.interface import Model, Request, Step, drop, guarded, now
from otel_opscope.engines.llama_cpp import ring
from otel_opscope.engines.llama_cpp.details import Details
from otel_opscope.engines.llama_cpp.ring import COPIED, EMBEDDED, RELEASED, TOKEN, WAITED, Ring
from otel_opscope.engines.scheduler import kind_of
from otel_opscope.ops.allowance import pool_sizes
from otel_opscope.ops.step_cost import Work

_QUIET_NS = 500_000_000
_WARM_UP_TOKENS = 2
_NO_ROOM = 1
"""The status of a batch that was not run, and that a server tries again in parts."""
_ON_DEVICE = "llama.cpp has no way to time an op on a GPU without slowing it"
_log = logging.getLogger("otel_opscope")
Event = tuple[int, int, int, int, int, int]


class LlamaDecodeError(Exception):
    """Only its name is used, for a step that failed."""


class Program(NamedTuple):
    """What is known of the program, beyond its events."""

    name_of: Callable[[int, str, bool], str]
    """A context's model, given its number, what its file calls it, and whether it drafts."""
    has_drafts: bool = False
    """Whether a context that starts beside another is a draft model's."""
    is_benchmark: bool = False
    """Whether it has no requests, and stands in for sampling with random tokens."""


@dataclass(slots=True, eq=False)
class _Job:
    """A request, which may have several samples."""

    request: Request
    last_ns: int
    running: int = 1
    error: str = ""


@dataclass(slots=True)
class _Sequence:
    """One of a context's sequences (a server's slot), and the request that it is serving."""

    job: _Job
    first: int = -1
    """The position of its latest row."""
    is_generating: bool = False
    written: int = 0
    """The tokens that were sampled from that row."""
    repeats: int = 0
    """Tokens that were counted already, where a row is run again after a rejected draft."""


class _Pending(NamedTuple):
    """A step that has run and is not yet counted, with the events that have come after it."""

    event: Event
    rest: tuple[int, ...]
    rows: list[tuple[int, ...]]
    graphs: list[bytes]
    after: list[Event]


class Context:
    """Turns the events of one `llama_context` into its model's steps, tokens and requests."""

    def __init__(self, source: "Source", index: int, opened: tuple[Any, ...]) -> None:
        self._source, self._index = source, index
        self._cache_tokens, window, has_encoder, self.threads, name, description = opened
        self._own_name = " ".join(filter(None, map(ring.text_of, (name, description))))
        self.details = Details(window, knows_pairs=not (has_encoder and self._cache_tokens))
        self.model: Model | None = None
        """None until its first step that is not a warm-up."""
        self.graphs: list[bytes] = []
        self.pending: _Pending | None = None
        self.latest_ns = 0
        self.is_draft = self._has_sampled = self._has_releases = False
        self._embeds = not self._cache_tokens
        self._sequences: dict[int, _Sequence] = {}
        self._told: _Job | None = None
        """The request that `open_request` began, while it lasts."""
        self._last_step: Step | None = None
        self._open_step: Step | None = None
        self._last_end_ns = self._between_ns = self._drafted_ns = self._context_tokens = 0
        self._prompt_tokens = self._unclaimed_prompt = 0

    def begin(self) -> Model:
        if self.model is None:
            others = self._source.contexts.values()
            program = self._source.program
            self.is_draft = program.has_drafts and any(x.model and not x.is_draft for x in others)
            pool_sizes.add(self.threads)
            self.model = Model(program.name_of(self._index, self._own_name, self.is_draft))
        return self.model

    def on_step(self, pending: _Pending) -> None:
        _, first, tokens, _ = pending.rows[0]
        if self.model is None and (tokens > _WARM_UP_TOKENS or first or len(pending.rows) > 1):
            self.pending = self.pending if first else None
            self.begin()
        self.flush()
        self.pending, self.latest_ns = pending, pending.event[5]

    def on_event(self, event: Event) -> None:
        if event[0] in (TOKEN, EMBEDDED) and self.model is None:
            self.begin()
        if self.pending:
            self.pending.after.append(event)
        elif event[0] != TOKEN:
            self._change_sequences(event)
        elif self._last_step and self._serves_requests:  # it was sampled after a long pause
            self._last_step.add_tokens(output=1)
            if sequence := self._sequences.get(event[3]):
                if sequence.first < 0:  # its whole prompt was cached, and its logits too
                    self._unclaimed_prompt, sequence.first = self._prompt_tokens, 0
                sequence.is_generating, sequence.job.last_ns = True, event[5]
                sequence.job.request.count_tokens(self._unclaimed_prompt, 1, 1, event[5])

    def open_request(self, prompt_tokens: int) -> Request:
        """Starts a request on the first sequence, for a caller that sees requests arrive."""
        self.flush()
        self._release(0)
        self._told = self._job(self.begin().request(), now())
        self._sequences[0], self._prompt_tokens = _Sequence(self._told), prompt_tokens
        return self._told.request

    def close_request(self, request: Request, error: str, keeps_last_token: bool) -> None:
        if not (job := self._told) or job.request is not request:
            return  # it was abandoned, and a later one has taken its place
        after = self.pending.after if self.pending else []
        if not keeps_last_token and after and after[-1][0] == TOKEN:
            after[-1] = (*after[-1][:3], -1, *after[-1][4:])
        self.flush()
        job.error, job.last_ns, self._told = error, now(), None
        self._release(0)

    def flush(self) -> None:
        """Counts the step that is pending. With no model yet, it was a warm-up."""
        pending, self.pending = self.pending, None
        if pending and self.model:
            if pending.event[3]:
                self._count_failure(self.model, pending)
            else:
                self._count(self.model, pending)

    def show_open_step(self, since_ns: int, has_prompt: int) -> None:
        """Shows a long step as running, since one that hangs has no event. It is never counted."""
        self._open_step = None
        if self.model and self.latest_ns < since_ns < now() - _QUIET_NS:
            self.flush()
            self._open_step = self.model.steps(kind_of(has_prompt, 1)).begin((), since_ns)
            self._open_step.set_aside()

    def settle(self, is_quiet: bool) -> None:
        """After some events: ends requests that nothing has served for a while, and sets gauges."""
        if is_quiet:
            self.flush()
        served = {row[0] for row in self.pending.rows} if self.pending else ()
        start_ns = self.pending.event[4] if self.pending else 0
        for at, each in self._sequences.items() if not (self._has_releases or self._told) else ():
            is_left = at not in served and start_ns > each.job.last_ns + _QUIET_NS
            if is_quiet or (is_left and each.is_generating and each.job.running == 1):
                each.job.request.end_at(each.job.last_ns, each.job.error)
        stoppers = self._source.problems & ring.STOPS_OPS
        self.details.times_ops &= not stoppers
        if self.model and not self.details.times_ops:
            reasons = ring.problem_texts(stoppers) or [_ON_DEVICE]
            self.model.note_waste([f"no_bricks:{reasons[0]}"], ())
        if self.model and self._serves_requests:
            self.model.add_time_between_steps(max(0, self._between_ns))
            self._between_ns = min(0, self._between_ns)
            active = {each.job for each in self._sequences.values() if not each.job.request.ended}
            used = (
                self._context_tokens * bool(active) / self._cache_tokens
                if self._cache_tokens
                else None
            )
            self.model.load(
                active=len(active) or int(bool(self._open_step)), cache_used=used and min(1.0, used)
            )

    def close(self) -> None:
        self._open_step = None
        self.flush()
        for sequence in list(self._sequences):
            self._release(sequence)
        self.settle(is_quiet=True)

    @property
    def _serves_requests(self) -> bool:
        return not (self.is_draft or self._source.program.is_benchmark)

    def _count(self, model: Model, pending: _Pending) -> None:
        (
            (*_, start_ns, end_ns),
            (detailing, overhead_ns, has_prompt, _, *terms),
            rows,
            graphs,
            after,
        ) = pending
        samplings = []
        for event in after:
            if event[0] == TOKEN:
                samplings.append(event[5] - event[4])
                self._has_sampled, self._embeds = True, False
            elif event[0] == WAITED:
                end_ns = event[5]
            elif event[0] == EMBEDDED and not samplings:
                self._embeds = True
        wall_ns, work = end_ns - start_ns + sum(samplings), Work(*terms)
        counts: dict[str, Any] = {"sequences": len(rows), "context_tokens": work.keys}
        if self._serves_requests:
            kind, served = self._read_rows(model, rows, start_ns, counts)
        else:
            served, prompts = {}, [row[2] for row in rows if row[2] > 1]
            kind = kind_of(len(prompts), len(rows))
            if self.is_draft:
                self._source.drafting_ns += wall_ns
            else:
                counts.update(input_tokens=sum(prompts), output_tokens=len(rows) - len(prompts))
        if self._embeds:
            kind, work = "forward", work._replace(logit_rows=work.positions)
        requests = {
            each.job.request: None for each in served.values() if not each.job.request.ended
        }
        step = self._last_step = model.steps(kind).begin(tuple(requests), start_ns)
        try:
            step.scope.engine = "llama.cpp"
            self.details.plan(step, kind, has_prompt)
            if detailing:
                step.add_overhead(overhead_ns)
                self.details.add(step, kind, work, detailing, graphs, samplings, wall_ns)
            self.details.charge(step, work)
            if served:
                self._count_outputs(served, after, start_ns + wall_ns, counts)
        finally:
            step.end(wall_ns=wall_ns, **counts)
        self._last_end_ns, self._context_tokens = start_ns + wall_ns, work.keys
        self._drafted_ns = self._source.drafting_ns
        for event in after if len(after) > len(samplings) else ():
            self._change_sequences(event)

    def _read_rows(
        self, model: Model, rows: list[tuple[int, ...]], start_ns: int, counts: dict[str, Any]
    ) -> tuple[str, dict[int, _Sequence]]:
        """Counts a batch's prompts, and starts requests. Returns its kind and its sequences."""
        served, goes_on = {}, False
        prompts = drafts = 0
        inputs = cached = self._unclaimed_prompt
        self._unclaimed_prompt = 0
        for at, first, tokens, outputs in rows:
            sequence = self._sequences.get(at)
            may_decode = first and outputs == tokens and (tokens == 1 or self._has_sampled)
            if sequence and sequence.is_generating and may_decode:
                drafts += tokens - 1
                is_again = first == sequence.first and tokens > 1  # or the context was shifted
                sequence.repeats = sequence.written if is_again else 0
                goes_on = True
            else:
                if not sequence or sequence.is_generating or first <= sequence.first:
                    self._release(at)
                    operation = "embeddings" if self._embeds else "text_completion"
                    request = model.request(operation, start_ns=start_ns)
                    request.has_arrival = False
                    sequence = self._sequences[at] = _Sequence(self._job(request, start_ns))
                request, is_new = sequence.job.request, sequence.first < 0
                if is_new:
                    request.cached_tokens, cached = first, cached + first
                request.count_tokens(tokens + first * is_new, 0, 1, None)
                prompts, inputs, goes_on = (
                    prompts + 1,
                    inputs + tokens + first * is_new,
                    goes_on or not is_new,
                )
                # A program with a sampler of its own shows us no tokens.
                sequence.is_generating = outputs == 1 and not (
                    self._has_sampled or self._embeds or self._told
                )
            sequence.first, sequence.written = first, 0
            served[at] = sequence
        if goes_on:
            drafting_ns = self._source.drafting_ns - self._drafted_ns
            self._between_ns += start_ns - self._last_end_ns - drafting_ns
        counts["input_tokens"] = inputs
        if self._cache_tokens and not self._embeds:
            counts["cached_tokens"] = cached
        if drafts:
            counts["rejected_drafts"] = drafts
        return kind_of(prompts, len(rows)), served

    def _count_outputs(
        self, served: dict[int, _Sequence], after: list[Event], end_ns: int, counts: dict[str, Any]
    ) -> None:
        """Counts a step's output tokens. A request's samples all start from its first row."""
        for event in after:
            if event[0] == TOKEN and (sequence := served.get(event[3])):
                sequence.written += 1
        total = accepted = 0
        for sequence in served.values():
            job, tokens = sequence.job, max(0, sequence.written - sequence.repeats)
            job.last_ns = end_ns
            if tokens:
                samples = job.running if sequence.is_generating else tokens
                job.request.count_tokens(0, tokens, samples, end_ns)
                accepted += (tokens - 1) * sequence.is_generating
                total, sequence.is_generating = total + tokens, True
        if self._has_sampled:
            counts["output_tokens"] = total
        if drafts := counts.get("rejected_drafts"):
            counts.update(accepted_drafts=accepted, rejected_drafts=max(0, drafts - accepted))

    def _count_failure(self, model: Model, pending: _Pending) -> None:
        *_, status, start_ns, end_ns = pending.event
        # A server that gives up releases every slot, in this batch or not.
        failed = [event[3] for event in pending.after if event[0] == RELEASED]
        failed += [row[0] for row in pending.rows if status != _NO_ROOM]
        if failed:
            for sequence in filter(None, map(self._sequences.get, failed)):
                sequence.job.error = LlamaDecodeError.__name__
            step = model.steps("prefill" if pending.rest[2] else "decode").begin((), start_ns)
            step.weight = 0
            step.end(len(pending.rows), wall_ns=end_ns - start_ns, error=LlamaDecodeError())
        for event in pending.after:
            self._change_sequences(event)

    def _change_sequences(self, event: Event) -> None:
        """Follows a sequence's end, or its copy, which starts another sample of its request."""
        kind, _, _, at, detail, _ = event
        if kind in (RELEASED, EMBEDDED) and not self._told:
            self._has_releases |= kind == RELEASED and bool(detail)
            self._release(at)
        elif kind == COPIED and at != detail:
            self._release(detail)
            if (first := self._sequences.get(at)) and first.is_generating:
                first.job.running += 1
                self._sequences[detail] = _Sequence(first.job, first.first, is_generating=True)

    def _release(self, at: int) -> None:
        if sequence := self._sequences.pop(at, None):
            job = sequence.job
            job.running -= 1
            if not job.running:
                job.request.end_at(job.last_ns, job.error)

    @staticmethod
    def _job(request: Request, at_ns: int) -> _Job:
        request.counts_own_tokens = True
        return _Job(request, at_ns)


class Source:
    """One process's ring, and the contexts that write to it."""

    def __init__(self, descriptor: int, program: Program) -> None:
        self._ring, self.program = Ring(descriptor), program
        self.contexts: dict[int, Context] = {}
        self.stepping_threads: set[int] = set()
        self.drafting_ns = self.spent_ns = 0
        self._lost, self.problems = (0, 0), 0

    def read(self, *, may_be_quiet: bool = True) -> int:
        """Counts what has come. Returns how many bytes that was."""
        open_steps = {index: self._ring.open_step(index) for index in self.contexts}
        is_stepping, now_ns = any(since_ns for since_ns, _ in open_steps.values()), now()
        events, at = self._ring.take(), 0
        self._note_trouble()
        while at < len(events):
            with guarded:  # after a failure, the loop goes on with the next event
                while at < len(events):
                    event: Any = ring.EVENT.unpack_from(events, at)
                    start, at = at, at + max(event[1], ring.EVENT.size)
                    self._dispatch(event, events, start, at)
        for index, context in self.contexts.items():
            is_quiet = not is_stepping and now_ns > context.latest_ns + _QUIET_NS
            context.show_open_step(*open_steps.get(index, (0, 0)))
            context.settle(is_quiet and may_be_quiet)
            details = context.details
            for order in details.orders():
                self._ring.order(index, *order)
            self.spent_ns, details.spent_ns = self.spent_ns + details.spent_ns, 0
        return len(events)

    def close(self) -> None:
        """Counts what is left, once the process has ended."""
        self.read()
        while self.contexts:
            self.contexts.popitem()[1].close()

    def _dispatch(self, event: Event, events: bytes, start: int, end: int) -> None:
        kind, index, body = event[0], event[2], start + ring.EVENT.size
        if kind == ring.OPENED:
            if earlier := self.contexts.pop(index, None):
                earlier.close()
            self.contexts[index] = Context(self, index, ring.OPENED_REST.unpack_from(events, body))
        elif (context := self.contexts.get(index)) is None:
            pass  # it was closed before its first step
        elif kind == ring.STEP:
            rest = ring.STEP_REST.unpack_from(events, body)
            rows = list(ring.ROW.iter_unpack(events[body + ring.STEP_REST.size : end]))
            graphs, context.graphs = context.graphs, []
            self.stepping_threads.add(rest[3])
            context.on_step(_Pending(event, rest, rows, graphs, []))
        elif kind == ring.GRAPH:
            context.graphs.append(events[start:end])
        elif kind == ring.CLOSED:
            self.contexts.pop(index).close()
        else:
            context.on_event(event)

    def _note_trouble(self) -> None:
        lost, problems = self._ring.lost, self._ring.problems
        for what, count, before in zip(("step", "step_event"), lost, self._lost, strict=True):
            if count > before:
                drop(what, "unread", count - before)
        for text in ring.problem_texts(problems & ~self.problems):
            _log.warning("opscope: llama.cpp: %s", text)
        self._lost, self.problems = lost, problems
