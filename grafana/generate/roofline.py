"""Each brick against the device's roofs, and the spread of its time."""

from grafana_foundation_sdk.builders import common, xychart
from grafana_foundation_sdk.models import common as choices
from grafana_foundation_sdk.models.xychart import SeriesMapping, XYShowMode

from otel_opscope.data.vocabulary import CLOCKS

from .board import Board, label_values
from .figures import BRICK, NOW, STEP_DURATION
from .panels import (
    FLOPS,
    INTENSITY,
    NO_BRICKS,
    NO_STEPS,
    SHARE,
    Column,
    Panel,
    described,
    heat_map,
    legend,
    palette,
    properties,
    table,
    table_query,
    transformation,
)
from .promql import REPLICA, buckets, first_of, labelled, positive, rate, ratio, select, total

_POINT = f"{BRICK}, device, dtype"
_FLOPS, _BYTES = "opscope_brick_flops_total", "opscope_brick_bytes_total"
_PEAK_FLOPS = select("opscope_device_peak_flops_per_second")
_PEAK_BYTES = select("opscope_device_peak_bytes_per_second")
_BRICK_DURATION = "opscope_brick_duration_seconds"
_X, _Y = "Value #X", "Value #Y"

_flops, _bytes = NOW.sum(_POINT, _FLOPS), NOW.sum(_POINT, _BYTES)
# Not wall time: the device idles, and runs other bricks.
_seconds = NOW.sum(_POINT, "opscope_brick_costed_seconds_total")


def _points() -> tuple[str, str]:
    """The bricks' x and y. Both have the same rows, and no 0, which a log axis cannot show."""
    x, y = ratio(positive(_flops), _bytes), ratio(positive(_flops), _seconds)
    return f"({x} and {positive(_seconds)})", f"({y} and {positive(_bytes)})"


def _roofs(points_x: str) -> tuple[str, str]:
    """Three vertices for each device and dtype in use, reaching past every point."""
    in_use = f"{_PEAK_FLOPS} and on ({REPLICA}, device, dtype) {positive(rate(_FLOPS))}"
    by_memory = f"on (device, name) group_left () max by (device, name) ({_PEAK_BYTES})"
    ridge = f"(max by (device, name, dtype) ({in_use}) / {by_memory})"
    left = positive(f"clamp_max({ridge}, scalar(min({points_x}))) / 2")
    right = positive(f"clamp_min({ridge}, scalar(max({points_x}))) * 2")
    top = f"({ridge} * {by_memory})"

    def line(*vertices: str) -> str:
        named = zip(vertices, ("left", "ridge", "right"), strict=True)
        joined = first_of(*(labelled(value, "brick", name) for value, name in named))
        marked = labelled(joined, "category", "(roof)")
        return f'label_join({marked}, "category", " ", "category", "device", "name", "dtype")'

    return line(left, ridge, right), line(f"({left} * {by_memory})", top, top)


