"""Turns a finished step's buffer into plain data. Only traced and taken steps pay for this."""

import time
from collections import Counter
from typing import Any, cast

from otel_opscope.core.device_work import DeviceCall
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import BRICK_KINDS, KERNEL, KIND_NAMES, PHASE, THUNK, is_shown, self_ns
from otel_opscope.core.steps import Step
from otel_opscope.data.rows import combine
from otel_opscope.data.step import KernelRecord, PhaseRecord, Region, StepRecord, ThunkTotal
from otel_opscope.ops.roofline import floor_ns, roofline_bottleneck, starved_bottleneck


def unix_offset_ns(step: Step) -> int:
    """What to add to our clock to get wall time. Ask as the step ends."""
    if len(step.requests) == 1:
        return int(step.requests[0].unix_offset_ns)
    return time.time_ns() - recorder.now()


def step_record(step: Step, offset_ns: int, *, with_kernel_spans: bool) -> StepRecord:
    thunks = thunk_totals(step)
    input_tokens, output_tokens = step.tokens or (None, None)
    return StepRecord(
        model=step.model,
        kind=step.kind,
        start_unix_ns=step.start_ns + offset_ns,
        wall_ns=step.wall_ns,
        whole=_whole(step, sum(thunk.total_ns for thunk in thunks)),
        sequences=step.sequences,
        context_tokens=step.context_tokens,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        error=step.error,
        phases=_phase_records(step),
        kernels=tuple(KernelRecord(name, ns / 1e9) for name, ns in step.kernels),
        thunks=thunks,
        regions=_regions(step, with_kernel_spans),
        context=step.context,
        requests=tuple(request.record for request in step.requests),
    )


def span_count(step: Step, *, with_kernel_spans: bool) -> int:
    late = step.device.calls if step.device else ()
    kernels = sum(len(call.kernels) for call in late) if with_kernel_spans else 0
    timed = sum(is_shown(call, with_kernel_spans) for call in step.contents.calls)
    return 1 + timed + len(late) + kernels


def thunk_totals(step: Step) -> tuple[ThunkTotal, ...]:
    """Sums a step's thunks, sorted by name, since the two recorders order them differently."""
    totals = sorted(
        (sums.labels[2], n, ns) for sums, n, ns in step.contents.totals if sums.kind == THUNK
    )
    return tuple(ThunkTotal(*total) for total in totals)


def _phase_records(step: Step) -> tuple[PhaseRecord, ...]:
    return tuple(
        PhaseRecord(p.site.name, p.wall_ns / 1e9, None if ns is None else ns / 1e9, p.nested)
        for p, ns in zip(step.phases, step.phases_gpu_ns(), strict=False)
        if p.wall_ns is not None
    )


def _whole(step: Step, thunk_ns: int) -> Region:
    """Describes the step itself, with its bricks' total cost and its bottleneck."""
    # Where the model's bricks went untimed, the sums would be only the user's own.
    _, totals, cost, bricks_floor_ns = step.contents
    sums_of_bricks = (None,) * 6 if step.weight == 0 else (*cost, bricks_floor_ns)
    wall_ns = step.wall_ns
    if (work := step.device) and step.weight != 0:
        sums_of_bricks = tuple(map(combine, sums_of_bricks, work.sums))
        totals = totals + work.totals
    flops, moved, elements, bytes_in, bytes_out, floor = cast(tuple[Any, ...], sums_of_bricks)
    gpu_ns = step.known_gpu_ns()
    if work and work.slowed:  # its own wall time would show our delay as a gap
        wall_ns, gpu_ns = (work.usual_ns, gpu_ns) if work.usual_ns else (wall_ns, None)
    bottleneck = starved_bottleneck(wall_ns, gpu_ns, thunk_ns)
    if bottleneck is None:
        judged = [(ns, sums) for sums, _, ns in totals if sums.peak_flops and sums.peak_bytes]
        main = max(judged, key=lambda pair: pair[0])[1] if judged else None
        peaks = (main.peak_flops, main.peak_bytes) if main else (None, None)
        bottleneck = roofline_bottleneck(flops, moved, *peaks)
    return Region(
        "step",
        step.kind,
        0,
        step.wall_ns,
        wall_ns,
        -1,
        bottleneck,
        (step.scope.model, step.scope.kind),
        flops=flops,
        bytes=moved,
        elements=elements,
        bytes_in=bytes_in,
        bytes_out=bytes_out,
        floor_ns=floor,
        gpu_ns=gpu_ns,
    )


