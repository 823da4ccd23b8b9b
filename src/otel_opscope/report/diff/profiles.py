"""Compares two profiles, one kind of step at a time, and lists what else differs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from otel_opscope.data.difference import since
from otel_opscope.data.profile import Aggregates
from otel_opscope.report.cause.queue import longer_wait
from otel_opscope.report.cause.verdict import Cause, find_cause, with_queue
from otel_opscope.report.diff.change import Comparison
from otel_opscope.report.diff.comparison import compare_runs
from otel_opscope.report.diff.pairs import Run, paired, runs, shared_parts
from otel_opscope.report.diff.warm_up import without_compiling
from otel_opscope.report.layout import duration, scaled

_CIRCUMSTANCES: dict[str, Callable[[Aggregates], Iterable[str]]] = {
    "device": lambda profile: [x.name for x in profile.peaks] or [x.device for x in profile.bricks],
    "dtype": lambda profile: (row.dtype for row in profile.bricks),
    "peak FLOP/s (it moves the floors)": lambda profile: (
        scaled(x.flops_per_second) for x in profile.peaks if x.flops_per_second
    ),
    "peak bytes/s (it moves the floors)": lambda profile: (
        scaled(x.bytes_per_second) for x in profile.peaks if x.bytes_per_second
    ),
}


@dataclass(frozen=True)
class Diff:
    sources: tuple[str, str]
    parts: str
    """What time is divided among: bricks, or else thunks, phases, kernels or tiles."""
    comparisons: tuple[Comparison, ...]
    """The one that lost most time first, and then the longest."""
    differences: tuple[str, ...]
    cause: Cause
    remark: str = ""
    """What was compared, where that is not simply two whole runs."""

    @property
    def worst(self) -> Comparison:
        return max(self.comparisons, key=lambda each: each.real_percent)


def compare_saves(before: Aggregates, after: Aggregates, sources: tuple[str, str]) -> Diff:
    """What `opscope diff` reports of two saved profiles."""
    before, after, remark = _comparable(before, after, sources)
    diff = compare(before, after, sources)
    wait = None if diff.cause.model is None else longer_wait(before, after, diff.cause.model)
    return replace(diff, cause=with_queue(diff.cause, wait), remark=remark)


def _comparable(
    before: Aggregates, after: Aggregates, sources: tuple[str, str]
) -> tuple[Aggregates, Aggregates, str]:
    """Both profiles without what would distort a change, and a sentence on what was left out.

    A later save of a run holds the earlier one. Two separate runs may each have compiled.
    """
    if before.run_id and before.run_id == after.run_id:
        for later, earlier in ((1, 0), (0, 1)):
            sides = [before, after]
            added = since(sides[later], sides[earlier])
            if added is not sides[later] and any(row.count for row in added.steps + added.bricks):
                sides[later] = added
                remark = (
                    f"{sources[later]} is a later save of the same run as {sources[earlier]}, "
                    "so only what came after that one is compared with it."
                )
                return sides[0], sides[1], remark
    (before, was_ns), (after, now_ns) = without_compiling(before), without_compiling(after)
    times = f"{duration(was_ns)} before, {duration(now_ns)} after"
    return before, after, f"Left out, the time spent compiling: {times}." * bool(was_ns or now_ns)


def compare(
    before: Aggregates, after: Aggregates, sources: tuple[str, str], model: str | None = None
) -> Diff:
    """Compares each kind of step with its own kind, so that another mix of kinds is no change.

    The cause is that of the given model's pace, or else of the worst one. Queues are left to the
    caller.
    """
    parts = shared_parts(before, after)
    olds, news = runs(before, parts), runs(after, parts)
    for found, source in zip((olds, news), sources, strict=True):
        if not found:
            raise ValueError(f"{source}: it has no steps or bricks to compare")
    pairs = [pair for pair in paired(olds, news) if _has_common_measure(pair)]
    if not pairs:
        raise ValueError(
            f"nothing can be compared: {sources[0]} has {_listed(olds)}, "
            f"and {sources[1]} has {_listed(news)}"
        )
    several = any(row.count > 1 for row in (*before.steps, *after.steps))
    comparisons = [compare_runs(pair, lone_steps_are_cold=several) for pair in pairs]
    differences = list(_circumstances(before, after))
    for side, (found, when) in enumerate(((olds, "before"), (news, "after"))):
        if alone := [run for run in found if all(run is not pair[side] for pair in pairs)]:
            differences.append(f"only {when}, so not compared: {_listed(alone)}")
    compared = sorted(zip(pairs, comparisons, strict=True), key=lambda each: _importance(each[1]))
    cause = find_cause(before, after, compared, parts == "bricks", model)
    engines = next((x.engines for x in comparisons if x.after.model == cause.model), None)
    if engines and cause.kind in ("brick", "all_bricks", "unknown"):
        # Engines divide the work differently, so no one brick has "got slower".
        reason = f" on another engine ({engines[0]} before, {engines[1]} after); see the categories"
        cause = Cause("unknown", cause.finding, reason, model=cause.model, slower=cause.slower)
    return Diff(sources, parts, tuple(each for _, each in compared), tuple(differences), cause)


def _has_common_measure(pair: tuple[Run, Run]) -> bool:
    return all(run.section.steps for run in pair) or all(run.rows for run in pair)


def _importance(comparison: Comparison) -> tuple[bool, float, float]:
    """A sort key. A real change of under 1% does not put a minor kind of step first."""
    side, outside_steps = comparison.after, comparison.unit == "run"
    units = (side.tokens if comparison.unit == "token" else side.steps) or 1
    lost_ns = comparison.real_ns * units if comparison.real_percent >= 1 else 0
    later_steps = 1 - 1 / side.steps if side.steps else 1
    return outside_steps, -lost_ns, -comparison.base_ns * units * later_steps


def _listed(found: list[Run]) -> str:
    return ", ".join(run.section.title for run in found)


def _circumstances(before: Aggregates, after: Aggregates) -> Iterator[str]:
    for what, read in _CIRCUMSTANCES.items():
        old, new = (", ".join(sorted(set(read(each)) - {""})) for each in (before, after))
        if old != new:
            yield f"{what}: {old or 'unknown'} before, {new or 'unknown'} after"
