"""Deals a trace's calls out to the steps that issued them, and times those steps.

A kernel belongs to the step that launched it, and a step lasts until its last kernel or copy ends.
Where steps overlap because the host ran ahead, the shared time counts for the earlier one, though
spans keep their full length. The gap is the time when none of the step's kernels or copies ran. It
includes the profiler's own overhead and, in the first step, any wait for work queued earlier.

Work outside every step has the kind `none`. A GPU's trace with no marks at all still has a gap,
from its first launch to its last kernel.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from otel_opscope.data.vocabulary import NO_STEP
from otel_opscope.formats.torch_trace.marks import Mark
from otel_opscope.formats.torch_trace.records import TracedCall, TracedOp, Work, nanoseconds

_START, _END = attrgetter("start"), attrgetter("end")


@dataclass
class Stretch:
    """The work of one step, or with no `mark`, the work between two steps."""

    mark: Mark | None
    calls: list[TracedCall] = field(default_factory=list)
    thunks: list[TracedOp] = field(default_factory=list)
    kernels: list[Work] = field(default_factory=list)
    transfers: list[Work] = field(default_factory=list)
    wall_ns: int = 0
    """For a step, the time that it added: what overlaps an earlier step belongs to that one."""
    gpu_ns: int | None = None

    @property
    def kind(self) -> str:
        return self.mark.kind if self.mark else NO_STEP

    @property
    def extent(self) -> tuple[float, float]:
        """From its first start to its last end, on host and device together."""
        others: list[TracedOp | Work] = [*self.thunks, *self.transfers]
        spans: list[TracedCall | Mark] = [*self.calls, *filter(None, [self.mark])]
        ends = chain(map(_END, spans), (each.start + each.dur for each in others))
        return min(map(_START, chain(spans, others))), max(ends)


def stretches(
    marks: list[Mark],
    calls: list[TracedCall],
    thunks: list[TracedOp],
    kernels: list[Work],
    moves: list[Work],
) -> list[Stretch]:
    found, edges = [Stretch(None)], list[float]()
    for mark in marks:
        if edges:
            edges[-1] = min(edges[-1], mark.start)
        found += [Stretch(mark), Stretch(None)]
        edges += [mark.start, mark.end]
    for call in calls:
        found[bisect_right(edges, call.issued)].calls.append(call)
    for thunk in thunks:
        found[bisect_right(edges, thunk.start)].thunks.append(thunk)
    for kernel in kernels:
        found[bisect_right(edges, kernel.issued)].kernels.append(kernel)
    for move in moves:
        found[bisect_right(edges, move.issued)].transfers.append(move)
    _time_steps(found, has_device=bool(kernels))
    return [each for each in found if each.mark or each.calls or each.thunks or each.transfers]


def _time_steps(found: list[Stretch], *, has_device: bool) -> None:
    reached = 0.0
    for stretch in found:
        busy_ns, last_end = _busy(chain(stretch.kernels, stretch.transfers))
        if (mark := stretch.mark) is None:
            stretch.gpu_ns = busy_ns if stretch.kernels else None
            continue
        start, end = max(mark.start, reached), max(mark.end, last_end)
        stretch.wall_ns = nanoseconds(max(0.0, end - start))
        stretch.gpu_ns = busy_ns if has_device else None
        reached = max(reached, end)


def _busy(works: Iterable[Work]) -> tuple[int, float]:
    """For how many nanoseconds any of them ran, streams overlapping, and when the last ended."""
    total = reached = 0.0
    for work in sorted(works, key=_START):
        end = work.start + work.dur
        if end > reached:
            total += work.dur if work.start >= reached else end - reached
            reached = end
    return nanoseconds(total), reached