def _regions(step: Step, with_kernel_spans: bool) -> tuple[Region, ...]:
    """Describes each call that becomes a span, parents first, and then the device's calls."""
    calls = step.contents.calls
    thunk_ns: Counter[int] = Counter()
    for position in range(len(calls) - 1, -1, -1):
        call = calls[position]
        if call.timer.kind == THUNK and call.ended:
            thunk_ns[position] += self_ns(call)
        if position in thunk_ns:
            thunk_ns[call.parent] += thunk_ns[position]

    regions: list[Region] = []
    shown_as = {-1: -1}  # a call that is left out hands its children to its own parent
    for position, call in enumerate(calls):
        parent = shown_as[call.parent]
        if is_shown(call, with_kernel_spans):
            shown_as[position] = len(regions)
            outer = regions[parent] if parent >= 0 else None
            regions.append(_region(call, step.start_ns, parent, outer, thunk_ns[position]))
        else:
            shown_as[position] = parent
    free_ns: Counter[str] = Counter()
    for late in step.device.calls if step.device else ():
        # Events give no time of day, so each starts once it is issued and its device is free.
        device = late.timer.site.device
        start_ns = max(late.issued_ns - step.start_ns, free_ns[device])
        free_ns[device], parent = start_ns + late.ns, len(regions)
        regions.append(_device_region(step, late, start_ns))
        for name, ns in late.kernels if with_kernel_spans else ():
            kernel = Region("kernel", name, start_ns, ns, ns, parent, "unknown", clock="device")
            regions.append(kernel)
            start_ns += ns
    return tuple(regions)


def _device_region(step: Step, call: DeviceCall, start_ns: int) -> Region:
    timer, site = call.timer, call.timer.site
    sums = step.scope.table.get(site) or ledger.resolve(step.scope, site)
    roofline = (timer.flops, timer.bytes, sums.peak_flops, sums.peak_bytes)
    module, shape = timer.origin or (None, None)
    return Region(
        "brick",
        site.name,
        start_ns,
        call.ns,
        call.ns,
        -1,
        site.bottleneck or roofline_bottleneck(*roofline),
        sums.labels,
        site.category,
        site.clock,
        timer.flops,
        timer.bytes,
        timer.elements,
        timer.bytes_in,
        timer.bytes_out,
        floor_ns(*roofline),
        None,
        module,
        shape,
    )


def _region(
    call: recorder.Call, step_start_ns: int, parent: int, outer: Region | None, thunk_ns: int
) -> Region:
    timer, sums = call.timer, call.series
    site, kind = timer.site, timer.kind
    is_brick = kind in BRICK_KINDS
    duration_ns = call.end_ns - call.start_ns
    flops, moved = call.flops, call.bytes
    gpu_ns = call.note.gpu_ns if kind == PHASE else None
    if kind == THUNK:
        bottleneck = "encode"
    elif kind == PHASE:
        bottleneck = starved_bottleneck(duration_ns, gpu_ns, thunk_ns) or "unknown"
    else:
        bottleneck = site.bottleneck or roofline_bottleneck(
            flops, moved, sums.peak_flops, sums.peak_bytes
        )
    module, shape = timer.origin or (None, None)
    if timer.origin and module is None and outer:
        module = outer.module
    return Region(
        KIND_NAMES[kind],
        site.name,
        # A duration measured elsewhere may be longer than its parent has lasted.
        max(call.start_ns - step_start_ns, outer.start_ns if outer else 0),
        duration_ns,
        self_ns(call),
        parent,
        bottleneck,
        sums.labels,
        site.category if is_brick else None,
        site.clock if is_brick or kind == KERNEL else None,
        flops,
        moved,
        call.elements,
        call.bytes_in,
        call.bytes_out,
        floor_ns(flops, moved, sums.peak_flops, sums.peak_bytes),
        gpu_ns,
        module,
        shape,
    )
