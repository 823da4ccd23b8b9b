"""Answers `opscope why`, by comparing the latest part of a process's history with its past.

Beyond what `diff` does, it gives the time of the change, discounts what the model often does, and
notices a step that never ends, and throughput that fell while the pace held.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from otel_opscope.data.difference import since
from otel_opscope.data.profile import Aggregates
from otel_opscope.report.cause.pace import LEAST_SLOWDOWN, Pace, between_ns
from otel_opscope.report.cause.queue import LongerWait, long_waits, longer_wait
from otel_opscope.report.cause.timeline import Episode, Paces, find_episode
from otel_opscope.report.cause.verdict import MOST_DRIFT, UNSUPPORTED, Cause, with_queue
from otel_opscope.report.diff.profiles import Diff, compare
from otel_opscope.report.layout import duration, percent, significant

# A slowdown that began inside the window is judged from there, once it is this old.
_LEAST_INCIDENT_SECONDS = 8
# A load is ordinary if the model has run under it so many times as long as at its best pace.
_ORDINARY_LOAD = 3
_STUCK_NS, _STUCK_FACTOR = 5e9, 2
_MOST_JUDGED = 3
# A slowdown is over once the model has been healthy for this long.
_OVER_SECONDS = 4
# Throughput and waits are compared with this much of the time before they changed.
_BASELINE_SECONDS = 300
# A process is compared in halves until it is so many windows old, or its past would be warm-up.
_YOUNG = 1.25
# A short window can show these causes by chance. The others have evidence of their own.
_WEAK = ("load", *UNSUPPORTED)


class Moment(NamedTuple):
    """One reading of the history."""

    seconds: float
    """By a clock that never jumps."""
    unix_seconds: float
    paces: Paces


class _Throughput(NamedTuple):
    """What a model's processes did in a second, on average."""

    unit: str
    done: float
    processes: float
    outside_seconds: float
    """The CPU time of the threads that run steps, beyond all steps and requests."""
    gc_seconds: float


def explain(
    moments: Sequence[Moment],
    profile_at: Callable[[int], Aggregates],
    last_seconds: float,
    open_ns: dict[tuple[str, str], int],
) -> Diff:
    """Judges the last seconds of a history.

    `profile_at` gives a moment's totals, and `open_ns` the age of each open step.
    """
    return _Inquiry(moments, cache(profile_at)).explain(last_seconds, open_ns)


def _importance(episode: Episode) -> tuple[bool, float]:
    return (True, episode.extra_ns) if episode.slow else (False, episode.window.pace.ns)


def _unless_usual(cause: Cause, episode: Episode) -> Cause:
    """Withdraws a cause with weak evidence where the history shows such slowdowns to be common."""
    if cause.kind in _WEAK and cause.slower:
        most = _ORDINARY_LOAD if cause.kind == "load" else 1
        if cause.slower < episode.noise or (episode.slow and episode.familiarity() > most):
            return cause.as_drift("no more than it often varies")
        if cause.kind == "all_bricks" and cause.slower < MOST_DRIFT:  # against its best pace
            reason = ": all its bricks slowed alike, by no more than a shared machine can drift"
            return replace(cause, kind="unknown", reason=reason, share=None)
    return cause


