"""Thresholds, quotas and row weights, from the metrics to the exported model."""

import fairlearn.metrics
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
import torch
from helpers import FOR_IMAGES, NETWORKS, launch, prepared, refusal, succeed, trained, write_table

import domainbed_fair
from domainbed_fair import hparams_registry, metrics
from domainbed_fair.data.batches import Cells
from domainbed_fair.decisions import Rule, threshold_for
from domainbed_fair.readers import synthetic

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def random_rows(seed, rows=400):
    rng = np.random.default_rng(seed)
    y, z = rng.integers(2, size=rows), rng.integers(3, size=rows)
    scores = (0.2 * y + 0.1 * z + 0.6 * rng.random(rows)).round(2)  # with ties
    return y, np.c_[1 - scores, scores], z, rng.lognormal(size=rows)


@pytest.mark.parametrize("seed", range(5))
def test_weighted_metrics_equal_the_references(seed):
    y, probabilities, z, weights = random_rows(seed)
    found, said = metrics.evaluate(y, probabilities, z, weights, threshold=0.4), probabilities[:, 1] >= 0.4
    plain, fair = {"sample_weight": weights}, {"sample_weight": weights, "sensitive_features": z}
    expected = {
        "acc": sklearn.metrics.accuracy_score(y, said, **plain),
        "balanced_acc": sklearn.metrics.balanced_accuracy_score(y, said, **plain),
        "precision": sklearn.metrics.precision_score(y, said, **plain),
        "recall": sklearn.metrics.recall_score(y, said, **plain),
        "auroc": sklearn.metrics.roc_auc_score(y, probabilities[:, 1], **plain),
        "average_precision": sklearn.metrics.average_precision_score(y, probabilities[:, 1], **plain),
        "selection_rate": fairlearn.metrics.selection_rate(y, said, **plain),
        "dp": fairlearn.metrics.demographic_parity_ratio(y, said, **fair),
        "dp_diff": fairlearn.metrics.demographic_parity_difference(y, said, **fair),
        "eopp_diff": fairlearn.metrics.equal_opportunity_difference(y, said, **fair),
        "eo_diff": fairlearn.metrics.equalized_odds_difference(y, said, **fair, agg="mean"),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_a_weight_of_two_is_a_doubled_row(seed):
    y, probabilities, z, _ = random_rows(seed)
    copies = np.random.default_rng(seed).integers(3, size=len(y))
    doubled = metrics.evaluate(*(values.repeat(copies, 0) for values in (y, probabilities, z)))
    assert metrics.evaluate(y, probabilities, z, copies) == pytest.approx(doubled)


def test_the_effective_size_counts_weights_and_units():
    y, z, sizes = np.zeros(6, int), np.zeros(6, int), np.array([6])
    assert metrics.Splits(y, z, 1, sizes, units=np.arange(6) // 3).effective_sizes() == [[2]]
    assert metrics.Splits(y, z, 1, sizes, np.array([5.0, 1, 1, 1, 1, 1])).effective_sizes() == [[100 / 30]]


@pytest.mark.parametrize("seed", range(5))
def test_a_quota_is_filled_in_each_set_by_the_highest_scores(seed):
    _, probabilities, _, _ = random_rows(seed)
    chosen = Rule(top=0.1).decide(probabilities, None, np.array([100, 0, 300])).astype(bool)
    for rows, places in (slice(100), 10), (slice(100, None), 30):
        scores, own = probabilities[rows, 1], chosen[rows]
        assert own.sum() == places and scores[own].min() >= scores[~own].max()
    scores = np.random.default_rng(seed).random(200)
    assert (scores >= threshold_for(0.25, scores)).sum() == 50


def test_rows_are_drawn_in_proportion_to_their_weights():
    weights = torch.tensor([1.0, 5, 3, 1, 2], dtype=torch.double)
    cells = Cells(torch.tensor([0, 2, 0, 2, 2]), 3, torch.Generator().manual_seed(0), weights)
    drawn = cells.draw(torch.tensor([0, 2]).repeat(20_000)).bincount() / 20_000
    assert drawn.tolist() == pytest.approx([1 / 4, 5 / 8, 3 / 4, 1 / 8, 2 / 8], abs=0.015)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """A quarter of the rows have the opposite label, and nearly all the weight."""
    frame = synthetic.biased_frame(4000)
    heavy = np.random.default_rng(1).random(len(frame)) < 0.25
    frame = frame.assign(label=frame["label"] ^ heavy, w=np.where(heavy, 3000, 10))
    return write_table(frame, tmp_path_factory.mktemp("survey"))


@pytest.mark.parametrize(
    "algorithm", ["ERM", "FEDORA_NoT", "FTCS", "FEDORAPlus", "GradientBoosting", "Reweighing"]
)
def test_weights_count_in_training(survey, algorithm):
    assert trained(survey, algorithm, 150, {"weight": "w"}).records[-1]["env0_in_acc"] > 0.6


@pytest.mark.parametrize("algorithm", [name for name in NETWORKS if name not in FOR_IMAGES])
def test_every_network_draws_by_weight(survey, algorithm):
    training = prepared(survey, algorithm, 1, {"weight": "w"}, **short_stage(algorithm))
    heavy, take, seen = training.train.weight > 1, training.train.inputs, []
    training.algorithm.prepare(training.train)
    training.train.inputs = lambda positions: seen.append(heavy[positions]) or take(positions)
    next(training.algorithm.batches(training.train))
    assert torch.cat(seen).float().mean() > 0.9


def short_stage(algorithm):
    return (
        {"pretrain_steps": 2}
        if "pretrain_steps" in hparams_registry.default_hparams(algorithm, "Adult")
        else {}
    )


def test_a_learner_that_takes_no_weights_says_so(survey, tmp_path):
    neighbours = "sklearn.neighbors:KNeighborsClassifier"
    text = succeed(*launch(survey, tmp_path, "--weight", "w", "--algorithms", "ERM", "Fairlearn", neighbours))
    assert text.count("it cannot use --weight") == 2 and "4 jobs" in text


def test_weighted_figures_survive_a_pack_and_reach_predict(survey, tmp_path):
    succeed(*launch(survey, tmp_path / "s", "--weight", "w", "--steps", 101, "--checkpoint_freq", 50))
    before = domainbed_fair.results(tmp_path / "s")
    model = domainbed_fair.export(tmp_path / "s", "ERM", tmp_path / "m.safetensors", test_env="s0")
    succeed("sweep", "pack", "--output_dir", tmp_path / "s")
    packed = domainbed_fair.results(tmp_path / "s" / "packed.jsonl.xz")
    pd.testing.assert_frame_equal(packed.drop(columns="sweep"), before.drop(columns="sweep"))
    rows = pd.read_csv(survey)
    expected = sklearn.metrics.accuracy_score(
        rows["label"], model.predict(rows)["prediction"], sample_weight=rows["w"]
    )
    assert model.evaluate(rows)["acc"] == pytest.approx(expected)
    assert model.evaluate(rows, top=0.1)["selection_rate"] == pytest.approx(0.1, abs=1e-3)
    assert model.predict(rows.assign(w=None)).equals(model.predict(rows))


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """3% are positive, and no row is likelier positive than not."""
    frame, rng = synthetic.biased_frame(12_000), np.random.default_rng(2)
    frame["label"] = (rng.random(len(frame)) < 0.3 * (frame["x0"] > 1.28)).astype(int)
    return write_table(frame, tmp_path_factory.mktemp("rare"))


@pytest.mark.parametrize("rule", [["--top", 0.1], ["--threshold", 0.1]])
def test_rare_positives_get_a_useful_answer(rare, rule, tmp_path):
    succeed(*launch(rare, tmp_path, "--steps", 301, "--checkpoint_freq", 100, *rule))
    found = domainbed_fair.results(tmp_path).query("selection == 'training_domain' and algorithm == 'ERM'")
    average = found.query("test_env == 'Avg'").set_index("metric")["mean"]
    assert average["precision"] > 0.2 and average["recall"] > 0.7
    text = succeed("collect_results", "--input_dir", tmp_path).partition("leave-one")[0]
    assert "precision  recall" in text and "blind guess" not in text

    model = domainbed_fair.export(tmp_path, "ERM", tmp_path / "m.safetensors", test_env="s0")
    rows = pd.read_csv(rare)
    scores = model.predict(rows)
    assert scores["prediction"].equals((scores["probability_1"] >= model.info["threshold"]).astype(int))
    best = scores["probability_1"].argmax()
    assert model.predict(rows.iloc[[best]])["prediction"].tolist() == [1]
    assert model.predict(rows, top=0.02)["prediction"].sum() == 240
    if rule[0] == "--top":
        assert found.query("metric == 'selection_rate'")["mean"].tolist() == pytest.approx(
            [0.1] * 5, abs=1e-3
        )
        assert scores["prediction"][rows["site"] != "s0"].mean() == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--top", 10], "between 0 and 1"),
        (["--threshold", "nan"], "between 0 and 1"),
        (["--top", 0.1, "--threshold", 0.2], "give one"),
        (["--top", 0.1, "--label", "kind0"], "need two classes"),
    ],
)
def test_bad_rules(table, tmp_path, flags, cause):
    assert cause in refusal(*launch(table, tmp_path, *flags))
