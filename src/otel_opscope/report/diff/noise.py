"""How far apart two runs of the same code may be.

There are two causes. A mean of few or uneven steps is uncertain, which Welch's t-test covers. And a
whole run can be slow, because of its neighbours or where its memory lies. More steps do not
average that away and one run cannot measure it, so we take it that a machine drifts between runs in
proportion to how it varies from step to step within one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import hypot, sqrt

from otel_opscope.data.distribution import Distribution, Spread, bound_seconds

# On a shared virtual machine, two runs' means differed by about 0.65 of their steps' variation.
_DRIFT_FACTOR = 1.75
# Steps also vary with what they are given, and that must not excuse a slowdown of any size.
_MAX_DRIFT = 0.4
# Student's t at 99%, two-sided, by degrees of freedom.
_T = {1: 63.66, 2: 9.92, 3: 5.84, 4: 4.6, 5: 4.03, 7: 3.5, 10: 3.17, 20: 2.85, 60: 2.66}


@dataclass(frozen=True)
class Scatter:
    """How many samples a mean rests on, and how much they vary."""

    count: int
    variation: float
    """The standard deviation of one sample, as a share of their mean."""


def noise_ns(means: Iterable[tuple[float, Scatter | None]], drift_ns: float) -> float | None:
    """The most that chance explains of a sum or difference of means; None if none has a spread."""
    errors = [(ns * x.variation / sqrt(x.count), x.count - 1) for ns, x in means if x]
    if not errors:
        return None
    if not (error_ns := hypot(*(ns for ns, _ in errors))):
        return drift_ns
    freedom = max(1, round(1 / sum((ns / error_ns) ** 4 / own for ns, own in errors)))
    factor = _T[max(listed for listed in _T if listed <= freedom)]
    return hypot(factor * error_ns, drift_ns)


def drift(weighted: Iterable[tuple[float, float]]) -> float | None:
    """How far a run may drift, as a share. It goes by the median part, not by one erratic brick."""
    ranked = sorted(weighted)
    left = sum(ns for _, ns in ranked) / 2
    for variation, ns in ranked:
        left -= ns
        if left <= 0:
            return min(_DRIFT_FACTOR * variation, _MAX_DRIFT)
    return None


def scatter_of_steps(spread: Spread, steps: int) -> Scatter | None:
    """How a brick's time varies among `steps`. Those where it did not run count as 0."""
    count = max(spread.steps, steps)
    if count < 2 or not spread.total_ns:
        return None
    variance = max(0, count * spread.total_squared_ns - spread.total_ns**2) / (count * (count - 1))
    return Scatter(count, sqrt(variance) * count / spread.total_ns)


def scatter_of(durations: Distribution) -> Scatter | None:
    count, least, most = durations.count, durations.min_ns, durations.max_ns
    if count < 2 or not durations.total_ns:
        return None
    mean = durations.total_ns / count
    variances = [_variance_of_buckets(durations)] if durations.is_bucketed else []
    if least is not None and most is not None:
        # No distribution between these extremes can vary more (Bhatia and Davis).
        limit = max(0.0, (most - mean) * (mean - least))
        variances = [limit, *(variances or [((most - least) / 4) ** 2])]
    return Scatter(count, sqrt(min(variances) * count / (count - 1)) / mean) if variances else None


def _variance_of_buckets(durations: Distribution) -> float:
    """The variance if durations fill each bucket evenly, as far as the extremes allow."""
    spans = []
    for bucket, count in durations.buckets:
        low = max(1e9 * bound_seconds(bucket - 1), durations.min_ns or 0)
        high = min(1e9 * bound_seconds(bucket), durations.max_ns or float("inf"))
        spans.append(((low + high) / 2, high - low, count / durations.count))
    mean = sum(middle * share for middle, _, share in spans)
    return sum(((middle - mean) ** 2 + width**2 / 12) * share for middle, width, share in spans)
