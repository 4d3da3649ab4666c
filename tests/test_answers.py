"""The short output of `collect_results`, and its kit for papers."""

import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.stats
from helpers import launch, refusal, run, succeed, write_table

import domainbed_fair
from domainbed_fair.model_selection import Criterion
from domainbed_fair.readers import synthetic
from domainbed_fair.reporting import across, answers, results
from domainbed_fair.reporting.advice import Advice
from domainbed_fair.reporting.comparison import Comparison, Difference

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
LENGTH = ["--steps", 151, "--checkpoint_freq", 50, "--test_envs", "s0", "s1"]


@pytest.fixture(scope="module")
def sweeps(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    other = write_table(synthetic.biased_frame(3000, seed=1), folder, "others.csv")
    for dataset in table, other:
        succeed(
            *launch(
                dataset,
                folder / "all" / dataset.stem,
                *LENGTH,
                "--algorithms",
                "ERM",
                "FEDORAPlus",
                "--hparams",
                {"trees": 20},
            )
        )
    succeed(*launch(table, folder / "mine", *LENGTH, "--algorithms", "IRM"))
    return folder


def test_the_answer_is_short_and_names_the_next_command(sweeps, monkeypatch):
    monkeypatch.chdir(sweeps)
    for columns in 60, 120:
        monkeypatch.setenv("COLUMNS", str(columns))
        lines = succeed("collect_results", "--input_dir", "all/people").splitlines()
        assert max(map(len, lines)) <= columns
    assert len(lines) < 25 and "oracle" not in "".join(lines) and "\x1b" not in "".join(lines)
    assert any(line.startswith("Take FEDORAPlus: it is the only one") for line in lines)
    flowing = " ".join(" ".join(lines).split())
    counts = re.search(r"above the level: (\d+); clearly below it: (\d+); too near to tell: (\d+)", flowing)
    assert sum(map(int, counts.groups())) == 2  # s0 and s1
    command = lines[lines.index("Next:") + 1].split()[1:]
    assert "Wrote model.safetensors" in succeed(*command)
    assert "Take ERM" in succeed("collect_results", "--input_dir", "all/people", "--fairness_level", 0.2)


def test_filters(sweeps):
    arguments = ["collect_results", "--input_dir", sweeps / "all"]
    text = succeed(*arguments, "--algorithms", "erm", "--selection", "oracle", "--full")
    assert "FEDORAPlus" not in text and "training-domain" not in text and text.count("by the oracle") == 2
    assert "unknown algorithm 'IRM'" in refusal(*arguments, "--algorithms", "IRM")
    assert "unknown selection" in refusal(*arguments, "--selection", "best")


def test_a_new_algorithm_stands_beside_runs_of_the_same_setting(sweeps):
    found = domainbed_fair.results([sweeps / "all", sweeps / "mine"])
    rows = found[~found["algorithm"].str.startswith("(")].groupby("sweep")["algorithm"].agg(set).to_dict()
    assert rows == {"mine + people": {"ERM", "FEDORAPlus", "IRM"}, "others": {"ERM", "FEDORAPlus"}}
    shutil.copytree(sweeps / "mine", sweeps / "copy")
    assert len(domainbed_fair.results([sweeps / "mine", sweeps / "copy"])) == len(
        domainbed_fair.results(sweeps / "mine")
    )


def test_ranks_and_hypervolumes(sweeps):
    collected = results.collect(sweeps / "all", Criterion(), rules=["training_domain"])
    (compared,) = across.across([found for _, all_results in collected for found in all_results])
    assert compared.labels == ["ERM", "FEDORAPlus"] and compared.mean_ranks("hypervolume").tolist() == [2, 1]
    compared.values["dp"] = np.random.default_rng(0).integers(3, size=(6, 9)).astype(float)
    assert compared.mean_ranks("dp") == pytest.approx(
        scipy.stats.rankdata(-compared.values["dp"], axis=0).mean(1)
    )
    assert compared.critical_difference == pytest.approx(1.96 / np.sqrt(2), abs=1e-3)
    assert across.area_under(
        np.array([0.5, 1, 0.4, np.nan]), np.array([0.2, 0.1, 0.15, 0.3])
    ) == pytest.approx(0.15)


def test_the_kit(sweeps, tmp_path):
    arguments = ["collect_results", "--input_dir", sweeps / "all", "--latex_dir", tmp_path / "tables"]
    for _ in range(2):
        outcome = run(*arguments, "--tensorboard", tmp_path / "curves", "--html", tmp_path / "r.html")
    assert outcome.code == 0 and outcome.err.splitlines()[-1].startswith(
        f"The report is {tmp_path / 'r.html'}"
    )
    assert (tmp_path / "r_figures" / "across1-critical-difference.pdf").exists()
    events = list((tmp_path / "curves").rglob("events.*"))
    assert len(events) == 8 and all(b"validation/dp" in file.read_bytes() for file in events)
    tables = sorted((tmp_path / "tables").iterdir())
    assert "Across-2-experiments.tex" in [table.name for table in tables]
    if shutil.which("pdflatex"):
        inputs = "".join(rf"\input{{tables/{table.name}}}\par " for table in tables)
        (tmp_path / "paper.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{inputs}\end{{document}}"
        )
        subprocess.run(
            ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True
        )
    tables[0].write_text(tables[0].read_text().replace("toprule", "hline"))
    assert "edited" in refusal(*arguments)


def test_the_published_results_are_short():
    text = succeed("collect_results", "--input_dir", Path(__file__).parent.parent / "results")
    assert len(text.splitlines()) <= 400 and text.startswith("Across ")


def test_under_another_metric_it_takes_the_most_accurate_of_the_equally_fair(sweeps):
    ((_, found),) = results.collect(sweeps / "all" / "people", Criterion(fairness_metric="eo_diff"))
    advice = Advice(found[0])
    advice._fairness = {"ERM": -0.02, "FEDORAPlus": -0.01}
    for verdict, best in ("no clear difference", "ERM"), ("worse", "FEDORAPlus"):
        vars(advice).pop("ranking", None)
        with mock.patch.object(Comparison, "difference", return_value=Difference(0.01, 0, 0, verdict)):
            assert advice.best == best


def test_very_many_experiments_get_a_row_each_unless_they_are_ranked(sweeps, tmp_path, monkeypatch):
    for source, name in ("mine", "a"), ("all/people", "by_sex"), ("all/people", "by_age"):
        shutil.copytree(sweeps / source, tmp_path / name)
    monkeypatch.setattr(answers, "MOST_TABLES", 2)
    collected = [
        each for name in ("a", "by_age", "by_sex") for each in results.collect(tmp_path / name, Criterion())
    ]
    ranks, rows, *tables = answers.blocks(collected, [], 200)
    assert ranks.header[-2:] == ["people in by_age", "people in by_sex"]
    assert [[cell.figures[0].text for cell in row[:2]] for row in rows.rows] == [["people in a", "IRM"]]
    assert [table.title.split(",")[0] for table in tables if table.title] == ranks.header[-2:]
