"""Finds in a process's history when a model slowed down, and what to compare it with.

The history may hold earlier incidents, idleness and warm-up, and the present incident may fill most
of it. So the baseline is not what came just before, but the fastest pace that was kept up.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import log, sqrt
from typing import NamedTuple

from otel_opscope.report.cause.pace import LEAST_SLOWDOWN, Pace

# Readings are joined until a stretch has so many rounds.
_LEAST_ROUNDS = 10
# A pace counts as kept up after this long, or this share of the history.
_KEPT_UP_NS, _KEPT_UP_SHARE = 8e9, 0.1
# The lower quartile of the differences between two normal samples, in standard deviations.
_QUARTILE = 0.45
_DEVIATIONS = 3
# The baseline is at most so many unbroken runs, each of which takes two readings to unpack.
_MOST_RUNS, _MOST_BASELINE_NS = 6, 300e9
_LIKE_LOAD = 1.25
# However slow an earlier incident was, a stretch that is this much slower than usual is one too.
_SURELY_SLOW = 1.25

Paces = dict[str, Pace]
"""By model, what was added since the reading before."""


class Stretch(NamedTuple):
    """From one reading to a later one, by their places in the history."""

    start: int
    end: int
    pace: Pace


@dataclass(frozen=True)
class Episode:
    """One model's latest stretches, against its healthy ones."""

    model: str
    window: Stretch
    earlier: list[Stretch]
    """Those before the window and before the slowdown."""
    healthy: list[Stretch]
    slow: Stretch | None
    """From the change until it was over, or until now."""
    noise: float
    """The slowdown that uneven traffic could give a window of this length."""

    @property
    def extra_ns(self) -> float:
        pace = self.window.pace
        return pace.ns - pace.rounds * total(x.pace for x in self.healthy).round_ns

    def baseline(self) -> list[tuple[int, int]]:
        """The latest healthy stretches, as unbroken runs."""
        runs: list[tuple[int, int]] = []
        left_ns = _MOST_BASELINE_NS
        for start, end, pace in reversed(self.healthy):
            if runs and runs[-1][0] == end:
                runs[-1] = (start, runs[-1][1])
            elif len(runs) < _MOST_RUNS:
                runs.append((start, end))
            if (left_ns := left_ns - pace.ns) <= 0:
                break
        return runs

    def familiarity(self) -> float:
        """How long the model was about this slow at this work before, over how long it was healthy.

        If the work has changed, all its time at the old work counts as healthy, since a shared
        machine may have given its best pace only briefly.
        """
        now, usual = self.window.pace, total(x.pace for x in self.healthy)
        as_now = [x for x in self.earlier if _has_like_work(x.pace, now)]
        alike = (x for x in as_now if _within(x.pace.round_ns, now.round_ns, 1 + LEAST_SLOWDOWN))
        as_usual = {x for x in self.earlier if _has_like_work(x.pace, usual)}.difference(as_now)
        return sum(x.pace.ns for x in alike) / sum(x.pace.ns for x in as_usual.union(self.healthy))


def total(paces: Iterable[Pace]) -> Pace:
    return Pace(*map(sum, zip(*paces, strict=True)))


def find_episode(
    history: Sequence[Paces], start: int, model: str, *, like_load: bool = False
) -> Episode | None:
    """Finds a model's slowdown and baseline, for the window from the reading `start` to the last.

    It is None without steps on both sides. `like_load` keeps the baseline to times of similar work.
    """
    earlier, recent = (
        _stretches(history, model, *ends) for ends in ((0, start), (start, len(history) - 1))
    )
    if not (earlier and recent):
        return None
    window = Stretch(start, len(history) - 1, total(x.pace for x in recent))
    # Incidents make the pace uneven too, so uneven traffic must also show in the work.
    deviation = min(
        _deviation([each.pace.round_ns for each in earlier]),
        _deviation([each.pace.round_work or 1 for each in earlier]),
    )
    band = 1 + min(max(LEAST_SLOWDOWN, _DEVIATIONS * deviation), 1)
    alike = (x for x in earlier if _has_like_work(x.pace, window.pace))
    candidates = list(alike) if like_load else earlier
    if not candidates:
        return None
    usual_ns = _usual_ns(candidates, band)
    slow = _slow_stretch([*earlier, *recent], len(earlier), usual_ns)
    until = min(start, slow.start) if slow else start
    healthy = [x for x in candidates if x.pace.round_ns <= band * usual_ns]
    healthy = [x for x in healthy if x.end <= until] or healthy
    earlier = [each for each in earlier if each.end <= until]
    noise = _DEVIATIONS * deviation / sqrt(len(recent))
    return Episode(model, window, earlier, healthy, slow, noise)


def _deviation(values: list[float]) -> float:
    """How much values vary from one to the next, as a share. Jumps in level count for little."""
    changes = sorted(abs(log(later / earlier)) for earlier, later in pairwise(values))
    return changes[len(changes) // 4] / _QUARTILE if len(changes) > 3 else 0


def _has_like_work(first: Pace, second: Pace) -> bool:
    return _within(first.round_work, second.round_work, _LIKE_LOAD)


def _within(first: float, second: float, factor: float) -> bool:
    return max(first, second) <= factor * min(first, second)


def _stretches(history: Sequence[Paces], model: str, first: int, last: int) -> list[Stretch]:
    """Joins readings into stretches with enough rounds. None holds the idleness before its work."""
    found: list[Stretch] = []
    for at in range(first + 1, last + 1):
        if (pace := history[at].get(model)) is None:
            continue
        if found and found[-1].pace.rounds < _LEAST_ROUNDS:
            found[-1] = Stretch(found[-1].start, at, total((found[-1].pace, pace)))
        else:
            found.append(Stretch(at - 1, at, pace))
    if len(found) > 1 and found[-1].pace.rounds < _LEAST_ROUNDS:
        before, short = found[-2:]
        found[-2:] = [Stretch(before.start, short.end, total((before.pace, short.pace)))]
    return [each for each in found if each.pace.rounds and each.pace.ns]


def _usual_ns(stretches: list[Stretch], band: float) -> float:
    """A round's usual time: the middle of the stretches near the fastest pace that was kept up."""
    paces = sorted((each.pace for each in stretches), key=lambda pace: pace.round_ns)
    spent = list(accumulate(pace.ns for pace in paces))

    def pace_at(ns: float) -> float:
        return next(x.round_ns for x, so_far in zip(paces, spent, strict=True) if so_far >= ns)

    usual_ns = pace_at(min(_KEPT_UP_NS, _KEPT_UP_SHARE * spent[-1]))
    while True:
        middle_ns = pace_at(sum(x.ns for x in paces if x.round_ns <= band * usual_ns) / 2)
        if middle_ns <= usual_ns:
            return usual_ns
        usual_ns = middle_ns


def _slow_stretch(stretches: list[Stretch], first_recent: int, usual_ns: float) -> Stretch | None:
    """The unbroken run of slow stretches round the latest one in the window."""
    factors = [each.pace.round_ns / usual_ns for each in stretches]
    worst = max(factors[first_recent:])
    if worst < 1 + LEAST_SLOWDOWN:
        return None
    last = max(at for at, factor in enumerate(factors) if factor >= min(sqrt(worst), _SURELY_SLOW))
    first, pace = last, stretches[last].pace
    # It began where the pace came nearer to its own than to the usual one. Before that is drift.
    while first and factors[first - 1] >= sqrt(pace.round_ns / usual_ns):
        first -= 1
        pace = total((pace, stretches[first].pace))
    return Stretch(stretches[first].start, stretches[last].end, pace)
