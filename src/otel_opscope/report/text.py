"""The main report: a verdict, then each step kind's categories and bricks by lost time."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_opscope.data.profile import Aggregates, Peaks
from otel_opscope.data.rows import BrickRow, StepRow
from otel_opscope.report.advice import advise, gain_text
from otel_opscope.report.convolutions import convolution_lines
from otel_opscope.report.layout import (
    ABSENT,
    Table,
    as_text,
    duration,
    listed,
    percent,
    plural,
    printable,
    scaled,
    significant,
    table,
)
from otel_opscope.report.losses import (
    AFTER,
    BEFORE,
    BETWEEN,
    GAP,
    IDLE,
    OUTSIDE,
    UNEXPLAINED,
    Loss,
    Section,
    by_scope,
    sections,
)
from otel_opscope.report.phases import mean_gpu_and_gap_ns
from otel_opscope.report.remarks import remarks
from otel_opscope.report.requests import (
    request_phase_table,
    request_phases,
    request_table,
    spared_table,
)
from otel_opscope.report.sample import Sample
from otel_opscope.report.summary import tile_rows

_BAR_WIDTH = 30
# A trace has hundreds of kernels, with C++ signatures for names.
_KERNELS_SHOWN, _KERNEL_NAME_WIDTH = 10, 60
_IN_WORDS = {
    GAP: "the GPU's idle gap",
    BETWEEN: "time between steps",
    BEFORE: "pre-processing",
    AFTER: "post-processing",
    UNEXPLAINED: "a slowdown that no detailed step has explained",
    OUTSIDE: "time outside bricks",
}
BRICK_COLUMNS = ("time", "share", "lost", "FLOPs", "bytes", "FLOP/byte", "bottleneck", "of roof")


def text_report(profile: Aggregates) -> str:
    found = sections(profile)
    lines = [verdict(found[0]) if found else without_sections(profile)]
    for section in found:
        lines += _section(profile, section) + advice_lines(profile, section)
    for block in (*(each.lines() for each in other_tables(profile)), list(notes(profile))):
        lines += ["", *block] if block else []
    return as_text(lines)


def without_sections(profile: Aggregates) -> str:
    others = profile.phases or profile.tiles or profile.kernels or profile.requests
    return "No steps or bricks were timed." if others else "Nothing has been timed."


def other_tables(profile: Aggregates) -> list[Table]:
    requests = request_table(profile), spared_table(profile), request_phase_table(profile)
    return [*requests, _phases(profile), _kernels(profile), tile_rows(profile)]


def verdict(section: Section) -> str:
    """A section in one line: its rate, what the hardware allows, and its biggest loss."""
    parts, alone, steps = [rate(section, section.time_ns)], section.detailed_alone, section.steps
    bricks = [*section.main_bricks, *(alone.main_bricks if alone else [])]
    if allowed := section.allowed:
        covered = f"floors cover {allowed.covers:.0%} of the time"
        covered += f", and leave out {listed(section.left_out)}" if section.left_out else ""
        parts.append(f"the hardware allows {rate(section, allowed.ns)} ({covered})")
    elif all(x.floor_ns is None for x in bricks) and (
        any(x.flops or x.bytes for x in bricks) or (steps and (steps.flops or steps.bytes))
    ):
        parts.append("no peaks are known, so no roof")
    found = [_culprit(section)]
    if alone and steps and not Sample(steps).is_lopsided:
        found.append(_culprit(alone, " in the detailed steps"))
    if culprit := max(filter(None, found), default=None):
        parts.append(culprit.text)
    return printable(f"{section.title}: {'; '.join(parts)}")


class _Culprit(NamedTuple):
    """A loss that the verdict may name. The one with the greatest share is named."""

    share: float
    text: str


def _culprit(section: Section, where: str = "") -> _Culprit | None:
    ranked, (count, unit) = section.ranked, section.unit
    if not (timed := ranked or section.thunks):
        return None
    top, whole_ns = timed[0], section.time_ns
    if top.name == GAP and not section.main_bricks and 2 * top.time_ns <= whole_ns:
        return None  # the GPU's own work takes longer, and no brick says how much that loses
    is_judged = top.is_gap or any(loss.floor_ns is not None for loss in ranked)
    if is_judged and top.ranked_ns > 0:
        verb, ns, bound = "biggest loss", top.ranked_ns, "at most " * (top.at_most_ns is not None)
    else:
        top = max(timed, key=lambda loss: loss.time_ns)
        verb, ns, bound = "most time" if ranked else "most encode time", top.time_ns, ""
    name = _IN_WORDS[top.name] if top.is_gap else top.name
    whole_ns += sum(section.idle_ns.values()) if top.is_gap and top.name in IDLE else 0
    text = f"{verb}{where}: {name}, {bound}{duration(ns / count)} {unit} ({percent(ns, whole_ns)})"
    return _Culprit(ns / (whole_ns or 1), text)


def rate(section: Section, ns: float) -> str:
    """The section's work over this much time: in tok/s, or items/s, or else as a step's time."""
    if section.tokens and ns:
        return f"{significant(section.tokens * 1e9 / ns)} tok/s"
    if section.items and ns:
        return f"{significant(section.items * 1e9 / ns)} items/s"
    count, unit = section.unit
    return f"{duration(ns / count)} {unit}"


def facts(section: Section) -> list[str]:
    found = [duration(section.time_ns)]
    if steps := section.steps:
        found.insert(0, f"{plural(steps.count, 'step')} ({steps.detailed:,} detailed)")
    if section.tokens or section.items:
        counted = plural(section.tokens or section.items, "token" if section.tokens else "item")
        found += [counted, rate(section, section.time_ns)]
    return found + batch_facts(section)


def batch_facts(section: Section) -> list[str]:
    """Items/s and padding, which a rate in tokens leaves out."""
    found, steps = [], section.steps
    if section.tokens and steps and steps.items_per_second:
        found.append(f"{significant(steps.items_per_second)} items/s")
    if steps and steps.padding_share:
        found.append(
            f"{steps.padding_tokens:,} padding ({percent(steps.padding_share, 1)} of positions)"
        )
    return found


def _section(profile: Aggregates, section: Section) -> list[str]:
    lines = ["", f"== {printable(section.title)}: {', '.join(facts(section))}"]
    lines += [*remarks(profile, section), *_tables(section)]
    if alone := section.detailed_alone:
        lines += _tables(alone, " of the detailed steps")
    return lines + convolution_lines(profile, section)


def advice_lines(profile: Aggregates, section: Section) -> list[str]:
    lines = []
    for each in advise(profile, section):
        lines += [f"* {each.action}: {gain_text(section, each)}.", f"  {printable(each.reason)}"]
    return ["", "Advice", *lines] if lines else []


def _tables(section: Section, whose: str = "") -> list[str]:
    lines, (count, unit) = [], section.unit
    unit += whose
    for clock, losses in section.bricks.items():
        on_clock = "" if list(section.bricks) == ["host"] else f", {clock} clock"
        lines += ["", f"Categories ({unit}{on_clock})", *_categories(losses, count)]
        shown = section.ranked_by_clock[clock]
        order = "time" if all(loss.lost_ns is None for loss in shown) else "lost time"
        lines += ["", f"Bricks by {order} ({unit}{on_clock})", *_bricks(shown, count)]
    if section.thunks:
        whole_ns = sum(thunk.time_ns for thunk in section.thunks)
        rows = [
            (thunk.name, duration(thunk.time_ns / count), percent(thunk.time_ns, whole_ns))
            for thunk in section.thunks
        ]
        lines += ["", f"Thunks: host time spent issuing ops ({unit})"]
        lines += table(("thunk", "time", "share"), rows)
    return lines


def category_times(losses: list[Loss]) -> Counter[str]:
    times: Counter[str] = Counter()
    for loss in losses:
        times[loss.group] += round(loss.time_ns)
    return times


def _categories(losses: list[Loss], count: int) -> list[str]:
    times = category_times(losses)
    whole_ns = times.total()
    rows = [
        (
            name,
            duration(ns / count),
            percent(ns, whole_ns),
            "#" * round(_BAR_WIDTH * ns / (whole_ns or 1)),
        )
        for name, ns in times.most_common()
    ]
    return table(("category", "time", "share", ""), rows, left=(0, 3))


def brick_cells(losses: list[Loss], count: int) -> list[tuple[str, ...]]:
    """Each one's figures under `BRICK_COLUMNS`, for one of so many tokens or steps."""
    whole_ns = sum(loss.time_ns for loss in losses if not loss.is_gap)
    is_judged = any(loss.lost_ns is not None for loss in losses)
    return [
        (
            duration(each.time_ns),
            ABSENT if loss.is_gap else percent(loss.time_ns, whole_ns) + _error(loss.share_error),
            _lost(each) if is_judged else ABSENT,
            _at_least(loss, scaled(each.flops)),
            _at_least(loss, scaled(each.bytes, "B")),
            significant(loss.intensity),
            loss.bottleneck,
            percent(loss.floor_ns, loss.floored_ns),
        )
        for loss, each in ((loss, loss.per(count)) for loss in losses)
    ]


