"""What the tables say, in a form that text, Markdown, LaTeX and HTML all render."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from domainbed_fair.lib.errors import pick
from domainbed_fair.model_selection import RULES, source_metric
from domainbed_fair.reporting import notes
from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.marks import CONSTANT, MARKS, NO_GAIN, Marks
from domainbed_fair.reporting.results import (
    AVERAGE,
    MAJORITY,
    SHOWABLE,
    TRUE_LABELS,
    WORST,
    Results,
    metric_named,
    title_of,
)


@dataclass(frozen=True)
class Figure:
    text: str
    rank: int = 0  # 1 for the column's best, 2 for the second best


@dataclass(frozen=True)
class Cell:
    figures: Sequence[Figure]
    marks: str = ""

    @classmethod
    def of(cls, text: str) -> "Cell":
        return cls([Figure(text)])


@dataclass
class Grid:
    title: str
    header: list[str] = field(default_factory=list)
    rows: list[list[Cell]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    label_columns: int = 1  # repeated when a wide table is cut into blocks


def formatted(value: float, metric: str, sign: str = "") -> str:
    if math.isnan(value):
        return "n/a"
    if metric not in SHOWABLE:
        return f"{value:{sign}.4g}"
    if metric_named(metric).percent:
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign}.{4 if metric.endswith('v_acc') else 3 if metric.endswith('_diff') else 2}f}"


def with_error(results: Results, label: str, column: int | str, metric: str) -> str:
    text, error = (
        formatted(results.estimate(label, column, metric).mean, metric),
        results.error(label, column, metric),
    )
    if math.isnan(error):
        return text
    shown = formatted(error, metric) if metric in SHOWABLE else f"{error:.2g}"
    if error and not float(shown):  # rounding must not make a figure look certain
        shown = f"{shown[:-1]}1"
    return f"{text}±{re.sub(r'^0(?=...)', '', shown)}"


def legend(shown: Sequence[str], with_references: bool) -> list[str]:
    lines = []
    for metric in shown:
        unit = ", in percent" if metric_named(metric).percent else ""
        rows = ", on the sources' validation rows" if source_metric(metric) else ""
        lines.append(f"{title_of(metric)}: {metric_named(metric).meaning}{unit}{rows}")
    over = "the test rows and, if there are several, the trials" if with_references else "trials"
    lines += [
        f"Each column is a held-out domain. ± is the standard error over {over}; n/a is undefined.",
        "The column 'by' is the validation metric that chose the row's hyperparameters and checkpoint.",
    ]
    if with_references:
        lines.append(f"{MAJORITY} always predicts the sources' commonest class; {TRUE_LABELS} never errs.")
    return lines


def results_grid(results: Results, shown: Sequence[str]) -> Grid:
    title = f"{results.experiment.name}, selected by {RULES[results.rule]}"
    if results.is_empty:
        return Grid(title, notes=[f"No table: {notes.why_empty(results, None)}."])
    labels = [label for label in results.labels if label not in results.cells or results.selected(label)]
    grid = Grid(f"{title}: {' / '.join(map(title_of, shown))}", ["Algorithm", "by"])
    grid.rows = [[Cell.of(label), Cell.of(results.criterion_of(label))] for label in labels]
    setting = [_counted(results.trials, "trial"), results.experiment.setting]
    draws = [sorted({choice.draws for choice in results.selected(label)}) for label in labels]
    if len(numbers := {number for row in draws for number in row}) == 1:
        setting.insert(1, _counted(numbers.pop(), "draw"))
    else:
        grid.header.append("draws")
        for row, own in zip(grid.rows, draws, strict=True):
            row.append(Cell.of(f"{own[0]}-{own[-1]}" if len(own) > 1 else "".join(map(str, own))))
    grid.label_columns = len(grid.header)

    marks = Marks(results)
    columns: list[int | str] = [*results.envs, AVERAGE, WORST] if len(results.envs) > 1 else [*results.envs]
    for column in columns:
        grid.header.append(results.name(column))
        ranks = {metric: _ranks(results, marks, column, metric) for metric in shown}
        for row, label in zip(grid.rows, labels, strict=True):
            if not results.estimate(label, column, "acc").trials:
                row.append(Cell.of("-"))
                continue
            figures = [
                Figure(with_error(results, label, column, metric), ranks[metric].get(label, 0))
                for metric in shown
            ]
            row.append(Cell(figures, marks.of(label, column, shown)))
    grid.notes = [f"{'; '.join(setting)}.", *notes.on_the_data(results, shown)]
    grid.notes += [*_meanings(grid), *notes.on_the_rows(results)]
    return grid


def baseline_of(results: Results, given: str | None) -> str | None:
    if given:
        known = dict.fromkeys(results.cells) | dict.fromkeys(results.experiment.sweep.plan.versions)
        given = pick("baseline", given, known)
    label = given or "ERM"
    return label if label in results.cells and len(results.cells) > 1 and not results.is_empty else None


def comparison_grid(results: Results, shown: Sequence[str], baseline: str) -> Grid:
    comparison = Comparison(results, baseline)
    compared = [metric for metric in shown if metric in SHOWABLE] or ["acc"]
    grid = Grid(
        f"{results.experiment.name}: difference from {baseline}, averaged over held-out domains",
        ["Algorithm", *map(title_of, compared)],
    )
    for label in (label for label in results.cells if label != baseline):
        marks = [mark for mark in comparison.marks.of(label, AVERAGE, []) if mark in (CONSTANT, NO_GAIN)]
        grid.rows.append([Cell([Figure(label)], "".join(marks))])
        for metric in compared:
            mean, low, high, verdict = comparison.difference(label, metric)
            interval = (
                "" if math.isnan(low) else f" ({formatted(low, metric, '+')}, {formatted(high, metric, '+')})"
            )
            grid.rows[-1].append(Cell.of(f"{formatted(mean, metric, '+')}{interval} {verdict}"))
    grid.notes = [
        f"Selected by {RULES[results.rule]}. In brackets, the 95% interval over trials and test rows. "
        "A domain counts where both figures are defined.",
        *_meanings(grid),
    ]
    return grid


def _ranks(results: Results, marks: Marks, column: int | str, metric: str) -> dict[str, int]:
    """Figures that print alike share a rank."""
    if metric not in SHOWABLE:
        return {}
    shown = {
        label: formatted(results.estimate(label, column, metric).mean, metric)
        for label in results.cells
        if not marks.objection(label, column, metric)
    }
    order = sorted(set(shown.values()) - {"n/a"}, key=float, reverse=metric_named(metric).higher_is_better)
    top = order[: min(2, len(results.cells) - 1)]
    return {label: top.index(text) + 1 for label, text in shown.items() if text in top}


def _meanings(grid: Grid) -> list[str]:
    used = {mark for row in grid.rows for cell in row for mark in cell.marks}
    return [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
