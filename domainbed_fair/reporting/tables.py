"""What the tables say, in a form that text, Markdown, LaTeX and HTML all render."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from domainbed_fair.lib.errors import pick
from domainbed_fair.lib.job_args import FEW_DOMAINS
from domainbed_fair.model_selection import RULES, source_metric
from domainbed_fair.reporting import levels, notes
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
from domainbed_fair.reporting.sampling import margin_of, share_interval

DP_IN_WORDS = (
    "DP, or demographic parity, is the lowest group's rate of positive decisions over the highest group's."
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
    def of(cls, text: str) -> Cell:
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


def metric_meanings(shown: Sequence[str]) -> list[str]:
    lines = []
    for metric in shown:
        unit = ", in percent" if metric_named(metric).percent else ""
        rows = ", on the sources' validation rows" if source_metric(metric) else ""
        lines.append(f"{title_of(metric)}: {metric_named(metric).meaning}{unit}{rows}")
    return lines


def legend(shown: Sequence[str], with_references: bool) -> list[str]:
    lines = metric_meanings(shown)
    over = "the test rows and, if there are several, the trials" if with_references else "trials"
    lines += [
        f"Figures are of held-out domains. ± is the standard error over {over}; n/a is undefined.",
        "The column 'by' is the validation metric that chose the row's hyperparameters and checkpoint.",
    ]
    if with_references:
        lines.append(f"{MAJORITY} always predicts the sources' commonest class; {TRUE_LABELS} never errs.")
    return lines


def results_grid(results: Results, shown: Sequence[str]) -> Grid:
    title = f"{results.experiment.name}, selected by {RULES[results.rule]}"
    if results.is_empty:
        return Grid(title, notes=[f"No table: {notes.why_empty(results, None)}."])
    labels = _labels(results)
    grid = Grid(f"{title}: {' / '.join(map(title_of, shown))}", ["Algorithm", "by"])
    grid.rows = [[Cell.of(label), Cell.of(results.criterion_of(label))] for label in labels]
    if draws := _draws_column(results, labels):
        grid.header.append("draws")
        for row, cell in zip(grid.rows, draws, strict=True):
            row.append(cell)
    grid.label_columns = len(grid.header)

    marks = Marks(results)
    if results.has_many_domains:
        grid.title = f"{title}: {len(results.envs)} held-out domains"
        columns = _columns_over_domains(results, marks, labels, shown)
    else:
        shown_envs: list[int | str] = [*results.envs]
        if len(shown_envs) > 1:
            shown_envs += [AVERAGE, WORST]
        columns = {
            results.name(column): _column(results, marks, labels, column, shown) for column in shown_envs
        }
    grid.header += columns
    for row, *cells in zip(grid.rows, *columns.values(), strict=True):
        row += cells
    grid.notes = [f"{setting_of(results)}.", *notes.on_the_data(results, shown)]
    if results.has_many_domains:
        grid.notes.append("In brackets are 95% intervals, for which the domains are the sample.")
    grid.notes += [*mark_meanings(grid), *notes.on_the_rows(results)]
    grid.notes += levels.sentences(results) if results.rule == "training_domain" else []
    return grid


def summary_rows(
    results: Results, marks: Marks, labels: Sequence[str], shown: Sequence[str], by_domain: bool
) -> tuple[list[str], list[list[Cell]]]:
    """The header and the rows of a short table. `by_domain` adds a column for each of a few domains."""
    columns = {"Algorithm": [Cell.of(label) for label in labels]}
    if draws := _draws_column(results, labels):
        columns["draws"] = draws
    columns |= _columns_over_domains(results, marks, labels, shown)
    if by_domain and 1 < len(results.envs) <= FEW_DOMAINS:
        for env in results.envs:
            cells = _column(results, marks, labels, env, shown[:1], _bare)
            columns[f"{title_of(shown[0])}: {results.name(env)}"] = [Cell(cell.figures) for cell in cells]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def setting_of(results: Results) -> str:
    draws = {choice.draws for label in results.cells for choice in results.selected(label)}
    counts = [_counted(results.trials, "trial"), *([_counted(min(draws), "draw")] if len(draws) == 1 else [])]
    return "; ".join([*counts, results.experiment.setting])


def _draws_column(results: Results, labels: Sequence[str]) -> list[Cell]:
    """Empty if every cell was chosen from as many."""
    draws = [sorted({choice.draws for choice in results.selected(label)}) for label in labels]
    if len({number for own in draws for number in own}) < 2:
        return []
    return [Cell.of(f"{own[0]}-{own[-1]}" if len(own) > 1 else "".join(map(str, own))) for own in draws]


def domains_grid(results: Results, shown: Sequence[str]) -> Grid:
    """What the table of many domains leaves out: a row for each."""
    labels, marks = _labels(results), Marks(results)
    grid = Grid(" / ".join(map(title_of, shown)), ["Held out", *labels])
    for env in results.envs:
        grid.rows.append([Cell.of(results.name(env)), *_column(results, marks, labels, env, shown)])
    grid.notes = mark_meanings(grid)
    return grid


def _labels(results: Results) -> list[str]:
    return [label for label in results.labels if label not in results.cells or results.selected(label)]


def _column(
    results: Results,
    marks: Marks,
    labels: Sequence[str],
    column: int | str,
    shown: Sequence[str],
    write: Callable[[Results, str, int | str, str], str] = with_error,
) -> list[Cell]:
    ranks = {metric: _ranks(results, marks, column, metric) for metric in shown}
    return [
        Cell(
            [Figure(write(results, label, column, metric), ranks[metric].get(label, 0)) for metric in shown],
            marks.of(label, column, shown),
        )
        if results.estimate(label, column, "acc").trials
        else Cell.of("-")
        for label in labels
    ]


def _columns_over_domains(
    results: Results, marks: Marks, labels: Sequence[str], shown: Sequence[str]
) -> dict[str, list[Cell]]:
    columns = {}
    for metric in shown:
        cells = _column(
            results,
            marks,
            labels,
            AVERAGE,
            [metric],
            _with_interval if results.has_many_domains else with_error,
        )
        columns[title_of(metric)] = cells if metric == shown[0] else [Cell(cell.figures) for cell in cells]
    if len(results.envs) < 2:
        return columns
    worst = [metric for metric in shown if metric in (shown[0], "acc")]
    cells = _column(results, marks, labels, WORST, worst, _bare)
    columns[f"{WORST} {' / '.join(map(title_of, worst))}"] = [Cell(cell.figures) for cell in cells]
    if results.has_many_domains:
        columns[f"DP of {results.level:g} or more"] = [
            Cell.of(_share_at_level(results, row)) for row in labels
        ]
    return columns


def _bare(results: Results, label: str, column: int | str, metric: str) -> str:
    return formatted(results.estimate(label, column, metric).mean, metric)


def _with_interval(results: Results, label: str, column: int | str, metric: str) -> str:
    mean = results.estimate(label, column, metric).mean
    margin = margin_of(results.error(label, column, metric), len(results.domains(label, metric)) - 1)
    if math.isnan(margin):
        return formatted(mean, metric)
    return (
        f"{formatted(mean, metric)} ({formatted(mean - margin, metric)}, {formatted(mean + margin, metric)})"
    )


def _share_at_level(results: Results, label: str) -> str:
    if not (ratios := results.by_domain(label, "dp")) or math.isnan(
        results.estimate(label, AVERAGE, "dp").mean
    ):
        return "n/a"
    met = sum(ratio >= results.level for ratio in ratios)
    low, high = share_interval(met, len(ratios))
    return f"{met / len(ratios):.0%} ({100 * low:.0f}, {100 * high:.0f})"


def baseline_of(results: Results, given: str | None) -> str | None:
    if given:
        known = dict.fromkeys(results.cells) | dict.fromkeys(results.experiment.sweep.plan.versions)
        given = pick("baseline", given, known)
    label = given or "ERM"
    return label if label in results.cells and len(results.cells) > 1 and not results.is_empty else None


def comparison_grid(results: Results, shown: Sequence[str], baseline: str) -> Grid:
    comparison = Comparison(results, baseline)
    compared = [metric for metric in shown if metric in SHOWABLE and metric_named(metric).ranked] or ["acc"]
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
    sample = "domains" if results.has_many_domains else "trials and test rows"
    grid.notes = [
        f"Selected by {RULES[results.rule]}. In brackets, the 95% interval over {sample}. "
        "A domain counts where both figures are defined.",
        *mark_meanings(grid),
    ]
    return grid


def _ranks(results: Results, marks: Marks, column: int | str, metric: str) -> dict[str, int]:
    """Figures that print alike share a rank."""
    if metric not in SHOWABLE or not metric_named(metric).ranked:
        return {}
    shown = {
        label: formatted(results.estimate(label, column, metric).mean, metric)
        for label in results.cells
        if not marks.objection(label, column, metric)
    }
    order = sorted(set(shown.values()) - {"n/a"}, key=float, reverse=metric_named(metric).higher_is_better)
    top = order[: min(2, len(results.cells) - 1)]
    return {label: top.index(text) + 1 for label, text in shown.items() if text in top}


def mark_meanings(grid: Grid) -> list[str]:
    used = {mark for row in grid.rows for cell in row for mark in cell.marks}
    return [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def level_in_words(level: float) -> str:
    return "0.8, the four-fifths rule" if level == 0.8 else f"{level:g}"
