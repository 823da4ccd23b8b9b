"""How fast, against what the hardware allows; where the rest goes; and what changed."""

from otel_opscope.data.vocabulary import CLOCKS

from .board import Board, duration
from .figures import BRICK, EARLIER, NOW, STEP, STEP_DURATION, Window
from .host_causes import time_a_step
from .panels import (
    COUNT,
    NO_BRICKS,
    SECONDS,
    SHARE,
    TIMES,
    TOKEN_RATE,
    Column,
    Panel,
    over_time,
    properties,
    shares,
    table,
)
from .promql import alive, firing_alerts, quantile, rate, ratio, select, total

_NO_REQUESTS = "No requests in this window"
_NOT_REPORTED = "No engine reports this"
_REQUEST_MODEL = "gen_ai_request_model"
_A_TOKEN = (
    "A token is a computed prompt token in a prefill, that or an output token in a mixed step, and "
    "else an output token; with none, it is a step."
)


def _speed() -> list[Panel]:
    meaning = (
        "Tokens over the time spent in steps, so of one replica while it works. Allowed is the "
        "rate if every step ran at its floor, and needs peaks. Where steps have no floor, it is "
        "from their bricks' floors, if those cover half of the time."
    )
    detailed = f"increase({select('opscope_steps_detailed_total')}[$window])"
    now = table(
        "Speed now",
        f"{meaning} Above 100% of allowed, the weights fit in a cache.",
        STEP,
        [
            Column("tok/s", TOKEN_RATE, NOW.token_rate()),
            Column("allowed", TOKEN_RATE, NOW.allowed_token_rate()),
            Column("of allowed", SHARE, NOW.of_allowed()),
            Column("has a floor", SHARE, NOW.covered()),
            Column("of peak FLOP/s", SHARE, NOW.of_peak_flops()),
            Column("of peak bandwidth", SHARE, NOW.of_peak_bytes()),
            Column("step time", SECONDS, NOW.step_time()),
            Column(
                "detailed steps", COUNT, f"(round({total(STEP, detailed)}) and {NOW.step_time()})"
            ),
        ],
        largest_first="detailed steps",
    )
    labels = "alertname, job, model, brick"
    alerts = table(
        "Firing alerts",
        "This project's alerts that fire in this Prometheus. One may fire for several replicas.",
        labels,
        [Column("firing", COUNT, f"count by ({labels}) ({firing_alerts()})")],
        largest_first="firing",
        empty="No alert is firing, or the rules are not loaded",
    )
    lines = {
        "{{model}} {{step}}": NOW.token_rate(),
        "{{model}} {{step}} allowed": NOW.allowed_token_rate(),
    }
    against = over_time("Speed against what the hardware allows", meaning, TOKEN_RATE, lines)
    against.override_by_query(
        "B", properties({"custom.lineStyle": {"fill": "dash", "dash": [8, 8]}})
    )
    output = alive(rate("opscope_tokens_total", 'type="output"'))
    served = over_time(
        "Output of all replicas",
        "Output tokens over wall time. This falls with traffic; the speed beside it does not.",
        TOKEN_RATE,
        {"{{model}}": total("model", output)},
    )
    return [now.span(24).height(6), alerts.span(24).height(4), against, served]


def _latency(title: str, what: str, histogram: str, by: str, **options: str) -> Panel:
    name = " ".join(f"{{{{{label}}}}}" for label in by.split(", "))
    lines = {f"{name} p{each}": quantile(each / 100, histogram, by) for each in (50, 99)}
    description = f"{what} Quantiles are read from buckets that are 41% wide."
    return over_time(title, description, SECONDS, lines, **options).span(8)


