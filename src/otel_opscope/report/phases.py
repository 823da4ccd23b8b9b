"""The phase and kernel tables: of one step, as medians of several, or as a profile's means."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple, TypeVar

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import PhaseRow, StepRow
from otel_opscope.data.step import KernelRecord, PhaseRecord, StepRecord
from otel_opscope.report.layout import ABSENT, as_text, percent, plural, printable, table
from otel_opscope.report.losses import by_scope
from otel_opscope.report.steps import gpu_coverage, scope_title

Entry = TypeVar("Entry", PhaseRecord, KernelRecord)


class PhaseLine(NamedTuple):
    """One row of a phase table, in seconds."""

    name: str
    wall: float
    gpu: float | None = None
    gap: float | None = None
    whole: float | None = None
    """The wall time that its share is of."""


class KernelLine(NamedTuple):
    """One row of a kernel table, in seconds."""

    name: str
    gpu: float | None
    whole: float | None


def median_tables(steps: Iterable[StepRecord]) -> str:
    """Both tables for each model and kind, as medians, which one slow step does not move."""
    scopes: dict[tuple[str, str], list[StepRecord]] = defaultdict(list)
    for step in steps:
        if not isinstance(step, StepRecord):
            raise TypeError(f"only taken steps have medians, not {type(step).__name__}")
        scopes[step.model, step.kind].append(step)
    blocks = []
    for (model, kind), alike in scopes.items():
        title = printable(f"{model} {kind}: medians of {plural(len(alike), 'step')}".strip())
        blocks += [as_text([title]) + phase_table(alike), kernel_table(alike)]
    return "\n".join(filter(None, blocks)) or "No steps were timed.\n"


def phase_table(steps: Sequence[StepRecord]) -> str:
    """The medians of some steps of one kind, which for one step are its own figures."""
    with_gpu = sum(step.gpu_seconds is not None for step in steps)
    lines = []
    for found in _matched(steps, lambda step: step.phases):
        first = found[0][0]
        # Beside steps that have GPU time, one with none at all says nothing of its phases'.
        known = [p for p, step in found if p.gpu_seconds or step.gpu_seconds is not None]
        known = known or [phase for phase, _ in found]
        lines.append(
            PhaseLine(
                "  " * first.nested + _name(first.name, len(found), len(steps)),
                median(phase.wall_seconds for phase, _ in found),
                _known_median(phase.gpu_seconds for phase in known),
                _known_median(phase.gap_seconds for phase in known),
                _whole([step.wall_seconds for _, step in found], len(steps)),
            )
        )
    total = PhaseLine(
        "total",
        median(step.wall_seconds for step in steps),
        _known_median(step.gpu_seconds for step in steps),
        _known_median(step.gap_seconds for step in steps),
    )
    rest = median(
        x.wall_seconds - sum(p.wall_seconds for p in x.phases if not p.nested) for x in steps
    )
    return as_text([*_phase_lines(lines, total, rest), *gpu_coverage(with_gpu, len(steps))])


def kernel_table(steps: Sequence[StepRecord]) -> str:
    """The kernels' medians, in dispatch order with duplicates apart; empty if there are none."""
    totals = {id(step): _kernel_seconds(step) for step in steps}
    lines = [
        KernelLine(
            _name(found[0][0].name, len(found), len(steps)),
            _known_median(kernel.gpu_seconds for kernel, _ in found),
            _whole([totals[id(step)] for _, step in found], len(steps)),
        )
        for found in _matched(steps, lambda step: step.kernels)
    ]
    return as_text(_kernel_lines(lines, _known_median(totals[id(step)] for step in steps)))


def _kernel_seconds(step: StepRecord) -> float | None:
    known = [kernel.gpu_seconds for kernel in step.kernels if kernel.gpu_seconds is not None]
    return sum(known) if known and len(known) == len(step.kernels) else None


def _name(name: str, present: int, steps: int) -> str:
    return name if present == steps else f"{name} (in {present:,} of {steps:,} steps)"


def _whole(totals: Sequence[float | None], steps: int) -> float | None:
    """The total that an entry's share is of. None for one that a typical step lacks."""
    return _known_median(totals) if 2 * len(totals) > steps else None


