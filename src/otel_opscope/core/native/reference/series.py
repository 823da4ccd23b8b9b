"""Series, the sums of one label set; and the buffer that holds a step's calls until it ends."""

import copy
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from otel_opscope.core.native.reference.state import shared
from otel_opscope.ops.roofline import floor_ns, roofline_bottleneck

COST_NAMES = ("flops", "bytes", "elements", "bytes_in", "bytes_out")


class Sums:
    """A histogram of durations, and totals that are absent until something adds to them."""

    def __init__(self) -> None:
        self.of: dict[str, int] = {}
        self.floor_ns: float | None = None
        self.min_ns = self.max_ns = 0
        self.buckets: dict[int, int] = defaultdict(int)

    def add(self, name: str, amount: int | None, weight: int = 1) -> None:
        if amount is not None:
            self.of[name] = self.of.get(name, 0) + amount * weight

    def add_nonzero(self, name: str, amount: int) -> None:
        self.add(name, amount or None)

    def add_floor(self, floor: float | None, weight: int = 1) -> None:
        if floor is not None:
            self.floor_ns = (self.floor_ns or 0.0) + floor * weight

    def add_duration(self, ns: int, weight: int = 1) -> None:
        self.buckets[bisect_left(shared.bounds_ns, ns)] += weight
        self._widen(ns, ns)
        self.add("samples", 1)
        self.add("count", weight)
        self.add_nonzero("total_ns", ns * weight)

    def add_call(self, series: "Series", cost: list[int | None], ns: int, weight: int) -> None:
        self.add_duration(ns, weight)
        for name, amount in zip(COST_NAMES, cost, strict=True):
            self.add(name, amount, weight)
        if cost[0] is None and cost[1] is None:
            return
        self.add_nonzero("costed_ns", ns * weight)
        roofline = cost[0], cost[1], series.peak_flops, series.peak_bytes
        if (floor := floor_ns(*roofline)) is not None:
            self.add_floor(floor, weight)
            self.add_nonzero("floored_ns", ns * weight)
            if (side := roofline_bottleneck(*roofline)) != "unknown":
                self.add_nonzero(f"{side}_bound_ns", ns * weight)

    def add_steps_calls(self, step: "Sums", weight: int) -> None:
        """Adds what one step's calls of an op came to, each counting `weight` times."""
        self._widen(step.min_ns, step.max_ns)
        for bucket, count in step.buckets.items():
            self.buckets[bucket] += count * weight
        for name, amount in step.of.items():
            self.add(name, amount, 1 if name == "samples" else weight)
        self.add_floor(step.floor_ns, weight)
        total_ns = step.of.get("total_ns", 0)
        self.add("steps", 1)
        self.add_nonzero("step_total_ns", total_ns)
        self.add_nonzero("step_squares", total_ns * total_ns)

    def _widen(self, min_ns: int, max_ns: int) -> None:
        self.min_ns = min(self.min_ns, min_ns) if self.of else min_ns
        self.max_ns = max(self.max_ns, max_ns)


class Series:
    """The sums of one label set, and the peaks that give its calls their floors."""

    def __init__(self) -> None:
        self.peak_flops = self.peak_bytes = 0.0  # 0: unknown
        self.sampled = False
        self.sums = Sums()

    def add(self, ns: int) -> None:
        with shared.lock:
            self.sums.add_duration(max(ns, 0))

    def read(self) -> tuple[dict[str, int], float | None, int, int, list[tuple[int, int]]]:
        """The totals, the floor, the least and greatest duration, and the buckets in use."""
        with shared.lock:
            sums = self.sums
            return (
                {**sums.of},
                sums.floor_ns,
                sums.min_ns,
                sums.max_ns,
                sorted(sums.buckets.items()),
            )


def freeze(live: Sequence[Series], clear: bool) -> list[Series]:
    """Copies of these series as they all were at one moment, so with whole steps only."""
    copies = [Series() for _ in live]
    with shared.lock:
        for series, frozen in zip(live, copies, strict=True):
            frozen.sums = sums = copy.copy(series.sums)
            sums.of, sums.buckets, frozen.sampled = {**sums.of}, {**sums.buckets}, series.sampled
            if clear:
                series.sums = Sums()
    return copies


class StepBuffer:
    """Holds a step's calls until it ends. Only so many are kept, but its sums cover them all."""

    def __init__(self, scope: Any, table: dict[Any, Any]) -> None:
        self.scope, self.table = scope, table
        self.omitted = self.overhead_ns = 0
        self.calls: list[Any] = []
        self.calls_weight = -1
        """What its outermost calls inherit; -1 outside a model."""
        self.is_sealed = self.is_no_sample = False
        """With the second, its calls that would stand for other steps' are not counted."""
        self._cells: dict[tuple[Series, int], tuple[Sums, bool]] = {}

    def cell(self, series: Series, weight: int, is_brick: bool) -> Sums:
        if (series, weight) not in self._cells:
            self._cells[series, weight] = Sums(), is_brick
        return self._cells[series, weight][0]

    def seal(self) -> tuple[list[Any], list[tuple[Any, int, int]], tuple[Any, ...], float | None]:
        """Adds its calls to their series, the first time.

        Returns the calls, their (series, calls, ns) totals, and its bricks' costs and floor.
        """
        totals, bricks = [], Sums()
        with shared.lock:
            for (series, weight), (sums, is_brick) in self._cells.items():
                if not self.is_sealed and (weight == 1 or not self.is_no_sample):
                    series.sums.add_steps_calls(sums, weight)
                if is_brick:
                    bricks.add_steps_calls(sums, 1)
                totals.append((series, sums.of["count"], sums.of.get("total_ns", 0)))
            self.is_sealed = True
        return self.calls, totals, tuple(map(bricks.of.get, COST_NAMES)), bricks.floor_ns
