"""One table across datasets: mean ranks, their critical difference, and each algorithm's hypervolume."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from domainbed_fair.metrics import mean_where_defined
from domainbed_fair.model_selection import blind_guess
from domainbed_fair.records.runs import IN, OUT, Run
from domainbed_fair.reporting.experiments import group_by
from domainbed_fair.reporting.results import AVERAGE, Results
from domainbed_fair.reporting.tables import Cell, Figure, Grid, formatted

RANKED = {"dp": "DP", "acc": "accuracy", "hypervolume": "hypervolume"}


@dataclass
class Across:
    """The algorithms that all these experiments have."""

    experiments: list[Results]
    labels: list[str]

    def __post_init__(self) -> None:
        self.values = {
            metric: np.array(
                [[_mean(results, label, metric) for results in self.experiments] for label in self.labels]
            )
            for metric in RANKED
        }

    def mean_ranks(self, metric: str) -> np.ndarray:
        """1 is the best. Ties share their ranks, and what is undefined comes last."""
        values = np.nan_to_num(self.values[metric], nan=-1)
        ahead, level = (values[:, None] < values).sum(1), (values[:, None] == values).sum(1)
        return (ahead + (level + 1) / 2).mean(1)

    @property
    def critical_difference(self) -> float:
        """Nemenyi's, at 5% (Demšar, 2006)."""
        from scipy.stats import studentized_range  # slow to import

        count = len(self.labels)
        return studentized_range.ppf(0.95, count, np.inf) * math.sqrt(
            count * (count + 1) / (12 * len(self.experiments))
        )

    def grid(self, by_dataset: bool = True) -> Grid:
        names = names_apart(self.experiments)
        grid = Grid(
            f"Across {len(names)} experiments",
            ["Algorithm", *(f"rank by {title}" for title in RANKED.values())],
        )
        grid.header += ["hypervolume", *(names if by_dataset else [])]
        ranks = np.array([self.mean_ranks(metric) for metric in RANKED])
        for row in np.argsort(ranks[-1], kind="stable"):
            volume = mean_where_defined(self.values["hypervolume"][row])
            texts = [
                self.labels[row],
                *(f"{rank:.1f}" for rank in ranks[:, row]),
                formatted(float(volume), "acc"),
            ]
            pairs = zip(self.values["dp"][row], self.values["acc"][row], strict=True)
            cells = [Cell([Figure(formatted(dp, "dp")), Figure(formatted(acc, "acc"))]) for dp, acc in pairs]
            grid.rows.append([*map(Cell.of, texts), *(cells if by_dataset else [])])
        grid.notes = [
            f"Ranks are means over {', '.join(names)}; 1 is the best. The hypervolume is the area under an "
            "algorithm's trade-off: points of accuracy over a blind guess, times DP."
            + (" An experiment's cell is DP / accuracy." if by_dataset else "")
        ]
        return grid


def across(all_results: Sequence[Results]) -> list[Across]:
    """One for each protocol and task. An experiment must have most of the largest one's algorithms."""
    settings = collections.defaultdict(list)
    for results in all_results:
        if results.has_counts and not results.is_empty:
            settings[results.experiment.example.header.get("protocol"), results.experiment.task].append(
                results
            )
    found = []
    for members in settings.values():
        rows = [
            [label for label in results.cells if not math.isnan(_mean(results, label, "acc"))]
            for results in members
        ]
        largest = max(rows, key=len)
        kept = [index for index, own in enumerate(rows) if 2 * len({*own} & {*largest}) > len(largest)]
        labels = [label for label in largest if all(label in rows[index] for index in kept)]
        if len(kept) > 1 and len(labels) > 1:
            found.append(Across([members[index] for index in kept], labels))
    return found


def names_apart(all_results: Sequence[Results]) -> list[str]:
    """Experiments of one name, such as a table's with two kinds of group, also get their sweeps'."""
    experiments = [results.experiment for results in all_results]
    counts = collections.Counter(experiment.name for experiment in experiments)
    return [found.name_and_place if counts[found.name] > 1 else found.name for found in experiments]


def hypervolume(results: Results, label: str) -> float:
    """Of the test figures of the candidates unbeaten on validation; a mean over domains and trials."""
    volumes = []
    jobs = [run for run in results.experiment.rows[label] if run.tested]
    for runs in group_by(jobs, lambda run: (run.args["trial_seed"], *run.tested)).values():
        if "frontier" not in runs[0].header:
            validation = [
                [mean_where_defined(run.metric(name)[:, run.sources, OUT], 1) for name in ("dp", "acc")]
                for run in runs
            ]
            front = _front(np.hstack(validation))
        for env in runs[0].tested:
            if "frontier" in runs[0].header:
                tested = [run.header["frontier"].get(f"env{env}", {"dp": [], "acc": []}) for run in runs]
                points = np.hstack([np.array([own["dp"], own["acc"]], float) for own in tested])
            else:
                points = np.hstack(
                    [[run.metric(name)[:, env, IN] for name in ("dp", "acc")] for run in runs]
                )[:, front]
            volumes.append(area_under(points[0], points[1] - _blind_accuracy(runs[0], env)))
    return float(np.mean(volumes)) if volumes else math.nan


def area_under(ratios: np.ndarray, gains: np.ndarray) -> float:
    """Of the union of the rectangles from (0, 0) to each point."""
    ratios, gains = np.nan_to_num(ratios), np.nan_to_num(gains).clip(0)
    order = np.argsort(-ratios)
    return float(-np.diff(ratios[order], append=0) @ np.maximum.accumulate(gains[order]))


def _front(points: np.ndarray) -> np.ndarray:
    ratios, accuracies = np.nan_to_num(points)
    order = np.lexsort((-accuracies, -ratios))
    return order[np.diff(np.maximum.accumulate(accuracies[order]), prepend=-1) > 0]


def _blind_accuracy(run: Run, env: int) -> float:
    assert run.totals is not None
    labels = run.totals[0, env, IN].sum((0, 2))
    return float(labels @ blind_guess(run) / (labels.sum() or 1))


def _mean(results: Results, label: str, metric: str) -> float:
    return (
        hypervolume(results, label)
        if metric == "hypervolume"
        else results.estimate(label, AVERAGE, metric).mean
    )