def _chart() -> Panel:
    description = (
        "A point for each brick with FLOPs and bytes, at the rate it reaches while it runs. Its "
        "roof is the line of its device and dtype, which needs both peaks. Under the slope it is "
        "bound by memory, under the flat by compute, and above the line its data was in cache."
    )
    empty = "No bricks with FLOPs and bytes were timed in this window"
    panel = described(xychart.Panel(), "Roofline: $step", description, FLOPS, empty).height(14)
    panel.span(24).repeat("step").repeat_direction("h").max_per_row(2)
    points = _points()
    # With no series, this kind of panel ignores `noValue`, and some Grafanas show "Err". So it
    # gets a line of one vertex, which draws nothing, and the legend gives the reason.
    nothing = labelled(f"absent({points[0]})", "category", "(nothing)")
    for ref, bricks, roofs in zip("XY", points, _roofs(points[0]), strict=True):
        panel.with_target(table_query(ref, first_of(bricks, roofs, nothing)))
    panel.transformations(
        [
            transformation("merge"),
            transformation("organize", excludeByName={"Time": True, "name": True, "step": True}),
            # A line joins its rows in order.
            transformation("sortBy", sort=[{"field": _X}]),
            transformation("partitionByValues", fields=["category"], naming={"asLabels": True}),
        ]
    )
    x, y = (xychart.MatcherConfig().id("byName").options(name) for name in (_X, _Y))
    series = xychart.XYSeriesConfig().x(xychart.XychartXYSeriesConfigX().matcher(x))
    panel.mapping(SeriesMapping.AUTO).series(
        [series.y(xychart.XychartXYSeriesConfigY().matcher(y))]
    )
    logarithmic = common.ScaleDistributionConfig().type(choices.ScaleDistribution.LOG).log(10)
    panel.scale_distribution(logarithmic).show(XYShowMode.POINTS).color_scheme(palette())
    panel.point_size(xychart.XychartFieldConfigPointSize().fixed(10)).legend(legend())
    panel.tooltip(common.VizTooltipOptions().mode(choices.TooltipDisplayMode.SINGLE))
    # The category is in a field's display name, so Y must not be given another.
    grey = {"mode": "fixed", "fixedColor": "gray"}
    roof = {"custom.show": "lines", "custom.lineWidth": 2, "color": grey}
    panel.override_by_regexp(rf"/^{_Y} \(roof\)/", properties(roof))
    panel.override_by_name(_Y, properties({"custom.axisLabel": "FLOP/s while running"}))
    across = {"unit": INTENSITY, "custom.axisLabel": "FLOPs for each byte"}
    panel.override_by_name(_X, properties(across))
    unseen = {
        "custom.show": "lines",
        "custom.axisPlacement": "hidden",
        "custom.hideFrom": {"tooltip": True, "legend": False, "viz": False},
        "color": grey,
    }
    panel.override_by_regexp(r"/^Value #[XY] \(nothing\)/", properties(unseen))
    return panel.override_by_regexp(rf"/^{_Y} \(nothing\)/", properties({"displayName": empty}))


def _bottlenecks() -> Panel:
    def least_time(name: str, peak: str, on: str) -> str:
        on = f"{REPLICA}, {on}"
        return total(_POINT, f"{rate(name)} / on ({on}) group_left () max by ({on}) ({peak})")

    compute = least_time(_FLOPS, _PEAK_FLOPS, "device, dtype")
    memory = least_time(_BYTES, _PEAK_BYTES, "device")
    verdict = f"({compute} >= bool {memory} and {positive(_seconds)})"
    return table(
        "Bottlenecks",
        "A brick is bound by compute if its calls together are at or above the device's ridge, "
        "else by memory. That and its share of the roof need peaks. Share is of brick time.",
        _POINT,
        [
            Column(
                "share",
                SHARE,
                f"({NOW.brick_seconds(_POINT)} / on (model, step, clock) group_left () "
                f"{NOW.brick_seconds('model, step, clock')})",
            ),
            Column("FLOP/byte", INTENSITY, ratio(_flops, _bytes)),
            Column("FLOP/s", FLOPS, ratio(_flops, _seconds)),
            Column("bytes/s", "Bps", ratio(_bytes, _seconds)),
            Column("bottleneck", "none", verdict, {0: "memory", 1: "compute"}),
            Column("of roof", SHARE, NOW.of_roof(_POINT)),
        ],
        largest_first="share",
        empty=NO_BRICKS,
    ).height(12)


def _heat_maps() -> list[Panel]:
    def calls(histogram: str, *matchers: str) -> str:
        # A rate's window is wider than a column, so an increase over it would count calls twice.
        rates = buckets("le", histogram, *matchers, growth="rate({}[$__rate_interval])")
        return f"({rates} * $__interval_ms / 1000)"

    dots = "A dot is a traced step, and links to its trace."
    by_clock = (
        calls(_BRICK_DURATION, 'brick=~"$brick"', f'clock="{clock}"') for clock in sorted(CLOCKS)
    )
    return [
        heat_map("Step latency", f"Steps by wall time. {dots}", calls(STEP_DURATION), NO_STEPS),
        heat_map(
            "Brick latency: $brick",
            f"Calls by self time, on the device's clock if any has it, else the host's. {dots}",
            first_of(*by_clock),
            NO_BRICKS,
        ),
    ]


BOARD = Board(
    "roofline",
    "Roofline",
    __doc__,
    {"Roofline": [_chart()], "Bottlenecks": [_bottlenecks()], "Latency": _heat_maps()},
    [label_values("brick", select(f"{_BRICK_DURATION}_count"))],
)
