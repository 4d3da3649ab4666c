import numpy as np
import pandas as pd
import pytest
from helpers import ROLES, SMALL_IMAGES, launch, prepared, refusal, succeed, write_table

import domainbed_fair
from domainbed_fair import algorithms
from domainbed_fair.metrics import METRICS
from domainbed_fair.readers import synthetic

EXPORTED = ["FEDORA", "FarconVAE", "FEDORAPlus"]


def reported(folder, algorithm):
    rows = domainbed_fair.results(folder).query("selection == 'training_domain' and test_env == 's0'")
    return dict(rows[rows["algorithm"] == algorithm][["metric", "mean"]].to_numpy())


@pytest.fixture(scope="module")
def sweep(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    flags = ["--algorithms", *EXPORTED, "--n_hparams", 2, "--test_envs", 0, "--steps", 150]
    succeed(*launch(table, folder, *flags, "--hparams", {"pretrain_steps": 40, "batch_size": 32}))
    return folder


@pytest.fixture(scope="module")
def model(sweep):
    domainbed_fair.export(sweep, "FEDORA", sweep / "model.safetensors", "s0")
    return sweep / "model.safetensors"


@pytest.mark.parametrize("algorithm", EXPORTED)
def test_an_exported_model_reproduces_its_records_test_metrics(table, sweep, tmp_path, algorithm):
    flags = ["--input_dir", sweep, "--dataset", "people", "--algorithm", algorithm, "--test_env", "s0"]
    assert "Warning" not in succeed("export", *flags, "--output", tmp_path / "model")
    loaded, expected = domainbed_fair.load_model(tmp_path / "model"), reported(sweep, algorithm)
    test_rows = pd.read_csv(table).iloc[prepared(table, "ERM").rows.splits[0].inside]
    assert loaded.info["metrics"]["test (s0)"] == expected and expected.keys() == METRICS.keys()
    assert loaded.evaluate(test_rows) == pytest.approx(expected, abs=1e-5)
    assert loaded.info["step"] < 149 or algorithm == "FEDORAPlus"


def test_a_launch_that_drops_a_column_is_named_by_it(table, tmp_path):
    succeed(*launch(table, tmp_path))
    succeed(*launch(table, tmp_path, "--drop", "x0"))
    flags = ["export", "--input_dir", tmp_path, "--algorithm", "ERM", "--all_domains"]
    flags += ["--output", tmp_path / "model.safetensors"]
    assert "people [without=nothing] in" in refusal(*flags)
    succeed(*flags, "--dataset", "people [without=x0]")
    assert "x0" not in domainbed_fair.load_model(tmp_path / "model.safetensors").model.encoding.names


def test_predict_keeps_the_order_and_needs_only_the_inputs(table, model, tmp_path):
    frame = pd.read_csv(table)[:200].assign(person=lambda frame: frame.index + 500)
    printed = succeed(
        "predict", "--model", model, "--input", write_table(frame, tmp_path), "--output", tmp_path / "a.csv"
    )
    assert "eo_diff" in printed
    bare = frame.drop(columns=["label", "group", "site"]).iloc[::-1, ::-1].rename(columns=str.upper)
    bare.to_csv(tmp_path / "bare.csv", index=False, sep=";", decimal=",")
    flags = ["--input", tmp_path / "bare.csv", "--output", tmp_path / "b.csv", "--keep", "person"]
    assert "dp" not in succeed("predict", "--model", model, *flags).partition("\n")[2]
    forwards, backwards = (pd.read_csv(tmp_path / name) for name in ("a.csv", "b.csv"))
    assert (
        list(backwards) == ["PERSON", "prediction", "probability_0", "probability_1"]
        and backwards["PERSON"][0] == 699
    )
    assert np.allclose(forwards["probability_1"], backwards["probability_1"][::-1], atol=1e-6)
    assert domainbed_fair.load_model(model).evaluate(frame.drop(columns="label")).keys() == {
        "dp",
        "dp_diff",
        "auc_fair",
        "selection_rate",
    }


def test_one_row_with_gaps_and_a_new_category(model):
    row = pd.DataFrame(
        [{"x0": 2.5, "x1": None, "x2": "?", "x3": 0, "kind0": "new", "kind1": None}], index=["her"]
    )
    assert domainbed_fair.load_model(model).predict(row).loc["her", "prediction"] == 1


def test_a_row_of_missing_values_keeps_its_place(model, tmp_path):
    (tmp_path / "rows.csv").write_text("x0,x1,x2,x3,kind0,kind1\n1,1,1,1,a,a\nNA,NA,NA,NA,?,?\n2,2,2,2,b,b\n")
    assert len(domainbed_fair.load_model(model).predict(tmp_path / "rows.csv")) == 3


def test_predict_refuses_what_it_cannot_score(table, model, tmp_path):
    frame, flags = pd.read_csv(table), ["--output", tmp_path / "out.csv"]
    assert "lacks the model's columns 'x2'" in refusal(
        "predict", "--model", model, "--input", write_table(frame.drop(columns="x2"), tmp_path), *flags
    )
    assert "must hold numbers" in refusal(
        "predict", "--model", model, "--input", write_table(frame.assign(x2="high"), tmp_path), *flags
    )
    assert "is not a model" in refusal("predict", "--model", table, "--input", table, *flags)
    assert "would overwrite" in refusal("predict", "--model", model, "--input", table, "--output", table)


def test_a_model_for_deployment_trains_on_every_domain(sweep, tmp_path):
    info = domainbed_fair.export(sweep, "FEDORA", tmp_path / "model", all_domains=True).info
    assert (
        info["held_out"] == []
        and len(info["data"]["cell_counts"]) == 4
        and "validation (s0)" in info["metrics"]
    )


def test_export_refuses_changed_data(sweep, tmp_path):
    flags = ["--input_dir", sweep, "--algorithm", "FEDORA", "--test_env", 0, "--output", tmp_path / "model"]
    assert "has changed" in refusal(
        "export", *flags, "--table", write_table(synthetic.biased_frame(4000, seed=1), tmp_path)
    )


def test_images(image_table, tmp_path):
    flags = ["--dataset", image_table, *ROLES, "--image", "image", "--hparams", SMALL_IMAGES, "--steps", 60]
    succeed(
        "train", *flags, "--output_dir", tmp_path, "--save_model_every_checkpoint", "--checkpoint_freq", 30
    )
    loaded = domainbed_fair.export(tmp_path, "ERM", tmp_path / "exported", "s0")
    frame = pd.read_csv(image_table).assign(
        image=lambda frame: [str(image_table.parent / name) for name in frame["image"]]
    )
    test_rows = frame.iloc[prepared(image_table, "ERM").rows.splits[0].inside]
    found = pd.Series(loaded.evaluate(test_rows), dtype=float).to_dict()
    assert found == pytest.approx(reported(tmp_path, "ERM"), abs=0.01, nan_ok=True)
    (tmp_path / "broken.png").write_text("no image")
    scores = loaded.predict([frame["image"][1], tmp_path / "broken.png", frame["image"][0]])
    assert (
        scores["prediction"].isna().tolist() == [False, True, False]
        and len(loaded.predict(image_table.parent)) == 240
    )


def test_the_api_with_a_dataframe_and_a_class_of_the_moment(tmp_path):
    class Halved(algorithms.ERM):
        def objective(self, batch):
            return {"loss": super().objective(batch)["loss"] / 2}

    frame = synthetic.biased_frame(400).assign(band=lambda frame: pd.cut(frame["x3"], 3))
    data = domainbed_fair.from_dataframe(
        frame, label="label", sensitive="group", domain="site", name="clinic"
    )
    records = domainbed_fair.train(
        data,
        Halved,
        output_dir=tmp_path / "one",
        test_envs="s1",
        steps=3,
        hparams={"batch_size": np.int64(8)},
    )
    assert records["step"].tolist() == [0, 2] and records["loss"][0] < 0.4
    results = domainbed_fair.sweep(
        data, ["ERM", Halved], output_dir=tmp_path / "all", n_hparams=1, n_trials=1, steps=3
    )
    assert {*results["dataset"], *results["algorithm"]} == {
        "clinic",
        "ERM",
        "Halved",
        "(majority)",
        "(true labels)",
    }
    assert (
        domainbed_fair.export(tmp_path / "all", "Halved", tmp_path / "model", 0).info["architecture"] == "ERM"
    )
    with pytest.raises(domainbed_fair.UserError, match="the nearest is 'n_trials'"):
        domainbed_fair.sweep(data, ["ERM"], output_dir=tmp_path, trials=1)
