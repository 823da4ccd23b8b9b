"""Divides a slowdown among its causes, and names the largest. A wrong cause is worse than none."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import StepRow
from otel_opscope.report.cause.host import (
    STRETCHING,
    Shares,
    fewer_cores,
    host_claims,
    more_sleep,
    ruled_out,
)
from otel_opscope.report.cause.pace import LEAST_SLOWDOWN, Claim, Pace, pace_of, step_ns
from otel_opscope.report.cause.queue import LongerWait
from otel_opscope.report.cause.steps import Kind, load_changes, step_claims
from otel_opscope.report.diff.change import Comparison
from otel_opscope.report.diff.noise import noise_ns, scatter_of
from otel_opscope.report.diff.pairs import Run
from otel_opscope.report.diff.warm_up import has_cold_step, warmed
from otel_opscope.report.layout import duration, percent, significant

# For each cause, what is happening and what to try.
_CAUSES = {
    "cpu_throttled": ("it has run into its CPU quota", "raise the limit, or use fewer threads"),
    "threads": (
        "it has more busy threads than cores",
        "lower OMP_NUM_THREADS or torch.set_num_threads, or give it more cores",
    ),
    "cpu_contention": (
        "something else is taking its cores",
        "find it with `top`, and move it or reserve cores for the server",
    ),
    "gc": (
        "Python's garbage collector pauses it",
        "call gc.freeze() after loading, and look for calls of gc.collect()",
    ),
    "gil": (
        "another thread holds the GIL",
        "find it with `py-spy top --gil`, and move its work to another process",
    ),
    "between_steps": (
        "requests wait between its steps",
        "look at streamers, tokenising and scheduling",
    ),
    "load": ("it is given more work", "limit batches and prompts, or add capacity"),
    "brick": (
        "{name} got slower",
        "see what changed in it or its hooks, and take a close look with `opscope record`",
    ),
    "all_bricks": (
        "all its bricks slowed alike",
        "check clock speeds and temperature, neighbours that use memory bandwidth or cache, "
        "and whether a Python profiler or tracer is on",
    ),
}
_OF_BLOCKS = ("Residual", "Activation", "AttentionGlue")
UNSUPPORTED = ("all_bricks", "unknown")
"""Drift looks like these, so they need more than the least slowdown on an unsteady machine."""
# A cause must explain the first share, and more than is left unexplained. A further cause is
# mentioned if it explains the second.
_LEAST_SHARE, _SECOND_SHARE = 0.35, 0.25
# One kind of step is judged alone if each side has so many of them, they are so much slower, and
# their extra time is that share of the model's.
_ALONE_STEPS, _ALONE_SLOWDOWN, _ALONE_SHARE = 3, 0.5, 0.02
# A cause must make the first slowdown by itself. One with direct evidence that makes the second
# needs only `_SECOND_SHARE`, and is named ahead of a larger drift.
_LEAST_OWN, _BEYOND_DRIFT = 0.1, 0.2
MOST_DRIFT = 0.5
"""A shared machine's pace can move this much for no reason that shows inside it."""


@dataclass(frozen=True)
class Cause:
    """A verdict. `kind` is a key of `_CAUSES`, `none` if nothing is slower, or `unknown`."""

    kind: str
    finding: str
    """How much slower what is, or why that cannot be told."""
    reason: str = ""
    name: str | None = None
    share: float | None = None
    model: str | None = None
    slower: float | None = None
    since_unix_seconds: float | None = None
    until_unix_seconds: float | None = None
    """If it is over."""

    @property
    def evidence(self) -> str:
        """The whole verdict, as one sentence."""
        since, until, when = self.since_unix_seconds, self.until_unix_seconds, ""
        if since:
            when = (
                f" from {_clock(since)} to {_clock(until)}" if until else f" since {_clock(since)}"
            )
        return f"{self.finding}{when}{self.reason}."

    def as_drift(self, words: str) -> "Cause":
        """The same finding with no cause named, for the reason that `words` give."""
        reason = f", which is {words}, so no cause is named"
        return Cause("none", self.finding, reason, model=self.model, slower=self.slower)


def _clock(unix_seconds: float) -> str:
    return time.strftime("%H:%M:%S %Z", time.localtime(unix_seconds))


class _Subject(NamedTuple):
    """What may have got slower: all of a model's steps, or one kind of them."""

    title: str
    unit: str
    kinds: list[Kind]
    olds: list[StepRow]
    news: list[StepRow]
    old: Pace
    new: Pace

    @property
    def slower(self) -> float:
        return self.new.round_ns / self.old.round_ns - 1

    @property
    def extra_ns(self) -> float:
        return self.new.ns - self.new.rounds * self.old.round_ns

    def extra_of(self, old_ns: float, new_ns: float) -> float:
        return new_ns - old_ns * self.new.rounds / self.old.rounds


