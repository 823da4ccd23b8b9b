"""Which replica is slow; and opscope's own overhead, series and drops."""

from otel_opscope.export.catalogue import COARSE, FINE, METRICS

from .board import Board
from .figures import NOW, STEP
from .panels import COUNT, SECONDS, SHARE, TIMES, TOKEN_RATE, Column, Panel, over_time, table
from .promql import (
    ONE_BOUND,
    REPLICA,
    alive,
    first_of,
    labelled,
    positive,
    rate,
    select,
    total,
    within_replicas,
)

_NO_PROCESS = "No live process is reporting"


def _replicas() -> list[Panel]:
    by, peers = f"{REPLICA}, {STEP}", f"namespace, job, {STEP}"
    step_time = NOW.step_time(by)
    median = f"quantile by ({peers}) (0.5, {step_time})"
    slowness = f"({step_time} / on ({peers}) group_left () {positive(median)})"
    meaning = "Each replica's mean step time, over the median for its job, model and step kind."
    name = "{{instance}} {{model}} {{step}}"
    return [
        table(
            "Replicas by slowness",
            f"{meaning} One with more sequences in a step may be busier, not slower.",
            by,
            [
                Column("÷ median", TIMES, slowness),
                Column("step time", SECONDS, step_time),
                Column("sequences", COUNT, NOW.sequences(by)),
                Column("tok/s", TOKEN_RATE, NOW.token_rate(by)),
            ],
            largest_first="÷ median",
        ),
        over_time("Step time against the median", meaning, TIMES, {name: slowness}).span(8),
        over_time(
            "Oldest open step",
            "A line that keeps rising is a step that hangs.",
            SECONDS,
            {name: f"max by ({by}) ({alive(select('opscope_step_running_seconds'))})"},
            _NO_PROCESS,
        ).span(8),
        over_time(
            "Live replicas",
            "Processes whose uptime advances.",
            COUNT,
            {"{{job}}": f"count by (namespace, job) ({alive(select('opscope_uptime_seconds'))})"},
            _NO_PROCESS,
        ).span(8),
    ]


def _series() -> str:
    """Counts each replica's series. Most are buckets, so one of each row stands for the rest."""

    def count(names: str, bound: str, times: int) -> str:
        chosen = within_replicas(f'__name__=~"{names}"', bound)
        return labelled(f"{times} * count by ({REPLICA}) ({chosen})", "times", str(times))

    ours = [x for x in METRICS if x.kind == "histogram" and x.name.startswith("opscope.")]
    parts = [count("opscope_.+", 'le=~"|[+]Inf"', 1)]
    # Requests have few rows, and not all of those have the same bounds.
    requests = count("gen_ai_server_.+", 'le=~".*"', 1)
    parts.append(labelled(requests, "times", "requests"))
    for bounds in (COARSE, FINE):
        histograms = [x for x in ours if x.bounds == bounds]
        names = "|".join(f"{each.prometheus_name}_bucket" for each in histograms)
        parts.append(count(names, ONE_BOUND, len(bounds)))
    return total(REPLICA, first_of(*parts))


def _health() -> list[Panel]:
    by = f"{REPLICA}, version, recorder"

    def with_version(series: str) -> str:
        info = f"max by ({by}) ({alive(select('opscope_info'))})"
        return f"({info} * on ({REPLICA}) group_left () max by ({REPLICA}) ({series}))"

    overhead = total(REPLICA, alive(rate("opscope_overhead_seconds_total")))
    dropped = alive(select("opscope_dropped_total", 'reason!="sampled"'))
    return [
        table(
            "Processes",
            "Overhead is as below. Series are those that Prometheus holds for the process now.",
            by,
            [
                Column("uptime", SECONDS, with_version(select("opscope_uptime_seconds"))),
                Column("overhead", SHARE, with_version(overhead)),
                Column("series", COUNT, with_version(_series())),
            ],
            largest_first="overhead",
            empty=_NO_PROCESS,
        ),
        over_time(
            "Overhead",
            "Time spent measuring and exporting, on all threads, as a share of wall time.",
            SHARE,
            {"{{job}} {{instance}}": overhead},
            _NO_PROCESS,
        ),
        # A counter first appears with its first drops in it, and a rate would miss those.
        over_time(
            "Dropped",
            "What each live process has lost or folded since it started. Spans that sampling left "
            "out to keep the budget are no loss, and are not shown.",
            COUNT,
            {"{{instance}} {{what}}: {{reason}}": total(f"{REPLICA}, what, reason", dropped)},
            "No live process has reported a drop",
        ),
    ]


BOARD = Board("fleet", "Fleet and health", __doc__, {"Replicas": _replicas(), "Health": _health()})
