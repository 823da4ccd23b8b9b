"""Batches, tokens and requests, for any server that schedules batches of sequences.

A server's adapter only translates: it tells a `Scheduler` what arrived, what each batch holds, what
was written and what has finished. Where batches overlap, a `Flight` divides their time.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from otel_opscope.engines.interface import Host, Model, Request, Step, drop, fault, now
from otel_opscope.ops.step_cost import Work, causal_work

if TYPE_CHECKING:
    from opentelemetry.trace import SpanContext

Row = tuple[str, int, int, bool]
"""One sequence in a batch: its id, its tokens in the cache, its new ones, and if in prefill."""
# Far deeper than any pipeline, so that only results which will never come are given up.
MAX_IN_FLIGHT = 256
NO_SAMPLE = "no_sample"
"""The reason for the end of a sequence that only put its family's prompt in the cache."""
REPORT_EVERY_NS = 250_000_000
"""How often a server's load is read while no sequence comes or goes."""
# A prompt's samples come within a moment of each other, unless their caller has gone.
_SAMPLES_WITHIN_NS = 10_000_000_000
# One odd request may disagree with its server. So many in a row mean that we misread the server.
_MOST_DISAGREEMENTS = 3
_request_of = attrgetter("job.request")
_log = logging.getLogger("otel_opscope")


class Features:
    """Keeps track of what we cannot read from a server, since no release of it is refused.

    Each feature is left out by itself: warned of once, and counted as dropped each time.
    """

    def __init__(self, name: str) -> None:
        self.name = self.server = name
        """`server` is for warnings, and gains the release."""
        self.given_up: set[str] = set()
        self._said: set[str] = set()
        self._disagreements = Counter[str]()

    def find_missing(self, package: ModuleType | None, needed: Mapping[str, str]) -> set[str]:
        """The features whose modules, the keys of `needed`, the package lacks. It imports none."""
        self.server = f"{self.name} {getattr(package, '__version__', '')}".rstrip()
        missing = set()
        for module, feature in needed.items():
            paths = [Path(at, *module.split(".")[1:]) for at in getattr(package, "__path__", ())]
            if paths and not any(x.is_dir() or x.with_suffix(".py").exists() for x in paths):
                missing.add(feature)
                self.miss(feature, f"it has no module {module}")
        return missing

    def miss(self, feature: str, why: str) -> None:
        drop(feature, "unsupported")
        if feature not in self._said:
            self._said.add(feature)
            _log.warning("%s: opscope leaves out `%s`, since %s", self.server, feature, why)

    @contextmanager
    def trying(self, feature: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failed(feature, error)

    def failed(self, feature: str, error: Exception) -> None:
        fault(error)
        self.miss(feature, f"reading it raised {type(error).__name__}")

    def check(self, feature: str, ours: int, theirs: int) -> None:
        """Compares a count of ours with the server's own, as meanings drift where names do not."""
        if ours == theirs:
            self._disagreements.pop(feature, None)
        elif feature not in self.given_up:
            drop(feature, "disagrees")
            self._disagreements[feature] += 1
            if self._disagreements[feature] == _MOST_DISAGREEMENTS:
                self.given_up.add(feature)
                self.miss(feature, f"it counted {ours} where the server says {theirs}")

    def trusted(self, batch: "Batch") -> "Batch":
        """The batch without the counts that have been given up."""
        if "input_tokens" in self.given_up:
            return batch._replace(input_tokens=None, cached_tokens=None)
        return batch._replace(cached_tokens=None) if "cached_tokens" in self.given_up else batch

    def withdraw_from(self, request: Request) -> None:
        for name in self.given_up & {"input_tokens", "output_tokens", "cached_tokens"}:
            setattr(request, name, None)


def parent_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """In a front end, the parent of a request's span, in a form that can travel to its engine."""
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    stated, current = span_in(headers), trace.get_current_span().get_span_context()
    # A current span of the same trace is the server's own, nearer than its caller's.
    parent = stated if stated.is_valid and stated.trace_id != current.trace_id else current
    found: dict[str, str] = {}
    context = trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())
    TraceContextTextMapPropagator().inject(found, context)
    return found


def span_in(headers: Mapping[str, str]) -> "SpanContext":
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract(headers, Context())
    return trace.get_current_span(context).get_span_context()


def open_queued_request(
    model: Model, generates: bool, unix_seconds: float, parent: object, response_id: str | None
) -> Request:
    """Opens a request that arrived in a front end, with which we share only the wall clock."""
    start_ns = now() - max(0, round((time.time() - unix_seconds) * 1e9))
    operation = "text_completion" if generates else "embeddings"
    request = model.request(operation, parent=parent, start_ns=start_ns, waiting=True)
    request.response_id = response_id
    return request


def kind_of(prefills: int, sequences: int) -> str:
    return "prefill" if prefills == sequences else "mixed" if prefills else "decode"


