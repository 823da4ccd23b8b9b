"""Reads the ledger into plain data."""

import contextvars
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import Any

from otel_opscope.core.host import host_meter
from otel_opscope.core.label_sets import RegionSums, Scope
from otel_opscope.core.ledger import ledger, new_run_id
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import HOST_BRICK, KIND_NAMES, PHASE, THUNK, TILE, Site
from otel_opscope.data.distribution import ADVISED_NS, FIRST_BUCKET, Distribution, Spread
from otel_opscope.data.gauges import Gauges
from otel_opscope.data.host import HostTimes
from otel_opscope.data.profile import HALF_DTYPES, Aggregates, Peaks, distinct_peaks
from otel_opscope.data.rows import (
    BrickRow,
    DropRow,
    ModelRow,
    PhaseRow,
    RegionRow,
    RequestRow,
    StepRow,
    TileRow,
    merge_rows,
)
from otel_opscope.data.vocabulary import FOLDED

Frozen = dict[recorder.Series, recorder.Series]
"""For each live series, its copy."""


def read_profile(
    *, clear: bool = False, close_up: bool = True, pause: Callable[[], None] | None = None
) -> Aggregates:
    """Reads everything since the last clearing, as of one moment, so with whole steps only.

    Metrics have no use for the `close_up`, which takes milliseconds. Clearing discards it. `pause`
    is called after each series has been converted, which is done without the lock.
    """
    ledger.refresh_peaks()
    ns_a_call = _ns_a_call() if _has_user_calls() else 0
    host = host_meter.read(clear)
    with ledger.lock:
        ledger.count_ended_requests()
        now_ns, run_id = recorder.now(), ledger.run_id
        calls, ledger.user_calls = ledger.user_calls, 0
        ledger.overhead_ns += calls * ns_a_call
        regions = {sums: sums.stated_bottleneck for sums in ledger.regions.copy().values()}
        firsts = {sums: sums.first for sums in regions if sums.first.steps}
        scopes = {scope: {**scope.more} for scope in ledger.scopes.copy().values()}
        requests, step_peaks = ledger.requests.copy(), [*ledger.step_peaks]
        live: list[recorder.Series] = [*regions, *scopes]
        live += (each for sums in regions if sums.kind == PHASE for each in (sums.gpu, sums.gap))
        advised = {s: s.read_advised(clear) for r in requests.values() for s in vars(r).values()}
        live += advised
        frozen = dict(zip(live, recorder.freeze(tuple(live), clear), strict=True))
        models = merge_rows(_model_rows(clear))
        dropped = [
            DropRow(what=key[0], reason=key[1], count=n) for key, n in ledger.dropped.items()
        ]
        overhead_ns, wall_ns = max(0, ledger.overhead_ns), max(0, now_ns - ledger.since_ns)
        if clear:
            for scope in scopes:
                scope.more = {}
                scope.forget_pace()
            for sums in firsts:
                sums.first = Spread()
            ledger.forget_stated_bottlenecks()
            ledger.dropped.clear()
            ledger.overhead_ns, ledger.since_ns, ledger.run_id = 0, now_ns, new_run_id()
            ledger.close_ups.clear()

    rows: dict[str, list[Any]] = {name: [] for name in KIND_NAMES}
    peaks: dict[Peaks, None] = {}
    # No two series have the same labels, so these are as `merge_rows` would leave them.
    for sums in sorted(regions, key=attrgetter("labels")):
        if (row := _region_row(sums, frozen, regions[sums], firsts.get(sums))) is not None:
            rows[KIND_NAMES[sums.kind]].append(row)
            if sums.folded:
                dropped.append(DropRow(what="label_set", reason="cap", count=row.samples))
            if sums.last_peaks and (sums.peaks or row.floor_ns is not None):
                peaks[sums.last_peaks] = None
        if pause:
            pause()
    steps = merge_rows(filter(None, (_step_row(s, frozen, more) for s, more in scopes.items())))
    folded = (row for row in steps if FOLDED in row.labels)
    dropped += (DropRow(what="label_set", reason="cap", count=row.count) for row in folded)
    if any(row.floor_ns is not None for row in steps):
        peaks.update(dict.fromkeys(step_peaks))
    profile = Aggregates(
        steps=steps,
        bricks=tuple(rows["brick"]),
        thunks=tuple(rows["thunk"]),
        phases=tuple(rows["phase"]),
        kernels=tuple(rows["kernel"]),
        tiles=tuple(rows["tile"]),
        requests=merge_rows(_request_rows(requests, frozen, advised)),
        models=models,
        dropped=merge_rows(dropped),
        peaks=distinct_peaks([*peaks, *_float32_peaks(peaks)]),
        overhead_ns=overhead_ns,
        wall_ns=wall_ns,
        host=host if steps else HostTimes(),
        run_id=run_id,
    )
    if clear or not close_up:
        return profile
    return replace(profile, close_up=ledger.close_ups.read({r.model for r in steps}, ledger.lock))


