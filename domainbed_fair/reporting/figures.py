"""The report's figures. Algorithms are told apart by number and shape, never by colour alone."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from domainbed_fair import metrics
from domainbed_fair.lib.records import METRIC_INDEX, OUT
from domainbed_fair.reporting.results import AVERAGE, MAJORITY, TRUE_LABELS, Results, metric_named
from domainbed_fair.reporting.tables import title_of

BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#666666"  # Okabe and Ito
LINE_STYLES = [(BLUE, "-"), (ORANGE, "--"), (GREEN, ":"), (PINK, "-.")]
ABLATIONS = ("FEDORA_NoEa", "FEDORA_NoT", "FEDORA_NoFair", "FEDORA")
STYLE: Any = {"font.size": 10, "axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def plots(results: Results, fairness: str) -> Iterator[Plot]:
    """Those that the runs allow."""
    rows = [label for label in results.cells if results.selected(label)]
    if results.has_counts:
        yield Plot(
            "tradeoff",
            "Accuracy against fairness, averaged over held-out domains, with standard errors over trials. "
            "The line joins the algorithms that no other beats on both.",
            _tradeoff(results, rows, fairness, [AVERAGE]),
        )
        yield Plot(
            "tradeoff-by-domain",
            "The same for each held-out domain. Where labels differ between two groups, parity costs "
            "accuracy: no classifier can lie above the dashed ceiling.",
            _tradeoff(results, rows, fairness, results.envs[:12]),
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
    if rows:
        yield Plot(
            "training",
            "Training curves of each algorithm's selected run, for the first held-out domain and trial. "
            "The vertical line is the selected checkpoint.",
            _training_curves(results, rows, fairness if results.has_counts else None),
        )


def pareto_front(points: dict[str, tuple[float, float]], higher_is_fairer: bool) -> list[str]:
    """Of (fairness, accuracy) points, those that no other matches on one and beats on the other."""
    sign = 1 if higher_is_fairer else -1
    defined = {label: (sign * x, y) for label, (x, y) in points.items() if not math.isnan(x + y)}
    beaten = {
        a for a, p in defined.items() for q in defined.values() if q != p and q[0] >= p[0] and q[1] >= p[1]
    }
    return sorted(defined.keys() - beaten, key=lambda label: defined[label])


def _panels(
    count: int, across: int, size: tuple[float, float], extra_width: float = 0
) -> tuple[Figure, list[Any]]:
    across = min(across, count)
    down = math.ceil(count / across)
    figure = Figure((size[0] * across + extra_width, size[1] * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _axis_label(metric: str) -> str:
    return f"{title_of(metric)} ({'higher' if metric_named(metric).higher_is_better else 'lower'} is fairer)"


def _tradeoff(results: Results, rows: Sequence[str], fairness: str, columns: Sequence[int | str]) -> Figure:
    single = len(columns) == 1
    figure, panels = _panels(
        len(columns),
        2,
        (7, max(4.6, 0.2 * len(rows) + 1))
        if single
        else (4.6, max(3.6, 0.22 * (len(rows) + 4) / math.ceil(len(columns) / 2))),
        2.4,
    )
    for axes, column in zip(panels, columns, strict=True):
        found = {
            label: [results.estimate(label, column, name) for name in (fairness, "acc")]
            for label in results.labels
        }
        points = {label: (found[label][0].mean, 100 * found[label][1].mean) for label in rows}
        for label in rows:
            colour, shape = (BLUE, "s") if results.criterion_of(label) == "acc" else (ORANGE, "o")
            axes.errorbar(
                *points[label],
                100 * found[label][1].stderr,
                found[label][0].stderr,
                "none",
                ecolor=colour,
                alpha=0.5,
            )
            axes.plot(*points[label], shape, color=colour, label=f"{rows.index(label) + 1}  {label}")
        front = pareto_front(points, metric_named(fairness).higher_is_better)
        axes.plot(
            *np.reshape([points[label] for label in front], (-1, 2)).T,
            color=GREY,
            linewidth=1,
            zorder=0,
            label="Pareto front",
        )
        axes.axhline(100 * found[MAJORITY][1].mean, color=GREY, linestyle=":", label="majority predictor")
        accuracies = [y for _, y in points.values() if not math.isnan(y)] + [100 * found[MAJORITY][1].mean]
        if isinstance(column, int):
            axes.set_title(results.experiment.environments[column][:60])
            axes.plot(found[TRUE_LABELS][0].mean, 100, "*", color="black", markersize=11, label="true labels")
            counts = results.label_counts[results.envs.index(column)]
            if fairness == "dp" and counts.shape == (2, 2) and counts.sum(1).all():
                ratios = np.linspace(0.02, 1, 99)
                axes.plot(
                    ratios,
                    100 * metrics.accuracy_ceiling(counts, ratios),
                    "--",
                    color="black",
                    linewidth=1,
                    label="ceiling",
                )
        else:
            axes.axvline(
                found[TRUE_LABELS][0].mean,
                color="black",
                linestyle="-.",
                linewidth=1,
                label="true labels (100%)",
            )
            axes.set_ylim(
                min(accuracies) - 0.5, max(accuracies) + 0.2 * (max(accuracies) - min(accuracies)) + 0.5
            )
        axes.set(xlabel=_axis_label(fairness), ylabel="accuracy (%)")
        _number_points(axes, [points[label] for label in rows], 7 if single else 4.6)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False, fontsize=9
    )
    return figure


def _number_points(axes: Any, points: Sequence[tuple[float, float]], inches: float) -> None:
    """Each number goes to the nearest free place around its point."""
    axes.autoscale_view()
    places = axes.transLimits.transform(np.reshape(points, (-1, 2))) * (
        60 * inches,
        40 * inches,
    )  # about points
    taken = [place for place in places if not np.isnan(place).any()]
    turns = np.exp(1j * (0.8 + np.arange(8) * np.pi / 4))
    offsets = [np.array([spot.real, spot.imag]) for radius in (10, 19, 28, 38, 50) for spot in radius * turns]
    for number, (point, place) in enumerate(zip(points, places, strict=True), 1):
        if np.isnan(place).any():
            continue
        free = (
            offset
            for offset in offsets
            if np.linalg.norm(np.array(taken) - place - offset, axis=1).min() > 9.9
        )
        offset = next(free, offsets[0])
        taken.append(place + offset)
        leader = (
            {"arrowstyle": "-", "linewidth": 0.4, "shrinkA": 0, "color": GREY}
            if np.linalg.norm(offset) > 11
            else None
        )
        axes.annotate(
            str(number),
            point,
            offset,
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=8,
            arrowprops=leader,
        )


def _transfer(results: Results, rows: Sequence[str], fairness: str) -> Figure:
    figure, (axes,) = _panels(1, 1, (8, 0.28 * len(rows) + 1.3))
    validation = [results.validation(label, fairness) for label in rows]
    test = [results.estimate(label, AVERAGE, fairness).mean for label in rows]
    axes.hlines(range(len(rows)), validation, test, color=GREY, linewidth=1)
    axes.plot(validation, range(len(rows)), "o", color=BLUE, markerfacecolor="white", label="validation")
    axes.plot(test, range(len(rows)), "D", color=ORANGE, label="held-out domain")
    axes.set(
        yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.5, -0.5), xlabel=_axis_label(fairness)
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
    figure, (axes,) = _panels(1, 1, (7, 4.2))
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
    axes.set(xlabel=_axis_label(fairness), ylabel="accuracy (%)")
    axes.legend(frameon=False)
    return figure


def _ablations(results: Results, labels: Sequence[str], fairness: str) -> Figure:
    figure, panels = _panels(3, 3, (3.3, 0.4 * len(labels) + 1.1))
    for axes, metric in zip(panels, (fairness, "auc_fair", "acc"), strict=True):
        scale = 100 if metric_named(metric).percent else 1
        means, errors, _ = scale * np.array([results.estimate(label, AVERAGE, metric) for label in labels]).T
        bars = axes.barh(labels, means, xerr=np.nan_to_num(errors), color=[GREY] * (len(labels) - 1) + [BLUE])
        axes.bar_label(bars, fmt="%.1f" if scale > 1 else "%.2f", label_type="center", color="white")
        axes.set_xlabel("accuracy (%)" if metric == "acc" else _axis_label(metric))
        axes.tick_params(labelleft=axes is panels[0])
        axes.invert_yaxis()
    return figure


def _training_curves(results: Results, rows: Sequence[str], fairness: str | None) -> Figure:
    figure, panels = _panels(len(rows), 4, (3.1, 2.4))
    handles = {}
    for axes, label in zip(panels, rows, strict=True):
        choice = results.selected(label)[0]
        steps, validation = (
            choice.run.series["step"],
            np.delete(choice.run.values[:, :, OUT], choice.env, 1).mean(1),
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
