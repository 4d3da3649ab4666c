"""Accuracy and fairness of predictions. A metric that needs an empty cell is None, never 0 or NaN.

With more than two classes, each class is taken against the rest and the worst is reported. No
class is then the positive one, so there is no selection rate.

Figures are exact unless `least_rows` is given. With it, a group that has fewer rows is not compared, nor is a
group's error rate that rests on fewer. A class that has fewer is passed over if two others remain.
Weights make the figures, and plain rows say what is too small.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from domainbed_fair.decisions import Rule
from domainbed_fair.lib.job_args import LEAST_ROWS


@dataclass(frozen=True)
class Metric:
    title: str
    meaning: str
    higher_is_better: bool
    percent: bool = False
    ranked: bool = True  # if not, neither direction is better


METRICS = {
    "acc": Metric("accuracy", "share of correct predictions", True, percent=True),
    "balanced_acc": Metric("balanced accuracy", "mean of the classes' accuracies", True, percent=True),
    "auroc": Metric("AUROC", "area under the ROC curve", True),
    "worst_group_acc": Metric("worst-cell accuracy", "least accuracy of a (group, label) cell", True, True),
    "dp": Metric("DP", "lowest over highest rate of positive predictions among the groups; 1 is fair", True),
    "dp_diff": Metric("DP gap", "highest minus lowest rate of positive predictions; 0 is fair", False),
    "auc_fair": Metric("AUC_fair", "how well the scores tell two groups apart; 0.5 is fair", False),
    "eopp_diff": Metric("EOpp gap", "range of the groups' true-positive rates; 0 is fair", False),
    "eo_diff": Metric("EO gap", "mean of the ranges of true- and false-positive rates; 0 is fair", False),
    "v_acc": Metric("V_acc", "variance of the (group, label) cells' accuracies; 0 is fair", False),
    "eopp_ratio": Metric("EOpp ratio", "lowest over highest true-positive rate of a group; 1 is fair", True),
    "eo_ratio": Metric("EO ratio", "the lower of that ratio and the false-positive rates'; 1 is fair", True),
    "precision": Metric("precision", "share of the positive predictions that are right", True),
    "recall": Metric("recall", "share of the positive rows that are predicted positive", True),
    "selection_rate": Metric("selection rate", "share of positive predictions", True, ranked=False),
    "average_precision": Metric("average precision", "precision, averaged over all recalls", True),
}
NEED_NO_LABEL = ("dp", "dp_diff", "auc_fair", "selection_rate")
FAIRNESS_METRICS = (
    *("dp", "dp_diff", "auc_fair"),
    *("eopp_diff", "eopp_ratio", "eo_diff", "eo_ratio", "v_acc", "worst_group_acc"),
)
SCORE_METRICS = ("auroc", "auc_fair", "average_precision")  # all others follow from the counts


def evaluate(
    y: ArrayLike,
    probabilities: ArrayLike,
    z: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    least_rows: int = 0,
    threshold: float | None = None,
    top: float | None = None,
) -> dict[str, float | None]:
    """Every metric of n labels, n × classes probabilities and n groups. Fairness needs two groups."""
    y, probabilities, z = np.asarray(y), np.asarray(probabilities), np.asarray(z)
    if probabilities.ndim != 2 or probabilities.shape[1] < 2:
        raise ValueError(f"probabilities must be rows × classes, not of shape {probabilities.shape}")
    if not y.shape == z.shape == probabilities.shape[:1]:
        raise ValueError(f"y {y.shape}, probabilities {probabilities.shape} and z {z.shape} differ in rows")
    if not np.isfinite(probabilities).all():
        raise ValueError("probabilities must be finite")
    if not np.isin(y, np.arange(probabilities.shape[1])).all():
        raise ValueError(f"y must count the classes from 0 to {probabilities.shape[1] - 1}")
    if z.dtype.kind == "f" and np.isnan(z).any():
        raise ValueError("z has missing values")
    if weights is not None:
        weights = np.asarray(weights, float)
        if weights.shape != y.shape or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError("weights must be one finite number for each row, and none negative")
        y, probabilities, z, weights = (values[weights > 0] for values in (y, probabilities, z, weights))
    groups, z = np.unique(z, return_inverse=True)
    rule = Rule.checked(threshold, top, probabilities.shape[1])
    rows = Splits(y.astype(np.intp), z, max(len(groups), 2), np.array([len(y)]), weights)
    measured = rows.measure(probabilities, rule.decide(probabilities, weights), least_rows)
    return {name: listed(measured[name])[0] for name in METRICS}


def listed(values: np.ndarray) -> list:
    """As JSON holds them, with None for NaN."""
    undefined = np.isnan(values)
    return (np.where(undefined, np.array(None), values) if undefined.any() else values).tolist()


@dataclass
class Splits:
    """Sets of rows that lie end to end. Each has its own figures, and all are measured at once."""

    y: np.ndarray
    z: np.ndarray  # counts the groups from 0
    num_groups: int
    sizes: np.ndarray  # a split may have no rows
    weights: np.ndarray | None = None  # above 0
    units: np.ndarray | None = None  # whose each row is, as a number from 0

    def __post_init__(self) -> None:
        self.split = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.bounds = np.r_[0, self.sizes.cumsum()]

    def measure(
        self, probabilities: np.ndarray, predicted: np.ndarray, least_rows: int = LEAST_ROWS
    ) -> dict[str, np.ndarray]:
        """By split: every metric, the `counts` and, where there are weights, their `totals`."""
        classes = probabilities.shape[1]
        cells = (self.z * classes + self.y) * classes + predicted
        sums = {"counts": self._sums(cells, (self.num_groups, classes, classes))}
        if self.weights is not None:
            sums["totals"] = self._sums(cells, (self.num_groups, classes, classes), self.weights)
        values = from_counts(sums["counts"], least_rows, totals=sums.get("totals"))
        values |= self.from_scores(probabilities, sums["counts"].sum(-1), least_rows)
        return {name: values[name] for name in METRICS} | sums

    def effective_sizes(self) -> np.ndarray:
        """By split × group: Kish's effective sample size, over the summed weights of the units."""
        cells = self.split * self.num_groups + self.z
        weights = np.ones(len(cells)) if self.weights is None else self.weights
        num_cells = len(self.sizes) * self.num_groups
        if self.units is not None:
            pairs, pair_of_row = np.unique(self.units * num_cells + cells, return_inverse=True)
            cells, weights = pairs % num_cells, np.bincount(pair_of_row, weights)
        total, squares = (np.bincount(cells, values, num_cells) for values in (weights, weights**2))
        return (total**2 / np.where(squares > 0, squares, 1)).reshape(-1, self.num_groups)

    def _sums(
        self, cells: np.ndarray, shape: tuple[int, ...], weights: np.ndarray | None = None
    ) -> np.ndarray:
        """By split × `shape`, for rows that are numbered within `shape`."""
        width = math.prod(shape)
        return np.bincount(self.split * width + cells, weights, len(self.sizes) * width).reshape(-1, *shape)

    @np.errstate(invalid="ignore", divide="ignore")
    def from_scores(
        self, probabilities: np.ndarray, labelled: np.ndarray, least_rows: int
    ) -> dict[str, np.ndarray]:
        """The metrics of rankings, from one sort for each class. `labelled` is split × group × label."""
        classes = np.arange(probabilities.shape[1])[_positive_classes(probabilities.shape[1])]
        common = _common_classes(labelled.sum(1).T, least_rows)[classes]
        compared = labelled.sum(2) >= max(least_rows, 1)
        by_class = [self._of_ranking(probabilities[:, label], label, compared) for label in classes]
        auroc, precision, group_auc = np.stack(by_class, 1)
        return {
            "auroc": auroc.min(0, where=common, initial=1),
            "average_precision": precision.min(0, where=common, initial=1),
            "auc_fair": group_auc.max(0, where=common, initial=0),
        }

    def _of_ranking(self, scores: np.ndarray, label: int, compared: np.ndarray) -> np.ndarray:
        """AUROC, average precision, and the AUC of the two compared groups that lie furthest apart."""
        order, descending = np.empty(len(scores), np.intp), -scores
        for start, end in itertools.pairwise(self.bounds.tolist()):
            order[start:end] = start + descending[start:end].argsort()
        scores, positive, z = scores[order], self.y[order] == label, self.z[order]
        weights = np.ones(len(order)) if self.weights is None else self.weights[order]
        is_new = np.ones(len(order), bool)
        is_new[1:] = (scores[1:] != scores[:-1]) | (self.split[1:] != self.split[:-1])
        ranks = is_new.cumsum() - 1  # tied rows of a split share one
        rank_bounds = np.r_[0, is_new.cumsum()][self.bounds].tolist()

        def ahead(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """For each row, the members' weight at or above it in its split, and that with ties halved."""
            tied = np.bincount(ranks, weights * members).astype(float, copy=False)
            running = np.empty_like(tied)
            for start, end in itertools.pairwise(rank_bounds):  # apart, so no split rounds another's sums
                tied[start:end].cumsum(out=running[start:end])
            return running[ranks], (running - tied / 2)[ranks]

        hits, outranked = ahead(positive)
        negatives, positives = self._sums(positive, (2,), weights).T
        auroc = self._sums(positive, (2,), weights * outranked)[:, 0] / (positives * negatives)
        precisions = hits / (hits + ahead(~positive)[0])
        average_precision = self._sums(positive, (2,), weights * precisions)[:, 1] / positives

        group_auc, totals = np.full(len(self.sizes), np.nan), self._sums(z, (self.num_groups,), weights)
        for group in np.flatnonzero(compared[:, :-1].any(0)):
            wins = self._sums(z, (self.num_groups,), weights * ahead(z == group)[1])
            aucs = np.where(compared & compared[:, [group]], wins / (totals * totals[:, [group]]), np.nan)
            group_auc = np.fmax(group_auc, np.fmax.reduce(np.maximum(aucs, 1 - aucs)[:, group + 1 :], 1))
        return np.stack([auroc, average_precision, group_auc])


@np.errstate(invalid="ignore", divide="ignore")
def from_counts(
    counts: np.ndarray,
    least_rows: int = 0,
    least_in_cell: int | None = None,
    totals: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """The metrics of decisions, for counts of shape … × group × label × prediction. Undefined is NaN.

    `least_in_cell` takes the place of `least_rows` for classes and error rates. `totals` are the summed
    weights of the same rows.
    """
    least_in_cell = least_rows if least_in_cell is None else least_in_cell
    counts = _cells_first(counts)
    totals = counts if totals is None else _cells_first(totals)
    classes, positives = np.arange(counts.shape[1]), _positive_classes(counts.shape[1])
    rows = counts.sum(2)
    group_rows = rows.sum(1, keepdims=True)
    compared, common = group_rows >= max(least_rows, 1), _common_classes(rows.sum(0), least_in_cell)
    large, others_large = rows >= least_in_cell, group_rows - rows >= least_in_cell

    labelled, predicted, correct = totals.sum(2), totals.sum(1), totals[:, classes, classes]
    group_sizes, class_sizes = labelled.sum(1, keepdims=True), labelled.sum(0)
    cell_accuracy, recall = correct / labelled, correct.sum(0) / class_sizes
    low_rate, high_rate = _extremes(predicted / group_sizes, compared)
    low_hits, high_hits = _extremes(cell_accuracy, compared & large)
    false_alarms = (predicted - correct) / (group_sizes - labelled)
    low_alarms, high_alarms = _extremes(false_alarms, compared & others_large)
    selection_rate = predicted.sum(0)[1] / class_sizes.sum(0)
    worst = np.fmax if least_in_cell else np.maximum  # `fmax` passes over a class with too few large cells
    lowest = np.fmin if least_in_cell else np.minimum
    hit_ratios = low_hits / high_hits
    alarm_ratios = np.where(high_alarms == 0, 1, low_alarms / high_alarms)  # no false alarm is no unfairness

    whole_groups = compared & (large | ~common).all(1, keepdims=True)
    cells, enough = whole_groups & common, whole_groups.sum((0, 1)) >= 2
    mean_cell = cell_accuracy.sum((0, 1), where=cells) / cells.sum((0, 1))
    variance = ((cell_accuracy - mean_cell) ** 2).sum((0, 1), where=cells) / cells.sum((0, 1))
    return {
        "acc": correct.sum((0, 1)) / class_sizes.sum(0),
        "balanced_acc": recall.sum(0, where=common) / common.sum(0),
        "worst_group_acc": np.where(enough, cell_accuracy.min((0, 1), where=cells, initial=1), np.nan),
        "dp": np.where(common, low_rate / high_rate, 1)[positives].min(0),
        "dp_diff": np.where(common, high_rate - low_rate, 0)[positives].max(0),
        "eopp_diff": worst.reduce((high_hits - low_hits)[positives]),
        "eo_diff": worst.reduce((high_hits - low_hits + high_alarms - low_alarms)[positives] / 2),
        "eopp_ratio": lowest.reduce(hit_ratios[positives]),
        "eo_ratio": lowest.reduce(np.minimum(hit_ratios, alarm_ratios)[positives]),
        "v_acc": np.where(enough, variance, np.nan),
        "precision": np.where(common, correct.sum(0) / predicted.sum(0), 1)[positives].min(0),
        "recall": np.where(common, recall, 1)[positives].min(0),
        "selection_rate": np.where(len(classes) == 2, selection_rate, np.nan),
    }


@np.errstate(invalid="ignore")
def mean_where_defined(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """As `np.nanmean`, with no warning where nothing is defined."""
    defined = ~np.isnan(values)
    return values.sum(axis, where=defined) / defined.sum(axis)


def accuracy_ceiling(label_counts: np.ndarray, dp: np.ndarray) -> np.ndarray:
    """The best accuracy that any classifier has at a DP ratio, for counts of 2 groups × 2 labels."""
    sizes = label_counts.sum(1)
    (low, low_share), (high, high_share) = sorted(
        zip(label_counts[:, 1] / sizes, sizes / sizes.sum(), strict=True)
    )
    loss = np.minimum(low_share * (dp * high - low), high_share * (high - low / dp))
    return 1 - np.maximum(loss, 0)


def _cells_first(counts: np.ndarray) -> np.ndarray:
    """NumPy sums short leading axes far faster."""
    return np.moveaxis(counts, (-3, -2, -1), (0, 1, 2)).copy()


def _positive_classes(num_classes: int) -> slice:
    return slice(1, 2) if num_classes == 2 else slice(None)


def _common_classes(sizes: np.ndarray, least_rows: int) -> np.ndarray:
    common = sizes >= least_rows
    return common | (common.sum(0) < 2)


def _extremes(rates: np.ndarray, compared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest among the compared groups, of which there must be two."""
    enough = compared.sum(0) >= 2
    low, high = np.where(compared, rates, 1).min(0), np.where(compared, rates, 0).max(0)
    return np.where(enough, low, np.nan), np.where(enough, high, np.nan)
