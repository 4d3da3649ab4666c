"""What each released format version wrote must still open. The files in `formats/` are never rewritten."""

import io
from pathlib import Path

import pandas as pd
import pytest

import domainbed_fair

VERSIONS = sorted((Path(__file__).parent / "formats").iterdir())


@pytest.mark.parametrize("stored", ["job", "packed.jsonl.xz"])
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_records_and_packs(version, stored):
    found = domainbed_fair.results(version / stored).drop(columns="sweep")
    expected = pd.read_csv(version / "results.csv").query("selection == 'training_domain'")
    found = pd.read_csv(io.StringIO(found.to_csv(index=False))).query("selection == 'training_domain'")
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    "model",
    [path for version in VERSIONS for path in sorted(version.glob("*.safetensors"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_models(model):
    scores = domainbed_fair.load_model(model).predict(model.parent / "rows.csv")
    expected = pd.read_csv(model.parent / "rows.csv")[f"expected of {model.stem}"]
    assert scores["probability_1"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
