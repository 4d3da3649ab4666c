"""scikit-learn classifiers as algorithms, and the built-ins that stand on them."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from helpers import launch, refusal, succeed, validation, write_table
from sklearn import calibration, compose, decomposition, ensemble, kernel_approximation, linear_model, svm
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import domainbed_fair
from domainbed_fair import algorithms, datasets, hparams_registry
from domainbed_fair.adapters import estimators, storage
from domainbed_fair.deploy.models import Model, NotStorable
from domainbed_fair.lib.errors import UserError
from domainbed_fair.lib.job_args import JobArgs
from domainbed_fair.lib.versions import version_of
from domainbed_fair.readers import synthetic
from domainbed_fair.training.jobs import plan_job
from domainbed_fair.training.loop import Training

pytestmark = pytest.mark.filterwarnings("ignore:Setting a")

FEW_TREES = {"trees": 10, "tree_lr": 0.3, "tree_leaves": 7}
MINE = """
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import DemographicParity, ExponentiatedGradient
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

def squared(x):
    return x * x + x

def made():
    return make_pipeline(FunctionTransformer(squared), LogisticRegression())

columns = make_column_transformer((StandardScaler(), ["x0", "x1"]), remainder="passthrough")
model = make_pipeline(columns, RandomForestClassifier(5, max_depth=4, n_jobs=-1))
fair = make_pipeline(StandardScaler(), ExponentiatedGradient(LogisticRegression(), DemographicParity()))
raw = make_pipeline(make_column_transformer((OneHotEncoder(), ["kind0"])), LogisticRegression())
neighbours = KNeighborsClassifier()
regressor = LinearRegression()
by_group = ThresholdOptimizer(estimator=LogisticRegression())
nameless = make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression())
"""


def fitted(table, algorithm, **hparams):
    args = {"dataset": table, "algorithm": algorithm, "hparams": hparams, "device": "cpu"}
    training = Training(plan_job(JobArgs.of(synthetic.TABLE_FLAGS | args)))
    list(training.run())
    return training


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    path = tmp_path_factory.mktemp("mine") / "my.py"
    path.write_text(MINE)
    return path


@pytest.fixture(scope="module")
def boosted(table):
    return fitted(table, "GradientBoosting", **FEW_TREES)


@pytest.fixture(scope="module")
def fit(boosted):
    x, y = boosted.train.map(torch.clone).numpy()[::8], boosted.train.y.numpy()[::8]
    return lambda estimator, seed=0, **extras: (
        estimators.fit(estimator, x, y, boosted.data.encoding, 2, seed=seed, **extras),
        x,
    )


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("name", ["model", "Fairlearn"])
def test_sweep_export_and_predict_give_what_the_records_counted(table, mine, boosted, tmp_path, name):
    flags = ["--algorithms", f"{mine}:model"]
    if name == "Fairlearn":
        flags = ["--algorithms", name, "--hparams", FEW_TREES | {"trees": 3}]
    succeed(*launch(table, tmp_path / "sweep", *flags, "--test_envs", 0, "--n_hparams", 2))
    flags = ["--input_dir", tmp_path / "sweep", "--algorithm", name, "--test_env", "s0"]
    succeed("export", *flags, "--output", tmp_path / "model.safetensors")
    rows = pd.read_csv(table).iloc[boosted.rows.splits[0].inside]
    flags = ["--model", tmp_path / "model.safetensors", "--input", write_table(rows, tmp_path)]
    succeed("predict", *flags, "--output", tmp_path / "out.csv")
    decisions = pd.read_csv(tmp_path / "out.csv")["prediction"].to_numpy()
    results = domainbed_fair.results(tmp_path / "sweep").query("selection == 'training_domain'")
    recorded = results.query("test_env == 's0' and algorithm == @name").set_index("metric")["mean"]
    rates = pd.Series(decisions).groupby(rows["group"].to_numpy()).mean()
    assert (decisions == rows["label"]).mean() == pytest.approx(recorded["acc"]) and recorded["acc"] > 0.7
    assert rates.min() / rates.max() == pytest.approx(recorded["dp"])
    loaded = domainbed_fair.load_model(tmp_path / "model.safetensors")
    assert [int(loaded.predict(rows[at : at + 1])["prediction"].iloc[0]) for at in range(8)] == [
        *decisions[:8]
    ]


def test_the_fair_estimators_shrink_the_gap(table, mine, boosted):
    for name, hparams in ("Reweighing", FEW_TREES), ("Fairlearn", FEW_TREES), (f"{mine}:fair", {}):
        training = fitted(table, name, **hparams)
        assert validation(training, "dp_diff") < 0.8 * validation(boosted, "dp_diff"), name
        assert not Model.of(training).info["holds_rows"]


def test_reweighing_makes_the_label_independent_of_the_group(table):
    training = fitted(table, "Reweighing", trees=1)
    weights, y, z = training.algorithm.row_weights(training.train), training.train.y, training.train.z
    rates = [float((weights * y)[z == group].sum() / weights[z == group].sum()) for group in (0, 1)]
    assert rates == pytest.approx([float(y.float().mean())] * 2, abs=1e-5)


def test_a_mixture_gives_each_member_its_share_of_every_group(boosted):
    x, z = boosted.train.map(torch.clone).numpy(), boosted.train.z.numpy()
    for group in 0, 1:
        shares = np.array([0.1, 0.3, 0.6])
        chosen = estimators.Scorer([], shares, boosted.data.encoding, 2).chosen(x[z == group], lottery=group)
        assert np.bincount(chosen) / len(chosen) == pytest.approx(shares, abs=0.05)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("estimator", "holds_rows"),
    [
        (linear_model.RidgeClassifier(), False),
        (linear_model.SGDClassifier(), False),
        (GaussianNB(), False),
        (MLPClassifier(4, max_iter=3), False),
        (ensemble.GradientBoostingClassifier(n_estimators=2), False),
        (calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2), False),
        (FixedThresholdClassifier(linear_model.LogisticRegression(), threshold=0.2), False),
        (GridSearchCV(linear_model.LogisticRegression(), {"alpha": [1, 10]}, cv=2), False),
        (make_pipeline(compose.make_column_transformer(("passthrough", ["x0"])), GaussianNB()), False),
        (make_pipeline(StandardScaler(), svm.SVC()), True),
        (make_pipeline(decomposition.PCA(3), KNeighborsClassifier()), True),
        (make_pipeline(kernel_approximation.Nystroem(n_components=5), svm.LinearSVC()), True),
        (ensemble.BaggingClassifier(svm.SVC(), 2, max_samples=0.3, max_features=0.6), True),
        (GaussianProcessClassifier(optimizer=None), True),
    ],
    ids=lambda value: type(estimators.final_step(value)).__name__,
)
def test_an_estimator_decides_as_it_would_alone_and_survives_storing(boosted, fit, estimator, holds_rows):
    scorer, x = fit(estimator)
    logits = scorer.logits(x)
    assert (logits.argmax(1) == scorer.members[0].predict(scorer.inputs(x))).all()
    assert np.allclose(storage.loads(storage.dumps(scorer, None), boosted.data).logits(x), logits)
    assert storage.holds_rows(scorer, x) == holds_rows


def test_seeds_come_from_the_job_unless_given(fit):
    def scores(seed, **options):
        scorer, x = fit(make_pipeline(ensemble.ExtraTreesClassifier(2, max_depth=3, **options)), seed)
        return scorer.logits(x).tolist()

    assert scores(0) == scores(0) != scores(1)
    assert scores(0, random_state=5) == scores(1, random_state=5)


def test_weights_reach_the_steps_that_take_them(boosted, fit):
    weights = np.where(boosted.train.y.numpy()[::8] == 1, 1e4, 1)
    pipeline = make_pipeline(decomposition.PCA(2), linear_model.LogisticRegression())
    for estimator in pipeline, ensemble.VotingClassifier([("only", linear_model.LogisticRegression())]):
        scorer, x = fit(estimator, weights=weights)
        assert scorer.logits(x).argmax(1).mean() > 0.95


def test_a_model_that_keeps_rows_is_stored_only_on_request(table, mine):
    training = fitted(table, f"{mine}:neighbours")
    with pytest.raises(NotStorable, match="--samples"):
        Model.of(training)
    assert Model.of(training, samples=True).info["holds_rows"]


def test_own_code_loads_only_when_its_file_is_named(table, mine, tmp_path):
    training = fitted(table, f"{mine}:made")
    Model.of(training).save(tmp_path / "model")
    with pytest.raises(UserError, match="give --algorithm my.py:made"):
        Model.load(tmp_path / "model")
    loaded = Model.load(tmp_path / "model", f"{shutil.copy(mine, tmp_path / 'moved.py')}:made")
    assert torch.equal(
        training.train.map(loaded.classifier.predict), training.train.map(training.algorithm.predict)
    )
    with pytest.raises(NotStorable, match="lambda"):
        Model.of(fitted(table, f"{mine}:nameless"))


def test_loading_refuses_unlisted_types_and_damaged_trees(boosted, fit):
    with pytest.raises(UserError, match="shutil.which, which cannot be loaded safely"):
        storage.loads(skops.io.dumps([[shutil.which], np.ones(1)]), boosted.data)
    trees, _ = fit(ensemble.HistGradientBoostingClassifier(max_iter=1))
    trees.members[0]._predictors[0][0].nodes["left"][0] = 10_000
    forest, _ = fit(ensemble.RandomForestClassifier(1))
    forest.members[0].estimators_[0].tree_.feature[0] = 10_000
    for scorer in trees, forest:
        with pytest.raises(UserError, match="damaged"):
            storage.loads(storage.dumps(scorer, None), boosted.data)


def test_split_points_lie_on_a_grid_and_leaves_are_large(boosted):
    trees = boosted.algorithm.scorer.members[0]
    numeric = np.array(trees._bin_mapper.bin_thresholds_, object)[trees._bin_mapper.is_categorical_ == 0]
    points = np.concatenate(numeric) * estimators.LEVELS
    assert np.allclose(points, points.round()) and abs(points).max() <= estimators.LEVELS
    assert min(tree.nodes["count"].min() for (tree,) in trees._predictors) >= 20


def test_what_cannot_work_is_told_in_one_line(table, mine, tmp_path, monkeypatch):
    assert "not a classifier" in refusal(*launch(table, tmp_path, "--algorithms", f"{mine}:regressor"))
    assert "each row's group" in refusal(*launch(table, tmp_path, "--algorithms", f"{mine}:by_group"))
    assert "no arguments" in refusal(*launch(table, tmp_path, "--algorithms", f"{mine}:squared"))
    with pytest.raises(UserError, match="COLUMN=VALUE"):
        fitted(table, f"{mine}:raw")
    with pytest.raises(UserError, match="unknown hyperparameter 'lr'"):
        fitted(table, "GradientBoosting", lr=0.1)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"domainbed_fair\[fairlearn\]"):
        fitted(table, "Fairlearn")


def test_only_an_estimator_with_a_search_has_several_draws(mine):
    names = f"{mine}:model", "GradientBoosting", "ERM"
    classes = map(algorithms.get_algorithm_class, names)
    assert [hparams_registry.draws_differ(cls, datasets.Adult, {}) for cls in classes] == [False, True, True]


def test_an_estimator_object_is_versioned_by_its_parameters():
    def version(**options):
        name = algorithms.name_of(make_pipeline(StandardScaler(), linear_model.Perceptron(**options)))
        assert name == "Perceptron"
        return version_of(algorithms.get_algorithm_class(name))

    assert version() == version() != version(alpha=1)


def test_importing_the_algorithms_loads_no_scikit_learn():
    code = "import sys, domainbed_fair.deploy.models; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_annotations_may_name_what_is_never_imported(fit):
    class Annotated(linear_model.LogisticRegression):
        def fit(self, X: Frame, y, sample_weight=None):  # noqa: F821
            return super().fit(X, y, sample_weight)

    scorer, _ = fit(Annotated())
    assert scorer.members[0].coef_.any()
