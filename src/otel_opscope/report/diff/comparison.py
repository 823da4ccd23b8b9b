"""Compares two runs of one kind of step, part by part.

Times are for a token, or for a step if either side has no tokens, and the parts add up to the
whole. Across engines, bricks that only one side has fused are joined on the other, and our own
overhead is left out. A longer context excuses no brick that is blind to it, or whose FLOPs stayed
the same.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import fsum, isclose, log
from statistics import median_high, median_low

from otel_opscope.data.rows import merge_rows
from otel_opscope.data.vocabulary import INCLUSIVE_CATEGORY
from otel_opscope.report.diff.change import (
    Change,
    Comparison,
    Side,
    StepLoad,
    Unit,
    load_factors,
    load_of,
    other_engines,
)
from otel_opscope.report.diff.noise import drift, noise_ns
from otel_opscope.report.diff.pairs import Run
from otel_opscope.report.diff.parts import (
    REST,
    PartTime,
    brick_parts,
    by_category,
    lined_up,
    step_part,
    with_rest,
    without_one_sided,
)
from otel_opscope.report.diff.warm_up import has_cold_step, warmed

Runs = tuple[Run, Run]
Parts = dict[str, PartTime]
# Bricks that pass their steps by this factor were timed somewhere else.
_OVERRUN = 1.25
_BLIND_TO_CONTEXT = ("Norm", "FFN")
_ABSENT = PartTime(floor_ns=0)


def compare_runs(measured: Runs, lone_steps_are_cold: bool) -> Comparison:
    runs = measured
    if any(map(has_cold_step, measured)):  # both or neither, so that they are treated alike
        runs = warmed(measured[0]), warmed(measured[1])
    unit, counts = _units(runs)
    notes: list[str] = []
    olds, news = _bricks(runs, counts, notes)
    before, after = map(_side, measured, runs)
    if unit != "run":
        notes += without_one_sided(olds, news)
    if across := other_engines(before, after) is not None:
        notes += [*lined_up(olds, news), *_on_lone_bricks(olds, news)]
    # The overhead of a detailed step differs from engine to engine.
    steps = [step_part(*each, less_ours=across) for each in zip(runs, counts, strict=True)]
    of_bricks, of_steps = _drift(olds.values(), news.values()), _drift(steps[:1], steps[1:])
    overrun = all(
        _total_ns(parts) > _OVERRUN * step.ns
        for parts, step in zip((olds, news), steps, strict=True)
    )
    if unit != "run" and not overrun:
        on_device = all(run.section.gap for run in runs) and (
            not olds or all("device" in run.section.bricks for run in runs)
        )
        olds, news = (
            with_rest(parts, step, _gap_ns(run) / count if on_device else None)
            for parts, step, run, count in zip((olds, news), steps, runs, counts, strict=True)
        )
    else:
        steps = [*olds.values(), *news.values()]
        if unit != "run":
            notes.append("The parts take longer than their steps, so the whole is their sum.")

    lone = lone_steps_are_cold and 1 in (before.steps, after.steps)
    if lone:
        notes.append("A single step may be a cold one, so its change is not judged.")
    drifts = [each for each in (of_bricks, of_steps) if each is not None] or [0]
    judge = _Judge(before.load, after.load, unit, drifts[0], min(drifts), judged=not lone)
    changes = judge.parts(olds, news)
    nested = any(change.category == INCLUSIVE_CATEGORY for change in changes)
    whole = None if nested else judge.whole(changes, steps)
    if whole and (ours_ns := max(map(_recording_ns, runs, counts))):
        notes.append("The time that `opscope record` took is counted as noise.")
        *changes, whole = (
            replace(x, noise_ns=(x.noise_ns or 0) + ours_ns) if x is whole or x.name == REST else x
            for x in (*changes, whole)
        )
    categories = judge.parts(by_category(olds), by_category(news)) if whole else []
    return Comparison(before, after, unit, (*changes,), whole, (*notes,), (*categories,))


def _on_lone_bricks(olds: Parts, news: Parts) -> Iterator[str]:
    sides = {"before": olds.keys() - news, "after": news.keys() - olds}
    said = [f"Only {when}: {', '.join(sorted(names))}." for when, names in sides.items() if names]
    if said:
        yield f"{' '.join(said)} The other engine may do such a brick's work inside another."


def _recording_ns(run: Run, units: float) -> float:
    """The overhead of `opscope record` that lies inside the steps, and in no brick."""
    steps = run.section.steps
    return min(steps.recording_ns, steps.detailing_ns) / units if steps else 0


def _units(runs: Runs) -> tuple[Unit, tuple[float, float]]:
    """What times are to be given for, and how many of those each run has."""
    old, new = (run.section for run in runs)
    if old.tokens and new.tokens:
        return "token", (old.tokens, new.tokens)
    if old.steps and new.steps:
        return "step", (old.steps.count, new.steps.count)
    # With no steps to count, a run's length shows in how often most of its bricks were called.
    olds, news = (_calls(run) for run in runs)
    ratios = [news[name] / calls for name, calls in olds.items() if name in news] or [1]
    return "run", (1, min(median_low(ratios), median_high(ratios), key=lambda x: abs(log(x))))


def _calls(run: Run) -> dict[str, int]:
    rows = (replace(row, category="", clock="", device="", dtype="") for row in run.rows)
    return {row.name: row.count for row in merge_rows(rows)}


def _bricks(runs: Runs, counts: tuple[float, float], notes: list[str]) -> tuple[Parts, Parts]:
    """Both runs' bricks, or none unless both have some to trust: the rest would all look new."""
    for run, when in zip(runs, ("before", "after"), strict=True):
        if flaw := _flaw(run):
            if any(each.rows for each in runs):
                notes.append(f"Only whole steps are compared: {when}, {flaw}.")
            return {}, {}
    olds, news = (list(run.section.bricks) for run in runs)
    shared = [clock for clock in olds if clock in news]
    old, new = shared[:1] * 2 or (olds[0], news[0])
    if old != new:
        notes.append(f"The clock differs: {old} before, {new} after.")
    return brick_parts(runs[0], old, counts[0]), brick_parts(runs[1], new, counts[1])


