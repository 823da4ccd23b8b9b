"""Keeps a few single steps and notes of waste, and makes a `CloseUp` of them when asked.

The serving thread only stores references, and readers do the converting. A step itself is never
held, since its trace context and requests are the host's.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from otel_opscope.core.native import recorder
from otel_opscope.core.sites import BRICK_KINDS, KIND_NAMES, is_shown, self_ns
from otel_opscope.data.close_up import (
    KEPT,
    KEPT_WITH_BARS,
    Bar,
    CloseUp,
    KeptStep,
    Part,
    Waste,
    shares_of,
    with_bars,
)
from otel_opscope.data.vocabulary import as_label
from otel_opscope.ops.roofline import floor_ns

MAX_SCOPES = 16
_MAX_MODELS = 256
SUMMED = 6
"""Of the steps since the last reading, how many of the latest add to layers and shapes."""
_MAX_UNREAD = 160


class _Unread(NamedTuple):
    """Steps of one kind, as tuples that start with their end and their wall time."""

    briefs: list[Any]
    with_calls: list[Any]
    summed: deque[list[recorder.Call]]


_path_label = lru_cache(4096)(partial(as_label, what="path"))


class CloseUps:
    """The steps and notes that are kept, by model and kind. The ledger's lock guards them."""

    def __init__(self) -> None:
        self._standing_waste: dict[str, frozenset[str]] = {}
        self.clear()

    def clear(self) -> None:
        self._unread: dict[tuple[str, str], _Unread] = {}
        self._read: dict[tuple[str, str], CloseUp] = {}  # in the order of last use
        self._seen_waste: dict[str, frozenset[str]] = {}

    def keep(self, step: Any) -> None:
        """Takes a finished step that deserves a trace, whether or not it gets one."""
        scope, (calls, totals, *_) = (step.scope.model, step.scope.kind), step.contents
        if step.device:
            totals = totals + step.device.totals
        facts = (step.known_gpu_ns(), step.sequences, step.context_tokens, step.error)
        brief = (time.time_ns(), step.wall_ns, facts, totals)
        if (unread := self._unread.get(scope)) is None:
            unread = self._unread[scope] = _Unread([], [], deque(maxlen=SUMMED))
            _make_room(self._unread, MAX_SCOPES)
        unread.briefs.append(brief)
        if len(unread.briefs) > _MAX_UNREAD:
            unread.briefs[:] = KEPT.among(unread.briefs)
        if calls and step.weight != 0:
            unread.summed.append(calls)
            full = (*brief, step.start_ns, calls, step.omitted)
            unread.with_calls[:] = KEPT_WITH_BARS.among([*unread.with_calls, full])

    def note_waste(self, model: str, standing: Iterable[str], seen: Iterable[str]) -> None:
        self._standing_waste.pop(model, None)
        self._standing_waste[model] = frozenset(standing)
        self._seen_waste[model] = self._seen_waste.pop(model, frozenset()).union(seen)
        for notes in (self._standing_waste, self._seen_waste):
            _make_room(notes, _MAX_MODELS)

    def read(self, models: Collection[str], lock: AbstractContextManager[object]) -> CloseUp:
        """Makes the close-up. Steps are converted outside `lock`, so that the host never waits."""
        with lock:
            unread, self._unread, read = self._unread, {}, self._read
        for scope, steps in unread.items():
            added = _converted(scope, steps)
            with lock:
                read[scope] = CloseUp.merge([read.pop(scope, CloseUp()), added])
                _make_room(read, MAX_SCOPES)
        with lock:
            kept = [each for _, each in sorted(read.items())]
            notes = [*self._standing_waste.items(), *self._seen_waste.items()]
        waste = (Waste(model, each) for model, found in notes if model in models for each in found)
        return CloseUp(
            layers=tuple(part for each in kept for part in each.layers),
            shapes=tuple(part for each in kept for part in each.shapes),
            steps=tuple(step for each in kept for step in each.steps),
            waste=tuple(sorted(waste)),
        )


def _make_room(oldest_first: dict[Any, Any], limit: int) -> None:
    if len(oldest_first) > limit:
        del oldest_first[next(iter(oldest_first))]


def _converted(scope: tuple[str, str], unread: _Unread) -> CloseUp:
    steps = [_kept(scope, brief) for brief in KEPT.among(unread.briefs)]
    for *brief, start_ns, calls, omitted in unread.with_calls:
        steps.append(with_bars(_kept(scope, brief), [*_bars(calls, start_ns)], omitted))
    # Only the latest are summed: the slowest would skew every mean.
    return CloseUp(*_parts(scope, unread.summed), tuple(steps))


def _kept(scope: tuple[str, str], brief: Any) -> KeptStep:
    end_unix_ns, wall_ns, facts, totals = brief
    times = ((s.labels[4], s.labels[3], ns) for s, _, ns in totals if s.kind in BRICK_KINDS)
    return KeptStep._make((*scope, end_unix_ns, wall_ns, *facts, shares_of(times), (), 0))


def _placed(calls: list[recorder.Call]) -> Iterator[tuple[recorder.Call, int, str]]:
    """Each counted call, with its depth and its module. A function's module is its caller's."""
    places = {-1: (-1, "")}
    for position, call in enumerate(calls):
        depth, module = places[position] = places[call.parent]
        if is_shown(call, with_kernels=False):
            if (origin := call.timer.origin) and origin.module is not None:
                module = _path_label(origin.module)
            places[position] = depth + 1, module
            yield call, depth + 1, module if origin else ""


def _bars(calls: list[recorder.Call], start_ns: int) -> Iterator[Bar]:
    for call, depth, module in _placed(calls):
        site, start = call.timer.site, call.start_ns
        category = site.category or KIND_NAMES[site.kind]
        span = max(0, start - start_ns), max(0, call.end_ns - start)
        yield Bar(site.clock, depth, *span, site.name, category, module)


def _parts(
    scope: tuple[str, str], steps: Iterable[list[recorder.Call]]
) -> tuple[tuple[Part, ...], tuple[Part, ...]]:
    """Sums these steps' bricks by layer, and again by shape."""
    alike: dict[tuple[Any, ...], list[int]] = {}
    for calls in steps:
        for call, _, module in _placed(calls):
            if (timer := call.timer).origin and timer.kind in BRICK_KINDS:
                key = call.series, module, timer.origin.shape, call.flops, call.bytes
                alike.setdefault(key, []).append(self_ns(call))
    layers, shapes = [], []
    for (sums, module, shape, flops, moved), times in alike.items():
        peaks, n, ns = sums.last_peaks, len(times), sum(times)
        floor = peaks and floor_ns(flops, moved, peaks.flops_per_second, peaks.bytes_per_second)
        floors = (None, 0) if floor is None else (round(n * floor), ns)
        brick, amounts = (*scope, sums.labels[2], sums.labels[4]), (n, ns, flops and n * flops)
        if module:
            layers.append(Part._make((*brick, module, *amounts, *floors)))
        if shape:
            shapes.append(Part._make((*brick, shape, *amounts, *floors)))
    return tuple(layers), tuple(shapes)
