"""What the tables say, in a form that text, Markdown, LaTeX and HTML all render."""

import collections
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from domainbed_fair.lib.errors import pick
from domainbed_fair.metrics import FAIRNESS_METRICS
from domainbed_fair.model_selection import RULES, Selected
from domainbed_fair.reporting.comparison import FEW_ROWS, Comparison
from domainbed_fair.reporting.results import (
    AVERAGE,
    MAJORITY,
    TRUE_LABELS,
    WORST,
    Estimate,
    Results,
    metric_named,
)

MARKS = {
    "*": f"a group has fewer than {FEW_ROWS} predicted positives, so the fairness figure is shaky",
    "!": "the selected model predicts one class only",
    "~": "no candidate clearly beat the majority predictor, so balanced accuracy selected",
    "?": "the fairness metric is undefined on the validation rows, so accuracy selected",
    "<": "fewer trials than other cells",
}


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


def title_of(metric: str) -> str:
    return "source " * metric.startswith("source_") + metric_named(metric).title


def formatted(value: float, metric: str, sign: str = "") -> str:
    if math.isnan(value):
        return "n/a"
    if metric_named(metric).percent:
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign}.{4 if metric.endswith('v_acc') else 3 if metric.endswith('_diff') else 2}f}"


def legend(shown: Sequence[str], with_references: bool) -> list[str]:
    lines = [
        f"{title_of(metric)}: {metric_named(metric).meaning}"
        + ", in percent" * metric_named(metric).percent
        + ", on the sources' validation rows" * metric.startswith("source_")
        for metric in shown
    ]
    lines.append("Each column is a held-out domain. ± is the standard error over trials; n/a is undefined.")
    lines.append(
        "The column 'by' is the validation metric that chose the row's hyperparameters and checkpoint."
    )
    references = f"{MAJORITY} always predicts the sources' commonest class; {TRUE_LABELS} never errs."
    return lines + [references] * with_references


def results_grid(results: Results, shown: Sequence[str]) -> Grid:
    experiment = results.experiment
    title = f"{experiment.name}, selected by {RULES[results.rule]}"
    if results.is_empty:
        return Grid(title, notes=[f"No table: {_why_empty(results, None)}."])
    columns: list[int | str] = [*results.envs, *[AVERAGE, WORST] * (len(results.envs) > 1)]
    names = [experiment.environments[column] if isinstance(column, int) else column for column in columns]
    grid = Grid(f"{title}: {' / '.join(map(title_of, shown))}", ["Algorithm", "by", *names], label_columns=2)
    labels = [label for label in results.labels if label not in results.cells or results.selected(label)]
    grid.rows = [[Cell.of(label), Cell.of(results.criterion_of(label))] for label in labels]
    most_trials = max(len(cell) for row in results.cells.values() for cell in row.values())
    for column in columns:
        figures = [_figures(results, column, metric) for metric in shown]
        for row, label in zip(grid.rows, labels, strict=True):
            if not results.estimate(label, column, "acc").trials:
                row.append(Cell.of("-"))
                continue
            cell = results.cells.get(label, {}).get(column) if isinstance(column, int) else None
            marks = _marks(list(cell.values()), shown, most_trials) if cell else ""
            row.append(Cell([by_label[label] for by_label in figures], marks))

    used = {mark for row in grid.rows for cell in row for mark in cell.marks}
    grid.notes = [f"{most_trials} trial{'s' * (most_trials > 1)}; {experiment.setting}."]
    grid.notes += [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]
    grid.notes += _missing(results)
    for label in results.cells:
        if failed := sum(
            bool(choice.run.header.get("first_stage_failed")) for choice in results.selected(label)
        ):
            grid.notes.append(
                f"{label}: T missed a quality check in {failed} of {len(results.selected(label))} runs."
            )
    skipped = (
        skip for skip in experiment.sweep.plan.skipped if skip["dataset"] == experiment.example.dataset
    )
    grid.notes += [
        f"{skip['algorithm']} was skipped: it {skip['reason']}."
        for skip in skipped
        if skip["algorithm"] not in results.cells
    ]
    return grid