def _flaw(run: Run) -> str | None:
    """Why a run's bricks cannot be trusted, if they cannot."""
    steps = run.section.steps
    if not run.rows:
        return "nothing was timed inside it"
    if steps and steps.detailed == 1 < steps.count and any(row.sampled for row in run.rows):
        return "only one step was detailed (OPSCOPE_TRACE_EVERY=1 details all)"
    if run.section.detailed_alone:
        return "the detailed steps are unlike the rest (OPSCOPE_TRACE_EVERY=1 details all)"
    return None


def _total_ns(parts: Parts) -> float:
    return sum(part.ns for part in parts.values())


def _gap_ns(run: Run) -> float:
    return run.section.gap.time_ns if run.section.gap else 0


def _drift(*sides: Iterable[PartTime]) -> float | None:
    """How far the less steady of the two runs may drift, as a share of its time."""
    found = (drift((x.scatter.variation, x.ns) for x in parts if x.scatter) for parts in sides)
    return max((each for each in found if each is not None), default=None)


def _side(measured: Run, run: Run) -> Side:
    section, steps = run.section, run.section.steps
    return Side(
        section.title,
        section.model,
        section.kind,
        steps.count if steps else None,
        steps.detailed if steps else None,
        section.tokens or None,
        load_of(section),
        measured.section.time_ns - section.time_ns,
        steps.engine + ".compile" * steps.compiled if steps and steps.engine else None,
    )


@dataclass(frozen=True)
class _Judge:
    """Gives each change the parts of it that load and noise can explain."""

    before: StepLoad
    after: StepLoad
    unit: Unit
    part_drift: float
    whole_drift: float
    judged: bool

    def parts(self, olds: Parts, news: Parts) -> list[Change]:
        """The worst first."""
        changes = (self.part(name, olds.get(name), news.get(name)) for name in {**olds, **news})
        return sorted(changes, key=lambda change: (-change.ns, change.name))

    def part(self, name: str, old: PartTime | None, new: PartTime | None) -> Change:
        old, new = old or _ABSENT, new or _ABSENT
        category, same_flops = new.category or old.category, _same(old.flops, new.flops)
        reads_context = category not in _BLIND_TO_CONTEXT and not (same_flops and old.flops)
        factors = load_factors(self.before, self.after, self.unit, reads_context)
        low_ns, high_ns = sorted(old.ns * (factor - 1) for factor in factors)
        load_ns = min(max(new.ns - old.ns, low_ns), high_ns)
        work_ns = 0.0 if same_flops and _same(old.bytes, new.bytes) else None
        if work_ns is None and old.floor_ns is not None and new.floor_ns is not None:
            work_ns = new.floor_ns - old.floor_ns
        noise = _noise_ns([old, new], self.part_drift * (old.ns + load_ns))
        return Change(name, category, old.ns, new.ns, work_ns, load_ns, noise, self.judged)

    def whole(self, changes: list[Change], means: list[PartTime]) -> Change:
        """The whole's change. `means` are the independent measurements that its times add up."""
        before_ns, load_ns = fsum(x.before_ns for x in changes), fsum(x.load_ns for x in changes)
        after_ns = fsum(x.after_ns for x in changes)
        noise = _noise_ns(means, self.whole_drift * (before_ns + load_ns))
        return Change("total", "", before_ns, after_ns, None, load_ns, noise, self.judged)


def _noise_ns(means: list[PartTime], drift_ns: float) -> float | None:
    return noise_ns(((part.ns, part.scatter) for part in means), drift_ns)


def _same(before: float | None, after: float | None) -> bool:
    return before is not None and after is not None and isclose(before, after, rel_tol=1e-6)