class _Inquiry:
    """One question to a history. Readings are known by their places in it."""

    def __init__(self, moments: Sequence[Moment], profile_at: Callable[[int], Aggregates]) -> None:
        self._moments, self._profile_at, self._end = moments, profile_at, len(moments) - 1
        self._history = [moment.paces for moment in moments]
        self._first = next((at for at, paces in enumerate(self._history) if paces), 0)

    def explain(self, last_seconds: float, open_ns: dict[tuple[str, str], int]) -> Diff:
        start = self._window_start(last_seconds)
        models = {model for paces in self._history[start + 1 :] for model in paces}
        found = (find_episode(self._history, start, model) for model in sorted(models))
        episodes = sorted(filter(None, found), key=_importance, reverse=True)
        diffs = map(self._judged, episodes[:_MOST_JUDGED])
        diff = next(diffs, None) or self._uncompared(start)
        if diff.cause.share is None:
            diff = max((diff, *diffs), key=lambda x: (bool(x.cause.share), x.cause.kind != "none"))
        remark = "Before is {}; after is {}.".format(*diff.sources) * bool(diff.comparisons)
        cause = self._less_done(diff.cause, start) if diff.cause.share is None else diff.cause
        if cause.share is None and (stuck := self._stuck(open_ns)):
            return replace(diff, cause=stuck, remark=remark)
        # Unless some model is slower, any model's queue is the news.
        queued = [x.model for x in episodes if cause.kind == "none" or x.model == cause.model]
        waits = (self._longer_wait(model, start) for model in queued[:_MOST_JUDGED])
        wait = next(filter(None, waits), None)
        return replace(diff, cause=with_queue(cause, wait), remark=remark)

    def _age(self, at: int) -> float:
        return self._moments[-1].seconds - self._moments[at].seconds

    def _window_start(self, last_seconds: float) -> int:
        """The oldest reading in the window, unless that leaves little of it, or nothing before."""
        age = self._age(self._first)
        wanted = last_seconds if age > _YOUNG * last_seconds else age / 2
        start = next(at for at in range(self._end + 1) if self._age(at) <= wanted)
        return max(0, start - (self._age(start) < wanted / 3 or start == self._end))

    def _judged(self, episode: Episode) -> Diff:
        diff = self._compared(episode)
        # Heavy traffic is slower than light traffic was, and must not hide a fault on top of it.
        if diff.cause.kind == "load" and (
            alike := find_episode(
                self._history, episode.window.start, episode.model, like_load=True
            )
        ):
            other = self._compared(alike)
            if other.cause.kind not in ("none", *_WEAK):
                return other
        return diff

    def _compared(self, episode: Episode) -> Diff:
        """Compares a baseline with the slow spell, or with the whole window if that is clearer."""
        runs, slow, start = episode.baseline(), episode.slow, episode.window.start
        before = Aggregates.merge(self._between(*run) for run in runs)
        seconds = sum(self._age(first) - self._age(last) for first, last in runs)
        usual = f"{seconds:.0f} s at its usual pace, which ended {self._age(runs[0][1]):.0f} s ago"

        def with_baseline(first: int, last: int) -> Diff:
            ages = f"{self._age(first):.0f}", f"{self._age(last):.0f}"
            when = "the last {} s" if last == self._end else "the time from {} to {} s ago"
            sources = usual, when.format(*ages)
            try:
                diff = compare(before, self._between(first, last), sources, episode.model)
            except ValueError as error:  # it ran only other kinds of step
                return Diff(sources, "bricks", (), (), Cause("unknown", str(error).capitalize()))
            return replace(diff, cause=_unless_usual(diff.cause, episode))

        diff = with_baseline(start, self._end)
        if not slow:
            return diff
        # The rest of the window would water the slowdown down, and may hold an earlier one.
        last = slow.end if self._is_over(episode.model, slow.end) else self._end
        least_age = self._age(last) + _LEAST_INCIDENT_SECONDS
        first = next((x for x in range(slow.start, start, -1) if self._age(x) >= least_age), start)
        is_clear = diff.cause.kind != "none"
        if (first, last) != (start, self._end) and (is_clear or last == self._end):
            narrow = with_baseline(first, last)
            if narrow.cause.kind in (("none",) if is_clear else ("none", *_WEAK)):
                return diff  # the latest slow spell is not that slowdown, so no time is given
            diff = narrow
        if diff.cause.kind == "none":
            return diff
        began, ended = (self._moments[at].unix_seconds for at in (slow.start, last))
        until = None if last == self._end else ended
        cause = replace(diff.cause, since_unix_seconds=began, until_unix_seconds=until)
        return replace(diff, cause=cause)

    def _is_over(self, model: str, at: int) -> bool:
        return self._age(at) >= _OVER_SECONDS and any(model in x for x in self._history[at + 1 :])

    def _baseline_start(self, until: int) -> int | None:
        most_age = self._age(until) + _BASELINE_SECONDS
        return next((x for x in range(self._first, until) if self._age(x) <= most_age), None)

    def _longer_wait(self, model: str, start: int) -> LongerWait | None:
        """Compares the waits in the window with those before the present queue formed."""
        if not (spell := long_waits([x.get(model, Pace()) for x in self._history], start)):
            return None
        began, last = spell
        if (first := self._baseline_start(min(began, start))) is None:
            return None
        before = self._between(first, min(began, start))
        # One short burst is ordinary, unless it shows in the whole window's mean.
        if not (wait := longer_wait(before, self._between(start, self._end), model)):
            return None
        wait = longer_wait(before, self._between(max(began, start), last), model) or wait
        since, until = (self._moments[at].unix_seconds for at in spell)
        wait = wait._replace(since_unix_seconds=since)
        return wait._replace(until_unix_seconds=until) if self._is_over(model, last) else wait

    def _less_done(self, cause: Cause, start: int) -> Cause:
        """Adds a fall in throughput, which can come while each token is as quick as ever."""
        if (first := self._baseline_start(start)) is None or cause.model is None:
            return cause
        old, new = (self._throughput(cause.model, *x) for x in ((first, start), (start, self._end)))
        if not 0 < new.done * (1 + LEAST_SLOWDOWN) * max(1, 1 + (cause.slower or 0)) < old.done:
            return cause
        fell = f"{new.unit} fell from {significant(old.done)} to {significant(new.done)}"
        if new.processes < old.processes / (1 + LEAST_SLOWDOWN):
            counts = f"{round(old.processes, 1):g} to {round(new.processes, 1):g}"
            hint = f"its processes went from {counts} on average; look for a worker that has ended"
        elif new.outside_seconds > old.outside_seconds + LEAST_SLOWDOWN * new.processes:
            share = (new.gc_seconds - old.gc_seconds) / (new.outside_seconds - old.outside_seconds)
            if share > 1 / 2:
                reason = (
                    f", but {fell}, because Python's garbage collector runs between requests, "
                    f"{percent(new.gc_seconds, new.processes)} of the time; "
                    "call gc.freeze() after loading, and look for calls of gc.collect()"
                )
                return Cause("gc", cause.finding, reason, share=min(1, share), model=cause.model)
            now, then = (percent(x.outside_seconds, x.processes) for x in (new, old))
            hint = (
                f"its threads work outside any request {now} of the time (before, {then}); "
                "look at tokenising and other code around the model"
            )
        else:
            reason = f"; {fell}, as it is given less to do: less traffic, or a slower caller"
            return replace(cause, reason=cause.reason + reason)
        reason = f", which does not explain why {fell}: {hint}"
        return Cause("unknown", cause.finding, reason, model=cause.model)

    def _throughput(self, model: str, first: int, last: int) -> _Throughput:
        part, ns = self._between(first, last), max(1, 1e9 * (self._age(first) - self._age(last)))
        rows = [row for row in part.steps if row.model == model]
        tokens = sum(row.output_tokens or 0 for row in rows)
        done = tokens or sum(row.sequences or row.count for row in rows)
        busy_ns = sum(x.total_ns for x in part.steps) + sum(x.between_steps_ns for x in part.models)
        outside_ns = max(0, (part.host.running_ns or 0) - busy_ns)
        sums = 1e9 * done, part.host.watched_ns or 0, outside_ns, part.host.gc_ns or 0
        return _Throughput("tok/s" if tokens else "items/s", *(each / ns for each in sums))

    def _between(self, first: int, last: int) -> Aggregates:
        return since(self._profile_at(last), self._profile_at(first))

    def _uncompared(self, start: int) -> Diff:
        """The answer where no model has steps both in the window and before it."""
        window, last = self._between(start, self._end), f"the last {self._age(start):.0f} s"
        waits = [(between_ns(window, row.model), row.model) for row in window.models]
        waited_ns, model = max(waits, default=(0, ""))
        if any(row.count for row in window.steps):
            cause = Cause("unknown", f"No steps are known from before {last} to compare with")
        elif waited_ns > self._age(start) * 1e9 / 2:
            finding = f"{model or 'The model'} has made no step in {last}"
            reason = (
                f", though requests were active for {duration(waited_ns)}; "
                "look at streamers, tokenising and scheduling"
            )
            cause = Cause("between_steps", finding, reason, share=1, model=model)
        else:
            cause = Cause("none", f"No step has ended in {last}")
        return Diff(("its history", last), "bricks", (), (), cause)

    def _stuck(self, open_ns: dict[tuple[str, str], int]) -> Cause | None:
        """Finds a step that has been open for far too long, and so is in no sum."""
        for row in self._profile_at(self._end).steps:
            age_ns = open_ns.get((row.model, row.step), 0)
            if age_ns > max(_STUCK_NS, _STUCK_FACTOR * (row.duration.max_ns or 0)):
                return Cause(
                    "unknown",
                    f"A {' '.join(filter(None, row.labels))} step has been open",
                    f", for {duration(age_ns)}, far longer than any before it; "
                    "see where it is with `py-spy dump`",
                    model=row.model,
                    since_unix_seconds=self._moments[-1].unix_seconds - age_ns / 1e9,
                )
        return None