def _at_least(loss: Loss, amount: str) -> str:
    return f"≥ {amount}" if loss.is_partial and amount not in (ABSENT, "0") else amount


def _error(share: float | None) -> str:
    return "" if share is None else f" ±{100 * share:.1f}"


def _lost(loss: Loss) -> str:
    return duration(loss.lost_ns) if loss.at_most_ns is None else f"≤ {duration(loss.at_most_ns)}"


def _bricks(losses: list[Loss], count: int) -> list[str]:
    rows = [(x.name, *cells) for x, cells in zip(losses, brick_cells(losses, count), strict=True)]
    lines = table(("brick", *BRICK_COLUMNS), rows, left=(0, 7))
    if any(x.at_most_ns is not None for x in losses) and any(x.lost_ns is not None for x in losses):
        lines.append("≤: time with no floor counts in full, so the true loss may be smaller.")
    if any(loss.bottleneck == "memory" and (loss.lost_ns or 0) < 0 for loss in losses):
        lines.append("Over 100% of roof: data in the cache is read faster than memory allows.")
    return lines + [printable(f"{loss.name}: {loss.note}") for loss in losses if loss.note]


def _phases(profile: Aggregates) -> Table:
    steps = {row.labels: row for row in profile.steps}
    of_requests = {row.labels for rows in request_phases(profile).values() for row in rows}
    rows = [
        (
            f"{row.model} {row.step}".strip(),
            row.name,
            f"{row.count:,}",
            duration(row.total_ns / row.count if row.count else None),
            *map(duration, mean_gpu_and_gap_ns(row, steps.get((row.model, row.step)))),
        )
        for row in profile.phases
        if row.labels not in of_requests
    ]
    header = ("step", "phase", "calls", "mean wall", "mean GPU", "mean gap")
    return Table("Phases", header, rows, left=(0, 1))


