"""Takes warm-up out of a run: its compiling, and its slowest step if that looks cold."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from math import sqrt

from otel_opscope.data.distribution import (
    BOUNDS_NS,
    FIRST_BUCKET,
    Distribution,
    Spread,
    bound_seconds,
)
from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow, StepRow
from otel_opscope.data.vocabulary import COMPILING_BRICK
from otel_opscope.report.diff.pairs import Run, runs

_COLD_FACTOR, _LEAST_STEPS = 2, 5
# Their slowest step may just have had the longest prompt.
_UNEVEN_KINDS = ("prefill", "mixed")


def has_cold_step(run: Run) -> bool:
    steps = run.section.steps
    if steps is None or not (extra_ns := _extra_ns(steps)):
        return False
    slowest_ns = steps.duration.max_ns or 0
    return slowest_ns > _COLD_FACTOR * (slowest_ns - extra_ns)


def warmed(run: Run) -> Run:
    """The run as if its slowest step had taken the mean of the others."""
    steps = run.section.steps
    if steps is None or not (extra_ns := _extra_ns(steps)):
        return run
    limits = [_outlier_ns(row) for row in run.rows]
    # Bricks on two clocks run side by side, so each clock has the whole extra time to share out.
    on_clock = {
        clock: sum(ns for row, ns in zip(run.rows, limits, strict=True) if row.clock == clock)
        for clock in {row.clock for row in run.rows}
    }
    rows = tuple(
        _brick_less(row, round(ns * min(1, extra_ns / (on_clock[row.clock] or 1))))
        for row, ns in zip(run.rows, limits, strict=True)
    )
    all_detailed = steps.detailed >= steps.count
    detailed_ns = extra_ns if all_detailed else min(extra_ns, max(on_clock.values(), default=0))
    steps = replace(
        steps,
        duration=_without_slowest(steps.duration, extra_ns),
        represented_ns=max(0, steps.represented_ns - round(detailed_ns)),
    )
    if steps.gap_ns and steps.gpu_steps == steps.count:
        idle_ns = max(0, extra_ns - round(on_clock.get("device", 0)))
        gap_ns, wall_ns = max(0, steps.gap_ns - idle_ns), max(0, steps.gpu_wall_ns - extra_ns)
        steps = replace(steps, gap_ns=gap_ns, gpu_wall_ns=wall_ns)
    return runs(Aggregates(steps=(steps,), bricks=rows), "bricks")[0]


def without_compiling(profile: Aggregates) -> tuple[Aggregates, int]:
    """The profile without the time spent compiling, and that time.

    It stays in where a step that compiled stands for others.
    """
    rows = {row.labels: row for row in profile.steps}
    bricks, left_out_ns = [], 0
    for brick in profile.bricks:
        steps = rows.get((brick.model, brick.step))
        is_exact = brick.name == COMPILING_BRICK and 0 < brick.count == brick.samples
        if not (is_exact and steps and brick.total_ns < steps.total_ns):
            bricks.append(brick)
            continue
        slow = max(1, brick.spread.steps)
        durations, left_out_ns = steps.duration, left_out_ns + brick.total_ns
        for _ in range(slow):
            durations = _without_slowest(durations, brick.total_ns // slow)
        first_ns = max(0, steps.first_ns - brick.first.total_ns)
        if steps.first_steps == brick.first.steps == 1:  # it may be cold for other reasons too
            durations = _with_slowest(durations, first_ns)
        rows[steps.labels] = replace(
            steps,
            duration=durations,
            represented_ns=max(0, steps.represented_ns - brick.total_ns),
            first_ns=first_ns,
        )
    return replace(profile, steps=(*rows.values(),), bricks=(*bricks,)), left_out_ns


def _extra_ns(steps: StepRow) -> int:
    slowest_ns = steps.duration.max_ns or 0
    if steps.count < _LEAST_STEPS or steps.step in _UNEVEN_KINDS or slowest_ns > steps.total_ns:
        return 0
    return max(0, slowest_ns - (steps.total_ns - slowest_ns) // (steps.count - 1))


def _outlier_ns(row: BrickRow) -> float:
    """The most that one step can lie above the mean of the others, given the moments."""
    count, total_ns, squares = row.spread.steps, row.spread.total_ns, row.spread.total_squared_ns
    if count < 2:
        return 0
    return min(sqrt(max(0, count * squares - total_ns**2) / (count - 1)), row.total_ns)


def _brick_less(row: BrickRow, ns: int) -> BrickRow:
    if not ns:
        return row
    spread, kept = row.spread, 1 - ns / row.total_ns
    usual_ns = (spread.total_ns - ns) // spread.steps
    squares = spread.total_squared_ns - (usual_ns + ns) ** 2 + usual_ns**2
    return replace(
        row,
        duration=Distribution(row.count, row.total_ns - ns),
        floored_ns=round(row.floored_ns * kept),
        spread=Spread(spread.steps, spread.total_ns - ns, squares),
    )


def _without_slowest(durations: Distribution, extra_ns: int) -> Distribution:
    """Durations in which the slowest took `extra_ns` less.

    That one moves to the fullest bucket, and the new maximum is known only by its bucket's bound.
    """
    counts, total_ns = dict(durations.buckets), durations.total_ns - extra_ns
    if not durations.is_bucketed:
        return Distribution(durations.count, total_ns)
    counts[max(counts)] -= 1
    counts[max(counts, key=counts.__getitem__)] += 1
    buckets = tuple(pair for pair in counts.items() if pair[1])
    most_ns = min(durations.max_ns or 0, round(1e9 * bound_seconds(buckets[-1][0])))
    return Distribution(durations.count, total_ns, durations.min_ns, most_ns, buckets)


def _with_slowest(durations: Distribution, ns: int) -> Distribution:
    """Takes back out of the fullest bucket a duration that is the slowest after all."""
    if not durations.is_bucketed or ns <= (durations.max_ns or 0):
        return durations
    counts = Counter(dict(durations.buckets))
    counts[max(counts, key=counts.__getitem__)] -= 1
    counts[FIRST_BUCKET + bisect_left(BOUNDS_NS, ns)] += 1
    return replace(durations, max_ns=ns, buckets=tuple(sorted((+counts).items())))
