"""An ONNX file decides as its model does, from raw columns."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import launch, refusal, succeed, write_table
from PIL import Image

import domainbed_fair
from domainbed_fair.readers import synthetic

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def people(seed):
    frame, rng = synthetic.biased_frame(3000, seed=seed), np.random.default_rng(seed)
    frame["label"] |= frame["kind0"] == "a"
    frame["kind1"] = (
        frame["kind1"]
        .astype(str)
        .mask(frame["label"] * rng.random(3000) > 0.9)
        .mask(rng.random(3000) < 0.003, "odd")
    )
    return frame.assign(
        x3=frame["x3"].mask(rng.random(3000) < 0.1), age=rng.choice([20, 30, 45, 999], 3000), flat=1
    )


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("FEDORAPlus", {"hparams": {"trees": 10}, "top": 0.3}),
        ("FEDORAPlus", {"hparams": {"trees": 10, "fair_notion": "equalized_odds", "quantile_bins": 0}}),
        ("GradientBoosting", {"hparams": {"trees": 20}}),
        ("GradientBoosting", {"hparams": {"trees": 5}, "label": "kind0"}),
        ("ERM", {"steps": 100}),
    ],
)
def test_tables(algorithm, flags, tmp_path):
    flags = synthetic.TABLE_FLAGS | {"na_values": ["age=999"], "output_dir": tmp_path / "job"} | flags
    domainbed_fair.train(write_table(people(0), tmp_path), algorithm, **flags)
    model = domainbed_fair.export(tmp_path / "job", algorithm, tmp_path / "m.onnx", test_env="s0")
    rows = people(1).astype({"kind0": str})
    rows.loc[:30, ["kind0", "kind1", "x0"]] = ["unseen", "A", np.nan]
    rows.loc[40, "x1"] = np.inf
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    given = {
        entry.name: rows[entry.name].fillna("").to_numpy(object)
        if "string" in entry.type
        else rows[entry.name].to_numpy(np.float32)
        for entry in session.get_inputs()
    }
    assert set(given) == set(model.model.encoding.names)
    probabilities, prediction = session.run(["probabilities", "prediction"], given)
    expected = model.predict(rows.drop(columns=flags["label"]))
    assert probabilities == pytest.approx(expected.iloc[:, 1:].to_numpy(), abs=1e-4)
    assert prediction.tolist() == expected["prediction"].astype(str).tolist()
    assert (
        str(tmp_path).encode() not in (content := (tmp_path / "m.onnx").read_bytes())
        and b".py" not in content
    )


def test_images(image_table, tmp_path):
    hparams = {"backbone": "small_cnn", "image_size": 16, "precision": "float32", "pretrain_batch_size": 16}
    domainbed_fair.train(
        image_table,
        "FEDORAPlus",
        image="image",
        hparams=hparams,
        steps=30,
        output_dir=tmp_path,
        **synthetic.TABLE_FLAGS,
    )
    model = domainbed_fair.load_model(tmp_path / "model.safetensors")
    model.save(tmp_path / "m.onnx")
    files = [image_table.parent / name for name in pd.read_csv(image_table)["image"][:50]]
    pixels = np.stack([np.asarray(Image.open(file)) for file in files])
    probabilities, prediction = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"image": pixels})
    expected = model.predict(files)
    assert probabilities[:, 1] == pytest.approx(expected["probability_1"].to_numpy(), abs=1e-4)
    assert prediction.astype(int).tolist() == expected["prediction"].tolist()


def test_refusals_and_the_card(table, tmp_path):
    linear = "sklearn.linear_model:LogisticRegression"
    succeed(
        *launch(
            table,
            tmp_path / "s",
            "--test_envs",
            "s0",
            "--algorithms",
            "GradientBoosting",
            linear,
            "--hparams",
            {"trees": 5},
        )
    )
    arguments = [
        "export",
        "--input_dir",
        tmp_path / "s",
        "--test_env",
        "s0",
        "--output",
        tmp_path / "m.onnx",
        "--algorithm",
    ]
    assert "name this one .safetensors" in refusal(*arguments, linear) and not list(tmp_path.glob("m.*"))
    for _ in range(2):
        succeed(*arguments, "GradientBoosting")
    card = (tmp_path / "m.onnx.md").read_text()
    assert "without s0" in card and "kind0, kind1, x0" in card and "Held-out domains (1)" in card
    assert "ONNX runtime" in refusal(
        "predict", "--model", tmp_path / "m.onnx", "--input", table, "--output", tmp_path / "p.csv"
    )
    (tmp_path / "m.onnx.md").write_text(card.replace("## Limits", "## My notes"))
    assert "edited" in refusal(*arguments, "GradientBoosting")
