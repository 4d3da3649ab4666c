import numpy as np
import pytest
import torch
from helpers import prepared, trained, validation, write_table

from domainbed_fair import datasets, hparams_registry, metrics
from domainbed_fair.algorithms import FEDORAPlus
from domainbed_fair.data import augment
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.lib.errors import UserError
from domainbed_fair.optim.optimization import WeightAverage
from domainbed_fair.optim.parity import ParityCorrection, independence_weights
from domainbed_fair.readers import synthetic

SMALL = {"quantile_bins": 8, "batch_size": 128}


@pytest.fixture(scope="module")
def frame():
    return synthetic.biased_frame(30_000)


def by_source(training, metric):
    return [training.records[-1][f"env{env}_out_{metric}"] for env in training.sources]


def test_the_dial_sets_the_dp_of_new_rows_and_costs_accuracy(frame, tmp_path):
    path, levels = write_table(frame, tmp_path), [0, 0.65, 0.85]
    free, *fair = (trained(path, "FEDORAPlus", 400, fairness_level=level, **SMALL) for level in levels)
    assert validation(free, "dp") < 0.6
    for training, level in zip(fair, levels[1:], strict=True):
        assert level <= validation(training, "dp") <= level + 0.15
    assert validation(free, "acc") > validation(fair[0], "acc") > validation(fair[1], "acc") > 0.7


def test_opposite_gaps_in_two_sources_do_not_cancel(frame, tmp_path):
    frame = frame.query("site != 's2'").copy()
    frame.loc[frame["site"] == "s3", "label"] ^= 1
    frame["x2"] += 4 * (frame["site"] == "s3")
    path = write_table(frame, tmp_path)
    each, pooled = (trained(path, "FEDORAPlus", 400, parity_per_domain=on, **SMALL) for on in (True, False))
    assert min(by_source(each, "dp")) > 0.8 and min(by_source(pooled, "dp")) < 0.65


def test_pooling_draws_the_domains_prices_together():
    scores = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    cells = torch.arange(len(scores)) % 4
    scores -= 2.0 * (cells == 0)  # only the first domain has a gap
    logits, chances, differences = torch.stack([0 * scores, scores], 1), torch.eye(4)[cells], []
    for pooling in 0, 0.1, 1:
        correction = ParityCorrection(np.ones((2, 2, 2)), 0.9, 1, pooling)
        for _ in range(300):
            correction.ascend(logits, chances, cells)
        differences.append(correction.prices[0, 1] - correction.prices[2, 1])
    assert differences[0] > differences[1] > differences[2] > 0


def test_more_groups_and_classes(frame, tmp_path):
    label = frame["label"] + (frame["x0"] + frame["x1"] / 3 > 1.5)
    path = write_table(
        frame.assign(label=label, group=frame["group"] + np.where(frame["x3"] > 0, "a", "b")), tmp_path
    )
    free, fair = (trained(path, "FEDORAPlus", 500, fairness_level=level, **SMALL) for level in (0, 0.85))
    assert fair.data.cell_counts.shape == (3, 3, 4)
    assert validation(free, "dp") < 0.5 and validation(fair, "dp") > 0.7


def test_a_rare_label_and_a_rare_group(frame, tmp_path):
    frame = frame.assign(label=(frame["x0"] + frame["x1"] / 3 > 2.2).astype(int))
    path = write_table(frame[(frame["group"] == "m") | (frame["x3"] > 1)], tmp_path)
    free, fair = (trained(path, "FEDORAPlus", 500, fairness_level=level, **SMALL) for level in (0, 0.85))
    assert validation(free, "dp") < 0.3 and validation(fair, "dp") > 0.7 and validation(fair, "acc") > 0.85


@pytest.mark.parametrize("seed", range(5))
def test_with_known_cells_the_correction_meets_its_ratio_and_no_more(seed):
    generator = torch.Generator().manual_seed(seed)
    domains, groups, ratio = 1 + seed % 3, 2 + seed % 2, 0.7 + 0.05 * seed
    cells = torch.randint(domains * groups, (6000,), generator=generator)
    offsets = torch.stack([torch.randperm(groups, generator=generator) for _ in range(domains)]).flatten()
    scores = 2 * torch.randn(len(cells), generator=generator) - 1.5 * offsets[cells]
    logits, chances = torch.stack([0 * scores, scores], 1), torch.eye(domains * groups)[cells]
    correction = ParityCorrection(
        cells.bincount().view(domains, 1, groups).repeat(1, 2, 1).numpy(), ratio, 1, 0
    )
    for _ in range(500):
        correction.ascend(logits, chances, cells)
    for rows in (cells // groups == domain for domain in range(domains)):
        probabilities = correction(logits, chances)[rows].softmax(1)
        found = metrics.evaluate(scores[rows] > 0, probabilities, cells[rows])["dp"]
        assert found == pytest.approx(ratio, abs=0.02)
    assert torch.equal(correction(logits, 0 * chances), logits)


@pytest.mark.parametrize("seed", range(5))
def test_the_weights_make_label_and_group_independent_in_each_domain(seed):
    counts = np.random.default_rng(seed).integers(1, 100, (2, 2 + seed % 2, 2 + seed % 3))
    weighted = counts * independence_weights(counts).numpy()
    given_group = weighted / weighted.sum(1, keepdims=True)
    assert np.allclose(given_group, given_group[..., :1]) and np.allclose(weighted.sum(2), counts.sum(2))


def test_images_of_a_new_hue_are_taken_for_the_synthetic_domain(image_table):
    training = trained(image_table, "FEDORAPlus", 300, precision="float32")
    x, algorithm = training.train.inputs(torch.arange(100)), training.algorithm
    real, turned = (
        algorithm.uncorrected(images)[1].sum(1).mean() for images in (x, augment.turn_hue(x, 0.5))
    )
    assert real > 0.7 and turned < 0.3


def test_the_average_starts_as_the_network_and_then_lags():
    network = torch.nn.Linear(1, 1)
    average = WeightAverage(network, 0.9).train()
    for value in [2.0] * 50 + [3.0]:
        network.weight.data.fill_(value)
        average.follow(network)
    assert average.network.weight.item() == pytest.approx(2.1) and not average.network.training


def test_no_dataset_changes_its_defaults():
    own = set(hparams_registry.default_hparams("FEDORAPlus", "ccMNIST"))
    assert not any(own & set(datasets.get_dataset_class(name).HPARAMS) for name in datasets.DATASETS)


def test_a_level_in_percent_is_refused(table):
    with pytest.raises(UserError, match="fairness_level must be below 1"):
        prepared(table, "FEDORAPlus", fairness_level=85)


def test_too_many_constraints_are_refused():
    usual, huge = (DataInfo((), "table", np.ones(shape)) for shape in [(50, 10, 20), (50, 10, 100)])
    assert FEDORAPlus.unsupported(usual) is None and "at most a million" in FEDORAPlus.unsupported(huge)
