"""The selected models of an experiment, and their means and standard errors over trials."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.errors import UserError, listed, pick
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL, FEW_DOMAINS, several
from domainbed_fair.model_selection import (
    RULES,
    Criterion,
    Selected,
    select_all,
    source_labels,
    source_metric,
)
from domainbed_fair.records.finding import Sweep, find_sweeps, find_together
from domainbed_fair.records.runs import IN, METRIC_INDEX, Run, least_in_cell, measured
from domainbed_fair.reporting.experiments import Experiment, experiments_of, group_by, setting_key
from domainbed_fair.reporting.sampling import sampling_variances

AVERAGE, WORST = "Avg", "Worst"
MAJORITY, TRUE_LABELS = "(majority)", "(true labels)"
SHOWABLE = [*metrics.METRICS, *(f"source_{name}" for name in metrics.METRICS)]
IMBALANCED = 0.8  # the commonest class's share, above which balanced accuracy is shown too
RARE_POSITIVES = 0.9  # and above which average precision is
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
    """Over the trials in which the metric is defined. `stderr` is NaN with one, and `mean` with none."""

    mean: float
    stderr: float
    trials: int


def metric_named(name: str) -> metrics.Metric:
    if name in SHOWABLE:
        return metrics.METRICS[source_metric(name) or name]
    return metrics.Metric(name, "a user's own metric; it is not ranked, and its ± is over trials alone", True)


def title_of(metric: str) -> str:
    title = metric_named(metric).title
    return f"source {title}" if source_metric(metric) else title


def estimate_of(values: Iterable[float]) -> Estimate:
    values = list(values)
    defined = [value for value in values if not math.isnan(value)]
    if (count := len(defined)) < 2:
        return Estimate(defined[0], math.nan, 1) if defined else Estimate(math.nan, math.nan, len(values))
    mean = math.fsum(defined) / count
    variance = math.fsum((value - mean) ** 2 for value in defined) / (count - 1)
    return Estimate(mean, math.sqrt(variance / count), count)


@dataclass(eq=False)
class Results:
    """One experiment under one selection rule."""

    experiment: Experiment
    rule: str
    criterion: Criterion
    level: float = FAIRNESS_LEVEL  # of DP, which the tables hold each domain against
    _domains: dict[tuple[str | None, str], list[int]] = field(default_factory=dict)
    _estimates: dict[tuple[str, int | str, str], Estimate] = field(default_factory=dict)
    _variances: dict[Hashable, dict[str, float]] = field(default_factory=dict)

    @cached_property
    def cells(self) -> dict[str, dict[int, dict[int, Selected]]]:
        """The selected model by row, held-out environment and trial."""
        cells: dict[str, dict[int, dict[int, Selected]]] = {}
        for label, runs in self.experiment.rows.items():
            cells[label] = {env: {} for env in self.envs}
            for trial, group in sorted(group_by(runs, lambda run: run.args["trial_seed"]).items()):
                for env, choice in select_all(group, self.rule, self.criterion).items():
                    cells[label][env][trial] = choice
        return cells

    @cached_property
    def examples(self) -> dict[tuple[int, int], Run]:
        """A run for each held-out environment and trial, in order. The others have the same splits."""
        runs = self.experiment.runs
        return dict(
            sorted({(env, run.args["trial_seed"]): run for run in runs for env in run.tested}.items())
        )

    @cached_property
    def envs(self) -> list[int]:
        """Those that some run tested."""
        return sorted({env for env, _ in self.examples})

    @property
    def has_many_domains(self) -> bool:
        """Then the domains are a sample of those to come, and an average's error is over them."""
        return len(self.envs) > FEW_DOMAINS and self.has_counts

    @cached_property
    def trials(self) -> int:
        """Of the fullest cell."""
        return max((len(cell) for row in self.cells.values() for cell in row.values()), default=0)

    @property
    def tested_on(self) -> str:
        adapted = self.experiment.task == "domain_adaptation"
        return "domains that it adapted to without labels" if adapted else "domains that it never saw"

    def name(self, column: int | str) -> str:
        """A domain never takes the name of the average or the worst."""
        if isinstance(column, str):
            return column
        names = self.experiment.environments
        name = names[column]
        while name in (AVERAGE, WORST) or (name != names[column] and name in names):
            name += " (domain)"
        return name

    def names(self, envs: Iterable[int]) -> str:
        return listed([self.name(env) for env in envs])

    @property
    def is_empty(self) -> bool:
        return not any(cell for row in self.cells.values() for cell in row.values())

    @property
    def has_counts(self) -> bool:
        return self.experiment.example.counts is not None

    @property
    def labels(self) -> list[str]:
        return [*self.cells, MAJORITY, TRUE_LABELS] if self.has_counts else list(self.cells)

    def default_metrics(self) -> list[str]:
        if not self.has_counts:
            return ["acc"]
        labels = self.label_counts.sum((0, 1))
        imposed = self.criterion.fairness_metric
        shown = [imposed, "dp"] if imposed and imposed not in ("dp", "auc_fair") else ["dp", "auc_fair"]
        sought = (runs[0].header.get("fairness") for runs in self.experiment.rows.values())
        shown += [metric for metric in dict.fromkeys(sought) if metric and metric not in shown]
        example, commonest = self.experiment.example, labels.max() / labels.sum()
        if example.rule != Rule():
            shown = [*(metric for metric in shown if metric != "auc_fair"), "precision", "recall"]
            shown += ["selection_rate"] if example.rule.threshold else []
        shown.append("acc")
        if example.rule == Rule() and commonest > IMBALANCED:
            shown.append("balanced_acc")
        if commonest > RARE_POSITIVES and "average_precision" in example.metric_names:
            shown.append("average_precision")
        return shown + self.experiment.own_metrics

    @cached_property
    def label_counts(self) -> np.ndarray:
        """Test rows by held-out environment × group × label. All trials have the same, give or take a row."""
        return np.stack([run.counts[0, env, IN].sum(-1) for env, run in self._testers.items()])  # type: ignore[index]

    @cached_property
    def label_totals(self) -> np.ndarray:
        """The same, by the rows' weights."""
        return np.stack([run.totals[0, env, IN].sum(-1) for env, run in self._testers.items()])  # type: ignore[index]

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

    def domains(self, label: str, metric: str) -> list[int]:
        """Those where the row's figure is defined, which are those that its average and its worst go over."""
        if (label, metric) not in self._domains:
            defined = (env for env in self.envs if not math.isnan(self.estimate(label, env, metric).mean))
            self._domains[label, metric] = list(defined)
        return self._domains[label, metric]

    def by_domain(self, label: str, metric: str) -> list[float]:
        """The row's figures in those domains."""
        return [self.estimate(label, env, metric).mean for env in self.domains(label, metric)]

    def measured_domains(self, metric: str) -> list[int]:
        """Those where any algorithm's figure is defined."""
        if (None, metric) not in self._domains:
            self._domains[None, metric] = sorted(
                {env for row in self.cells for env in self.domains(row, metric)}
            )
        return self._domains[None, metric]

    def estimate(self, label: str, column: int | str, metric: str) -> Estimate:
        """`column` is an environment, AVERAGE or WORST. Those two need every environment's jobs."""
        key = label, column, metric
        if key not in self._estimates:
            if isinstance(column, int):
                self._estimates[key] = estimate_of(self.values(label, column, metric).values())
            else:
                self._estimates[key] = self._over_domains(label, column, metric)
        return self._estimates[key]

    def _over_domains(self, label: str, column: str, metric: str) -> Estimate:
        finished = min(self.estimate(label, env, metric).trials for env in self.envs)
        envs = self._behind(label, column, metric)
        if not finished or not envs:
            return Estimate(math.nan, math.nan, finished)
        cells = [self.estimate(label, env, metric) for env in envs]
        by_env = [self.values(label, env, metric) for env in envs]
        complete = set.intersection(*map(set, by_env))
        over_trials = estimate_of(
            math.fsum(values[trial] for values in by_env) / len(envs) for trial in complete
        )
        mean = math.fsum(cell.mean for cell in cells) / len(envs)
        return Estimate(mean, over_trials.stderr, min(cell.trials for cell in cells))

    def _behind(self, label: str, column: int | str, metric: str) -> list[int]:
        """The environments that a column's figure is the mean of."""
        if isinstance(column, int):
            return [column]
        envs = self.domains(label, metric)
        if column == AVERAGE or not envs:
            return envs
        if metric not in SHOWABLE:  # nobody has said which way a user's metric is worse
            return []
        worst = min if metric_named(metric).higher_is_better else max
        return [worst(envs, key=lambda env: self.estimate(label, env, metric).mean)]

    def error(self, label: str, column: int | str, metric: str) -> float:
        """The standard error over trials and over the drawing of the test rows, as far as each is known."""
        estimate = self.estimate(label, column, metric)
        if math.isnan(estimate.mean) or label not in self.cells:
            return math.nan
        if column == AVERAGE and self.has_many_domains and not source_metric(metric):
            return estimate_of(self.by_domain(label, metric)).stderr
        parts = estimate.stderr**2, self.sampling_variance(label, self._behind(label, column, metric), metric)
        known = [part for part in parts if not math.isnan(part)]
        return math.sqrt(sum(known)) if known else math.nan

    def sampling_variance(self, label: str, envs: Sequence[int], metric: str) -> float:
        """Of the mean over `envs`. Trials share most rows, so more trials do not shrink it."""
        if not self.has_counts or metric not in SHOWABLE:
            return math.nan
        name, by_env = source_metric(metric) or metric, []
        for env in envs:
            choices = list(self.cells[label][env].values())
            by_split, models = [], tuple((choice.run.id, choice.checkpoint) for choice in choices)
            for split in choices[0].splits(metric):
                if (models, split) not in self._variances:
                    counts, totals, sizes = (
                        np.array([getattr(choice.run, name)[choice.checkpoint][split] for choice in choices])
                        for name in ("counts", "totals", "effective")
                    )
                    least = least_in_cell(choices[0].run.header)
                    precision = estimate_of(
                        c.run.metric("average_precision")[c.checkpoint][split] for c in choices
                    )
                    self._variances[models, split] = sampling_variances(
                        counts, least, totals, sizes, precision.mean
                    )
                if any(
                    not math.isnan(choice.run.metric(name)[choice.checkpoint][split]) for choice in choices
                ):
                    by_split.append(self._variances[models, split][name])
            by_env.append(sum(by_split) / len(by_split) ** 2)
        # Held-out domains have their own test rows, but they share their sources.
        return sum(by_env) / len(envs) if source_metric(metric) else sum(by_env) / len(envs) ** 2

    def validation(self, label: str, metric: str) -> float:
        return estimate_of(choice.validation[METRIC_INDEX[metric]] for choice in self.selected(label)).mean

    def csv_rows(self, shown: Sequence[str] = ()) -> list[list[object]]:
        experiment = self.experiment
        start = [experiment.sweep.name, experiment.name, experiment.task, self.rule, self.criterion.name]
        shown = shown or [*experiment.example.metric_names, *experiment.own_metrics]
        columns: list[int | str] = [*self.envs, AVERAGE]
        rows: list[list[object]] = []
        for label, column, metric in itertools.product(self.labels, columns, shown):
            mean, stderr, trials = self.estimate(label, column, metric)
            if trials:
                figures = [None if math.isnan(figure) else figure for figure in (mean, stderr)]
                rows.append([*start, label, self.name(column), metric, *figures, trials])
        return rows

    @cached_property
    def _references(self) -> dict[str, dict[int, dict[str, np.ndarray]]]:
        found: dict[str, dict[int, dict[str, np.ndarray]]] = {MAJORITY: {}, TRUE_LABELS: {}}
        for (env, run), rows, totals in zip(
            self._testers.items(), self.label_counts, self.label_totals, strict=True
        ):
            identity = np.eye(rows.shape[1])
            guess = identity[source_labels(run).argmax()]
            for label, says, auroc in (MAJORITY, guess, 0.5), (TRUE_LABELS, identity, 1.0):
                values = measured(rows[..., None] * says, run.header, totals[..., None] * says)
                shares = totals.sum(0) / (totals.sum() or 1)
                chance = shares[1] if len(shares) == 2 else shares.min()
                defined = ~np.isnan(values["balanced_acc"])
                found[label][env] = values | {
                    "auroc": np.where(defined, auroc, np.nan),
                    "average_precision": np.where(defined, chance if label == MAJORITY else 1.0, np.nan),
                    "auc_fair": 0.5 + values["dp_diff"] / 2,
                }
        return found

    @cached_property
    def _testers(self) -> dict[int, Run]:
        """The first trial's example for each held-out environment."""
        runs: dict[int, Run] = {}
        for (env, _), run in self.examples.items():
            runs.setdefault(env, run)
        return runs


