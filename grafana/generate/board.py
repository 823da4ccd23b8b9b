"""What every dashboard has: variables, links to the others, and alerts as annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from .panels import METRICS, Panel, query
from .promql import firing_alerts

# Without a version, Grafana migrates an XY chart as if it were of the old kind.
GRAFANA_VERSION = "13.1.0"
Variable = Builder[model.VariableModel]
TAG = "opscope"

_CHOICES = ("namespace", "job", "instance", "model", "step")
# A process has the first from its start. A file may give only steps, or only bricks.
_LISTED = '__name__=~"opscope_info|opscope_(step|brick)_duration_seconds_count"'
_EXPLORE = '{"a":{"datasource":"${traces}","range":{"from":"${__from}","to":"${__to}"}}}'


@dataclass(frozen=True)
class Board:
    """One dashboard: rows of panels by their titles, and any variables of its own."""

    name: str
    title: str
    description: str
    rows: Mapping[str, Sequence[Panel]]
    variables: Sequence[Variable] = ()

    def build(self, traces: str) -> model.Dashboard:
        board = build.Dashboard(f"opscope: {self.title}").uid(f"opscope-{self.name}")
        board.description(self.description).tags([TAG]).time("now-1h", "now").refresh("1m")
        board.tooltip(model.DashboardCursorSync.CROSSHAIR).annotation(_alerts()).links(_links())
        board.variables([*_shared_variables(traces), *self.variables])
        for title, panels in self.rows.items():
            board.with_row(build.Row(title))
            for panel in panels:
                board.with_panel(panel)
        return finished(board)


def finished(board: build.Dashboard) -> model.Dashboard:
    """Builds a dashboard, and gives its panels their ids and Grafana's version."""
    built = board.build()
    for number, panel in enumerate(built.panels or (), start=1):
        panel.id_val = number
        if isinstance(panel, model.Panel):
            panel.plugin_version = GRAFANA_VERSION
    _clear_sdk_defaults(built)
    return built


def _clear_sdk_defaults(built: model.Dashboard) -> None:
    """Clears defaults that would tuck the links away in a menu, or are not in Grafana's schema."""
    for control in (*(built.links or ()), *(built.annotations.list_val or ())):
        control.placement = None
    for variable in built.templating.list_val or ():
        variable.auto = variable.auto_count = variable.auto_min = None
    for panel in built.panels:
        if panel.type_val == "table":
            panel.options.footer = None


def duration(name: str, description: str, default: str, offered: str) -> Variable:
    variable = build.CustomVariable(name).description(description).values(offered)
    return variable.current(model.VariableOption(text=default, value=default))


def label_values(label: str, selector: str) -> build.QueryVariable:
    variable = build.QueryVariable(label).datasource(METRICS)
    variable.query(f"label_values({selector}, {label})").multi(True)
    variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return variable.sort(model.VariableSort.ALPHABETICAL_ASC)


def _shared_variables(traces: str) -> list[Variable]:
    variables: list[Variable] = [
        build.DatasourceVariable("metrics").type("prometheus"),
        build.DatasourceVariable("traces").type(traces),
    ]
    everything = model.VariableOption(text="All", value="$__all")
    for position, label in enumerate(_CHOICES):
        matchers = [_LISTED, *(f'{each}=~"${each}"' for each in _CHOICES[:position])]
        variable = label_values(label, "{" + ", ".join(matchers) + "}")
        # Unlike the list of all values, `.*` matches where the label is absent.
        variables.append(variable.include_all(True).all_value(".*").current(everything))
    window = "The time that each figure is taken over. Bricks are sampled, and need minutes."
    silence = build.ConstantVariable("silence").value("2m")
    return [
        *variables,
        duration("window", window, "5m", "1m,2m,5m,15m,1h,6h"),
        silence.description("A process whose uptime stands still for this long is dead."),
    ]


def _links() -> list[Builder[model.DashboardLink]]:
    others = build.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS)
    panes = quote(_EXPLORE, safe="${}")
    traces = build.DashboardLink("Traces").type(model.DashboardLinkType.LINK).icon("external link")
    return [
        others.tags([TAG]).include_vars(True).keep_time(True),
        traces.url(f"/explore?schemaVersion=1&panes={panes}"),
    ]


def _alerts() -> build.AnnotationQuery:
    annotation = build.AnnotationQuery().name("Alerts").datasource(METRICS).icon_color("red")
    annotation.target(query("Anno", firing_alerts()).interval("1m"))
    return annotation.title_format("{{alertname}}").tag_keys("job,instance,model,brick")
