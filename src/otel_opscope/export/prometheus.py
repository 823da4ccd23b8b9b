"""A prometheus_client collector that reads the catalogue at each scrape."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.samples import Exemplar, Sample
from prometheus_client.utils import floatToGoString

from otel_opscope.data.distribution import Distribution
from otel_opscope.export.catalogue import METRICS, Exemplars, Labels, Metric, Point, Reading

number_text: Callable[[float], str] = floatToGoString
needs_samples = ContextVar("opscope_needs_samples", default=True)
"""False in a scrape of our own port, which writes the points directly."""


class CatalogueCollector(Collector):
    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read

    def describe(self) -> Iterator[Family]:
        return map(empty_family, METRICS)

    def collect(self) -> Iterator[Family]:
        reading = self._read()
        for metric in METRICS:
            if points := list(metric.points(reading)):
                yield PointFamily(metric, points, reading.exemplars)


def empty_family(metric: Metric) -> Family:
    return Family(metric.prometheus_name, metric.description, metric.kind)


class PointFamily(Family):
    """One metric in a scrape. It keeps its points, so that our own port need make no samples."""

    def __init__(self, metric: Metric, points: list[Point], exemplars: Exemplars) -> None:
        self.name, self.documentation = metric.prometheus_name, metric.description
        self.type, self.unit = metric.kind, ""
        self.metric, self.points, self._exemplars = metric, points, exemplars
        self.sample_name = self.name + ("_total" if metric.kind == "counter" else "")
        self.samples = list(self._samples()) if needs_samples.get() else []

    def buckets(
        self, labels: Labels, value: Distribution
    ) -> tuple[list[str], list[int], dict[int, Exemplar]]:
        """A histogram's bounds and counts, and its exemplars by their buckets' positions."""
        metric = self.metric
        bounds, counts = metric.histogram(value)
        # Their positions are among all the bounds. The span thread may be adding to them.
        kept = len(bounds) == len(metric.edges) and self._exemplars.get(
            (metric.exemplars_of, labels)
        )
        exemplars = {
            position: Exemplar(
                {"trace_id": f"{each.trace_id:032x}", "span_id": f"{each.span_id:016x}"},
                each.seconds,
                each.unix_ns / 1e9,
            )
            for position, each in (kept or {}).copy().items()
        }
        return _bounds_as_text(bounds), [*counts, value.count], exemplars

    def _samples(self) -> Iterator[Sample]:
        for labels, value in self.points:
            named = named_labels(self.metric, labels)
            if not isinstance(value, Distribution):
                yield Sample(self.sample_name, named, value)
                continue
            bounds, counts, exemplars = self.buckets(labels, value)
            for at, (bound, count) in enumerate(zip(bounds, counts, strict=True)):
                yield Sample(
                    f"{self.name}_bucket", {**named, "le": bound}, count, None, exemplars.get(at)
                )
            yield Sample(f"{self.name}_count", named, value.count)
            yield Sample(f"{self.name}_sum", named, value.total_ns / 1e9)


def named_labels(metric: Metric, labels: Labels) -> dict[str, str]:
    return {key.replace(".", "_"): value for key, value in metric.attributes(labels).items()}


@cache
def _bounds_as_text(bounds: tuple[float, ...]) -> list[str]:
    return [*map(number_text, bounds), "+Inf"]