def _kernels(profile: Aggregates) -> Table:
    rows = []
    timed = sorted((row for row in profile.kernels if row.count), key=lambda row: -row.total_ns)
    for scope, ranked in sorted(by_scope(timed).items()):
        whole_ns, rest = sum(row.total_ns for row in ranked), ranked[_KERNELS_SHOWN:]
        groups = [(_shortened(row.name), [row]) for row in ranked[:_KERNELS_SHOWN]]
        for name, group in groups + ([(f"({len(rest):,} more)", rest)] if rest else []):
            calls, ns = sum(row.count for row in group), sum(row.total_ns for row in group)
            step = " ".join(scope).strip()
            rows.append((step, name, f"{calls:,}", duration(ns / calls), percent(ns, whole_ns)))
    return Table("Kernels", ("step", "kernel", "calls", "mean GPU", "share"), rows, left=(0, 1))


def _shortened(name: str) -> str:
    return name if len(name) <= _KERNEL_NAME_WIDTH else f"{name[: _KERNEL_NAME_WIDTH - 3]}..."


def notes(profile: Aggregates) -> Iterator[str]:
    """The report's last lines: time between steps, roofs, and what was dropped."""
    for row in profile.models:
        between = duration(row.between_steps_ns)
        yield printable(
            f"Between steps, with a request active: {between} {row.model and f'({row.model})'}"
        ).rstrip()
    yield from _roofs(profile)
    costed: list[BrickRow | StepRow] = [*profile.bricks, *profile.steps]
    if any((row.flops or row.bytes) and row.floor_ns is None for row in costed):
        yield (
            "Some floors are missing, as the device's peaks are not known: set "
            "OPSCOPE_PEAK_FLOPS_PER_SECOND and OPSCOPE_PEAK_BYTES_PER_SECOND or, before timing a "
            "CPU, run `opscope peaks`."
        )
    for drop in profile.dropped:
        yield printable(f"Dropped: {drop.count:,} {drop.what} ({drop.reason})")


def warm_up_note(cold: Aggregates) -> str:
    each = (f"{plural(r.count, f'{r.step} step')} in {duration(r.total_ns)}" for r in cold.steps)
    return f"Warm-up, not counted above: {', '.join(each)}."


def known_roofs(peaks: Peaks) -> list[str]:
    """Each roof that is known, with where its figure came from."""
    sides = (
        (peaks.flops_per_second, "FLOP/s", peaks.flops_source),
        (peaks.bytes_per_second, "B/s", peaks.bytes_source),
    )
    return [f"{scaled(peak, unit)} ({source})" for peak, unit, source in sides if peak]


def _roofs(profile: Aggregates) -> Iterator[str]:
    """A line for each device, or several if its dtypes' roofs differ."""
    dtypes: dict[tuple[str, str], dict[str, None]] = {}
    for peaks in profile.peaks:
        alike = peaks.name or "the device", ", ".join(known_roofs(peaks))
        dtypes.setdefault(alike, {})[peaks.dtype] = None
    for (name, roofs), each in dtypes.items():
        yield printable(f"Roofs of {', '.join(filter(None, (name, *each)))}: {roofs}")
