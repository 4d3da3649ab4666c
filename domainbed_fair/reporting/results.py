"""The selected models of an experiment, and their means and standard errors over trials."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.lib.errors import UserError, pick
from domainbed_fair.model_selection import RULES, Criterion, Selected, majority_class, select
from domainbed_fair.records.finding import Sweep, find_sweeps
from domainbed_fair.records.runs import IN, METRIC_INDEX, Run
from domainbed_fair.reporting.experiments import Experiment, experiments_of

AVERAGE, WORST = "Avg", "Worst"
MAJORITY, TRUE_LABELS = "(majority)", "(true labels)"
SHOWABLE = [*metrics.METRICS, *(f"source_{name}" for name in metrics.METRICS)]
CSV_COLUMNS = [
    "sweep",
    "dataset",
    "task",
    "selection",
    "criterion",
    "algorithm",
    "test_env",
    "metric",
    "mean",
    "stderr",
    "n_trials",
]


class Estimate(NamedTuple):
    """`mean` is NaN if the metric is undefined in any trial, and `stderr` with a single trial."""

    mean: float
    stderr: float
    trials: int


def metric_named(name: str) -> metrics.Metric:
    return metrics.METRICS[name.removeprefix("source_")]


def estimate_of(values: Sequence[float]) -> Estimate:
    count = len(values)
    mean = math.fsum(values) / count if count else math.nan
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1) if count > 1 else math.nan
    return Estimate(mean, math.sqrt(variance / max(count, 1)), count)


@dataclass
class Results:
    """One experiment under one selection rule."""

    experiment: Experiment
    rule: str
    criterion: Criterion

    @cached_property
    def cells(self) -> dict[str, dict[int, dict[int, Selected]]]:
        """The selected model by row, held-out environment and trial."""
        cells: dict[str, dict[int, dict[int, Selected]]] = {}
        for label, runs in self.experiment.rows.items():
            groups = collections.defaultdict(list)
            for run in runs:
                for env in run.args["test_envs"]:
                    groups[env, run.args["trial_seed"]].append(run)
            cells[label] = {env: {} for env in self.envs}
            for (env, trial), group in sorted(groups.items()):
                if selected := select(group, env, self.rule, self.criterion):
                    cells[label][env][trial] = selected
        return cells

    @cached_property
    def envs(self) -> list[int]:
        """Those that some run held out alone."""
        held_out = (run.args["test_envs"] for runs in self.experiment.rows.values() for run in runs)
        return sorted({envs[0] for envs in held_out if len(envs) == 1})

    @property
    def is_empty(self) -> bool:
        return not any(cell for row in self.cells.values() for cell in row.values())

    @property
    def has_counts(self) -> bool:
        return self.experiment.example.counts is not None

    @property
    def labels(self) -> list[str]:
        return [*self.cells, *([MAJORITY, TRUE_LABELS] if self.has_counts else [])]

    def default_metrics(self) -> list[str]:
        if not self.has_counts:
            return ["acc"]
        labels = self.label_counts.sum((0, 1))
        imposed = self.criterion.fairness_metric
        fairness = [imposed, "dp"] if imposed and imposed not in ("dp", "auc_fair") else ["dp", "auc_fair"]
        return [*fairness, "acc", *["balanced_acc"] * bool(labels.max() > 0.8 * labels.sum())]

    @cached_property
    def label_counts(self) -> np.ndarray:
        """Test rows by held-out environment × group × label. All trials have the same, give or take a row."""
        return np.stack([self._run_holding_out(env).counts[0, env, IN].sum(-1) for env in self.envs])  # type: ignore[index]

    def selected(self, label: str) -> list[Selected]:
        return [selected for cell in self.cells.get(label, {}).values() for selected in cell.values()]

    def criterion_of(self, label: str) -> str:
        if label not in self.cells:
            return ""
        return self.criterion.metric_for(self.experiment.rows[label][0]) or "acc"

    def values(self, label: str, env: int, metric: str) -> dict[int, float]:
        """By trial."""
        if label in self.cells:
            return {trial: selected.value(metric) for trial, selected in self.cells[label][env].items()}
        return {0: float(self._references[label][env].get(metric, math.nan))}

    def estimate(self, label: str, column: int | str, metric: str) -> Estimate:
        """`column` is an environment, AVERAGE or WORST. Those two need every environment."""
        if isinstance(column, int):
            return estimate_of(list(self.values(label, column, metric).values()))
        by_env = [self.values(label, env, metric) for env in self.envs]
        cells = [estimate_of(list(values.values())) for values in by_env]
        if not all(by_env) or any(math.isnan(cell.mean) for cell in cells):
            return Estimate(math.nan, math.nan, min(cell.trials for cell in cells))
        if column == WORST:
            return (min if metric_named(metric).higher_is_better else max)(cells, key=lambda cell: cell.mean)
        complete = set.intersection(*map(set, by_env))
        over_trials = estimate_of(
            [math.fsum(values[trial] for values in by_env) / len(cells) for trial in complete]
        )
        mean = math.fsum(cell.mean for cell in cells) / len(cells)
        return Estimate(mean, over_trials.stderr, min(cell.trials for cell in cells))

    def validation(self, label: str, metric: str) -> float:
        values = [selected.validation[METRIC_INDEX[metric]] for selected in self.selected(label)]
        return estimate_of(values).mean

    def csv_rows(self, shown: Sequence[str] = ()) -> list[list[object]]:
        experiment, names = self.experiment, self.experiment.environments
        start = [experiment.sweep.name, experiment.name, experiment.task, self.rule, self.criterion.name]
        rows = []
        for label in self.labels:
            for column in [*self.envs, AVERAGE]:
                for metric in shown or (metrics.METRICS if self.has_counts else ["acc"]):
                    mean, stderr, trials = self.estimate(label, column, metric)  # type: ignore[arg-type]
                    figures = [None if math.isnan(figure) else figure for figure in (mean, stderr)]
                    place = names[column] if isinstance(column, int) else column
                    rows += [[*start, label, place, metric, *figures, trials]] * bool(trials)
        return rows

    @cached_property
    def _references(self) -> dict[str, dict[int, dict[str, np.ndarray]]]:
        found: dict[str, dict[int, dict[str, np.ndarray]]] = {MAJORITY: {}, TRUE_LABELS: {}}
        for env, labels in zip(self.envs, self.label_counts, strict=True):
            identity = np.eye(labels.shape[1])
            guess = identity[majority_class(self._run_holding_out(env), env)]
            majority, truth = (metrics.from_counts(labels[..., None] * says) for says in (guess, identity))
            found[MAJORITY][env] = majority | {"auroc": np.array(0.5), "auc_fair": 0.5 + majority["dp_diff"]}
            found[TRUE_LABELS][env] = truth | {"auroc": np.array(1.0), "auc_fair": 0.5 + truth["dp_diff"] / 2}
        return found

    def _run_holding_out(self, env: int) -> Run:
        runs = (
            run for runs in self.experiment.rows.values() for run in runs if run.args["test_envs"] == [env]
        )
        return min(runs, key=lambda run: run.args["trial_seed"])


def collect(input_dir: str | Path, criterion: Criterion) -> list[tuple[Sweep, list[Results]]]:
    """Each sweep's results, for every experiment and rule."""
    return [
        (
            sweep,
            [Results(experiment, rule, criterion) for experiment in experiments_of(sweep) for rule in RULES],
        )
        for sweep in find_sweeps(input_dir)
    ]