Collected = Sequence[tuple[Sweep, list[Results]]]


def collect(
    input_dirs: Any,
    criterion: Criterion,
    level: float = FAIRNESS_LEVEL,
    rules: Iterable[str] = RULES,
    algorithms: Sequence[str] = (),
) -> Collected:
    """Each sweep's results, for every experiment and rule. `input_dirs` is one folder or several."""
    sweeps = find_together(several(input_dirs), setting_key)
    if algorithms:
        known = {run.algorithm: run for sweep in sweeps for run in sweep.runs}
        wanted = {_label_of(name, known) for name in algorithms}
        for sweep in sweeps:
            sweep.runs = [run for run in sweep.runs if run.algorithm in wanted]
            sweep.plan.skipped = [skip for skip in sweep.plan.skipped if skip["algorithm"] in wanted]
        sweeps = [sweep for sweep in sweeps if sweep.runs]
    return [
        (sweep, [Results(found, rule, criterion, level) for found in experiments_of(sweep) for rule in rules])
        for sweep in sweeps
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
    label = _label_of(
        algorithm, {label: runs[0] for found in experiments for label, runs in found.rows.items()}
    )
    experiments = [found for found in experiments if label in found.rows]
    if len(experiments) > 1:
        places = "; ".join(f"{found.name} in {found.sweep.name}" for found in experiments)
        raise UserError(f"{label} has results in several places ({places}); narrow --input_dir or --dataset")
    return experiments[0], label


def _label_of(algorithm: str, rows: dict[str, Run]) -> str:
    """`FILE.py:Class` means the row of that plug-in, even if a built-in has the class's name."""
    if algorithm in rows:
        return algorithm

    def spec(text: str) -> str:
        return PureWindowsPath(text).name.replace(".py:", ":")

    wanted = "GroupDRO" if algorithm.casefold() == "gdro" else algorithm.rpartition(":")[2]
    if ":" in algorithm:
        launched = (run for run in rows.values() if spec(run.args.get("algorithm", "")) == spec(algorithm))
        wanted = next((run.algorithm for run in launched), wanted)
    return pick("algorithm", wanted, rows)


def csv_rows(collected: Collected, shown: Sequence[str] = ()) -> list[list[object]]:
    """Under CSV_COLUMNS."""
    found = (results for _, all_results in collected for results in all_results if not results.is_empty)
    return [row for results in found for row in results.csv_rows(shown)]
