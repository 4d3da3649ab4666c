"""FEDORAPlus from its flags to its model file. The correction's own mathematics is in test_correction.py."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from helpers import launch, prepared, refusal, succeed, trained, validation, write_table

import domainbed_fair
from domainbed_fair import datasets, hparams_registry, losses
from domainbed_fair.adapters.forest import Columns, Forest
from domainbed_fair.algorithms import FEDORAPlus
from domainbed_fair.data import augment
from domainbed_fair.data.data_info import DataInfo
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import synthetic
from domainbed_fair.reporting import levels

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
QUICK = {"trees": 25}


@pytest.fixture(scope="module")
def frame():
    """Twelve sites. The group moves the label, and nothing else tells the sites apart."""
    rows = synthetic.biased_frame(24_000, domains=12)
    return rows.assign(x2=rows["x3"] ** 2)


@pytest.fixture(scope="module")
def sweep(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plus")
    flags = ["--algorithms", "FEDORAPlus", "GradientBoosting", "--test_envs", "s0", "s1", "--hparams", QUICK]
    succeed(*launch(write_table(frame, folder), folder / "sweep", *flags))
    return folder / "sweep"


@pytest.fixture(scope="module")
def model_file(sweep):
    domainbed_fair.export(sweep, "FEDORAPlus", sweep.parent / "model.safetensors", test_env="s0")
    return sweep.parent / "model.safetensors"


def shifted(rows, seed):
    """A new domain, in which the groups differ more."""
    frame = synthetic.biased_frame(rows, seed=seed).drop(columns="site")
    return frame.assign(x0=frame["x0"] + 0.5 * np.where(frame["group"] == "m", 1, -1), x2=frame["x3"] ** 2)


def test_one_fit_gives_every_level(sweep, frame, tmp_path):
    new_rows, found = synthetic.biased_frame(40_000, seed=5).assign(x2=lambda rows: rows["x3"] ** 2), []
    for level in 0, 0.7, 0.8, 0.85:
        model = domainbed_fair.export(
            sweep, "FEDORAPlus", tmp_path / "m", test_env="s0", fairness_level=level
        )
        found.append(model.evaluate(new_rows))
        assert model.info["outlook"]["within_reach"] and found[-1]["dp"] >= level
        test_rows = frame.iloc[prepared(sweep.parent / "people.csv", "ERM").rows.splits[0].inside]
        assert model.evaluate(test_rows)["acc"] == pytest.approx(
            model.info["metrics"]["test (s0)"]["acc"], abs=1e-6
        )
    assert found[0]["dp"] < 0.6 and found[2]["dp"] < 0.92
    assert np.all(np.diff([each["dp"] for each in found]) > 0) and np.all(
        np.diff([each["acc"] for each in found]) < 0
    )


def test_the_model_is_that_of_its_record_and_reads_no_group(sweep, model_file, frame):
    model = domainbed_fair.load_model(model_file)
    test_rows = frame.iloc[prepared(sweep.parent / "people.csv", "ERM").rows.splits[0].inside]
    assert model.evaluate(test_rows) == pytest.approx(model.info["metrics"]["test (s0)"])
    scores = model.predict(test_rows.drop(columns=["group", "site", "label"]))
    alone = pd.concat(model.predict(test_rows.iloc[[row]]) for row in range(5))
    pd.testing.assert_frame_equal(alone, scores[:5])
    with safetensors.safe_open(model_file, "np") as file:
        assert "classifier.label.0.leaves" in file.keys()  # noqa: SIM118


def test_the_forecast_reaches_the_tables_the_report_and_export(sweep, tmp_path):
    text = succeed("collect_results", "--input_dir", sweep, "--html", tmp_path / "r.html")
    exported = succeed(
        "export",
        "--input_dir",
        sweep,
        "--algorithm",
        "FEDORAPlus",
        "--test_env",
        "s0",
        "--output",
        tmp_path / "m",
    )
    for said in text, (tmp_path / "r.html").read_text(), exported:
        said = " ".join(said.split())
        assert "set to hold DP 0.8 on 90% of domains" in said and "exchangeable with the 11 sources" in said
    assert list((tmp_path / "r_figures").glob("*-frontier.png"))


def test_a_level_out_of_reach_gives_a_useful_model_and_says_so(tmp_path):
    frame = synthetic.biased_frame(12_000, domains=12)
    lean = np.where(frame["group"] == "m", 1, -1) * (frame["site"].str[1:].astype(int) % 4 - 1)
    frame = frame.assign(x0=frame["x0"] + 0.5 * lean, x2=0.0)
    frame["label"] = (frame["x0"] + np.random.default_rng(0).logistic(size=len(frame)) / 4 > 1.3).astype(int)
    succeed(
        *launch(
            write_table(frame, tmp_path),
            tmp_path / "s",
            "--algorithms",
            "FEDORAPlus",
            "--test_envs",
            "s0",
            "--hparams",
            QUICK,
        )
    )
    text = " ".join(succeed("collect_results", "--input_dir", tmp_path / "s").split())
    assert "The level 0.8 is out of reach" in text and "^ the model said beforehand" in text
    flags = [
        "--input_dir",
        tmp_path / "s",
        "--algorithm",
        "FEDORAPlus",
        "--test_env",
        "s0",
        "--output",
        tmp_path / "m",
    ]
    assert "out of reach" in succeed("export", *flags)
    found = domainbed_fair.load_model(tmp_path / "m").evaluate(frame)
    assert found["acc"] > 1.02 - frame["label"].mean() and found["selection_rate"] < 0.3


def test_a_rows_outlook_is_that_of_the_jobs_that_fell_short(monkeypatch):
    def choice(reach):
        outlook = {"level": 0.8, "metric": "dp", "domains": 4, "calibration": None, "accuracy": [0.7] * 3}
        outlook |= {"within_reach": reach >= 0.8, "reach": reach, "ratio": [reach, 0.9, 0.95]}
        return SimpleNamespace(run=SimpleNamespace(id=reach, header={"outlook": outlook}))

    monkeypatch.setattr(levels, "with_outlook", lambda *_: [*map(choice, [0.75, 0.82, 0.85])])
    (said,) = levels.sentences(None, "FEDORAPlus")
    assert "in 1 of its 3 jobs" in said and "DP 0.75 only" in said and "DP 0.75 to 0.95" in said


def test_few_domains_give_no_forecast(table):
    outlook = trained(table, "FEDORAPlus", **QUICK).records[-1]["outlook"]
    assert outlook["domains"] == 3 and outlook["ratio"][0] >= 0.8 and outlook["within_reach"]


@pytest.mark.parametrize(
    ("notion", "metric"), [("equal_opportunity", "eopp_ratio"), ("equalized_odds", "eo_ratio")]
)
def test_the_notions_about_errors(frame, tmp_path, notion, metric):
    path = write_table(frame.assign(site=frame["site"].str[-1].astype(int) % 3), tmp_path)
    free, fair = (
        trained(path, "FEDORAPlus", fairness_level=level, fair_notion=notion, **QUICK) for level in (0, 0.85)
    )
    assert validation(free, metric) < 0.82 < validation(fair, metric) and validation(fair, "acc") > 0.7


def test_more_groups_and_classes(frame, tmp_path):
    label = frame["label"] + (frame["x0"] + frame["x1"] / 3 > 1.5)
    group, site = frame["group"] + np.where(frame["x3"] > 0, "a", "b"), frame.index % 3
    path = write_table(frame.assign(label=label, group=group, site=site), tmp_path)
    free, fair = (trained(path, "FEDORAPlus", fairness_level=level, **QUICK) for level in (0, 0.75))
    assert fair.data.cell_counts.shape == (2, 3, 4)
    assert validation(free, "dp") < 0.5 and validation(fair, "dp") > 0.65


@pytest.mark.parametrize("rule", [{"top": 0.1}, {"threshold": 0.8}])
def test_the_level_holds_under_a_decision_rule(frame, tmp_path, rule):
    path = write_table(frame.assign(site=frame.index % 3), tmp_path)
    free, fair = (
        trained(path, "FEDORAPlus", flags=rule, fairness_level=level, **QUICK) for level in (0, 0.8)
    )
    assert free.records[-1]["env0_in_dp"] < 0.4 and fair.records[-1]["env0_in_dp"] > 0.7
    assert fair.records[-1]["env0_in_precision"] > 0.8
    if "top" in rule:
        assert fair.records[-1]["env0_in_selection_rate"] == pytest.approx(0.1, abs=1e-3)


def test_the_group_as_an_input(table):
    training = trained(table, "FEDORAPlus", sensitive_input=True, **QUICK)
    assert training.records[-1]["env0_in_dp"] > 0.75 and training.records[-1]["env0_in_acc"] > 0.7


def test_a_scorer_of_ones_own(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = (
        "from sklearn.linear_model import LogisticRegression as Plain\nclass Own(Plain): pass\nmodel = "
        "Own(alpha={})"
    )
    (tmp_path / "mine.py").write_text(code.format(1))
    arguments = launch(
        table,
        "s",
        "--algorithms",
        "FEDORAPlus",
        "--test_envs",
        "s0",
        "--hparams",
        QUICK | {"scorer": "mine.py:model"},
    )
    succeed(*arguments)
    succeed("export", "--input_dir", "s", "--algorithm", "FEDORAPlus", "--test_env", "s0", "--output", "m")
    with pytest.raises(UserError, match="give --algorithm mine.py:model"):
        domainbed_fair.load_model("m")
    assert domainbed_fair.load_model("m", "mine.py:model").evaluate(pd.read_csv(table))["dp"] > 0.8
    assert "0 to run" in succeed(*arguments)
    (tmp_path / "mine.py").write_text(code.format(0.25))
    assert "1 to run" in succeed(*arguments)


def test_the_network_on_a_table(table, tmp_path):
    hparams = {"scorer": "network", "quantile_bins": 8}
    flags = synthetic.TABLE_FLAGS | {"hparams": hparams, "steps": 100, "output_dir": tmp_path}
    record = domainbed_fair.train(table, "FEDORAPlus", **flags).iloc[-1]
    found = domainbed_fair.load_model(tmp_path / "model.safetensors").evaluate(pd.read_csv(table))
    assert record["env0_in_acc"] > 0.7 and found["acc"] > 0.7 and found["dp"] > 0.8


def test_calibration_restores_the_level_and_predict_asks_for_it(model_file, tmp_path):
    others, batch = shifted(40_000, 1), write_table(shifted(2000, 2).drop(columns="label"), tmp_path)
    scoring = ["predict", "--input", batch, "--output", tmp_path / "scores.csv", "--model"]
    assert domainbed_fair.load_model(model_file).evaluate(others)["dp"] < 0.7
    assert "clearly under the model's level of 0.8. `domainbed-fair calibrate`" in succeed(
        *scoring, model_file
    )
    assert "90% confidence" in succeed(
        "calibrate", "--model", model_file, "--input", batch, "--output", tmp_path / "c"
    )
    assert 0.8 < domainbed_fair.load_model(tmp_path / "c").evaluate(others)["dp"] < 0.93
    assert "calibrate" not in succeed(*scoring, tmp_path / "c")

    stricter = domainbed_fair.calibrate(
        tmp_path / "c", shifted(20_000, 3), fairness_level=0.93, confidence=0.99
    )
    assert stricter.evaluate(others)["dp"] > 0.92 and stricter.info["outlook"]["level"] == 0.93


def test_calibration_with_no_groups_claims_nothing(model_file):
    model = domainbed_fair.load_model(model_file)
    fitted = model.calibrate(shifted(2000, 2).drop(columns=["label", "group"]))
    assert (
        "no guarantee" in fitted.info["outlook"]["calibration"] and not fitted.info["outlook"]["within_reach"]
    )
    fair_already = (
        synthetic.biased_frame(2000, seed=3)
        .assign(x2=lambda rows: rows["x3"] ** 2)
        .drop(columns=["group", "site"])
    )
    assert (
        model.calibrate(fair_already, fairness_level=0.6)
        .predict(fair_already)
        .equals(model.predict(fair_already))
    )
    assert fitted.evaluate(shifted(20_000, 1))["dp"] > model.evaluate(shifted(20_000, 1))["dp"] + 0.05


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda rows: rows[:80], [], "are needed in each group"),
        (lambda rows: rows.assign(site=rows.index % 2), [], "several domains"),
        (lambda rows: rows.query("group == 'f'"), [], "needs two groups"),
        (lambda rows: rows.assign(group=rows["group"].mask(rows.index < 99, "x")), [], "the group 'x'"),
        (lambda rows: rows, ["--confidence", 90], "between 0 and 1"),
    ],
)
def test_calibration_refuses_and_writes_nothing(model_file, tmp_path, change, flags, cause):
    rows = write_table(change(shifted(2000, 2)), tmp_path)
    assert cause in refusal(
        "calibrate", "--model", model_file, "--input", rows, "--output", tmp_path / "c", *flags
    )
    assert not (tmp_path / "c").exists()


def test_only_a_correction_can_be_moved_or_calibrated(sweep, model_file, tmp_path):
    flags = [
        "--input_dir",
        sweep,
        "--algorithm",
        "GradientBoosting",
        "--test_env",
        "s0",
        "--output",
        tmp_path / "m",
    ]
    assert "has none" in refusal("export", *flags, "--fairness_level", 0.9)
    succeed("export", *flags)
    batch = write_table(shifted(500, 2), tmp_path)
    assert "only FEDORAPlus" in refusal(
        "calibrate", "--model", tmp_path / "m", "--input", batch, "--output", tmp_path / "c"
    )
    assert "an input" in refusal("calibrate", "--model", model_file, "--input", batch, "--output", model_file)


def test_calibrating_error_rates_needs_labels(table, tmp_path):
    hparams = QUICK | {"fair_notion": "equal_opportunity"}
    domainbed_fair.train(table, "FEDORAPlus", hparams=hparams, output_dir=tmp_path, **synthetic.TABLE_FLAGS)
    model = domainbed_fair.load_model(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="needs the rows' labels"):
        model.calibrate(shifted(4000, 2).drop(columns="label"))
    assert (
        model.calibrate(shifted(4000, 2), fairness_level=0.85).evaluate(shifted(40_000, 1))["eopp_ratio"]
        > 0.85
    )


def test_adaptation_calibrates_on_the_unlabeled_rows(frame, tmp_path):
    rows = pd.concat([frame.query("site in ['s1', 's2', 's3']"), shifted(10_000, 4).assign(site="s0")])
    path = write_table(rows, tmp_path)
    plain, adapted = (
        trained(path, "FEDORAPlus", flags=f, **QUICK).records[-1] for f in ({}, {"task": "domain_adaptation"})
    )
    assert plain["env0_in_dp"] < 0.72 and adapted["env0_in_dp"] > 0.78
    assert "4,000 target rows" in adapted["outlook"]["calibration"]


def test_images_of_a_new_hue_are_unfamiliar(image_table):
    training = trained(image_table, "FEDORAPlus", 200, precision="float32", pretrain_batch_size=32)
    x, scorer = training.train.inputs(torch.arange(100)), training.algorithm.scorer
    real, turned = (scorer(images)[:, -1].sigmoid().mean() for images in (x, augment.turn_hue(x, 0.5)))
    assert real > 0.7 and turned < 0.3


@pytest.mark.parametrize("classes", [2, 4])
def test_a_forest_scores_as_scikit_learn_does(classes, monkeypatch):
    from sklearn.ensemble import HistGradientBoostingClassifier

    rng, fitted = np.random.default_rng(classes), []
    levels, codes = rng.integers(255, size=(3, 5000), dtype=np.uint8), rng.integers(1, 400, size=(1, 5000))
    target = ((levels[0] / 255 + codes[0] % 2 + rng.random(5000) / 5) * classes / 2.2).astype(int)
    fit = HistGradientBoostingClassifier.fit
    monkeypatch.setattr(
        HistGradientBoostingClassifier,
        "fit",
        lambda self, x, y, **more: fitted.extend([fit(self, x, y, **more), x]),
    )
    table, rows = Columns(levels, codes, [399]), np.arange(5000)
    logits = Forest.fit(table, target, classes, None, rows[:4500], rows[4500:], 30).logits(table)
    assert torch.from_numpy(logits[:4500]).softmax(1).numpy() == pytest.approx(
        fitted[0].predict_proba(fitted[1]), abs=1e-5
    )
    assert (logits.argmax(1) == target)[4500:].mean() > 0.65


@pytest.mark.parametrize("seed", range(5))
def test_the_weights_make_label_and_group_independent_in_each_domain(seed):
    counts = np.random.default_rng(seed).integers(1, 100, (2, 2 + seed % 2, 2 + seed % 3))
    weighted = counts * losses.independence_weights(counts).numpy()
    given_group = weighted / weighted.sum(1, keepdims=True)
    assert np.allclose(given_group, given_group[..., :1]) and np.allclose(weighted.sum(2), counts.sum(2))


def test_no_dataset_changes_its_defaults():
    own = set(hparams_registry.default_hparams("FEDORAPlus", "ccMNIST"))
    assert not any(own & set(datasets.get_dataset_class(name).HPARAMS) for name in datasets.DATASETS)


@pytest.mark.parametrize(
    ("hparams", "cause"),
    [
        ({"fairness_level": 85}, "fairness_level must be below 1"),
        ({"scorer": "tree"}, "must be auto, trees, network"),
        ({"scorer": "none.py:model"}, "there is no file"),
        ({"parity_margin": 0.1}, "unknown hyperparameter"),
    ],
)
def test_bad_hyperparameters_stop_the_launch(table, tmp_path, hparams, cause):
    assert cause in refusal(*launch(table, tmp_path, "--algorithms", "FEDORAPlus", "--hparams", hparams))


def test_too_many_cells_are_refused():
    usual, huge = (DataInfo((), "table", np.ones(shape)) for shape in [(50, 10, 20), (50, 10, 21)])
    assert FEDORAPlus.unsupported(usual) is None and "at most 200" in FEDORAPlus.unsupported(huge)


@pytest.mark.parametrize("notion", ["demographic_parity", "equalized_odds"])
def test_trees_predict_without_torch_what_they_do_with_it(table, tmp_path, notion):
    hparams = QUICK | {"fair_notion": notion}
    succeed(*launch(table, tmp_path, "--algorithms", "FEDORAPlus", "--test_envs", "s0", "--hparams", hparams))
    with_torch = domainbed_fair.export(tmp_path, "FEDORAPlus", tmp_path / "model", test_env="s0")
    rows = synthetic.biased_frame(500, seed=1).astype({"kind0": object})
    rows.loc[:3, ["kind0", "x0"]] = "unseen", None
    new, scores = write_table(rows, tmp_path, "new.csv"), tmp_path / "scores.csv"
    code = "import sys; from domainbed_fair.__main__ import main; sys.exit(main() or 'torch' in sys.modules)"
    flags = ["--model", tmp_path / "model", "--input", new, "--output", scores]
    subprocess.run([sys.executable, "-c", code, "predict", *flags], check=True)
    expected = with_torch.predict(rows)["probability_1"].to_numpy()
    assert pd.read_csv(scores)["probability_1"].to_numpy() == pytest.approx(expected, abs=1e-12)
