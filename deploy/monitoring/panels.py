"""The few kinds of panel that the dashboards are made of, and the frame around them."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase

# The SDK calls this schema deprecated, but older Grafanas read no other.
from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

Panel = stat.Panel | timeseries.Panel

SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
GRID_WIDTH = 24
TAG = "slotwise"


def figure(
    title: str, description: str, unit: str, query: str, *, red_from: float | None = None
) -> stat.Panel:
    """One number, as it is now."""
    steps = [models.Threshold(color="text" if red_from is None else "green")]
    if red_from is not None:
        steps.append(models.Threshold(value=red_from, color="red"))
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .height(4)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], *, stacked: bool = False
) -> timeseries.Panel:
    """Series over time. `queries` maps each legend to its query."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .height(8)
        .fill_opacity(45 if stacked else 8)
        .show_points(styles.VisibilityMode.NEVER)
        .legend(legend.placement(styles.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(styles.SortOrder.DESCENDING))
    )
    if stacked:
        panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL))
    if unit == "percentunit":
        panel.max(1)
    for letter, (name, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name).range())
    return panel


def _label_variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(text="All", value="$__all"))
    )


def board(
    name: str, title: str, description: str, labels: Mapping[str, str], lines: Sequence[Sequence[Panel]]
) -> models.Dashboard:
    """`labels` maps each variable to the series that lists its values. A line's panels share its width."""
    siblings = dashboard.DashboardLink("Slotwise").type(models.DashboardLinkType.DASHBOARDS).tags([TAG])
    builder = (
        dashboard.Dashboard(f"Slotwise / {title}")
        .uid(f"slotwise-{name}")
        .description(description)
        .tags([TAG])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(siblings.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for label, series in labels.items():
        builder.with_variable(_label_variable(label, series))
    placed = [panel.span(GRID_WIDTH // len(line)) for line in lines for panel in line]
    for number, panel in enumerate(placed, start=1):
        builder.with_panel(panel.id(number).datasource(SOURCE))
    return builder.build()
