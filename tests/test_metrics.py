import itertools

import fairlearn.metrics as fair
import numpy as np
import pytest
import sklearn.metrics as sk
from helpers import measure

from domainbed_fair import metrics


def random_case(seed, classes, groups):
    """Every cell is filled, and rounding makes ties."""
    rng = np.random.default_rng(seed)
    y, z = np.tile(list(itertools.product(range(classes), range(groups))), (3, 1)).T
    y, z = np.r_[y, rng.integers(classes, size=300)], np.r_[z, rng.integers(groups, size=300)]
    scores = np.exp(
        rng.normal(size=(len(y), classes)) + np.eye(classes)[y] + z[:, None] * rng.random(classes)
    )
    return y, (scores / scores.sum(1, keepdims=True)).round(2), z


def reference(y, probabilities, z):
    predicted, classes = probabilities.argmax(1), probabilities.shape[1]
    cells = [np.mean(predicted[(y == k) & (z == g)] == k) for k in range(classes) for g in np.unique(z)]
    by_class = []
    for k in [1] if classes == 2 else range(classes):
        given = {
            "y_true": (y == k).astype(int),
            "y_pred": (predicted == k).astype(int),
            "sensitive_features": z,
        }
        pairs = (np.isin(z, pair) for pair in itertools.combinations(np.unique(z), 2))
        aucs = [sk.roc_auc_score(z[rows] == z[rows].max(), probabilities[rows, k]) for rows in pairs]
        by_class.append(
            {
                "auroc": sk.roc_auc_score(y == k, probabilities[:, k]),
                "dp": fair.demographic_parity_ratio(**given),
                "dp_diff": fair.demographic_parity_difference(**given),
                "auc_fair": max(max(auc, 1 - auc) for auc in aucs),
                "eopp_diff": fair.equal_opportunity_difference(**given),
                "eo_diff": fair.equalized_odds_difference(**given, agg="mean"),
                "eopp_ratio": fair.equal_opportunity_ratio(**given),
                "eo_ratio": fair.equalized_odds_ratio(**given),
                "precision": sk.precision_score(y == k, predicted == k),
                "recall": sk.recall_score(y == k, predicted == k),
                "average_precision": sk.average_precision_score(y == k, probabilities[:, k]),
            }
        )
    return {
        "acc": sk.accuracy_score(y, predicted),
        "balanced_acc": sk.balanced_accuracy_score(y, predicted),
        "worst_group_acc": min(cells),
        "v_acc": np.var(cells),
        "selection_rate": predicted.mean() if classes == 2 else None,
        **{
            n: (min if metrics.METRICS[n].higher_is_better else max)(row[n] for row in by_class)
            for n in by_class[0]
        },
    }


@pytest.mark.parametrize(("classes", "groups"), [(2, 2), (2, 5), (3, 2), (4, 3)])
@pytest.mark.parametrize("seed", range(4))
def test_equal_to_fairlearn_and_scikit_learn(seed, classes, groups):
    case = random_case(seed, classes, groups)
    assert metrics.evaluate(*case) == pytest.approx(reference(*case))


@pytest.mark.parametrize("seed", range(10))
def test_neither_row_order_nor_group_names_matter(seed):
    y, probabilities, z = random_case(seed, 2, 3)
    order = np.random.default_rng(seed).permutation(len(y))
    renamed = np.array(["c", "a", "b"])[z]
    expected = metrics.evaluate(y, probabilities, z)
    assert metrics.evaluate(y[order], probabilities[order], renamed[order]) == pytest.approx(expected)


def evaluate(y, scores, z):
    return metrics.evaluate(y, np.c_[1 - np.array(scores), scores], z)


def test_nobody_predicted_positive():
    assert evaluate([0, 1, 0, 1], [0.2] * 4, [0, 0, 1, 1]) == {
        "acc": 0.5,
        "balanced_acc": 0.5,
        "auroc": 0.5,
        "worst_group_acc": 0,
        "dp": None,
        "dp_diff": 0,
        "auc_fair": 0.5,
        "eopp_diff": 0,
        "eo_diff": 0,
        "eopp_ratio": None,
        "eo_ratio": None,
        "precision": None,
        "recall": 0,
        "selection_rate": 0,
        "average_precision": 0.5,
        "v_acc": 0.25,
    }