def _latencies() -> list[Panel]:
    return [
        _latency(
            "Time to first token",
            "From a request's start, waiting included.",
            "gen_ai_server_time_to_first_token_seconds",
            _REQUEST_MODEL,
            empty=_NO_REQUESTS,
        ),
        _latency(
            "Time per output token",
            "A request's mean, after its first token.",
            "gen_ai_server_time_per_output_token_seconds",
            _REQUEST_MODEL,
            empty=_NO_REQUESTS,
        ),
        _latency("Step latency", "Wall time of every step.", STEP_DURATION, STEP),
        *(
            _latency(
                f"Request {part}",
                meaning,
                f"opscope_request_{part}_seconds",
                _REQUEST_MODEL,
                empty=_NOT_REPORTED if part == "waiting" else _NO_REQUESTS,
            )
            for part, meaning in (
                ("waiting", "In the server's queue, until its first step."),
                ("prefill", "From its first step to its first token."),
                ("decode", "From its first token to its end."),
            )
        ),
    ]


def _category_shares(*matchers: str) -> str:
    parts = NOW.brick_seconds("clock, category", *matchers)
    return f"({parts} / on (clock) group_left () {NOW.brick_seconds('clock', *matchers)})"


def _breakdown() -> list[Panel]:
    meaning = (
        "Each category's share of brick time. Host and device clocks each add up to 100%. Time "
        "in steps that were not detailed is predicted from those that were."
    )
    name = "{{category}} (%s)"
    now = shares("Categories now", meaning, name % "{{clock}}", _category_shares(), NO_BRICKS)
    lines = {name % clock: _category_shares(f'clock="{clock}"') for clock in CLOCKS}
    history = over_time("Categories over time", meaning, SHARE, lines, NO_BRICKS).fill_opacity(40)
    for ref, clock in zip("AB", CLOCKS, strict=True):
        stacking = {"custom.stacking": {"mode": "normal", "group": clock}}
        history.override_by_query(ref, properties(stacking))
    losses = table(
        "Bricks by lost time",
        f"Lost is a brick's time above its floor, and is below 0 if data was in cache. {_A_TOKEN}",
        BRICK,
        [
            Column("time a token", SECONDS, _brick_time(NOW)),
            Column("lost a token", SECONDS, NOW.a_token(NOW.lost(BRICK))),
            Column("of roof", SHARE, NOW.of_roof(BRICK)),
        ],
        largest_first="lost a token",
        empty=NO_BRICKS,
    )
    in_bricks = ratio(NOW.brick_seconds(STEP, 'clock="host"'), NOW.step_seconds())
    assigned = over_time(
        "Step time in bricks",
        "The host's bricks, as a share of their steps' time. It dips when steps slow down, until "
        "a detailed step shows which brick is to blame, and that brick then catches up.",
        SHARE,
        {"{{model}} {{step}}": in_bricks},
        NO_BRICKS,
    )
    return [now.span(6), history.span(12), assigned.span(6), losses.height(12)]


def _brick_time(window: Window) -> str:
    return window.a_token(window.brick_seconds(BRICK))


def _changes() -> list[Panel]:
    before, now = _brick_time(EARLIER), _brick_time(NOW)
    bricks = table(
        "What changed",
        "Each brick's time a token in the window that ends now, and in the one that ended "
        "`baseline` earlier. If its share of the roof held, its work changed, not its speed. "
        + _A_TOKEN,
        BRICK,
        [
            Column("before", SECONDS, before),
            Column("now", SECONDS, now),
            Column("change", SECONDS, f"({now} - {before})"),
            Column("now ÷ before", TIMES, f"({now} / {before})"),
            Column("of roof before", SHARE, EARLIER.of_roof(BRICK)),
            Column("of roof now", SHARE, NOW.of_roof(BRICK)),
        ],
        largest_first="change",
        empty=NO_BRICKS,
    )
    host_before, host_now = time_a_step(EARLIER), time_a_step(NOW)
    host = table(
        "What changed on the host",
        "Time a step that went to each cause outside the model. If one rose by as much as the "
        "bricks did, they are not to blame. It is of all of a process's models and steps.",
        "cause",
        [
            Column("before", SECONDS, host_before),
            Column("now", SECONDS, host_now),
            Column("change", SECONDS, f"({host_now} - {host_before})"),
        ],
        largest_first="change",
    )
    figures = (
        ("tok/s", TOKEN_RATE, Window.token_rate),
        ("sequences", COUNT, Window.sequences),
        ("context", COUNT, Window.context),
    )
    load = table(
        "Load before and now",
        "Sequences in a step, and tokens in a sequence's context. Either moves time a token.",
        STEP,
        [
            Column(f"{title} {when}", unit, figure(window))
            for title, unit, figure in figures
            for when, window in (("before", EARLIER), ("now", NOW))
        ],
        largest_first="tok/s now",
    )
    return [bricks.span(17).height(12), host.span(7).height(12), load.height(5)]