def _missing(results: Results) -> list[str]:
    """One note for all the rows that lack the same domains for the same reason."""
    lacking = collections.defaultdict(list)
    for label, by_env in results.cells.items():
        if empty := [results.experiment.environments[env] for env, cell in by_env.items() if not cell]:
            lacking[f"{', '.join(empty)}: {_why_empty(results, label)}"].append(label)
    return [
        f"- {', '.join(labels)} {'has' if len(labels) == 1 else 'have'} no result for {what}."
        for what, labels in lacking.items()
    ]


def baseline_of(results: Results, given: str | None) -> str | None:
    if given:
        known = dict.fromkeys(results.cells) | dict.fromkeys(results.experiment.sweep.plan.versions)
        given = pick("baseline", given, known)
    label = given or "ERM"
    return label if label in results.cells and len(results.cells) > 1 and not results.is_empty else None


def comparison_grid(results: Results, shown: Sequence[str], baseline: str) -> Grid:
    comparison = Comparison(results, baseline)
    grid = Grid(
        f"{results.experiment.name}: difference from {baseline}, averaged over held-out domains",
        ["Algorithm", *map(title_of, shown)],
        notes=[
            f"Selected by {RULES[results.rule]}. In brackets, the 95% interval over trials and test rows."
        ],
    )
    for label in (label for label in results.cells if label != baseline):
        grid.rows.append([Cell.of(label)])
        for metric in shown:
            mean, low, high, verdict = comparison.difference(label, metric)
            interval = (
                "" if math.isnan(low) else f" ({formatted(low, metric, '+')}, {formatted(high, metric, '+')})"
            )
            grid.rows[-1].append(Cell.of(f"{formatted(mean, metric, '+')}{interval} {verdict}"))
    return grid


def _figures(results: Results, column: int | str, metric: str) -> dict[str, Figure]:
    estimates = {label: results.estimate(label, column, metric) for label in results.labels}
    shown = {label: formatted(estimates[label].mean, metric) for label in results.cells}
    order = sorted(set(shown.values()) - {"n/a"}, key=float, reverse=metric_named(metric).higher_is_better)
    ranks = {text: rank for rank, text in enumerate(order[: min(2, len(results.cells) - 1)], 1)}
    return {
        label: Figure(_with_error(estimate, metric, column != WORST), ranks.get(shown.get(label, ""), 0))
        for label, estimate in estimates.items()
    }


def _with_error(estimate: Estimate, metric: str, show_error: bool) -> str:
    text = formatted(estimate.mean, metric)
    if math.isnan(estimate.stderr) or not show_error:
        return text
    return f"{text}±{re.sub(r'^0(?=...)', '', formatted(estimate.stderr, metric))}"


def _marks(selected: list[Selected], shown: Sequence[str], most_trials: int) -> str:
    counts = [choice.test_counts for choice in selected if choice.test_counts is not None]
    positives = [count.sum(1)[:, 1:] if count.shape[-1] == 2 else count.sum(1) for count in counts]
    applies = {
        "*": any(metric in FAIRNESS_METRICS for metric in shown)
        and any(p.min() < FEW_ROWS for p in positives),
        "!": any(choice.constant for choice in selected)
        or any((count.sum((0, 1)) > 0).sum() < 2 for count in counts),
        "~": any(choice.by_balanced_accuracy for choice in selected),
        "?": any(choice.unmeasured for choice in selected),
        "<": len(selected) < most_trials,
    }
    return "".join(mark for mark in MARKS if applies[mark])


def _why_empty(results: Results, label: str | None) -> str:
    experiment = results.experiment
    algorithm = experiment.rows[label][0].algorithm if label else None
    if results.rule != "leave_one_out" or not results.envs:
        return "no job that holds out that domain alone has finished; `sweep launch` runs it"
    if len(experiment.environments) < 3:
        return "this rule needs three domains"
    for skip in experiment.sweep.plan.skipped:
        if (skip["dataset"], skip["algorithm"]) == (experiment.example.dataset, algorithm):
            return f"it {skip['reason']}"
    return "this rule needs the paired runs; `sweep launch` without --single_test_envs adds them"
