"""Durations in buckets that merge exactly.

Bucket k holds durations in (2^((k-1)/4), 2^(k/4)] seconds: OpenTelemetry's exponential scale 2,
whose own index for that bucket is k - 1. The first bucket also holds zero.

The GenAI conventions advise round bounds, which cut through those buckets. So a request's durations
are counted a second time against them, and no count is ever interpolated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt

FIRST_BUCKET = -120
BUCKET_COUNT = 256


def bound_seconds(bucket: int) -> float:
    return float(2 ** (bucket / 4))


def _bound_ns(bucket: int) -> int:
    # The fourth root of 10^36 * 2^k, in integers, so that every platform agrees on it.
    return min(isqrt(isqrt((10**36 << (bucket - FIRST_BUCKET)) >> -FIRST_BUCKET)), 2**63 - 1)


BOUNDS_NS = tuple(_bound_ns(FIRST_BUCKET + offset) for offset in range(BUCKET_COUNT))

# fmt: off
ADVISED_SECONDS = {
    # With 0.1, so that this usual objective can be asked of all three.
    "duration": (0.01, 0.02, 0.04, 0.08, 0.1, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48,
                 40.96, 81.92),
    "first_token": (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0,
                    7.5, 10.0),
    "per_output_token": (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
}
# fmt: on
ADVISED_NS = (*sorted({round(s * 1e9) for each in ADVISED_SECONDS.values() for s in each}), 2**63)
Counts = tuple[tuple[int, int], ...]


def _added(first: Counts, second: Counts, sign: int = 1) -> Counts:
    if not second:
        return first
    counts = dict(first)
    for key, count in second:
        counts[key] = counts.get(key, 0) + sign * count
    return tuple(sorted(pair for pair in counts.items() if pair[1]))


def _cumulative(pairs: Counts, bounds: Sequence[int]) -> list[int]:
    counts, below, position = [], 0, 0
    for bound in bounds:
        while position < len(pairs) and pairs[position][0] <= bound:
            below += pairs[position][1]
            position += 1
        counts.append(below)
    return counts


def _new_record(
    pick: Callable[[int, int], int], later: int | None, earlier: int | None
) -> int | None:
    """The later extreme if it beat the old one, since only then is it known to be recent."""
    if later is None or earlier is None or pick(later, earlier) == earlier:
        return None
    return later


def _extreme(pick: Callable[[list[int]], int], values: list[int | None]) -> int | None:
    """The least or the most of some values, which is unknown if any of them is."""
    known = [value for value in values if value is not None]
    return pick(known) if known and len(known) == len(values) else None


@dataclass(frozen=True)
class Distribution:
    """Some durations: their count, sum, extremes and histogram."""

    count: int = 0
    total_ns: int = 0
    min_ns: int | None = None
    max_ns: int | None = None
    buckets: Counts = ()
    """(k, count) for each bucket that is not empty, in rising order."""
    advised: Counts = ()
    """Of requests only: likewise, but each bucket is named by its bound in `ADVISED_NS`."""

    def __add__(self, other: "Distribution") -> "Distribution":
        timed = [each for each in (self, other) if each.count]
        return Distribution(
            self.count + other.count,
            self.total_ns + other.total_ns,
            _extreme(min, [each.min_ns for each in timed]),
            _extreme(max, [each.max_ns for each in timed]),
            _added(self.buckets, other.buckets),
            _added(self.advised, other.advised),
        )

    def since(self, earlier: "Distribution") -> "Distribution | None":
        """The durations that were added, or None if these do not hold the earlier ones."""
        if not earlier.count:
            return self
        added = Distribution(
            self.count - earlier.count,
            self.total_ns - earlier.total_ns,
            _new_record(min, self.min_ns, earlier.min_ns),
            _new_record(max, self.max_ns, earlier.max_ns),
            _added(self.buckets, earlier.buckets, -1),
            _added(self.advised, earlier.advised, -1) if self.has_advised else (),
        )
        counts = (count for _, count in added.buckets + added.advised)
        return added if min(added.count, added.total_ns, *counts) >= 0 else None

    @property
    def mean_ns(self) -> float | None:
        return self.total_ns / self.count if self.count else None

    @property
    def is_bucketed(self) -> bool:
        """False if some durations came from a file that gives only their count and sum."""
        return sum(count for _, count in self.buckets) == self.count

    @property
    def has_advised(self) -> bool:
        """False if some durations were not counted against the advised bounds."""
        return sum(count for _, count in self.advised) == self.count

    def cumulative(self, bounds: Sequence[int]) -> list[int]:
        """How many durations lie in or below each of these buckets, given in rising order."""
        return _cumulative(self.buckets, bounds)

    def cumulative_advised(self, bounds_ns: Sequence[int]) -> list[int]:
        return _cumulative(self.advised, bounds_ns)


@dataclass(frozen=True)
class Spread:
    """Moments of one brick's total time in a step, over the steps where it was timed."""

    steps: int = 0
    total_ns: int = 0
    total_squared_ns: int = 0

    def __add__(self, other: "Spread") -> "Spread":
        return Spread(
            self.steps + other.steps,
            self.total_ns + other.total_ns,
            self.total_squared_ns + other.total_squared_ns,
        )