def with_queue(cause: Cause, wait: LongerWait | None) -> Cause:
    """Adds a longer queue to the verdict on a model's pace.

    Slower steps make a queue, so a fault in them stays the cause. But a burst of requests also
    fills the batches, which slows each token a little, and smaller batches would be no remedy.
    """
    if wait is None:
        return cause
    is_drift = cause.kind in UNSUPPORTED and (cause.slower or MOST_DRIFT) < MOST_DRIFT
    if cause.kind != "none" and not ((cause.kind == "load" or is_drift) and wait.share > 1 / 2):
        return replace(cause, reason=f"{cause.reason}; meanwhile {wait.evidence}")
    pace = cause.finding
    if cause.kind == "load":
        pace += cause.reason.rpartition("; ")[0]  # without its advice
    meanwhile = f"; meanwhile {pace}" * (cause.model == wait.model)
    return Cause(
        "load",
        f"Requests of {wait.model or 'the model'} take {wait.slower:,.0%} longer",
        f", because they queue behind others: {wait.evidence}{meanwhile}; "
        "add capacity, or let it take larger batches",
        share=wait.share,
        model=wait.model,
        slower=wait.slower,
        since_unix_seconds=wait.since_unix_seconds,
        until_unix_seconds=wait.until_unix_seconds,
    )


def find_cause(
    before: Aggregates,
    after: Aggregates,
    compared: Sequence[tuple[tuple[Run, Run], Comparison]],
    has_bricks: bool,
    model: str | None,
) -> Cause:
    """Judges the pace of the given model, or else of the one that lost most time."""
    by_model: dict[str, list[tuple[Run, Run]]] = defaultdict(list)
    for pair, comparison in compared:
        if comparison.unit != "run" and model in (None, comparison.after.model):
            by_model[comparison.after.model].append(pair)
    if not by_model:
        return _without_steps(compared[0][1], has_bricks)
    wholes = [x for each in by_model.values() if (x := _whole(before, after, each, has_bricks))]
    if not wholes:
        return Cause("unknown", "There are too few steps to judge, as a first one may be cold")
    slower = [each for each in wholes if each.slower >= LEAST_SLOWDOWN]
    slower = slower or [alone for each in wholes for alone in _slower_kinds(each)]
    if not slower:
        return _none(max(wholes, key=lambda each: each.new.ns))
    subject = max(slower, key=lambda each: each.extra_ns)
    cause = _largest(before, after, subject)
    main = max(subject.kinds, key=lambda kind: kind.new.total_ns).new.labels
    whole = next(c.whole for _, c in compared if (c.after.model, c.after.step) == main)
    noise = (whole.noise_ns or 0) / whole.before_ns if whole and whole.before_ns else 0
    if cause.kind in UNSUPPORTED and subject.slower < min(noise, MOST_DRIFT):
        return cause.as_drift("within the noise of these steps")
    return cause


def _whole(
    before: Aggregates, after: Aggregates, pairs: list[tuple[Run, Run]], has_bricks: bool
) -> _Subject | None:
    """All of one model's steps as a subject. None if each kind has only one, maybe cold."""
    kinds, cold = [], set()
    for pair in pairs:
        if any(_has_unmarked_cold_step(run) for run in pair):
            pair = warmed(pair[0]), warmed(pair[1])
        old, new = (run.section.steps for run in pair)
        if not (old and new):
            continue
        if _is_lone(old) or _is_lone(new):
            cold |= {old.step, new.step}
        else:
            kinds.append(Kind(old, new, *(run.rows if has_bricks else () for run in pair)))
    if not kinds:
        return None
    sides = []
    for profile, paired in ((before, [x.old for x in kinds]), (after, [x.new for x in kinds])):
        model, seen = paired[0].model, cold | {row.step for row in paired}
        others = (row for row in profile.steps if row.model == model and row.step not in seen)
        rows = [*paired, *(row for row in others if row.count and not _is_lone(row))]
        sides.append((rows, pace_of(rows, profile, model)))
    (olds, old_pace), (news, new_pace) = sides
    unit = "token" if any(row.output_tokens for row in news) else "step"
    subject = _Subject(model or "The model", unit, kinds, olds, news, old_pace, new_pace)
    return subject if old_pace.ns and new_pace.ns else None


def _is_from_the_start(row: StepRow) -> bool:
    """Whether a row holds a whole run. A later part of one seldom knows both its extremes."""
    return None not in (row.duration.min_ns, row.duration.max_ns)


