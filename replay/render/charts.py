"""Stacked bars over time, as inline SVG. The page's own styles colour them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import pygal
from markupsafe import Markup

from replay.render import text
from replay.rollup.fields import Row

MAX_SERIES = 6
AXIS_LABELS = 6


class Chart(NamedTuple):
    title: str
    legend: list[str]
    svg: Markup


def by_model(
    title: str, rows: list[Row], periods: list[str], field: str, show: Callable[[float], str]
) -> Chart:
    """Models keep their colours from chart to chart: they are ranked by cost in all."""
    ranking: Counter[str] = Counter()
    for row in rows:
        ranking[text.name(row["model"])] += row["cost"] + row["total_tokens"] * 1e-12
    leaders = [model for model, size in ranking.most_common(MAX_SERIES - 1) if size]
    series: dict[str, Counter[str]] = defaultdict(Counter, {model: Counter() for model in leaders})
    for row in rows:
        if row["total_tokens"]:
            model = text.name(row["model"])
            series[model if model in leaders else "other"][row["period"]] += row[field]
    values: dict[str, list[float]] = {
        model: [sums[period] for period in periods] for model, sums in series.items()
    }
    return chart(title, periods, values, show)


def chart(
    title: str, periods: list[str], series: dict[str, list[float]], show: Callable[[float], str]
) -> Chart:
    bars = pygal.StackedBar(
        width=560,
        height=240,
        margin=8,
        margin_right=36,
        css=[],
        js=[],
        no_prefix=True,
        show_legend=False,
        max_scale=5,
        min_scale=3,
        truncate_label=-1,
        show_minor_x_labels=False,
        disable_xml_declaration=True,
        no_data_text="Nothing to show",
        value_formatter=show,
    )
    bars.x_labels = periods
    bars.x_labels_major = periods[:: -(-len(periods) // AXIS_LABELS) or 1]
    # Names stay out of the drawing: the legend is the page's, and is escaped with it.
    for values in series.values():
        bars.add("", [value or None for value in values])
    drawing = bars.render_tree()
    for parent in list(drawing.iter()):
        for unwanted in [child for child in parent if child.tag in ("script", "style", "title")]:
            parent.remove(unwanted)
    return Chart(
        title, list(series), Markup(pygal.etree.etree.tostring(drawing, encoding="unicode"))
    )
