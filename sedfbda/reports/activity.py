"""The picture of a survey: each class's activity by day and hour."""

import math
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from itertools import pairwise

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sedfbda.reports.plots import literal

MOST_CLASSES, COLUMNS = 24, 4
LONGEST_BREAK_DAYS = 31  # a longer time without recordings, as after a clock's reset, is drawn as one day


def activity(rates: Mapping[str, Mapping[datetime, float]]) -> Figure:
    """`rates` has, by class, the events an hour in each hour with a recording. The busiest classes are drawn."""
    busiest = sorted(rates, key=lambda label: -sum(rates[label].values()))[:MOST_CLASSES]
    labels, days = [label for label in rates if label in busiest], _days({time.date() for time in rates[busiest[0]]})
    row_of = {day: row for row, day in enumerate(days)}
    columns = min(COLUMNS, len(labels))
    rows = math.ceil(len(labels) / columns)
    figure = Figure((1.6 + 3 * max(columns, 1.6), 0.6 + 2.6 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="0.85")
    ticks = np.unique(np.linspace(0, len(days) - 1, 6).round().astype(int))
    for label, panel in zip(labels, panels, strict=False):
        grid = np.full((len(days), 24), np.nan)
        for time, rate in rates[label].items():
            grid[row_of[time.date()], time.hour] = rate
        extent, top = (0, 24, len(days) - 0.5, -0.5), max(1, np.nanmax(grid))
        image = panel.imshow(grid, colours, aspect="auto", interpolation="nearest", extent=extent, vmin=0, vmax=top)
        panel.set(title=literal(label), xticks=range(0, 25, 6), xlabel="Hour")
        panel.set_yticks(ticks, [days[row].isoformat() for row in ticks])
        figure.colorbar(image, ax=panel)
    for unused in panels[len(labels) :]:
        unused.set_axis_off()
    figure.suptitle("Events in an hour of recording, over all sites. Grey: no recording")
    return figure


def _days(recorded: set[date]) -> list[date]:
    days = sorted(recorded)
    for day, following in pairwise(sorted(recorded)):
        between = (following - day).days - 1
        days += [day + timedelta(1 + k) for k in range(between if between <= LONGEST_BREAK_DAYS else 1)]
    return sorted(days)
