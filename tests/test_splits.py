import numpy as np
import pytest
import torch
from helpers import prepared, trained, validation, weights, write_table

from domainbed_fair import networks
from domainbed_fair.data import inputs
from domainbed_fair.data.encoding import TableEncoding
from domainbed_fair.data.samples import Column, Samples
from domainbed_fair.data.splits import split_environment
from domainbed_fair.readers import synthetic


@pytest.mark.parametrize("seed", range(25))
def test_splits_partition_the_domain_and_stratify(seed):
    rng = np.random.default_rng(seed)
    rows, fraction = rng.integers(60, 500), rng.uniform(0.1, 0.5)
    y, z, domain = (
        rng.choice(3, rows, p=[0.8, 0.15, 0.05]),
        rng.integers(2, size=rows),
        rng.integers(2, size=rows),
    )
    samples = Samples(np.empty(0), y, z, domain, tuple("abc"), tuple("fm"), tuple("01"))
    split = split_environment(samples, 1, seed, fraction, 0.3)
    assert sorted([*split.inside, *split.outside, *split.unlabeled]) == list(np.flatnonzero(domain == 1))
    excess = samples.cell_counts(split.outside)[1] - fraction * samples.cell_counts()[1]
    assert np.abs(excess).max() < 1 and np.abs(excess.sum(1)).max() < 1
    assert set(split.outside) != set(split_environment(samples, 1, seed + 1, fraction).outside)


def test_splits_depend_on_the_trial_seed_alone(table):
    first, second = (
        prepared(table, "ERM"),
        prepared(table, "IRM", flags={"seed": 9, "hparams_seed": 2, "test_envs": [3]}),
    )
    assert all(
        np.array_equal(a.inside, b.inside) for a, b in zip(first.rows.splits, second.rows.splits, strict=True)
    )


def test_a_domain_smaller_than_the_batch(tmp_path):
    frame = synthetic.biased_frame(400)
    path = write_table(frame[(frame["site"] != "s1") | (frame.index < 80)], tmp_path)
    assert trained(path, "ERM", 5, batch_size=64).records[-1]["epoch"] == 4 * 64 / 16


def test_class_balanced_batches(tmp_path):
    frame = synthetic.biased_frame(2000).assign(label=lambda frame: frame["x0"] > 1.2)
    training = prepared(write_table(frame, tmp_path), "ERM", batch_size=1000, class_balanced=True)
    batch = next(training.algorithm.batches(training.train))
    assert [y.float().mean() for _, y in batch] == pytest.approx([0.5] * 3, abs=0.05)
    assert batch.domain.tolist() == sorted(list(range(3)) * 1000)


@pytest.mark.parametrize("seed", range(5))
def test_the_featurizer_sees_piecewise_linear_encodings(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.exponential(size=5000) * (rng.random(5000) < 0.1), rng.integers(4, size=5000)].astype(
        np.float32
    )
    columns = Column("mostly zero"), Column("coarse")
    encoding = TableEncoding.fit(x, np.arange(4000), columns, 8)
    expanded = networks.PiecewiseLinear(encoding)(torch.from_numpy(encoding.encode(x, columns)[0])).view(
        5000, 2, -1
    )
    assert encoding.numeric[0].bins >= 7
    for index, numeric in enumerate(encoding.numeric):
        edges = np.array(numeric.edges)
        expected = ((x[:, index, None] - edges[:-1]) / np.diff(edges)).clip(0, 1)
        assert np.allclose(expanded[:, index, : numeric.bins], expected, atol=1e-4)


def test_large_tables_are_expanded_for_each_batch_to_the_same_inputs(table, monkeypatch):
    dense = prepared(table, "ERM").train.inputs(torch.arange(50))
    monkeypatch.setattr(inputs, "DENSE_TABLE_BYTES", 0)
    assert torch.equal(prepared(table, "ERM").train.inputs(torch.arange(50)), dense)


def test_a_group_that_only_the_target_has_changes_no_weight_and_no_validation_score(table, tmp_path):
    frame = synthetic.biased_frame(4000)
    frame.loc[:400:4, "group"] = "a third"
    before, after = (
        trained(path, "FEDORA", 30, pretrain_steps=5) for path in (table, write_table(frame, tmp_path))
    )
    assert torch.equal(weights(before.algorithm), weights(after.algorithm))
    assert (
        validation(before, "dp") == validation(after, "dp") and len(after.records[-1]["env0_in_counts"]) == 3
    )


def test_a_targets_new_category_and_missing_values(tmp_path):
    frame = synthetic.biased_frame(1000).astype({"kind0": str})
    frame.loc[frame["site"] == "s0", ["kind0", "x0"]] = ["only here", np.nan]
    training = trained(write_table(frame, tmp_path), "ERM", 5, flags={"categorical": "kind0"})
    x, names = training.rows.measured["env0_in"].inputs(torch.arange(10)), training.data.encoding.names
    assert x.shape[1] == 14 and not x[:, 4:9].any() and x[:, names.index("x0")].abs().max() < 0.1
