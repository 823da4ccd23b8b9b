"""Lays a stretch out as a step record, with every call at its true time, for its spans."""

from collections import Counter
from operator import attrgetter

from otel_opscope.data.step import KernelRecord, PhaseRecord, Region, StepRecord, ThunkTotal
from otel_opscope.formats.torch_trace.marks import Mark
from otel_opscope.formats.torch_trace.records import TracedCall, TracedOp, Work, nanoseconds
from otel_opscope.formats.torch_trace.roofs import Roofs
from otel_opscope.formats.torch_trace.steps import Stretch
from otel_opscope.ops.name_words import is_heavy
from otel_opscope.ops.roofline import starved_bottleneck

MODEL = ""
_by_start = attrgetter("start")


def step_record(stretch: Stretch, roofs: Roofs, base_ns: int) -> StepRecord:
    origin, end = stretch.extent
    kernels = sorted(stretch.kernels, key=_by_start)
    transfers = sorted(stretch.transfers, key=_by_start)
    regions = _brick_regions(stretch, kernels, roofs, origin)
    for thunk in stretch.thunks:
        regions.append(_region("thunk", thunk, stretch.kind, origin, bottleneck="encode"))
    for work in transfers:
        region = _region("phase", work, stretch.kind, origin)
        regions.append(region._replace(bytes=work.bytes, gpu_ns=region.duration_ns))
    # Each end was rounded by itself, and none may fall outside the step.
    wall_ns = max([nanoseconds(end - origin), *(r.start_ns + r.duration_ns for r in regions)])
    thunks = _thunk_totals(stretch.thunks)
    mark = stretch.mark or Mark(origin, end, stretch.kind)
    whole_us = int(origin)  # apart, since a float cannot hold all the digits of the sum
    return StepRecord(
        model=MODEL,
        kind=stretch.kind,
        start_unix_ns=base_ns + whole_us * 1000 + nanoseconds(origin - whole_us),
        wall_ns=wall_ns,
        whole=_whole(stretch, regions, wall_ns, sum(thunk.total_ns for thunk in thunks)),
        sequences=mark.sequences,
        context_tokens=mark.context_tokens,
        input_tokens=mark.input_tokens,
        output_tokens=mark.output_tokens,
        phases=tuple(PhaseRecord(w.kind.name, w.dur / 1e6, w.dur / 1e6) for w in transfers),
        kernels=tuple(KernelRecord(work.kind.name, work.dur / 1e6) for work in kernels),
        thunks=thunks,
        regions=tuple(regions),
    )


def _region(
    kind: str, record: TracedOp | Work, step: str, origin: float, bottleneck: str = "unknown"
) -> Region:
    name, start_ns, ns = (
        record.kind.name,
        nanoseconds(record.start - origin),
        nanoseconds(record.dur),
    )
    return Region(kind, name, start_ns, ns, ns, -1, bottleneck, (MODEL, step, name))


def _brick_regions(
    stretch: Stretch, kernels: list[Work], roofs: Roofs, origin: float
) -> list[Region]:
    """The bricks, then the kernels, each inside its brick."""
    regions: list[Region] = []
    positions: dict[TracedCall | None, int] = {None: -1}
    for call in sorted(stretch.calls, key=_by_start):  # stable, so a parent stays first
        kind, verdict = call.kind, roofs.judge(call.kind, call.device)
        labels = kind.name, kind.category, verdict.clock, verdict.device, kind.dtype
        positions[call] = len(regions)
        region = Region(
            "brick",
            kind.name,
            nanoseconds(call.start - origin),
            nanoseconds(call.end - call.start),
            call.self_ns,
            positions[call.parent],
            verdict.bottleneck,
            (MODEL, stretch.kind, *labels),
            kind.category,
            verdict.clock,
            verdict.flops,
            verdict.bytes,
            floor_ns=verdict.floor_ns,
            shape=verdict.shape,
        )
        regions.append(_inside_parent(region, regions))
    for kernel in kernels:
        region = _region("kernel", kernel, stretch.kind, origin)
        parent = positions[kernel.call]
        brick = regions[parent]
        # A kernel's own duration is exact, while the brick's is a difference of large floats.
        end_ns = region.start_ns + region.duration_ns - brick.start_ns
        if end_ns > brick.duration_ns or brick.self_ns == region.self_ns:
            regions[parent] = brick._replace(duration_ns=end_ns)
        regions.append(region._replace(parent=parent, clock="device"))
    return regions


def _inside_parent(region: Region, regions: list[Region]) -> Region:
    if region.parent < 0:
        return region
    parent = regions[region.parent]
    end_ns = parent.start_ns + parent.duration_ns
    start_ns = min(region.start_ns, end_ns)
    return region._replace(
        start_ns=start_ns, duration_ns=min(region.duration_ns, end_ns - start_ns)
    )


def _thunk_totals(thunks: list[TracedOp]) -> tuple[ThunkTotal, ...]:
    counts, times = Counter[str](), Counter[str]()
    for thunk in thunks:
        counts[thunk.kind.name] += 1
        times[thunk.kind.name] += nanoseconds(thunk.dur)
    return tuple(ThunkTotal(name, counts[name], times[name]) for name in sorted(counts))


def _time_of(bricks: list[Region]) -> int:
    return sum(brick.self_ns for brick in bricks)


def _whole(stretch: Stretch, regions: list[Region], wall_ns: int, thunk_ns: int) -> Region:
    """The region of the step itself.

    It has FLOPs, bytes and a floor only if every product and all attention in it has a cost, and
    bricks with a cost take at least half of its bricks' time.
    """
    bricks = [region for region in regions if region.kind == "brick"]
    costed = [brick for brick in bricks if brick.flops is not None]
    floors = [brick.floor_ns for brick in bricks if brick.floor_ns is not None]
    rest = [brick for brick in bricks if brick.flops is None]
    if any(is_heavy(brick.name) for brick in rest) or _time_of(rest) > _time_of(costed):
        costed, floors = [], []  # or the sums of a part would pass for the step's
    own_ns, gpu_ns = stretch.wall_ns if stretch.mark else wall_ns, stretch.gpu_ns
    times = Counter[str]()
    for brick in bricks:
        times[brick.bottleneck] += brick.self_ns
    usual = max(times, key=times.__getitem__, default="unknown")
    return Region(
        "step",
        stretch.kind,
        0,
        wall_ns,
        own_ns,
        -1,
        starved_bottleneck(own_ns, gpu_ns, thunk_ns) or usual,
        (MODEL, stretch.kind),
        flops=sum(brick.flops or 0 for brick in costed) if costed else None,
        bytes=sum(brick.bytes or 0 for brick in costed) if costed else None,
        floor_ns=sum(floors) if floors else None,
        gpu_ns=gpu_ns,
    )