def test_opposite_gaps_do_not_cancel():
    found = evaluate([0, 1, 0, 1], [0.1, 0.9, 0.9, 0.1], [0, 0, 1, 1])
    assert (found["dp"], found["eopp_diff"], found["eo_diff"]) == (1, 1, 1)


def test_an_empty_cell_is_undefined_only_where_it_is_needed():
    found = evaluate([0, 1, 0, 0], [0.1, 0.9, 0.2, 0.3], [0, 0, 1, 1])
    assert {name for name, value in found.items() if value is None} == {
        "worst_group_acc",
        "eopp_diff",
        "eopp_ratio",
        "eo_diff",
        "eo_ratio",
        "v_acc",
    }
    assert (found["dp"], found["dp_diff"], found["auc_fair"]) == (0, 0.5, 0.5)


def test_one_group_leaves_fairness_undefined():
    found = evaluate([0, 1, 0, 1], [0.1, 0.9, 0.2, 0.8], [0, 0, 0, 0])
    assert {name for name, value in found.items() if value is None} == set(metrics.FAIRNESS_METRICS)


def test_a_group_with_no_rows_is_not_compared():
    y, probabilities, z = random_case(0, 2, 2)
    assert {name: measure(y, probabilities, 2 * z, 4)[name] for name in metrics.METRICS} == pytest.approx(
        metrics.evaluate(y, probabilities, z)
    )


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("seed", range(5))
def test_under_least_rows_a_few_odd_rows_change_no_fairness_figure(seed, classes):
    y, probabilities, z = (np.concatenate([part] * 2) for part in random_case(seed, classes, 2))
    expected = metrics.evaluate(y, probabilities, z)
    assert metrics.evaluate(y, probabilities, z, least_rows=20) == expected
    odd = np.r_[y, 0, 1, 1], np.r_[probabilities, np.eye(classes)[[0, 0, 0]]], np.r_[z, 2, 2, 2]
    found = metrics.evaluate(*odd, least_rows=20)
    assert all(found[name] == pytest.approx(expected[name]) for name in metrics.FAIRNESS_METRICS)
    assert metrics.evaluate(*odd)["dp"] == 0


def test_under_least_rows_a_stray_class_blanks_nothing():
    y, probabilities, z = random_case(0, 2, 2)
    y[:2] = 2
    found = metrics.evaluate(y, np.c_[probabilities, np.zeros(len(y))], z, least_rows=20)
    of_two = metrics.evaluate(y[2:], probabilities[2:], z[2:])
    for name in "precision", "recall", "average_precision":  # of three classes, they are the worst one's
        assert found.pop(name) <= of_two.pop(name) + 0.06
    assert found == pytest.approx(of_two | {"selection_rate": None}, abs=0.06)


def test_one_class():
    found = evaluate([1, 1], [0.9, 0.1], [0, 1])
    assert (found["acc"], found["auroc"], found["balanced_acc"], found["eopp_diff"]) == (0.5, None, None, 1)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (([0, 1], [0.1, 0.9], [0, 1]), "probabilities"),
        (([0, 2], np.eye(2), [0, 1]), "y must"),
        (([0, 1], np.eye(2), [0]), "differ in rows"),
        (([0, 1], np.eye(2), [0, np.nan]), "z has missing"),
        (([0, 1], np.eye(2) * np.nan, [0, 1]), "finite"),
    ],
)
def test_errors_name_the_argument(arguments, named):
    with pytest.raises(ValueError, match=named):
        metrics.evaluate(*arguments)


@pytest.mark.parametrize("seed", range(5))
def test_no_classifier_is_above_the_ceiling(seed):
    labels = np.random.default_rng(seed).integers(1, 12, size=(2, 2))
    flips = itertools.product(*(range(count + 1) for count in labels.ravel()))
    positives = np.array(list(flips)).reshape(-1, 2, 2)
    found = metrics.from_counts(np.stack([labels - positives, positives], -1))
    defined = found["dp"] > 0
    slack = metrics.accuracy_ceiling(labels, found["dp"][defined]) - found["acc"][defined]
    assert slack.min() == pytest.approx(0, abs=1e-12)
