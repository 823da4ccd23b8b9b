"""The kinds of panel that the dashboards share. Each has a description and a unit."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import bargauge, common, heatmap, prometheus, timeseries
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders.dashboard import FieldColor
from grafana_foundation_sdk.models import common as choices
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

from .promql import labelled

METRICS = choices.DataSourceRef("prometheus", "${metrics}")
SECONDS, SHARE, COUNT, FLOPS = "s", "percentunit", "short", "flops"
TOKEN_RATE, TIMES, INTENSITY = "suffix:tok/s", "suffix:×", "suffix:FLOP/B"  # noqa: RUF001
NO_STEPS = "No steps in this window"
NO_BRICKS = "No bricks were timed in this window"
# The SDK's panel builders share no base class.
Panel = Any

_MAY_BE_EMPTY = ("namespace", "model", "device", "dtype")


class Column(NamedTuple):
    title: str
    unit: str
    expression: str
    words: Mapping[int, str] | None = None


def query(ref: str, expression: str) -> prometheus.Dataquery:
    built = prometheus.Dataquery().ref_id(ref).datasource(METRICS)
    return built.expr(expression).editor_mode(QueryEditorMode.CODE)


def table_query(ref: str, expression: str) -> prometheus.Dataquery:
    return query(ref, expression).instant().format(PromQueryFormat.TABLE)


def described(panel: Panel, title: str, description: str, unit: str, empty: str) -> Panel:
    panel.title(title).description(description).datasource(METRICS)
    return panel.unit(unit).no_value(empty).span(12).height(9)


def properties(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in values.items()]


def transformation(name: str, **options: object) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(name, options=options)


def legend() -> common.VizLegendOptions:
    return common.VizLegendOptions().show_legend(True).display_mode(choices.LegendDisplayMode.LIST)


def palette() -> FieldColor:
    return FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC)


def over_time(
    title: str, description: str, unit: str, lines: Mapping[str, str], empty: str = NO_STEPS
) -> Panel:
    """A graph. `lines` gives each legend its expression."""
    panel = described(timeseries.Panel(), title, description, unit, empty)
    for ref, (name, expression) in zip(ascii_uppercase, lines.items(), strict=False):
        panel.with_target(query(ref, expression).range().legend_format(name))
    tooltip = common.VizTooltipOptions().mode(choices.TooltipDisplayMode.MULTI)
    panel.tooltip(tooltip.sort(choices.SortOrder.DESCENDING)).legend(legend())
    return panel.axis_soft_min(0).color_scheme(palette()).max_data_points(200).interval("1m")


def shares(title: str, description: str, name: str, expression: str, empty: str) -> Panel:
    panel = described(bargauge.Panel(), title, description, SHARE, empty)
    panel.with_target(query("A", expression).instant().legend_format(name))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.orientation(choices.VizOrientation.HORIZONTAL).legend(legend().show_legend(False))
    panel.display_mode(choices.BarGaugeDisplayMode.BASIC)
    return panel.min(0).max(1).color_scheme(palette())


def table(
    title: str,
    description: str,
    keys: str,
    columns: Sequence[Column],
    *,
    largest_first: str,
    empty: str = NO_STEPS,
) -> Panel:
    """A table with a row for each set of the labels in `keys`, and a query for each column."""
    panel = described(tables.Panel(), title, description, columns[0].unit, empty).span(24)
    labels, names = keys.split(", "), {}
    for ref, column in zip(ascii_uppercase, columns, strict=False):
        expression = column.expression
        # `merge` ignores a label that one query lacks altogether, and would join unlike rows.
        for label in filter(_MAY_BE_EMPTY.__contains__, labels):
            expression = labelled(expression, label, "-", where="")
        panel.with_target(table_query(ref, expression))
        names[f"Value #{ref}" if len(columns) > 1 else "Value"] = column.title
    # Merge first: a query with no rows has nothing but Time in common with the others.
    panel.with_transformation(transformation("merge"))
    order = {name: index for index, name in enumerate([*labels, *names])}
    panel.with_transformation(
        transformation(
            "organize", excludeByName={"Time": True}, indexByName=order, renameByName=names
        )
    )
    # Otherwise an unknown cell would show the words meant for an empty table.
    panel.override_by_regexp("/.*/", properties({"noValue": "-"}))
    for column in columns:
        looks: dict[str, object] = {"unit": column.unit}
        if column.words:
            words = {str(value): {"text": word} for value, word in column.words.items()}
            looks["mappings"] = [{"type": "value", "options": words}]
        panel.override_by_name(column.title, properties(looks))
    return panel.sort_by([common.TableSortByFieldState().display_name(largest_first).desc(True)])


def heat_map(title: str, description: str, expression: str, empty: str) -> Panel:
    panel = described(heatmap.Panel(), title, description, COUNT, empty).height(12)
    target = query("A", expression).range().format(PromQueryFormat.HEATMAP)
    panel.with_target(target.legend_format("{{le}}").exemplar(True)).max_data_points(60)
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME)
    panel.color(colours.scheme("Oranges").fill("dark-orange").exponent(0.5).steps(64))
    panel.tooltip(heatmap.HeatmapTooltip().mode(choices.TooltipDisplayMode.SINGLE))
    return panel.calculate(False).y_axis(heatmap.YAxisConfig().unit(SECONDS))