def work_of(rows: list[Row], window: int, logit_rows: int) -> Work:
    lengths = [(cached + new, new) for _, cached, new, _ in rows]
    return causal_work(lengths, window, sum(new for _, new in lengths), logit_rows)


class Batch(NamedTuple):
    """What is known of a step before it runs."""

    kind: str
    sequences: int | None = None
    context_tokens: int | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    requests: tuple[Request, ...] = ()

    def begin(self, model: Model) -> Step:
        """Its input tokens are left for the step's end, when the batch is known to have run."""
        step = model.steps(self.kind).begin(self.requests)
        _, step.sequences, step.context_tokens, _, step.cached_tokens, _ = self
        return step


@dataclass(slots=True)
class _Job:
    """A caller's request, which may ask for several samples of its prompt."""

    request: Request
    family: str | None
    awaited: int
    """Its samples that have yet to arrive."""
    running: int = 0
    error: str = ""
    idle_since_ns: int = 0
    """When its latest sample ended."""
    reasons: list[tuple[int, str | None]] = field(default_factory=list)
    """Why each sample ended, with its place among them."""

    def end(self, at_ns: int | None = None) -> None:
        reasons = [reason for _, reason in sorted(self.reasons, key=itemgetter(0))]
        if all(reasons) and not self.running:
            self.request.finish_reasons = tuple(filter(None, reasons))
        self.request.end_at(at_ns or now(), self.error)


@dataclass(slots=True)
class Sequence:
    """What a server schedules: one sample of a prompt, or several that share an id."""

    job: _Job
    unread: int
    """Prompt tokens yet to count. Only a prompt's first sample has any."""
    copies: int
    """The unfinished samples that go by its id."""
    place: int
    reached: int = 0
    written: float = 0
    """The tokens written by each of its copies."""

    def reach(self, position: int) -> int:
        """Counts its prompt up to here, and returns how many tokens that adds.

        As in `usage`, cached tokens count too, and none counts again after a preemption.
        """
        tokens = min(self.unread, max(0, position - self.reached))
        self.reached, self.unread = max(self.reached, position), self.unread - tokens
        if tokens:
            self.job.request.count_tokens(tokens, 0, 1, None)
        return tokens


class Scheduler:
    """Follows a server's sequences, and counts each one's tokens for the request it belongs to."""

    def __init__(self) -> None:
        self.sequences: dict[str, Sequence] = {}
        self._families: dict[str, _Job] = {}
        self._decoding: list[str] = []
        self._served: tuple[Request, ...] = ()

    def admit(
        self,
        id: str,
        prompt_tokens: int,
        open_request: Callable[[], Request],
        *,
        copies: int = 1,
        family: str | None = None,
        family_size: int = 1,
    ) -> None:
        """Follows a new sequence. Samples are `copies` under one id, or singly in a `family`."""
        if (job := self._families.get(family) if family else None) is None:
            job = _Job(open_request(), family, family_size)
            job.request.counts_own_tokens = True
        job.awaited, job.running = job.awaited - 1, job.running + copies
        if family:
            self._families[family] = job
        self.sequences[id] = Sequence(job, prompt_tokens, copies, -job.awaited)
        self._decoding = []

    def read_decode(self, ids: list[str], context_tokens: int) -> Batch:
        """As `read_batch`, where none is in prefill. Most steps serve what the last one did."""
        if ids != self._decoding:
            known = filter(None, map(self.sequences.get, ids))
            self._served = tuple(dict.fromkeys(map(_request_of, known)))
            self._decoding = ids.copy()
        return Batch("decode", len(ids), context_tokens, 0, 0, self._served)

    def read_batch(self, rows: Iterable[Row]) -> Batch | None:
        served: dict[Request, None] = {}
        sequences = context_tokens = prefills = input_tokens = cached_tokens = 0
        knows_prompts = True
        for id, cached, new, is_prefill in rows:
            sequences, prefills = sequences + 1, prefills + is_prefill
            context_tokens += cached + new
            if sequence := self.sequences.get(id):
                request = sequence.job.request
                served[request] = None
                if is_prefill:
                    skipped = sequence.reach(cached)
                    cached_tokens += skipped
                    request.cached_tokens = (request.cached_tokens or 0) + skipped
                    input_tokens += skipped + sequence.reach(cached + new)
            elif is_prefill:
                knows_prompts = False
        if not sequences:
            return None
        kind = kind_of(prefills, sequences)
        if not knows_prompts:
            return Batch(kind, sequences, context_tokens, requests=tuple(served))
        return Batch(kind, sequences, context_tokens, input_tokens, cached_tokens, tuple(served))

    def wrote(self, id: str, tokens: int, at_ns: int) -> None:
        """Counts output tokens. Only the first is urgent: the rest may come just before the end.

        Samples share their steps, so a request's time for each token is that of the longest.
        """
        if sequence := self.sequences.get(id):
            request = sequence.job.request
            sequence.written += tokens / sequence.copies
            longest = max(request.tokens_a_sequence, sequence.written)
            request.count_tokens(0, tokens, 1, at_ns)
            request.tokens_a_sequence = longest

    def finish(self, id: str, error: str = "", reason: str | None = None) -> None:
        """One sample has ended, for a `reason` such as `length`. Its request ends with the last."""
        if sequence := self.sequences.get(id):
            job = sequence.job
            sequence.copies, job.running = sequence.copies - 1, job.running - 1
            job.error, job.idle_since_ns = error or job.error, now()
            if reason != NO_SAMPLE:
                job.reasons.append((sequence.place, reason))
            if not sequence.copies:
                self.sequences.pop(id, None)
            self._end_if_done(job)

    def cancel(self, id: str, error: BaseException | None = None) -> None:
        """Ends its request at once, from any thread."""
        if sequence := self.sequences.pop(id, None):
            sequence.job.request.end(error)

    def abandon(self, family: str) -> None:
        """Stops waiting for a family's other samples, since its caller has gone."""
        if job := self._families.get(family):
            job.awaited = 0
            self._end_if_done(job)

    def abandon_idle(self, since_ns: int) -> None:
        """Ends the families that have had no sample since then, at the time of their last one."""
        for family, job in list(self._families.items()):
            if not job.running and job.idle_since_ns < since_ns:
                self._families.pop(family).end(job.idle_since_ns)

    def end_all(self) -> None:
        for job in (*self._families.values(), *(each.job for each in self.sequences.values())):
            job.end()
        self.sequences, self._families = {}, {}

    def _end_if_done(self, job: _Job) -> None:
        if not job.running and job.awaited <= 0:
            self._families.pop(job.family or "", None)
            job.end()