def _float32_peaks(used: Iterable[Peaks]) -> list[Peaks]:
    """Adds the CPU's float32 peak, by which advice tells that a 16-bit dtype is only emulated."""
    measured = (each for each in used if each.bytes_source == "measured")
    if not any(each.dtype in HALF_DTYPES for each in measured):
        return []
    return list(filter(None, [ledger.peak_finder.find("cpu", "float32", "host")]))


def read_gauges(started_ns: int) -> Gauges:
    with ledger.lock:
        now_ns = recorder.now()
        served = [each for each in ledger.activities.values() if each.has_had_requests]
        active, waiting = _reported("active"), _reported("waiting")
        queued = [each for each in served if each.model in waiting or each.model not in active]
        # By identity first, since hashing each series' would hold up the host for a millisecond.
        peaks = [*{id(x.peaks): x.peaks for x in ledger.regions.values() if x.peaks}.values()]
        peaks += ledger.step_peaks
        if not peaks:
            finder = ledger.peak_finder
            configured = finder.flops_per_second or finder.bytes_per_second
            peaks = list(filter(None, [finder.find("" if configured else "cpu", "", "host")]))
        return Gauges(
            running_ns={
                labels: 0 if (start_ns := scope.oldest_start_ns()) is None else now_ns - start_ns
                for labels, scope in ledger.scopes.items()
            },
            requests_active={each.model: each.requests for each in served}
            | {model: sum(counts) for model, counts in active.items()},
            requests_waiting={each.model: each.waiting for each in queued}
            | {model: sum(counts) for model, counts in waiting.items()},
            cache_used=_reported("cache_used"),
            peaks=distinct_peaks(peaks),
            uptime_ns=max(0, now_ns - started_ns),
            recorder=recorder.NAME,
        )


def _reported(name: str) -> dict[str, list[Any]]:
    """One field of each engine's report, by model, where it is known."""
    found: dict[str, list[Any]] = {}
    for activity in ledger.activities.values():
        for load in activity.engines.values():
            if (value := getattr(load, name)) is not None:
                found.setdefault(activity.model, []).append(value)
    return found


def _read(series: recorder.Series) -> tuple[Distribution, dict[str, Any]]:
    """Gives a series' durations, and its other sums under the names of a row's fields."""
    sums: dict[str, Any]
    sums, floor, min_ns, max_ns, buckets = series.read()
    count, total_ns = sums.pop("count", 0), sums.pop("total_ns", 0)
    if floor is not None:
        sums["floor_ns"] = round(floor)
    if not count:
        return Distribution(), sums
    buckets = [(FIRST_BUCKET + offset, n) for offset, n in buckets]
    return Distribution(count, total_ns, min_ns, max_ns, tuple(buckets)), sums