def find_row(input_dir: str | Path, dataset: str | None, algorithm: str) -> tuple[Experiment, str]:
    """The one experiment and row that the names mean."""
    experiments = [experiment for sweep in find_sweeps(input_dir) for experiment in experiments_of(sweep)]
    if not experiments:
        raise UserError(f"no job beneath {input_dir} has finished")
    if dataset:
        names = {name for found in experiments for name in (found.name, found.example.dataset)}
        name = pick(
            "dataset", dataset if dataset in names else Path(dataset).name.split(".")[0], sorted(names)
        )
        experiments = [found for found in experiments if name in (found.name, found.example.dataset)]
    wanted = "GroupDRO" if algorithm.casefold() == "gdro" else algorithm.rpartition(":")[2]
    label = pick("algorithm", wanted, {label: None for found in experiments for label in found.rows})
    experiments = [found for found in experiments if label in found.rows]
    if len(experiments) > 1:
        places = "; ".join(f"{found.name} in {found.sweep.name}" for found in experiments)
        raise UserError(f"{label} has results in several places ({places}); narrow --input_dir or --dataset")
    return experiments[0], label


def csv_rows(
    collected: Sequence[tuple[Sweep, list[Results]]], shown: Sequence[str] = ()
) -> list[list[object]]:
    """Under CSV_COLUMNS."""
    found = (results for _, all_results in collected for results in all_results if not results.is_empty)
    return [row for results in found for row in results.csv_rows(shown)]
