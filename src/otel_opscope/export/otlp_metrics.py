"""Turns the catalogue into finished data points for the stock OTLP metric exporter."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_opscope.data.distribution import FIRST_BUCKET, Distribution
from otel_opscope.data.version import VERSION
from otel_opscope.export import otlp
from otel_opscope.export.catalogue import METRICS, Labels, Metric, Reading

# With the longest labels and every exemplar, this keeps a message under a Collector's 4 MB.
POINTS_A_MESSAGE = 250
_SCOPE = InstrumentationScope("otel_opscope", VERSION)
_SCALE = 2
Value = float | Distribution


class _Sent(NamedTuple):
    total: Value | None
    unix_ns: int


class Deltas:
    """Turns totals into deltas, by keeping the totals that the receiver has acknowledged.

    A failed push leaves its share to the next, so one that arrived and was never answered counts
    twice.
    """

    def __init__(self) -> None:
        self._sent: dict[tuple[Metric, Labels], _Sent] = {}
        self._offered: dict[tuple[Metric, Labels], _Sent] = {}
        self._before_unix_ns = self._now_unix_ns = 0

    def begin_push(self, start_unix_ns: int, now_unix_ns: int) -> int:
        """Gives the push's time, which is after the last one's even if the clock was set back."""
        self._before_unix_ns = self._now_unix_ns or start_unix_ns
        self._now_unix_ns = max(now_unix_ns, self._before_unix_ns + 1)
        return self._now_unix_ns

    def begin_message(self) -> None:
        self._offered = {}

    def offer(self, metric: Metric, labels: Labels, total: Value) -> tuple[Value, int]:
        """What a series has added since it was last acknowledged, and when that was."""
        sent = self._sent.setdefault((metric, labels), _Sent(None, self._before_unix_ns))
        added = total
        if isinstance(total, Distribution):
            if isinstance(sent.total, Distribution):
                added = total.since(sent.total) or total
        elif isinstance(sent.total, int | float):
            total = max(total, sent.total)  # the overhead is an estimate, and may be revised down
            added = total - sent.total
        self._offered[metric, labels] = _Sent(total, self._now_unix_ns)
        return added, sent.unix_ns

    def acknowledge(self) -> None:
        """The latest message has arrived. OTLP forbids sending again what was rejected of it."""
        self._sent.update(self._offered)


def metric_messages(
    reading: Reading,
    resource: Resource,
    start_unix_ns: int,
    now_unix_ns: int,
    deltas: Deltas | None = None,
) -> Iterator[tuple[sdk.MetricsData, int]]:
    """Each message, and how many points it holds. `deltas` is kept from one push to the next."""
    deltas = (deltas or Deltas()) if otlp.wants_deltas() else None
    temporality = sdk.AggregationTemporality["DELTA" if deltas else "CUMULATIVE"]
    aggregation = otlp.choice("OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION")
    if deltas:
        now_unix_ns = deltas.begin_push(start_unix_ns, now_unix_ns)
    points = [(metric, *point) for metric in METRICS for point in metric.points(reading)]
    for first in range(0, len(points), POINTS_A_MESSAGE):
        chunk = points[first : first + POINTS_A_MESSAGE]
        if deltas:
            deltas.begin_message()
        grouped: dict[tuple[Metric, type], list[Any]] = {}
        for metric, labels, value in chunk:
            since_ns, oldest_ns = start_unix_ns, 0
            if deltas and metric.kind != "gauge":
                value, since_ns = deltas.offer(metric, labels, value)
                oldest_ns = 0 if since_ns == start_unix_ns else since_ns
            common = metric.attributes(labels), since_ns, now_unix_ns
            point: Any
            if isinstance(value, Distribution):
                found = reading.exemplars.get((metric.exemplars_of, labels), {}).copy().values()
                exemplars = [
                    Exemplar({}, each.seconds, each.unix_ns, each.span_id, each.trace_id)
                    for each in found
                    if each.unix_ns > oldest_ns
                ]
                point = _histogram(metric, value, common, exemplars, "exponential" in aggregation)
            else:  # always a double: FLOPs outgrow OTLP's 64-bit integers
                point = sdk.NumberDataPoint(*common, float(value))
            grouped.setdefault((metric, type(point)), []).append(point)
        metrics = [
            sdk.Metric(m.name, m.description, m.unit, _data(m, data_points, temporality))
            for (m, _), data_points in grouped.items()
        ]
        scoped = sdk.ScopeMetrics(_SCOPE, metrics, "")
        yield sdk.MetricsData([sdk.ResourceMetrics(resource, [scoped], "")]), len(chunk)


def _data(metric: Metric, points: list[Any], temporality: sdk.AggregationTemporality) -> Any:
    if isinstance(points[0], sdk.ExponentialHistogramDataPoint):
        return sdk.ExponentialHistogram(points, temporality)
    if metric.kind == "histogram":
        return sdk.Histogram(points, temporality)
    return sdk.Sum(points, temporality, True) if metric.kind == "counter" else sdk.Gauge(points)


def _histogram(
    metric: Metric,
    value: Distribution,
    common: tuple[dict[str, str], int, int],
    exemplars: list[Exemplar],
    exponential: bool,
) -> sdk.HistogramDataPoint | sdk.ExponentialHistogramDataPoint:
    sums: dict[str, Any] = {
        "count": value.count,
        "sum": value.total_ns / 1e9,
        "min": None if value.min_ns is None else value.min_ns / 1e9,
        "max": None if value.max_ns is None else value.max_ns / 1e9,
        "exemplars": exemplars,
    }
    if exponential and value.is_bucketed:  # only the explicit kind can do without buckets
        counts = dict(value.buckets)
        zeros = counts.pop(FIRST_BUCKET, 0)
        used = range(min(counts, default=1), max(counts, default=0) + 1)
        return sdk.ExponentialHistogramDataPoint(
            *common,
            scale=_SCALE,
            zero_count=zeros,
            positive=sdk.Buckets(used.start - 1, [counts.get(k, 0) for k in used]),
            negative=sdk.Buckets(0, []),
            flags=0,
            **sums,
        )
    bounds, below = metric.histogram(value)
    in_each = [upto - under for under, upto in pairwise([0, *below, value.count])]
    return sdk.HistogramDataPoint(*common, bucket_counts=in_each, explicit_bounds=bounds, **sums)
