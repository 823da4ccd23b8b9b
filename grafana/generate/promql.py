"""Builds PromQL over the catalogue's metrics, narrowed by the dashboards' variables.

Every result can be an operand as it stands. Nothing here turns an absent series into 0.
"""

from otel_opscope.data.vocabulary import INCLUSIVE_CATEGORY
from otel_opscope.export.catalogue import METRICS

REPLICA = "namespace, job, instance"
# Each row with a distribution has a bound of 1 s, spelled either way according to who scraped whom.
ONE_BOUND = 'le=~"1|1[.]0"'

_SUFFIXES = {"gauge": ("",), "counter": ("_total",), "histogram": ("_bucket", "_count", "_sum")}
_LABELS = {
    metric.prometheus_name + suffix: [label.replace(".", "_") for label in metric.labels]
    for metric in METRICS
    for suffix in _SUFFIXES[metric.kind]
}
_EVERY_METRIC = [f'{label}=~"${label}"' for label in REPLICA.split(", ")]
_BY_LABEL = {
    "model": 'model=~"$model"',
    "gen_ai_request_model": 'gen_ai_request_model=~"$model"',
    "step": 'step=~"$step"',
    # Such a brick's time includes that of others.
    "category": f'category!="{INCLUSIVE_CATEGORY}"',
}


def select(name: str, *matchers: str) -> str:
    """A metric's selector, narrowed by every variable that it has a label for."""
    narrowing = [_BY_LABEL[label] for label in _LABELS[name] if label in _BY_LABEL]
    return name + within_replicas(*narrowing, *matchers)


def within_replicas(*matchers: str) -> str:
    return "{" + ", ".join([*_EVERY_METRIC, *matchers]) + "}"


def rate(name: str, *matchers: str, earlier: bool = False) -> str:
    return f"rate({select(name, *matchers)}[$window]{' offset $baseline' * earlier})"


def total(by: str, series: str) -> str:
    return f"sum by ({by}) ({series})"


def positive(series: str) -> str:
    return f"({series} > 0)"


def ratio(above: str, below: str) -> str:
    return f"({above} / {positive(below)})"


def first_of(*choices: str) -> str:
    return "(" + " or ".join(choices) + ")"


def labelled(series: str, label: str, value: str, *, where: str = ".*") -> str:
    return f'label_replace({series}, "{label}", "{value}", "{label}", "{where}")'


def alive(series: str) -> str:
    """A series without dead processes, whose last values a Collector goes on serving."""
    stopped = f"changes({select('opscope_uptime_seconds')}[$silence]) == 0"
    return f"({series} unless on ({REPLICA}) {stopped})"


def mean(histogram: str, by: str, *, earlier: bool = False) -> str:
    seconds, count = (rate(histogram + end, earlier=earlier) for end in ("_sum", "_count"))
    return ratio(total(by, seconds), total(by, count))


def buckets(by: str, histogram: str, *matchers: str, growth: str = "rate({}[$window])") -> str:
    """Sums a histogram's buckets. Rows with only +Inf are left out, or would all seem slowest."""
    finite, last, one = (
        growth.format(select(f"{histogram}_bucket", *matchers, bound))
        for bound in ('le!="+Inf"', 'le="+Inf"', ONE_BOUND)
    )
    # Matching is dear, so it is done for one bucket of each row.
    return first_of(total(by, finite), total(by, f"{last} and ignoring (le) {one}"))


def quantile(share: float, histogram: str, by: str) -> str:
    # The comparison drops the NaN of an idle window.
    return positive(f"histogram_quantile({share}, {buckets(f'le, {by}', histogram)})")


def firing_alerts() -> str:
    """Our alerts that fire for the chosen replicas. One that lacks a label matches any choice."""
    labels = [*REPLICA.split(", "), "model"]
    matchers = ", ".join(f'{label}=~"${label}|"' for label in labels)
    return f'ALERTS{{alertname=~"Opscope.+", alertstate="firing", {matchers}}}'
