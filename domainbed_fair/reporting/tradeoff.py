"""Accuracy against fairness, with a numbered point for each algorithm."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from domainbed_fair import metrics
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.reporting.marks import Marks
from domainbed_fair.reporting.plotting import BLUE, GREY, ORANGE, axis_label, make_panels
from domainbed_fair.reporting.results import AVERAGE, MAJORITY, TRUE_LABELS, Results, metric_named

MOST_PANELS = 12
LEGEND_WIDTH, LEGEND_LINE = 2.4, 0.22  # inches
Points = dict[str, tuple[float, float]]  # (fairness, accuracy in percent), by row


def averaged(results: Results, rows: Sequence[str], fairness: str) -> Figure:
    figure, (axes,) = make_panels(1, 1, (7, max(4.8, LEGEND_LINE * (len(rows) + 4))), LEGEND_WIDTH)
    points = _algorithms(axes, results, rows, fairness, AVERAGE)
    truth = results.estimate(TRUE_LABELS, AVERAGE, fairness).mean
    axes.axvline(truth, color=GREY, linestyle="-.", linewidth=0.7, zorder=0, label="true labels (100%)")
    return _finished(figure, [points])


def by_domain(results: Results, rows: Sequence[str], fairness: str) -> Figure:
    envs = results.envs[:MOST_PANELS]
    height = max(3.8, LEGEND_LINE * (len(rows) + 4) / math.ceil(len(envs) / 2))
    figure, panels = make_panels(len(envs), 2, (4.8, height), LEGEND_WIDTH)
    all_points = []
    for axes, env, counts, totals in zip(
        panels, envs, results.label_counts, results.label_totals, strict=False
    ):
        axes.set_title(results.name(env)[:60])
        all_points.append(_algorithms(axes, results, rows, fairness, env))
        truth = results.estimate(TRUE_LABELS, env, fairness).mean
        axes.plot(truth, 100, "*", color="black", markersize=11, label="true labels")
        present = counts[counts.any(1)]
        if fairness == "dp" and present.shape == (2, 2) and present.sum(1).min() >= LEAST_ROWS:
            ratios = np.linspace(0.02, 1, 99)
            ceiling = 100 * metrics.accuracy_ceiling(totals[counts.any(1)], ratios)
            axes.plot(ratios, ceiling, "--", color="black", linewidth=1, label="ceiling")
    return _finished(figure, all_points)


def pareto_front(points: Points, higher_is_fairer: bool) -> list[str]:
    """Of (fairness, accuracy) points, those that no other matches on one and beats on the other."""
    sign = 1 if higher_is_fairer else -1
    defined = {label: (sign * x, y) for label, (x, y) in points.items() if not math.isnan(x + y)}
    beaten = {
        a for a, p in defined.items() for q in defined.values() if q != p and q[0] >= p[0] and q[1] >= p[1]
    }
    return sorted(defined.keys() - beaten, key=lambda label: defined[label])


def _algorithms(axes: Any, results: Results, rows: Sequence[str], fairness: str, column: int | str) -> Points:
    points, candidates, marks = {}, {}, Marks(results)
    for number, label in enumerate(rows, 1):
        x, y = (results.estimate(label, column, metric).mean for metric in (fairness, "acc"))
        x_error, y_error = (results.error(label, column, metric) for metric in (fairness, "acc"))
        points[label] = x, 100 * y
        if not marks.objection(label, column, fairness):
            candidates[label] = points[label]
        colour, shape = (BLUE, "s") if results.criterion_of(label) == "acc" else (ORANGE, "o")
        style = {
            "color": colour,
            "markerfacecolor": colour if label in candidates else "white",
            "markersize": 5,
        }
        axes.errorbar(*points[label], 100 * y_error, x_error, "none", ecolor=colour, alpha=0.5)
        axes.plot(*points[label], shape, label=f"{number}  {label}", **style)
    front = [points[label] for label in pareto_front(candidates, metric_named(fairness).higher_is_better)]
    axes.plot(*np.reshape(front, (-1, 2)).T, color=GREY, linewidth=1, zorder=0, label="Pareto front")
    floor = 100 * results.estimate(MAJORITY, column, "acc").mean
    axes.axhline(floor, color=GREY, linestyle=":", label="majority predictor")
    axes.set(xlabel=axis_label(fairness), ylabel="accuracy (%)")
    axes.margins(0.08)
    return points


def _finished(figure: Figure, all_points: Sequence[Points]) -> Figure:
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside right upper", frameon=False, fontsize=9)
    figure.draw_without_rendering()  # so that the points have their places on the page
    for axes, points in zip(figure.axes, all_points, strict=True):
        _number(axes, list(points.values()))
    return figure


def _number(axes: Any, points: Sequence[tuple[float, float]]) -> None:
    """Each number goes to the nearest free place around its point, with a line if that is far."""
    places = axes.transData.transform(np.reshape(points, (-1, 2))) * 72 / axes.figure.dpi @ [1, 1j]
    taken = places[~np.isnan(places)]
    offsets = np.outer([10, 20, 30, 40, 52, 64], np.exp(1j * (0.8 + np.arange(12) * np.pi / 6))).ravel()
    line = {"arrowstyle": "-", "linewidth": 0.4, "shrinkA": 0, "shrinkB": 2, "color": GREY, "patchB": None}
    style = {"textcoords": "offset points", "ha": "center", "va": "center", "fontsize": 8}
    for number, (point, place) in enumerate(zip(points, places, strict=True), 1):
        if not np.isnan(place):
            offset = offsets[(np.abs(place + offsets[:, None] - taken).min(1) > 9.9).argmax()]
            taken = np.append(taken, place + offset)
            leader = line if abs(offset) > 11 else None
            axes.annotate(str(number), point, (offset.real, offset.imag), arrowprops=leader, **style)
