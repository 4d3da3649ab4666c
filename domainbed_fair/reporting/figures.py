"""The report's figures."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from domainbed_fair.metrics import mean_where_defined
from domainbed_fair.records.runs import METRIC_INDEX, OUT
from domainbed_fair.reporting import levels, tradeoff
from domainbed_fair.reporting.across import RANKED, Across
from domainbed_fair.reporting.plotting import BLUE, GREY, LINE_STYLES, ORANGE, axis_label, make_panels
from domainbed_fair.reporting.results import AVERAGE, Results, metric_named, title_of

NAMES = ("frontier", "tradeoff", "tradeoff-by-domain", "transfer", "lambda", "ablations", "training")
LEVELS_APART, NAMES_APART = 5, 0.08  # in hundredths, and as a share of the curve's span
MARKERS = "s^vDP*Xp"
RANKS = "critical-difference"
ABLATIONS = ("FEDORA_NoEa", "FEDORA_NoT", "FEDORA_NoFair", "FEDORA")


class Plot(NamedTuple):
    name: str  # one of NAMES
    caption: str
    figure: Figure


def plots(results: Results, fairness: str) -> Iterator[Plot]:
    """Those that the runs allow."""
    rows = [label for label in results.cells if results.selected(label)]
    if dialled := [label for label in rows if levels.has_dial(results, label, fairness)]:
        yield Plot(
            "frontier",
            "What each fairness level gives on the held-out domains, on average, from one fit. "
            "The numbers are the levels. Where one is out of reach, a job gives its strongest useful "
            "correction.",
            _frontier(results, rows, dialled, fairness),
        )
    if results.has_counts:
        yield Plot(
            "tradeoff",
            "Accuracy against fairness, averaged over held-out domains, with standard errors. "
            "The line joins the algorithms that no other beats on both. Squares are selected by accuracy, "
            "circles by a fairness metric. A hollow point is no candidate: see the table's marks.",
            tradeoff.averaged(results, rows, fairness),
        )
        yield Plot(
            "tradeoff-by-domain",
            "The same for each held-out domain. Where labels differ between two groups, parity costs "
            "accuracy: no classifier can lie above the dashed ceiling.",
            tradeoff.by_domain(results, rows, fairness),
        )
        yield Plot(
            "transfer",
            "Did fairness transfer? A long line means that validation misjudged the held-out domain.",
            _transfer(results, rows, fairness),
        )
    if len(curve := _fixed_lambda_rows(results, rows)) > 1:
        yield Plot(
            "lambda", "The trade-off as λ₂ is held at each value.", _lambda_curve(results, curve, fairness)
        )
    if "FEDORA" in rows and len(ablations := [label for label in ABLATIONS if label in rows]) > 1:
        yield Plot(
            "ablations",
            "FEDORA and its ablations, averaged over held-out domains.",
            _ablations(results, ablations, fairness),
        )
    if stepping := [label for label in rows if len(results.selected(label)[0].run.values) > 1]:
        yield Plot(
            "training",
            "Training curves of each algorithm's selected run, for the first held-out domain and trial. "
            "The vertical line is the selected checkpoint.",
            _training_curves(results, stepping, fairness if results.has_counts else None),
        )


def critical_difference(compared: Across) -> Iterator[Plot]:
    labels, difference = np.array(compared.labels), compared.critical_difference
    figure, panels = make_panels(len(RANKED), len(RANKED), (4.2, 0.24 * len(labels) + 1.2))
    for axes, (metric, title) in zip(panels, RANKED.items(), strict=True):
        order = np.argsort(ranks := compared.mean_ranks(metric), kind="stable")
        ranks, places = ranks[order], np.arange(len(labels))
        axes.axvspan(ranks[0], ranks[0] + difference, color=BLUE, alpha=0.12, linewidth=0)
        axes.hlines(places, ranks - difference / 2, ranks + difference / 2, color=GREY, linewidth=1)
        axes.plot(ranks, places, "o", color=BLUE)
        axes.set(
            yticks=places,
            yticklabels=labels[order],
            ylim=(len(labels) - 0.5, -0.5),
            xlim=(0.5, len(labels) + 0.5),
        )
        axes.set_xlabel(f"mean rank by {title}")
    yield Plot(
        RANKS,
        f"Critical-difference diagram. Each bar is {difference:.1f} ranks long. Two algorithms differ "
        "at the 5% "
        "level, by Nemenyi's test, if their bars do not overlap. Those in the shade do not differ "
        "from the best.",
        figure,
    )


def _frontier(results: Results, rows: Sequence[str], dialled: Sequence[str], fairness: str) -> Figure:
    figure, (axes,) = make_panels(1, 1, (8, 5))
    for label, (colour, line) in zip(dialled, itertools.cycle(LINE_STYLES), strict=False):
        x, y = levels.curve(results, label, fairness), 100 * levels.curve(results, label, "acc")
        axes.plot(x, y, line, color=colour, label=label)
        named = np.array([x[0], y[0]])
        for index in range(0, len(x), LEVELS_APART):
            point = np.array([x[index], y[index]])
            if (np.abs(point - named) > NAMES_APART * np.ptp([x, y], axis=1)).any():
                axes.plot(*point, "o", color=colour, markersize=4)
                axes.annotate(f"{levels.LEVELS[index]:g}", tuple(point), (4, 4), textcoords="offset points")
                named = point
    others = [label for label in rows if label not in dialled]
    for label, marker in zip(others, itertools.cycle(MARKERS), strict=False):
        fair, right = (results.estimate(label, AVERAGE, metric).mean for metric in (fairness, "acc"))
        if len(others) > len(MARKERS):  # the next figure names them all
            label, marker = "other algorithms" if label == others[0] else "_", "."
        axes.plot(fair, 100 * right, marker, color=GREY, label=label)
    axes.set(xlabel=axis_label(fairness), ylabel="accuracy (%)")
    axes.margins(0.1)
    figure.legend(loc="outside lower center", frameon=False, fontsize=9, ncols=2)
    return figure


def _transfer(results: Results, rows: Sequence[str], fairness: str) -> Figure:
    figure, (axes,) = make_panels(1, 1, (8, 0.28 * len(rows) + 1.3))
    validation = [results.validation(label, fairness) for label in rows]
    test = [results.estimate(label, AVERAGE, fairness).mean for label in rows]
    axes.hlines(range(len(rows)), validation, test, color=GREY, linewidth=1)
    axes.plot(validation, range(len(rows)), "o", color=BLUE, markerfacecolor="white", label="validation")
    axes.plot(test, range(len(rows)), "D", color=ORANGE, label="held-out domain")
    axes.set(
        yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.5, -0.5), xlabel=axis_label(fairness)
    )
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _fixed_lambda_rows(results: Results, rows: Sequence[str]) -> list[tuple[str, float, str]]:
    """(the row's label without λ₂, λ₂, the label) of the rows that hold λ₂ fixed."""
    hparams = {label: results.experiment.rows[label][0].header["hparams"] for label in rows}
    fixed = (label for label in rows if hparams[label].get("fair_dual_lr") == 0)
    return sorted(
        (
            re.sub(r" \[\W*\]", "", re.sub(r"fair_(lambda|dual_lr)=[^,\]]*", "", label)),
            hparams[label]["fair_lambda"],
            label,
        )
        for label in fixed
    )


def _lambda_curve(results: Results, curve: Sequence[tuple[str, float, str]], fairness: str) -> Figure:
    figure, (axes,) = make_panels(1, 1, (7, 4.2))
    for index, family in enumerate(dict.fromkeys(name for name, _, _ in curve)):
        points = {
            weight: (
                results.estimate(label, AVERAGE, fairness).mean,
                100 * results.estimate(label, AVERAGE, "acc").mean,
            )
            for name, weight, label in curve
            if name == family
        }
        colour, line = LINE_STYLES[index % len(LINE_STYLES)]
        axes.plot(*zip(*points.values(), strict=True), line, marker="o", color=colour, label=family)
        for weight, point in points.items():
            axes.annotate(f"{weight:g}", point, (5, 5), textcoords="offset points")
    axes.set(xlabel=axis_label(fairness), ylabel="accuracy (%)")
    axes.legend(frameon=False)
    return figure


def _ablations(results: Results, labels: Sequence[str], fairness: str) -> Figure:
    figure, panels = make_panels(3, 3, (3.3, 0.4 * len(labels) + 1.1))
    for axes, metric in zip(panels, (fairness, "auc_fair", "acc"), strict=True):
        scale = 100 if metric_named(metric).percent else 1
        means = [scale * results.estimate(label, AVERAGE, metric).mean for label in labels]
        errors = [scale * results.error(label, AVERAGE, metric) for label in labels]
        bars = axes.barh(labels, means, xerr=np.nan_to_num(errors), color=[GREY] * (len(labels) - 1) + [BLUE])
        axes.bar_label(bars, fmt="%.1f" if scale > 1 else "%.2f", label_type="center", color="white")
        axes.set_xlabel("accuracy (%)" if metric == "acc" else axis_label(metric))
        axes.tick_params(labelleft=axes is panels[0])
        axes.invert_yaxis()
    return figure


def _training_curves(results: Results, rows: Sequence[str], fairness: str | None) -> Figure:
    figure, panels = make_panels(len(rows), 4, (3.1, 2.4))
    handles = {}
    for axes, label in zip(panels, rows, strict=True):
        choice = results.selected(label)[0]
        steps, validation = (
            choice.run.series["step"],
            mean_where_defined(choice.run.values[:, choice.run.sources, OUT], 1),
        )
        for metric, (colour, line) in zip(filter(None, ("acc", fairness)), LINE_STYLES, strict=False):
            (handles[f"validation {title_of(metric)}"],) = axes.plot(
                steps, validation[:, METRIC_INDEX[metric]], line, color=colour
            )
        axes.axvline(choice.step, color=GREY, linewidth=1)
        axes.set(title=label[:36], xlabel="step", ylim=(0, 1))
        if multipliers := [name for name in choice.run.series if name.endswith("_lambda")]:
            twin = axes.twinx()
            for name in multipliers:
                colour, line = LINE_STYLES[2 if name == "fair_lambda" else 3]
                title = "fairness λ" if name == "fair_lambda" else "invariance λ"
                (handles[f"{title} (right axis)"],) = twin.plot(
                    steps, choice.run.series[name], line, color=colour
                )
            twin.set_ylim(bottom=0)
            twin.spines["right"].set_visible(True)
    figure.legend(
        handles.values(), handles.keys(), loc="outside upper center", ncols=min(len(rows), 4), frameon=False
    )
    return figure
