"""One run's time for each token or step, divided into parts that add up to it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from otel_opscope.data.rows import BrickRow, combine, merge_rows
from otel_opscope.report.diff.noise import Scatter, scatter_of, scatter_of_steps
from otel_opscope.report.diff.pairs import Run
from otel_opscope.report.losses import GAP, Loss

REST = "(rest of the step)"
# Below this share of the step, what is left over is rounding.
_ROUNDING = 1e-9
# A brick of some engines, and those that others have in its place.
_FUSED = {
    "GateUpProjection": ("GateProjection", "UpProjection"),
    "FusedAttention": ("AttentionScore", "AttentionSoftmax", "AttentionOutput"),
    "MultiheadAttention": ("QkvProjection", "FusedAttention", "OutputProjection"),
}
# Work round the model that every server does, though we cannot time it in all of them.
_NOT_ALWAYS_TIMED = ("InputPreparation", "Sampling")


@dataclass(frozen=True)
class PartTime:
    """One part's figures for a token or a step."""

    category: str = ""
    ns: float = 0.0
    floor_ns: float | None = None
    flops: float | None = None
    bytes: float | None = None
    scatter: Scatter | None = None


def brick_parts(run: Run, clock: str, units: float) -> dict[str, PartTime]:
    named: dict[str, list[Loss]] = defaultdict(list)
    for loss in run.section.bricks[clock]:
        named[loss.name].append(loss)
    rows = merge_rows(
        replace(row, category="", device="", dtype="") for row in run.rows if row.clock == clock
    )
    return {row.name: _part(named[row.name], units, _scatter(row, run)) for row in rows}


def lined_up(olds: dict[str, PartTime], news: dict[str, PartTime]) -> Iterator[str]:
    """Joins the bricks that one run has fused and the other has not, and says which."""
    for whole, members in _FUSED.items():
        found = [[name for name in (whole, *members) if name in side] for side in (olds, news)]
        if all(found) and found[0] != found[1] and (whole in olds or whole in news):
            for side, names in zip((olds, news), found, strict=True):
                side[whole] = summed([side.pop(name) for name in names])
            joined = (name for name in members if name in (*found[0], *found[1]))
            yield f"{whole} includes {', '.join(joined)}, so that both runs hold the same work."


def without_one_sided(olds: dict[str, PartTime], news: dict[str, PartTime]) -> Iterator[str]:
    """Leaves to the rest of the step what both runs did but only one timed, and says which."""
    for name in _NOT_ALWAYS_TIMED:
        for side, other, when in ((olds, news, "before"), (news, olds, "after")):
            if name in side and name not in other:
                del side[name]
                yield f"{name} was timed only {when}, so both runs have it in {REST}."


def summed(parts: list[PartTime]) -> PartTime:
    """Several parts as one, which varies as the largest does. A sum needs all of its terms."""

    def of(field: str) -> float | None:
        terms = [getattr(part, field) for part in parts]
        return None if None in terms else sum(terms)

    sums: dict[str, Any] = {name: of(name) for name in ("ns", "floor_ns", "flops", "bytes")}
    return replace(max(parts, key=lambda part: part.ns), **sums)


def by_category(parts: dict[str, PartTime]) -> dict[str, PartTime]:
    """Sums bricks by category. What is no brick, such as the rest of the step, stays by itself."""
    found: dict[str, list[PartTime]] = defaultdict(list)
    for name, part in parts.items():
        found[part.category or name].append(part)
    return {name: summed(each) for name, each in found.items()}


def step_part(run: Run, units: float, *, less_ours: bool) -> PartTime:
    steps = run.section.steps
    ours_ns = min(steps.detailing_ns, run.section.time_ns) if steps and less_ours else 0
    scatter = scatter_of(steps.duration) if steps else None
    return PartTime(ns=(run.section.time_ns - ours_ns) / units, scatter=scatter)


def with_rest(
    bricks: dict[str, PartTime], step: PartTime, gap_ns: float | None
) -> dict[str, PartTime]:
    """Adds the gap and the rest of the step, each taken to be as uncertain as the whole step."""

    def leftover(ns: float) -> PartTime:
        scatter = step.scatter
        if scatter and ns:
            scatter = replace(scatter, variation=scatter.variation * step.ns / abs(ns))
        return PartTime(ns=ns, scatter=scatter)

    parts = dict(bricks)
    if gap_ns and GAP not in parts:
        parts[GAP] = leftover(gap_ns)
    rest_ns = step.ns - sum(part.ns for name, part in parts.items() if name != REST)
    if abs(rest_ns) > _ROUNDING * step.ns:
        parts[REST] = leftover(rest_ns)
    return parts


def _part(losses: list[Loss], units: float, scatter: Scatter | None) -> PartTime:
    def each(field: str) -> float | None:
        total = None
        for loss in losses:
            total = combine(total, getattr(loss, field))
        return None if total is None else total / units

    time_ns = each("time_ns") or 0
    return PartTime(
        losses[0].category, time_ns, each("floor_ns"), each("flops"), each("bytes"), scatter
    )


def _scatter(row: BrickRow, run: Run) -> Scatter | None:
    steps = run.section.steps
    if steps and row.spread.steps:
        return scatter_of_steps(row.spread, steps.detailed if row.sampled else steps.count)
    calls = scatter_of(row.duration)
    return replace(calls, count=row.samples) if calls and 1 < row.samples < row.count else calls