def _region_row(
    series: RegionSums, frozen: Frozen, stated_bottleneck: str | None, first: Spread | None
) -> Any:
    duration, sums = _read(frozen[series])
    if series.kind == TILE:
        row = TileRow(
            level=series.labels[0], flops=sums.get("flops"), elements=sums.get("elements")
        )
        uncosted_ns = duration.total_ns - sums.get("costed_ns", 0)
        return replace(row, duration=duration, uncosted_ns=uncosted_ns) if duration.count else None
    common: dict[str, Any] = dict(zip(BrickRow.LABELS, series.labels, strict=False))
    common.update(duration=duration, sampled=series.sampled, samples=sums.pop("samples", 0))
    if first:
        common["first"] = first
    if series.kind == PHASE:
        gpu, gap = _read(frozen[series.gpu])[0], _read(frozen[series.gap])[0]
        return PhaseRow(**common, gpu=gpu, gap=gap) if duration.count or gpu.count else None
    if not duration.count:
        return None
    if KIND_NAMES[series.kind] != "brick":
        return RegionRow(**common)
    spread = Spread(*(sums.pop(name, 0) for name in ("steps", "step_total_ns", "step_squares")))
    return BrickRow(**common, **sums, spread=spread, stated_bottleneck=stated_bottleneck)


def _step_row(scope: Scope, frozen: Frozen, more: dict[str, int]) -> StepRow | None:
    duration, sums = _read(frozen[scope])
    sums.pop("samples", None)
    sums.update({name: sums.get(name, 0) + amount for name, amount in more.items()})
    sums["engine"] = scope.engine
    sums.update(compiled=scope.is_compiled, unbudgeted=not ledger.governor.details)
    row = StepRow(model=scope.model, step=scope.kind, duration=duration, **sums)
    return row if duration.count or more else None


def _request_rows(
    requests: dict[Any, Any], frozen: Frozen, advised: dict[Any, list[int]]
) -> list[RequestRow]:
    rows = []
    for labels, sums in requests.items():
        fields: dict[str, Any] = dict(zip(RequestRow.LABELS, labels, strict=True))
        for name, series in vars(sums).items():
            counts = tuple(
                pair for pair in zip(ADVISED_NS, advised[series], strict=True) if pair[1]
            )
            fields[name] = replace(_read(frozen[series])[0], advised=counts)
        rows.append(RequestRow(**fields))
    return [row for row in rows if row.count]


def _model_rows(clear: bool) -> list[ModelRow]:
    rows = []
    for activity in list(ledger.activities.values()):
        between_ns, preemptions = activity.read(clear), activity.preemptions
        between_ns = activity.told_between_steps_ns if activity.has_steps_elsewhere else between_ns
        if between_ns or preemptions is not None:
            rows.append(
                ModelRow(model=activity.model, between_steps_ns=between_ns, preemptions=preemptions)
            )
        if clear:
            activity.preemptions, activity.told_between_steps_ns = None, 0
    return rows


def _has_user_calls() -> bool:
    with ledger.lock:
        ledger.take_recorders_overhead()
        return bool(ledger.user_calls)


@cache
def _ns_a_call() -> int:
    """The overhead of one call of a user's timer, measured once. Timing each would double it."""
    return contextvars.Context().run(_calibrate)


def _calibrate() -> int:
    site = Site(THUNK, "calibration")
    scratch = recorder.StepBuffer(None, {site: recorder.Series()})
    recorder.current_step.set(scratch)
    timer = recorder.Timer(site, HOST_BRICK, None, 1, 1, None, None, None)
    rounds = []
    for _ in range(5):
        start_ns = time.perf_counter_ns()
        for _ in range(50):
            with timer:
                pass
        rounds.append((time.perf_counter_ns() - start_ns) // 50)
    scratch.seal()
    with ledger.lock:
        ledger.user_calls -= 5 * 50  # these were ours
        ledger.take_recorders_overhead()
    return min(rounds)
