"""For the experiment with a search, a CSV file of the draw and the step behind each figure."""

import csv
import io
import json
from pathlib import Path

from sweep_scripts.tables.benchmark import SEARCHED
from sweep_scripts.tables.packs import ROOT, experiment


def files() -> dict[Path, str]:
    return {ROOT / "results" / SEARCHED / "hyperparameters.csv": chosen(SEARCHED)}


def chosen(folder: str) -> str:
    results, text = experiment(folder), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["algorithm", "test_env", "trial_seed", "hparams_seed", "step", "hparams"])
    for label in results.cells:
        for choice in results.selected(label):
            seeds = choice.run.args["trial_seed"], choice.run.args["hparams_seed"]
            hparams = json.dumps(choice.run.header["hparams"], sort_keys=True)
            writer.writerow([label, results.name(choice.env), *seeds, choice.step, hparams])
    return text.getvalue()
