"""A comparison's sentences and cells, which the text and the page share."""

from collections.abc import Iterator

from otel_opscope.report.cause.verdict import Cause
from otel_opscope.report.diff.change import Change, Comparison, Side
from otel_opscope.report.layout import ABSENT, duration, plural, significant

COLUMNS = ("before", "after", "change", "of whole", "work", "efficiency", "noise", "verdict")
LEGEND = (
    "work: how far the floor rose; efficiency: the rest of the change; "
    "noise: what chance and drift between runs can explain."
)
_LOADS = {
    "tokens_a_step": "tokens a step",
    "sequences_a_step": "sequences a step",
    "context_tokens_a_sequence": "tokens of context a sequence",
}
_LIKE_LOAD, _LIKE_DETAIL = 0.01, 0.1
_NOT_REAL = {
    "same": "no change",
    "noise": "within noise",
    "load": "the different load can explain it",
    "unjudged": "not judged",
}


def verdict(cause: Cause) -> str:
    return f"Cause ({cause.kind}): {cause.evidence}"


def headline(comparison: Comparison) -> str:
    whole, unit, said = comparison.whole, comparison.unit, []
    _, parts = next(tables(comparison, ""))
    real = [part for part in parts if part.real_ns]
    if whole:
        times = f"{duration(whole.before_ns)} to {duration(whole.after_ns)} a {unit}"
        said += [f"{times} ({_share(whole.ns, comparison)})", _judgement(whole, comparison)]
    if real:
        sign = (whole and whole.real_ns) or max(part.real_ns for part in real)
        most = max(real, key=lambda part: part.real_ns * sign)
        if len(comparison.parts) > 1 or not whole:
            way = "rise" if most.real_ns > 0 else "fall"
            said.append(f"biggest {way}: {most.name}, {_signed(most.ns, most)} a {unit}")
    return f"{comparison.after.title}: {'; '.join(said) or 'no change beyond noise'}"


def regression(comparison: Comparison) -> str:
    """Words what `--fail-over` is held against. With no total, it names the worst part."""
    share = f"{comparison.real_percent:.1f}%"
    if comparison.whole:
        return f"{comparison.after.title} is {share} slower, not counting noise or load"
    most = max(comparison.parts, key=lambda part: part.real_ns)
    return f"{comparison.after.title}: {most.name} is slower by {share} of the largest time"


def _judgement(whole: Change, comparison: Comparison) -> str:
    if not whole.real_ns:
        return _NOT_REAL[whole.verdict] + " as a whole" * any(x.real_ns for x in comparison.parts)
    if abs(whole.load_ns) > _LIKE_LOAD * whole.before_ns:
        return f"{_share(whole.real_ns, comparison)} beyond what the load can explain"
    return whole.verdict


def sizes(comparison: Comparison) -> str:
    if comparison.unit == "run":
        return (
            "there are no steps, so the second run is scaled to the first by its numbers of calls"
        )
    return f"{_size(comparison.before)} before, {_size(comparison.after)} after"


def tables(comparison: Comparison, parts: str) -> Iterator[tuple[str, tuple[Change, ...]]]:
    """Each table's first heading and rows. Across engines, categories are fairer, so they lead."""
    if comparison.engines and len(comparison.categories) > 1:
        yield "category", comparison.categories
    yield parts.removesuffix("s"), comparison.parts


def cells(change: Change, comparison: Comparison) -> tuple[str, ...]:
    return (
        change.name,
        duration(change.before_ns),
        duration(change.after_ns),
        _signed(change.ns, change),
        _share(change.ns, comparison) if comparison.whole else ABSENT,
        _signed(change.work_ns, change),
        _signed(change.efficiency_ns, change),
        ABSENT if change.noise_ns is None else f"±{duration(change.noise_ns)}",
        change.verdict,
    )


def notes(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    yield from comparison.notes
    if comparison.whole is None:
        yield "Each time includes what ran inside it, so they have no total."
    if all(part.noise_ns is None and part.judged for part in comparison.parts):
        yield "No spread was recorded, so every change is taken at face value."
    if before.set_aside_ns or after.set_aside_ns:
        yield (
            "Left out as warm-up, the slowest step's extra time: "
            f"{duration(before.set_aside_ns)} before, {duration(after.set_aside_ns)} after."
        )


def differences(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    for what, old, new in (("model", before.model, after.model), ("step", before.step, after.step)):
        if old != new:
            yield f"{what}: {old or 'unnamed'} before, {new or 'unnamed'} after"
    if engines := comparison.engines:
        yield f"engine: {engines[0]} before, {engines[1]} after"
    for field, what in _LOADS.items():
        was, now = getattr(before.load, field), getattr(after.load, field)
        if was and now and abs(now / was - 1) > _LIKE_LOAD:
            yield f"load, in {what}: {significant(was)} before, {significant(now)} after"
    if before.steps and after.steps:
        was, now = (before.detailed or 0) / before.steps, (after.detailed or 0) / after.steps
        if abs(now - was) > _LIKE_DETAIL:
            yield f"detailed steps, which are slower: {was:.0%} before, {now:.0%} after"


def _size(side: Side) -> str:
    return f"{plural(side.steps or 0, 'step')} ({side.detailed:,} detailed)"


def _signed(ns: float | None, change: Change) -> str:
    if ns is None:
        return ABSENT
    # What is smaller is left over from rounding each call's floor, or from dividing.
    ns = round(ns, 0 if max(change.before_ns, change.after_ns) >= 1000 else 3)
    return f"{'+' * (ns > 0)}{duration(ns or 0)}"


def _share(ns: float, comparison: Comparison) -> str:
    return f"{round(100 * ns / comparison.base_ns, 1) or 0:+.1f}%" if comparison.base_ns else ABSENT
