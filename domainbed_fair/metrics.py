"""Accuracy and fairness of predictions. A metric that needs an empty cell is None, never 0 or NaN.

With more than two classes, each class is taken against the rest and the worst is reported.

Figures are exact unless `least_rows` is given. With it, a group that has fewer rows is not compared, nor is a
group's error rate that rests on fewer. A class that has fewer is passed over if two others remain.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from domainbed_fair.lib.job_args import LEAST_ROWS


@dataclass(frozen=True)
class Metric:
    title: str
    meaning: str
    higher_is_better: bool
    percent: bool = False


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
}
FAIRNESS_METRICS = ("dp", "dp_diff", "auc_fair", "eopp_diff", "eo_diff", "v_acc", "worst_group_acc")
SCORE_METRICS = ("auroc", "auc_fair")  # all others follow from the counts


def evaluate(
    y: ArrayLike, probabilities: ArrayLike, z: ArrayLike, least_rows: int = 0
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
    groups, z = np.unique(z, return_inverse=True)
    entry = measure(y.astype(np.intp), probabilities, z, max(len(groups), 2), least_rows)
    return {name: entry[name] for name in METRICS}


def measure(
    y: np.ndarray, probabilities: np.ndarray, z: np.ndarray, num_groups: int, least_rows: int = LEAST_ROWS
) -> dict[str, Any]:
    """What a record says about one split: every metric, and the `counts`. Groups are numbered from 0."""
    counts = count(y, probabilities, z, num_groups)
    values = from_counts(counts, least_rows) | from_scores(y, probabilities, z, num_groups, least_rows)
    figures = {name: None if np.isnan(values[name]) else float(values[name]) for name in METRICS}
    return figures | {"counts": counts.tolist()}


def count(y: np.ndarray, probabilities: np.ndarray, z: np.ndarray, num_groups: int) -> np.ndarray:
    """Rows by group × label × prediction."""
    classes = probabilities.shape[1]
    predicted = probabilities[:, 1] > probabilities[:, 0] if classes == 2 else probabilities.argmax(1)
    cells = (z * classes + y) * classes + predicted
    return np.bincount(cells, minlength=num_groups * classes**2).reshape(num_groups, classes, classes)


@np.errstate(invalid="ignore", divide="ignore")
def from_counts(
    counts: np.ndarray, least_rows: int = 0, least_in_cell: int | None = None
) -> dict[str, np.ndarray]:
    """The metrics of decisions, for counts of shape … × group × label × prediction. Undefined is NaN.

    `least_in_cell` takes the place of `least_rows` for classes and error rates.
    """
    least_in_cell = least_rows if least_in_cell is None else least_in_cell
    counts = np.moveaxis(counts, (-3, -2, -1), (0, 1, 2)).copy()  # NumPy sums short leading axes far faster
    classes = np.arange(counts.shape[1])
    labelled, predicted, correct = counts.sum(2), counts.sum(1), counts[:, classes, classes]
    group_sizes, class_sizes = labelled.sum(1, keepdims=True), labelled.sum(0)
    compared, common = group_sizes >= max(least_rows, 1), _common_classes(class_sizes, least_in_cell)
    positives, others = _positive_classes(len(classes)), group_sizes - labelled

    cell_accuracy, large = correct / labelled, labelled >= least_in_cell
    low_rate, high_rate = _extremes(predicted / group_sizes, compared)
    low_hits, high_hits = _extremes(cell_accuracy, compared & large)
    low_alarms, high_alarms = _extremes((predicted - correct) / others, compared & (others >= least_in_cell))
    worst = np.fmax if least_in_cell else np.maximum  # `fmax` passes over a class with too few large cells

    whole_groups = compared & (large | ~common).all(1, keepdims=True)
    cells, enough = whole_groups & common, whole_groups.sum((0, 1)) >= 2
    mean_cell = cell_accuracy.sum((0, 1), where=cells) / cells.sum((0, 1))
    variance = ((cell_accuracy - mean_cell) ** 2).sum((0, 1), where=cells) / cells.sum((0, 1))
    return {
        "acc": correct.sum((0, 1)) / class_sizes.sum(0),
        "balanced_acc": (correct.sum(0) / class_sizes).mean(0, where=common),
        "worst_group_acc": np.where(enough, cell_accuracy.min((0, 1), where=cells, initial=1), np.nan),
        "dp": np.where(common, low_rate / high_rate, 1)[positives].min(0),
        "dp_diff": np.where(common, high_rate - low_rate, 0)[positives].max(0),
        "eopp_diff": worst.reduce((high_hits - low_hits)[positives]),
        "eo_diff": worst.reduce((high_hits - low_hits + high_alarms - low_alarms)[positives] / 2),
        "v_acc": np.where(enough, variance, np.nan),
    }


@np.errstate(invalid="ignore", divide="ignore")
def from_scores(
    y: np.ndarray, probabilities: np.ndarray, z: np.ndarray, num_groups: int, least_rows: int = 0
) -> dict[str, np.ndarray]:
    """The two metrics of rankings, from one sort for each class. Undefined is NaN."""
    classes = probabilities.shape[1]
    positives = _positive_classes(classes)
    common = _common_classes(np.bincount(y, minlength=classes), least_rows)
    compared = np.bincount(z, minlength=num_groups) >= max(least_rows, 1)
    compared_pairs = np.triu(np.outer(compared, compared), 1)
    aurocs, group_aucs = [], []
    for positive in np.arange(classes)[positives][common[positives]]:
        scores = np.ascontiguousarray(probabilities[:, positive])
        order = scores.argsort()
        ranks = np.zeros(len(scores), np.intp)  # of the sorted scores; ties share one
        np.cumsum(np.diff(scores[order]) != 0, out=ranks[1:])
        aurocs.append(_pairwise_auc(ranks, (y[order] == positive).astype(np.intp), 2)[0, 1])
        pairs = _pairwise_auc(ranks, z[order], num_groups)[compared_pairs]
        group_aucs.append(np.maximum(pairs, 1 - pairs).max() if len(pairs) else np.nan)
    return {"auroc": np.min(aurocs), "auc_fair": np.max(group_aucs)}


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


def _pairwise_auc(ranks: np.ndarray, sets: np.ndarray, num_sets: int) -> np.ndarray:
    """At [a, b] for a < b, the chance that a row of set b outranks one of set a; a tie counts half."""
    wins = np.zeros((num_sets, num_sets))
    for lower in range(num_sets - 1):
        tied = np.bincount(ranks, weights=sets == lower)
        wins[lower] = np.bincount(sets, weights=(tied.cumsum() - tied / 2)[ranks], minlength=num_sets)
    sizes = np.bincount(sets, minlength=num_sets)
    return wins / np.outer(sizes, sizes)