def _load() -> list[Panel]:
    def by_model(operation: str, series: str) -> str:
        return f"{operation} by (model) ({alive(series)})"

    ended = alive(rate("gen_ai_server_request_duration_seconds_count"))
    panels = [
        over_time(
            "Requests in flight",
            "Over all live replicas. Waiting ones are those that no step has served yet.",
            COUNT,
            {
                "{{model}} " + state: by_model("sum", select(f"opscope_requests_{state}"))
                for state in ("active", "waiting")
            },
            _NO_REQUESTS,
        ),
        over_time(
            "Requests ended",
            "Over all replicas. Those that failed are listed by their error.",
            "reqps",
            {
                "{{gen_ai_request_model}} {{error_type}}": total(
                    f"{_REQUEST_MODEL}, error_type", ended
                )
            },
            _NO_REQUESTS,
        ),
        over_time(
            "Sequences in a step",
            "The mean batch size.",
            COUNT,
            {"{{model}} {{step}}": NOW.sequences()},
        ),
        over_time(
            "Time between steps",
            "The share of a replica's wall time with requests active and no step open, such as "
            "scheduling and detokenizing. It is no part of the speed above.",
            SHARE,
            {"{{model}}": by_model("avg", rate("opscope_between_steps_seconds_total"))},
            _NO_REQUESTS,
        ),
        over_time(
            "Cache in use",
            "The share of the key-value cache in use, on the fullest replica.",
            SHARE,
            {"{{model}}": by_model("max", select("opscope_cache_used_ratio"))},
            _NOT_REPORTED,
        ),
        over_time(
            "Preemptions",
            "Running requests that an engine evicted, over all replicas.",
            "reqps",
            {"{{model}}": by_model("sum", rate("opscope_preemptions_total"))},
            _NOT_REPORTED,
        ),
    ]
    return [panel.span(8) for panel in panels]


def _spared() -> list[Panel]:
    def of_replicas(name: str, *matchers: str, by: str = "model") -> str:
        return total(by, alive(rate(name, *matchers)))

    cached = of_replicas("opscope_cached_tokens_total")
    given = of_replicas("opscope_tokens_total", 'type="input"')
    drafts = "opscope_draft_tokens_total"
    rejected = of_replicas(drafts, 'outcome="rejected"')
    panels = [
        over_time(
            "Prompt tokens",
            "Over all replicas. Speeds count only those that were computed.",
            TOKEN_RATE,
            {"{{model}} cached": cached, "{{model}} computed": f"({given} - {cached})"},
            _NOT_REPORTED,
        ),
        over_time(
            "Draft tokens",
            "Those of speculative decoding, over all replicas.",
            TOKEN_RATE,
            {"{{model}} {{outcome}}": of_replicas(drafts, by="model, outcome")},
            _NOT_REPORTED,
        ),
        over_time(
            "Cache hits and accepted drafts",
            "As shares of prompt and of draft tokens. If either falls, requests take longer.",
            SHARE,
            {
                "{{model}} cached": ratio(cached, given),
                "{{model}} accepted": f"(1 - {ratio(rejected, of_replicas(drafts))})",
            },
            _NOT_REPORTED,
        ),
    ]
    return [panel.span(8) for panel in panels]


BOARD = Board(
    "overview",
    "Overview",
    __doc__,
    {
        "Speed": _speed(),
        "What changed since $baseline ago": _changes(),
        "Where the time goes": _breakdown(),
        "Latency": _latencies(),
        "Load": _load(),
        "Cached prompts and drafts": _spared(),
    },
    [duration("baseline", "How far back to compare.", "1h", "15m,30m,1h,3h,6h,1d,7d")],
)