def _is_lone(row: StepRow) -> bool:
    return row.count <= max(row.first_steps, _is_from_the_start(row))


def _has_unmarked_cold_step(run: Run) -> bool:
    row = run.section.steps
    return bool(row and not row.first_steps and _is_from_the_start(row) and has_cold_step(run))


def _slower_kinds(whole: _Subject) -> Iterator[_Subject]:
    """The kinds of step that slowed while the pace held, as when long answers hide long prompts."""
    for kind in whole.kinds:
        old, new = (Pace(row.count * step_ns(row), 0, row.count) for row in (kind.old, kind.new))
        title = f"{kind.new.model} {kind.new.step}".strip()
        alone = _Subject(title, "step", [kind], [kind.old], [kind.new], old, new)
        if not old.ns or min(old.rounds, new.rounds) < _ALONE_STEPS:
            continue
        warm = (row for row in (kind.old, kind.new) if not row.first_steps)
        chance_ns = noise_ns(((step_ns(row), scatter_of(row.duration)) for row in warm), 0) or 0
        least_ns = max(chance_ns * new.rounds, _ALONE_SHARE * whole.new.ns)
        if alone.slower >= _ALONE_SLOWDOWN and alone.extra_ns > least_ns:
            yield alone


def _claims(before: Aggregates, after: Aggregates, subject: _Subject) -> tuple[list[Claim], float]:
    """What each cause would have added alone, the largest first; and what none explains."""
    old, new = subject.old, subject.new
    in_steps_ns = subject.extra_of(old.steps_ns, new.steps_ns)
    claims = list(host_claims(before, after, new.ns, subject.extra_ns, in_steps_ns))
    host_ns = sum(claim.ns for claim in claims)
    left_ns, kept = subject.extra_ns - host_ns, 1 - host_ns / new.ns
    alone = 1 - left_ns / (new.ns * kept)
    claims = [x._replace(ns=x.ns * alone) if x.kind in STRETCHING else x for x in claims]

    bricks, load_ns, alike = step_claims(subject.kinds, kept)
    if fewer_cores(before, after):
        bricks, alike = [], alike._replace(ns=0)
    # What another mix of steps would have added, had each kind taken as long as before.
    same_ns = sum(k.new.count * (step_ns(k.old) - step_ns(k.new) * kept) for k in subject.kinds)
    load_ns += max(0, subject.extra_of(old.steps_ns, new.steps_ns * kept + same_ns))
    changes = sorted(load_changes(subject.olds, subject.news), reverse=True)
    was, now = Shares(before).at_once, Shares(after).at_once
    if now > (1 + LEAST_SLOWDOWN) * was:
        unblamed_ns = max(0, left_ns - sum(claim.ns for claim in bricks))
        shared_ns = min(new.steps_ns * kept * (1 - was / now), unblamed_ns)
        load_ns, alike = load_ns + shared_ns, alike._replace(ns=alike.ns - shared_ns)
        changes.insert(0, (0, f"steps at once went from {significant(was)} to {significant(now)}"))
    each = (duration(pace.between_ns / pace.rounds) for pace in (old, new))
    between = "time with requests active and no step open went from {} to {} a ".format(*each)
    between_extra_ns = subject.extra_of(old.between_ns, new.between_ns * kept)
    others = [
        *bricks,
        Claim("load", load_ns * bool(changes), " and ".join(words for _, words in changes[:2])),
        Claim("between_steps", between_extra_ns, between + subject.unit),
        alike,
    ]
    others = [claim for claim in others if claim.ns > 0]
    others_ns = sum(claim.ns for claim in others)
    claims += (x._replace(ns=x.ns * min(1, left_ns / others_ns)) for x in others)
    return sorted(claims, key=lambda claim: -claim.ns), max(0, left_ns - others_ns)


