"""Accuracy and fairness of predictions. A metric that needs an empty cell is None, never 0 or NaN.

With more than two classes, each class is taken against the rest and the worst is reported.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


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


def evaluate(y: ArrayLike, probabilities: ArrayLike, z: ArrayLike) -> dict[str, float | None]:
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
    y, num_groups = y.astype(np.intp), max(len(groups), 2)
    values = from_counts(count(y, probabilities, z, num_groups)) | from_scores(
        y, probabilities, z, num_groups
    )
    return {name: None if np.isnan(values[name]) else float(values[name]) for name in METRICS}


def count(y: np.ndarray, probabilities: np.ndarray, z: np.ndarray, num_groups: int) -> np.ndarray:
    """Rows by group × label × prediction."""
    classes = probabilities.shape[1]
    predicted = probabilities[:, 1] > probabilities[:, 0] if classes == 2 else probabilities.argmax(1)
    cells = (z * classes + y) * classes + predicted
    return np.bincount(cells, minlength=num_groups * classes**2).reshape(num_groups, classes, classes)


@np.errstate(invalid="ignore", divide="ignore")
def from_counts(counts: np.ndarray) -> dict[str, np.ndarray]:
    """The metrics of decisions, for counts of shape … × group × label × prediction. Undefined is NaN."""
    positives = _positive_classes(counts.shape[-1])
    labelled, predicted = counts.sum(-1), counts.sum(-2)
    correct = counts.diagonal(axis1=-2, axis2=-1)
    group_sizes = labelled.sum(-1, keepdims=True)
    present = group_sizes > 0
    compared = present | (present.sum(-2, keepdims=True) < 2)  # with one group, the empty ones give NaN

    def extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest among the groups."""
        return values.min(-2, where=compared, initial=1), values.max(-2, where=compared, initial=0)

    cell_accuracy = correct / labelled
    low_rate, high_rate = extremes((predicted / group_sizes)[..., positives])
    low_hits, high_hits = extremes(cell_accuracy)
    low_alarms, high_alarms = extremes((predicted - correct) / (group_sizes - labelled))
    return {
        "acc": correct.sum((-2, -1)) / labelled.sum((-2, -1)),
        "balanced_acc": (correct.sum(-2) / labelled.sum(-2)).mean(-1),
        "worst_group_acc": low_hits.min(-1),
        "dp": (low_rate / high_rate).min(-1),
        "dp_diff": (high_rate - low_rate).max(-1),
        "eopp_diff": (high_hits - low_hits)[..., positives].max(-1),
        "eo_diff": ((high_hits - low_hits + high_alarms - low_alarms) / 2)[..., positives].max(-1),
        "v_acc": cell_accuracy.var((-2, -1), where=compared),
    }


@np.errstate(invalid="ignore", divide="ignore")
def from_scores(
    y: np.ndarray, probabilities: np.ndarray, z: np.ndarray, num_groups: int
) -> dict[str, np.ndarray]:
    """The two metrics of rankings, from one sort for each class. Undefined is NaN."""
    aurocs, group_aucs = [], []
    for positive in range(probabilities.shape[1])[_positive_classes(probabilities.shape[1])]:
        scores = np.ascontiguousarray(probabilities[:, positive])
        order = scores.argsort()
        ranks = np.zeros(len(scores), np.intp)  # of the sorted scores; ties share one
        np.cumsum(np.diff(scores[order]) != 0, out=ranks[1:])
        aurocs.append(_pairwise_auc(ranks, (y[order] == positive).astype(np.intp), 2)[0, 1])
        # A pair with an absent group is NaN, which `fmax` passes over.
        pairs = _pairwise_auc(ranks, z[order], num_groups)[np.triu_indices(num_groups, 1)]
        group_aucs.append(np.fmax.reduce(np.maximum(pairs, 1 - pairs)))
    return {"auroc": np.min(aurocs), "auc_fair": np.max(group_aucs)}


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


def _pairwise_auc(ranks: np.ndarray, sets: np.ndarray, num_sets: int) -> np.ndarray:
    """At [a, b] for a < b, the chance that a row of set b outranks one of set a; a tie counts half."""
    wins = np.zeros((num_sets, num_sets))
    for lower in range(num_sets - 1):
        tied = np.bincount(ranks, weights=sets == lower)
        wins[lower] = np.bincount(sets, weights=(tied.cumsum() - tied / 2)[ranks], minlength=num_sets)
    sizes = np.bincount(sets, minlength=num_sets)
    return wins / np.outer(sizes, sizes)