class Flight:
    """Times the steps of a server that issues the next batch before the last one's result comes.

    So that no moment counts twice, it belongs to the step being issued, or else to the oldest.
    Results may come on another thread.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._steps: dict[int, Step] = {}
        self._issuing: Step | None = None
        self._as_of_ns = 0

    def add(self, batch: int, step: Step, is_issuing: bool = False) -> None:
        """Takes over the timing of a step that has begun."""
        if len(self._steps) >= MAX_IN_FLIGHT:
            self.answered(batch - MAX_IN_FLIGHT, step.start_ns)
        step.wall_ns = 0
        with self._lock:
            if self._steps:
                self.issue(None, step.start_ns)
            elif step.start_ns > self._as_of_ns:
                self._as_of_ns = step.start_ns
            self._steps[batch], self._issuing = step, step if is_issuing else None

    def issue(self, step: Step | None, at_ns: int) -> None:
        """Notes that from `at_ns` the host is issuing this step, or none."""
        with self._lock:
            if at_ns > self._as_of_ns:
                for oldest in self._steps.values():
                    (self._issuing or oldest).wall_ns += at_ns - self._as_of_ns
                    break
                self._as_of_ns = at_ns
            self._issuing = step

    def land(self, batch: int, at_ns: int) -> Step | None:
        """Returns the step of a batch whose result came at `at_ns`, for the caller to end.

        Results come in order, so any older step that is still open has been given up.
        """
        with self._lock:
            self.issue(self._issuing, at_ns)
            steps = self._steps
            step = steps.pop(batch, None)
            while steps and (oldest := next(iter(steps))) < batch:
                steps.pop(oldest).end()
            if step is self._issuing:
                self._issuing = None
            return step

    def answered(self, batch: int, at_ns: int, error: BaseException | None = None) -> None:
        """As `land`, and ends the step, which has no more counts."""
        if step := self.land(batch, at_ns):
            step.end(error=error)


class Watcher:
    """What vLLM's and SGLang's adapters both keep for a scheduler, and how they report its load."""

    _requests: Scheduler

    def __init__(self, features: Features, name: str, flight: Flight) -> None:
        self._features, self._host = features, Host(features.name.lower())
        self._counted, self._flight = Host.model(name), flight
        self._report_at_ns = self._preempted = 0

    def _read_load(self) -> tuple[int, int, float]:
        """The sequences that the scheduler holds, those that wait, and the share of cache used."""
        raise NotImplementedError

    def _report(self) -> None:
        self._report_at_ns, preempted, self._preempted = now() + REPORT_EVERY_NS, self._preempted, 0
        with self._features.trying("load"):
            self._requests.abandon_idle(now() - _SAMPLES_WITHIN_NS)
            active, waiting, used = self._read_load()
            self._counted.load(active=active, waiting=waiting, cache_used=used, preempted=preempted)

    def _stop(self, last_batch: int) -> None:
        self._flight.answered(last_batch, now())
        self._requests.end_all()
        self._counted.unload()
        self._host.undo()