def _matched(
    steps: Iterable[StepRecord], entries: Callable[[StepRecord], Sequence[Entry]]
) -> Iterator[list[tuple[Entry, StepRecord]]]:
    """Groups entries across steps by name and repeat: all their second `sort`s, say."""
    groups: dict[tuple[str, int], list[tuple[Entry, StepRecord]]] = defaultdict(list)
    for step in steps:
        seen: Counter[str] = Counter()
        for entry in entries(step):
            seen[entry.name] += 1
            groups[entry.name, seen[entry.name]].append((entry, step))
    return iter(groups.values())


def _known_median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def mean_phase_tables(profile: Aggregates) -> str:
    """Both tables as means, since a profile's sums keep no order and no median."""
    phases = by_scope(sorted(profile.phases, key=lambda row: -row.total_ns))
    kernels = by_scope(sorted(profile.kernels, key=lambda row: -row.total_ns))
    steps = {row.labels: row for row in profile.steps if row.count}
    blocks = []
    for scope in sorted({*phases, *kernels}):
        step = steps.get(scope)
        count = step.count if step else 1
        lines = [scope_title(scope, f"means of {plural(count, 'step')}" if step else "totals")]
        if phases[scope]:
            lines += _mean_phases(phases[scope], step)
            lines += gpu_coverage(step.gpu_steps, step.count) if step else []
        if kernels[scope]:
            busy = sum(row.total_ns for row in kernels[scope]) / count / 1e9
            means = [KernelLine(k.name, k.total_ns / count / 1e9, busy) for k in kernels[scope]]
            lines += ["", *_kernel_lines(means, busy)]
        blocks.append(as_text(lines))
    return "\n".join(blocks) or "No phases or kernels were timed.\n"


def mean_gpu_and_gap_ns(phase: PhaseRow, step: StepRow | None) -> tuple[float | None, float | None]:
    """A phase's means for one call. Calls with no GPU time count as CPU-only or as unknown."""
    gpu, gap = phase.gpu, phase.gap
    is_settled = step and step.count and not step.unknown_phases
    if step and is_settled and phase.count and (not gpu.count or step.gpu_steps == step.count):
        gap_ns = max(gap.total_ns, phase.total_ns - gpu.total_ns)
        return gpu.total_ns / phase.count, gap_ns / phase.count
    return (gpu.total_ns / gpu.count, gap.total_ns / gpu.count) if gpu.count else (None, None)


def _mean_phases(rows: list[PhaseRow], step: StepRow | None) -> list[str]:
    count = step.count if step else 1
    wall = step.total_ns / count / 1e9 if step else None
    lines = []
    for row in rows:
        gpu, gap = (
            None if ns is None else ns * (row.count or row.gpu.count) / count / 1e9
            for ns in mean_gpu_and_gap_ns(row, step)
        )
        lines.append(PhaseLine(row.name, row.total_ns / count / 1e9, gpu, gap, wall))
    if step is None or wall is None:
        return _phase_lines(lines, None)
    gpu, gap = (
        ns / step.gpu_steps / 1e9 if ns is not None and step.gpu_steps else None
        for ns in (step.gpu_ns, step.gap_ns)
    )
    rest_ns = step.total_ns - sum(row.total_ns for row in rows) + step.nested_phase_ns
    return _phase_lines(lines, PhaseLine("total", wall, gpu, gap), rest_ns / count / 1e9)


def _phase_lines(
    phases: Sequence[PhaseLine], total: PhaseLine | None, unaccounted: float = 0
) -> list[str]:
    lines = list(phases)
    if total:
        if total.gpu is None and phases and all(phase.gpu == 0 for phase in phases):
            total = total._replace(gpu=0, gap=total.wall)
        rest = PhaseLine("unaccounted", max(0, unaccounted))
        lines += [line._replace(whole=total.wall) for line in (rest, total)]
    rows = [
        (line.name, _ms(line.wall), _ms(line.gpu), _ms(line.gap), percent(line.wall, line.whole))
        for line in lines
    ]
    return table(("phase", "wall ms", "GPU ms", "gap ms", "% of wall"), rows)


def _kernel_lines(kernels: Sequence[KernelLine], total: float | None) -> list[str]:
    """A kernel table, numbered in the order given; nothing if there are no kernels."""
    numbered = [(str(number), line) for number, line in enumerate(kernels, 1)]
    rows = [
        (number, line.name, _ms(line.gpu), percent(line.gpu, line.whole))
        for number, line in [*numbered, ("", KernelLine("total", total, total))]
    ]
    return table(("#", "kernel", "GPU ms", "% of GPU"), rows, left=(1,)) if kernels else []


def _ms(seconds: float | None) -> str:
    return ABSENT if seconds is None else f"{seconds * 1e3:.3f}"