def _largest(before: Aggregates, after: Aggregates, subject: _Subject) -> Cause:
    """Names the cause that explains most of a slowdown, or `unknown` if none explains enough."""
    claims, unexplained_ns = _claims(before, after, subject)
    whole_ns = unexplained_ns + sum(claim.ns for claim in claims)
    shares: dict[str, float] = defaultdict(float)
    for claim in claims:
        shares[claim.kind] += claim.ns / whole_ns
    model, finding = subject.news[0].model, _finding(subject)
    cause = Cause("unknown", finding, model=model, slower=subject.slower)
    least = max(_SECOND_SHARE, _BEYOND_DRIFT / subject.slower)
    direct = [kind for kind, share in shares.items() if kind not in UNSUPPORTED and share >= least]
    kind = max(direct or shares, key=shares.__getitem__, default="")
    least = _SECOND_SHARE if direct else max(_LEAST_SHARE, _LEAST_OWN / subject.slower)
    if shares.get(kind, 0) < max(least, unexplained_ns / whole_ns):
        return replace(cause, reason=_undecided(before, after, subject, shares))
    main = next(claim for claim in claims if claim.kind == kind)
    also = "".join(
        f", and {percent(claim.ns, whole_ns)} of the slowdown is because {_happening(claim)}"
        for claim in claims
        if claim is not main and claim.ns >= _SECOND_SHARE * whole_ns
    )
    unchecked = ruled_out(before, after)[1]
    if unchecked and kind in ("gil", "brick", "all_bricks"):
        also += f", though nothing was recorded that rules out {_listed(unchecked, 'or')}"
    advice = _CAUSES[kind][1]
    if kind == "load" and (gain := _gain(subject)):
        cause = replace(cause, finding=_finding(subject, gain))
        advice = "limit batches or add capacity only if each sequence must be faster"
    reason = f", because {_happening(main)}: {main.evidence}{also}; {advice}"
    return replace(cause, kind=kind, reason=reason, name=main.name, share=min(1, shares[kind]))


def _gain(subject: _Subject) -> float | None:
    """How many times the tok/s of all sequences rose, which larger batches are meant to do."""
    made_before, made_now = (
        sum(row.output_tokens or 0 for row in rows) for rows in (subject.olds, subject.news)
    )
    gain = made_before and made_now / subject.new.ns * subject.old.ns / made_before
    return gain if subject.unit == "token" and gain >= 1 + LEAST_SLOWDOWN else None


def _happening(claim: Claim) -> str:
    aside = ", which holds a block's own code and hooks," * (claim.name in _OF_BLOCKS)
    return _CAUSES[claim.kind][0].format(name=f"{claim.name}{aside}")


def _finding(subject: _Subject, gain: float | None = None) -> str:
    times = f"{duration(subject.old.round_ns)} to {duration(subject.new.round_ns)} a {subject.unit}"
    rows = (*subject.olds, *subject.news)
    if subject.unit == "token" and any((row.sequences or 0) > row.count for row in rows):
        times += ", for each sequence"  # the tables divide a step's time among its sequences
    way = "slower" if subject.slower >= 0 else "faster"
    who = subject.title + (f" makes {gain:.1f} times the tok/s in all, but" if gain else "")
    return f"{who} is {abs(subject.slower):.0%} {way} ({times})"


def _undecided(
    before: Aggregates, after: Aggregates, subject: _Subject, shares: dict[str, float]
) -> str:
    checked, unchecked = ruled_out(before, after)
    checked += ["time between steps", "load"]
    has_samples = any(kind.samples()[0] for kind in subject.kinds)
    (checked if has_samples else unchecked).append("the bricks")
    partly = [f"{kind} explains {share:.0%}" for kind, share in shares.items() if share >= 0.1]
    said = [
        f"too little of it is {_listed(checked, 'or')}" + f" ({', '.join(partly)})" * bool(partly)
    ]
    said += filter(None, [fewer_cores(before, after), more_sleep(before, after)])
    if unchecked:
        said.append(f"nothing was recorded that rules out {_listed(unchecked, 'or')}")
    return f", and the evidence does not say why: {', and '.join(said)}; try `opscope record`"


def _listed(words: list[str], last: str) -> str:
    return f" {last} ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _none(subject: _Subject) -> Cause:
    reason = f", and only a slowdown of {LEAST_SLOWDOWN:.0%} or more is given a cause"
    model = subject.news[0].model
    return Cause("none", _finding(subject), reason, model=model, slower=subject.slower)


def _without_steps(comparison: Comparison, has_bricks: bool) -> Cause:
    """The verdict on another profiler's files, which have bricks and no steps."""
    slower = comparison.real_percent / 100
    cause = Cause("unknown", f"The run is {max(0, slower):.0%} slower beyond noise", slower=slower)
    if slower < LEAST_SLOWDOWN:
        return cause.as_drift(f"under {LEAST_SLOWDOWN:.0%}")
    risen = [part for part in comparison.parts if part.real_ns > LEAST_SLOWDOWN * part.before_ns]
    unchecked = "no steps were recorded, so nothing rules out the host or the load"
    if has_bricks and comparison.whole and 0 < len(risen) <= min(3, len(comparison.parts) // 2):
        most = risen[0]
        times = f"it went from {duration(most.before_ns)} to {duration(most.after_ns)}"
        share = min(1, sum(part.real_ns for part in risen) / comparison.real_ns)
        reason = f", because {most.name} got slower: {times}, though {unchecked}"
        return replace(cause, kind="brick", reason=reason, name=most.name, share=share)
    return replace(cause, reason=f", and no small group of bricks stands out; {unchecked}")
