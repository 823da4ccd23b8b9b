"""Makes a trace's close-up for the page: time by shape, and its latest and slowest steps."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import nlargest

from otel_opscope.data.close_up import (
    LATEST,
    MAX_BARS,
    SLOWEST,
    WITH_BARS,
    Bar,
    CloseUp,
    KeptStep,
    Part,
    shares_of,
    with_bars,
)
from otel_opscope.formats.torch_trace.records import Kind, TracedCall, TracedOp, Work, nanoseconds
from otel_opscope.formats.torch_trace.roofs import Roofs
from otel_opscope.formats.torch_trace.steps import Stretch


def close_up(stretches: list[Stretch], roofs: Roofs, base_ns: int) -> CloseUp:
    by_kind: dict[str, list[Stretch]] = defaultdict(list)
    # A trace with no steps is one stretch, which still has a timeline.
    for stretch in [each for each in stretches if each.mark] or stretches:
        by_kind[stretch.kind].append(stretch)
    steps = []
    for alike in by_kind.values():
        slowest = nlargest(SLOWEST, alike, key=lambda each: each.wall_ns)
        drawn = {id(each) for each in alike[-WITH_BARS:] + slowest[:WITH_BARS]}
        chosen = {id(each): each for each in alike[-LATEST:] + slowest}
        steps += [_kept(each, base_ns, draws=key in drawn) for key, each in chosen.items()]
    return CloseUp.merge([CloseUp(shapes=tuple(_shapes(stretches, roofs)), steps=tuple(steps))])


def _shapes(stretches: list[Stretch], roofs: Roofs) -> Iterator[Part]:
    alike: dict[tuple[str, Kind, int | None], list[int]] = defaultdict(list)
    for stretch in stretches:
        step = stretch.kind
        for call in stretch.calls:
            if (cost := call.kind.cost) and cost.shape:
                alike[step, call.kind, call.device].append(call.self_ns)
    for (step, kind, device), times in alike.items():
        verdict, n, ns = roofs.judge(kind, device), len(times), sum(times)
        floors = (None, 0) if verdict.floor_ns is None else (round(n * verdict.floor_ns), ns)
        flops = verdict.flops and n * verdict.flops
        yield Part("", step, kind.name, verdict.clock, verdict.shape or "", n, ns, flops, *floors)


def _kept(stretch: Stretch, base_ns: int, *, draws: bool) -> KeptStep:
    (origin, end), mark = stretch.extent, stretch.mark
    step = KeptStep(
        "",
        stretch.kind,
        max(0, base_ns + nanoseconds(end)),
        stretch.wall_ns if mark else nanoseconds(end - origin),
        stretch.gpu_ns,
        mark.sequences if mark else None,
        mark.context_tokens if mark else None,
        shares=shares_of((_clock(c), c.kind.category, c.self_ns) for c in stretch.calls),
    )
    if not draws:
        return step
    bars = list(_bars(stretch, origin))
    found = len(stretch.calls) + len(stretch.thunks) + len(stretch.transfers)
    return with_bars(step, bars, found - len(bars))


def _clock(call: TracedCall) -> str:
    return "host" if call.device is None else "device"


def _bars(stretch: Stretch, origin: float) -> Iterator[Bar]:
    """A timeline's bars, for only the longest calls, since a stretch may hold a million."""
    for call in nlargest(MAX_BARS, stretch.calls, key=lambda each: each.end - each.start):
        depth, outer = 0, call.parent
        while outer:
            depth, outer = depth + 1, outer.parent
        span = nanoseconds(call.start - origin), nanoseconds(call.end - call.start)
        yield Bar(_clock(call), depth, *span, call.kind.name, call.kind.category)
    others: list[TracedOp | Work] = [*stretch.thunks, *stretch.transfers]
    for each in nlargest(MAX_BARS, others, key=lambda each: each.dur):
        clock, category = ("host", "thunk") if isinstance(each, TracedOp) else ("device", "phase")
        span = nanoseconds(each.start - origin), nanoseconds(each.dur)
        yield Bar(clock, 0, *span, each.kind.name, category)
