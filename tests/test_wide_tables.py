"""Coded inputs, which stand in for one-hot blocks where those would be large."""

import numpy as np
import pytest
import torch
from helpers import prepared, write_table
from sklearn.linear_model import LogisticRegression

import domainbed_fair
from domainbed_fair import algorithms
from domainbed_fair.adapters import estimators
from domainbed_fair.data.inputs import TableInputs
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import synthetic


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Six columns of 100 categories. The held-out domain has some of its own."""
    frame, rng = synthetic.biased_frame(8000), np.random.default_rng(0)
    for column in range(6):
        frame[f"code{column}"] = [f"c{code}" for code in rng.integers(100, size=len(frame))]
    frame.loc[frame.index[::80], "code0"] = "new"
    return write_table(frame, tmp_path_factory.mktemp("wide"))


def test_the_two_forms_say_the_same(wide):
    training = prepared(wide, "ERM")
    rows, encoding = training.rows.measured["env0_in"], training.data.encoding
    one_hot, coded = rows.map(torch.clone).numpy(), rows.coded().map(torch.clone).numpy()
    assert coded.shape[1] == len(encoding.names) and (encoding.category_codes(coded) == 0).any()
    assert (encoding.one_hot(coded) == one_hot).all()
    assert (encoding.category_codes(one_hot) == encoding.category_codes(coded)).all()


@pytest.mark.parametrize(
    ("name", "hparams"), [("ERM", {}), ("FEDORAPlus", {"trees": 5}), ("Fairlearn", {"trees": 5})]
)
def test_scoring_makes_no_one_hot_block_and_gives_the_same(name, hparams, wide, monkeypatch):
    training = prepared(wide, name, 5, **hparams)
    list(training.run())
    rows, algorithm = training.rows.measured["env0_in"], training.algorithm.eval()
    expected = rows.map(algorithm.predict)
    monkeypatch.delattr(TableInputs, "__call__")
    torch.testing.assert_close(algorithm.readable(rows).map(algorithm.predict), expected)


def test_a_users_predict_is_handed_one_hot_blocks(wide):
    class _Own(algorithms.ERM):
        def predict(self, x):
            return super().predict(x)

    training = prepared(wide, "ERM")
    assert training.algorithm.readable(training.train) is not training.train
    assert training.data.construct(_Own, training.job.hparams).readable(training.train) is training.train


def test_an_estimator_is_refused_before_its_columns_fill_the_memory(wide):
    training = prepared(wide, "ERM")
    x = np.broadcast_to(training.train.coded().map(torch.clone).numpy()[0], (1_000_000, 12))
    with pytest.raises(UserError, match="takes a column for each category, and 1,000,000 rows"):
        estimators.fit(LogisticRegression(), x, np.zeros(len(x)), training.data.encoding, 2, seed=0)


def test_a_small_batch_of_rare_categories_is_scored_and_a_misspelt_one_is_not(tmp_path):
    frame, rng = synthetic.biased_frame(6000), np.random.default_rng(0)
    frame["zip"] = [f"z{code}" for code in rng.integers(180, size=len(frame))]
    domainbed_fair.train(
        write_table(frame, tmp_path), "ERM", output_dir=tmp_path / "job", steps=2, **synthetic.TABLE_FLAGS
    )
    model = domainbed_fair.load_model(tmp_path / "job" / "model.safetensors")
    assert all(len(model.predict(frame[start : start + 10])) == 10 for start in range(0, 600, 10))
    with pytest.raises(UserError, match="values of 'zip'"):
        model.predict(frame[:200].assign(zip="elsewhere"))
