"""Adds a trace's stretches up into a profile."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from otel_opscope.data.distribution import BOUNDS_NS, FIRST_BUCKET, Distribution, Spread
from otel_opscope.data.profile import Aggregates, distinct_peaks
from otel_opscope.data.rows import (
    BrickRow,
    PhaseRow,
    RegionRow,
    StepRow,
    combine,
    gpu_sums,
    merge_rows,
)
from otel_opscope.formats.torch_trace.records import Kind, TracedOp, Work, nanoseconds
from otel_opscope.formats.torch_trace.roofs import Roofs, Verdict
from otel_opscope.formats.torch_trace.steps import Stretch


@dataclass
class _BrickSums:
    durations: list[int] = field(default_factory=list)
    flops: int | None = None
    bytes: int | None = None
    costed_ns: int = 0
    floor_ns: float | None = None
    floored_ns: int = 0
    ns_by_bottleneck: Counter[str] = field(default_factory=Counter)
    ns_by_step: Counter[int] = field(default_factory=Counter)

    def add(self, durations: list[int], verdict: Verdict, step: int | None) -> None:
        count, ns = len(durations), sum(durations)
        self.durations += durations
        if step is not None:
            self.ns_by_step[step] += ns
        if verdict.flops is None or verdict.bytes is None:
            return
        self.flops = (self.flops or 0) + count * verdict.flops
        self.bytes = (self.bytes or 0) + count * verdict.bytes
        self.costed_ns += ns
        self.ns_by_bottleneck[verdict.bottleneck] += ns
        if verdict.floor_ns is not None:
            self.floor_ns = combine(self.floor_ns, count * verdict.floor_ns)
            self.floored_ns += ns


def totals(stretches: list[Stretch], roofs: Roofs) -> Aggregates:
    bricks = merge_rows(_brick_rows(stretches, roofs))
    return Aggregates(
        steps=merge_rows(_step_rows(stretches)),
        bricks=bricks,
        thunks=merge_rows(_region_rows((each.kind, each.thunks) for each in stretches)),
        kernels=merge_rows(_region_rows((each.kind, each.kernels) for each in stretches)),
        phases=merge_rows(
            PhaseRow(**vars(row), gpu=row.duration, gap=_distribution([0] * row.count))
            for row in _region_rows((each.kind, each.transfers) for each in stretches)
        ),
        peaks=distinct_peaks(roofs.used),
    )


def _distribution(durations: list[int]) -> Distribution:
    durations.sort()
    buckets, below = [], 0
    while below < len(durations):
        offset = bisect_left(BOUNDS_NS, durations[below], hi=len(BOUNDS_NS) - 1)
        upto = max(below + 1, bisect_right(durations, BOUNDS_NS[offset]))
        buckets.append((FIRST_BUCKET + offset, upto - below))
        below = upto
    return Distribution(len(durations), sum(durations), durations[0], durations[-1], tuple(buckets))


def _step_rows(stretches: list[Stretch]) -> Iterator[StepRow]:
    for stretch in stretches:
        thunk_ns = sum(round(thunk.dur * 1000) for thunk in stretch.thunks)
        if mark := stretch.mark:
            wall_ns = stretch.wall_ns
            yield StepRow(
                model="",
                step=mark.kind,
                duration=_distribution([wall_ns]),
                sequences=mark.sequences,
                context_tokens=mark.context_tokens,
                input_tokens=mark.input_tokens,
                output_tokens=mark.output_tokens,
                detailed=1,
                represented=1,
                represented_ns=wall_ns,
                represented_input_tokens=mark.input_tokens,
                represented_output_tokens=mark.output_tokens,
                **gpu_sums(wall_ns, stretch.gpu_ns, thunk_ns),
            )
        elif len(stretches) == 1 and stretch.kernels:  # no step is marked, but the GPU still idles
            start, end = stretch.extent
            sums = gpu_sums(nanoseconds(end - start), stretch.gpu_ns, thunk_ns)
            yield StepRow(model="", step=stretch.kind, **sums)


def _region_rows(groups: Iterable[tuple[str, Iterable[TracedOp | Work]]]) -> Iterator[RegionRow]:
    by_step: dict[str, dict[Kind, list[int]]] = defaultdict(lambda: defaultdict(list))
    for step, records in groups:
        by_kind = by_step[step]
        for record in records:
            by_kind[record.kind].append(round(record.dur * 1000))
    for step, by_kind in by_step.items():
        for kind, durations in by_kind.items():
            duration = _distribution(durations)
            yield RegionRow(
                model="", step=step, name=kind.name, duration=duration, samples=duration.count
            )


def _brick_rows(stretches: list[Stretch], roofs: Roofs) -> Iterator[BrickRow]:
    rows: dict[tuple[str, ...], _BrickSums] = defaultdict(_BrickSums)
    for position, stretch in enumerate(stretches):
        alike: dict[tuple[Kind, int | None], list[int]] = defaultdict(list)
        for call in stretch.calls:
            alike[call.kind, call.device].append(call.self_ns)
        step, number = stretch.kind, position if stretch.mark else None
        for (kind, device), durations in alike.items():
            verdict = roofs.judge(kind, device)
            labels = step, kind.name, kind.category, verdict.clock, verdict.device, kind.dtype
            rows[labels].add(durations, verdict, number)
    for (step, name, category, clock, label, dtype), sums in rows.items():
        steps_ns = sums.ns_by_step.values()
        yield BrickRow(
            model="",
            step=step,
            name=name,
            category=category,
            clock=clock,
            device=label,
            dtype=dtype,
            duration=_distribution(sums.durations),
            samples=len(sums.durations),
            flops=sums.flops,
            bytes=sums.bytes,
            costed_ns=sums.costed_ns,
            floor_ns=None if sums.floor_ns is None else round(sums.floor_ns),
            floored_ns=sums.floored_ns,
            compute_bound_ns=sums.ns_by_bottleneck["compute"],
            memory_bound_ns=sums.ns_by_bottleneck["memory"],
            spread=Spread(len(steps_ns), sum(steps_ns), sum(ns * ns for ns in steps_ns)),
        )
