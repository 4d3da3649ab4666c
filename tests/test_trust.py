"""Headline figures, on records of made-up models whose true figures are known."""

import base64
import itertools
import json
import re

import numpy as np
import pytest
from helpers import measure, refusal, succeed

import domainbed_fair
from domainbed_fair import metrics
from domainbed_fair.model_selection import Criterion, select
from domainbed_fair.records.finding import Sweep
from domainbed_fair.records.packs import write_pack
from domainbed_fair.records.runs import Run
from domainbed_fair.records.sweep_plan import Plan
from domainbed_fair.reporting import figures, verdict
from domainbed_fair.reporting.advice import Advice
from domainbed_fair.reporting.experiments import experiments_of
from domainbed_fair.reporting.marks import Marks
from domainbed_fair.reporting.results import AVERAGE, MAJORITY, WORST, Results, find_row
from domainbed_fair.reporting.tables import comparison_grid, results_grid

USUAL = (600, 600, 0)  # rows of the groups f, m and X


def unfair(merit, z):
    return merit + 0.6 * (z == 1)


def fair(merit, z):
    return merit + 0.3


def says_yes(merit, z):
    return merit + 3


def records(*models, sizes=(USUAL,) * 3, env=0, name="ERM", base=0.0, trial=0, draw=0, rows_seed=0, **header):
    """One checkpoint for each model. `base` raises the share of positive labels."""
    args = {
        "test_envs": [env],
        "trial_seed": trial,
        "hparams_seed": draw,
        "dataset": "loans",
        "algorithm": name,
    }
    header = {
        "protocol": 2,
        "job": f"{name.replace('.', '')}{env}{trial}{draw}",
        "algorithm": name,
        "fairness": "dp",
        "hparams": {},
        "environments": ["north", "south", "east", "west"][: len(sizes)],
        "groups": ["f", "m", "X"],
        "classes": ["no", "yes"],
        **header,
        "args": args | header.get("args", {}),
    }
    lines = [header | {"step": 10 * (index + 1)} for index in range(len(models))]
    for domain, groups in enumerate(sizes):
        for part, share in ("in", 0.8), ("out", 0.2):
            counts = np.ceil(share * np.array(groups)).astype(int)
            z = np.repeat(range(3), counts)
            rng = np.random.default_rng([rows_seed, domain, part == "in"])
            merit, luck = rng.normal(size=(len(z), 2)).T
            merit[z == 2] = -2  # nobody of the third group is approved
            y = (unfair(merit, z) + 0.5 * luck + base > 0).astype(int)
            for line, model in zip(lines, models, strict=True):
                yes = 1 / (1 + np.exp(-model(merit + base, z)))
                entry = measure(y, np.c_[1 - yes, yes], z, 3) | {"profit": 7.5 + domain}
                line |= {f"env{domain}_{part}_{key}": value for key, value in entry.items()}
    return lines


def run(*models, **options):
    return Run.from_records(records(*models, **options))


def everywhere(*models, **options):
    return [run(*models, env=env, **options) for env in range(len(options.get("sizes", "123")))]


def results_of(runs):
    (experiment,) = experiments_of(Sweep("s", runs, [], Plan()))
    return Results(experiment, "training_domain", Criterion())


def notes(results, *shown):
    return " ".join(results_grid(results, shown or ["dp", "acc"]).notes)


def summary(results):
    first = verdict.first_screen(results, Advice(results))
    return " ".join([*itertools.chain(*first.values()), *verdict.summary(results, "dp", "ERM")])


def written(folder, *jobs):
    for lines in jobs:
        (job := folder / lines[0]["job"]).mkdir(parents=True)
        (job / "results.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (job / "done").touch()
    return folder


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "plots", lambda *_: [])


def test_a_model_that_approves_nearly_all_is_never_crowned():
    results = results_of(everywhere(unfair, base=1.1) + everywhere(says_yes, name="Yes", base=1.1))
    assert results.estimate(MAJORITY, AVERAGE, "acc").mean > 0.88
    assert results.estimate("Yes", AVERAGE, "dp").mean > 0.99
    erm, yes = results_grid(results, ["dp", "acc"]).rows[:2]
    assert all(figure.rank == 0 for cell in yes for figure in cell.figures)
    assert all(figure.rank == 1 for cell in erm[2:] for figure in cell.figures)
    assert all({"!", "="} <= set(cell.marks) for cell in yes[2:])
    assert "the fairest is ERM" in summary(results) and "the same answer: Yes." in summary(results)
    assert "No algorithm can be recommended" in summary(results_of(everywhere(says_yes, base=1.1)))


def test_a_model_no_better_than_the_majority_is_never_crowned():
    def noise(merit, z):
        return np.sin(1e4 * merit)

    runs = [
        run(model, env=env, name=name, trial=trial)
        for name, model in [("ERM", unfair), ("Noise", noise)]
        for env in range(3)
        for trial in range(2)
    ]
    results = results_of(runs)
    assert Marks(results).objection("Noise", AVERAGE, "dp") == "=" and "the fairest is ERM" in summary(
        results
    )
    assert comparison_grid(results, ["dp"], "ERM").rows[0][1].figures[0].text.endswith("not a candidate")


def test_averages_go_over_the_domains_that_have_two_groups_and_say_which():
    sizes = USUAL, USUAL, (1200, 0, 0)
    runs = [
        run
        for trial in range(2)
        for name, model in [("ERM", unfair), ("Fair", fair)]
        for run in everywhere(model, sizes=sizes, name=name, trial=trial)
    ]
    results = results_of(runs)
    cells = [results.estimate("ERM", env, "dp").mean for env in range(2)]
    assert results.estimate("ERM", AVERAGE, "dp").mean == pytest.approx(np.mean(cells))
    assert results.estimate("ERM", WORST, "dp").mean == min(cells)
    assert "the fairest is Fair" in summary(results)
    for text in notes(results), summary(results):
        assert "DP: undefined in east, so the average and the worst are over north, south" in text
    assert comparison_grid(results, ["dp"], "ERM").rows[0][1].figures[0].text.endswith(" better")
    assert not any(cell.marks for row in results_grid(results, ["dp", "acc"]).rows for cell in row)


@pytest.mark.parametrize("odd", [(12, 0, 0), (6, 6, 0), (1200, 0, 0), (1200, 9, 0)])
def test_a_domain_that_cannot_be_measured_leaves_selection_fair(odd):
    choice = select([run(unfair, fair, sizes=(USUAL, USUAL, USUAL, odd))], 0, "training_domain", Criterion())
    assert (choice.checkpoint, choice.unmeasured, choice.pooled) == (1, False, False)


def test_a_tiny_domain_sets_no_average():
    results = results_of(everywhere(unfair, fair, sizes=(USUAL, USUAL, USUAL, (6, 6, 0))))
    without = results_of(everywhere(unfair, fair))
    for metric in metrics.METRICS:
        assert results.estimate("ERM", AVERAGE, metric).mean == without.estimate("ERM", AVERAGE, metric).mean
    oracle = results_grid(Results(results.experiment, "oracle", Criterion()), ["dp", "acc"]).rows[0]
    assert oracle[-3].marks and not oracle[-2].marks  # the tiny domain's marks stay with it
    assert "(under 20 rows): the validation rows of west and the test rows of west" in notes(results)


def test_validation_rows_are_pooled_when_no_domain_has_enough():
    runs = [run(unfair, lambda merit, z: merit + 0.6, sizes=((80, 900, 0),) * 4)]
    choice = select(runs, 0, "training_domain", Criterion())
    assert (choice.checkpoint, choice.unmeasured, choice.pooled) == (1, False, True)


@pytest.mark.parametrize("metric", metrics.FAIRNESS_METRICS)
def test_a_tiny_group_is_named_and_sets_no_figure(metric):
    results, without = (results_of(everywhere(fair, sizes=((600, 600, few),) * 3)) for few in (3, 0))
    for column in AVERAGE, WORST:
        assert results.estimate("ERM", column, metric).mean == without.estimate("ERM", column, metric).mean
    assert "group 'X' in the test rows of north, south, east" in notes(results, metric)


def test_a_tiny_cell_neither_sets_nor_blanks_an_error_rate():
    results, without = (results_of(everywhere(fair, sizes=((600, 600, few),) * 3)) for few in (40, 0))
    for metric in "eopp_diff", "worst_group_acc", "v_acc":
        assert results.estimate("ERM", 0, metric).mean == without.estimate("ERM", 0, metric).mean
    assert results.estimate("ERM", 0, "dp").mean == 0  # the group itself is large enough
    assert "error rate of group 'X' on label 'yes'" in notes(results, "eopp_diff")


@pytest.mark.parametrize("trials", [1, 2])
def test_the_error_of_a_cell_is_the_spread_over_fresh_test_rows(trials):
    results = results_of([run(unfair, trial=trial) for trial in range(trials)])
    fresh = [run(unfair, sizes=(USUAL,), rows_seed=seed) for seed in range(100)]
    for metric in "dp", "acc":
        spread = np.std([other.metric(metric)[0, 0, 0] for other in fresh])
        assert results.error("ERM", 0, metric) == pytest.approx(spread, rel=0.25)
    assert re.fullmatch(r"0\.\d\d±\.0[34]", results_grid(results, ["dp"]).rows[0][2].figures[0].text)


def test_tables_and_the_summary_name_the_data_and_every_jobs_caveats():
    roles = {"label": "approved=yes", "sensitive": ["sex"], "domain": ["region"], "inputs": ["age", "debt"]}
    caveats = ["601 rows were dropped", "'paid' gives the label away"]
    results = results_of([run(fair, env=env, caveats=[caveats[env]], **roles) for env in range(2)])
    for part in "approved=yes", "sex", "f, m, X", "age, debt", *caveats:
        assert part in notes(results) and part in summary(results)


def test_different_numbers_of_draws_are_shown():
    runs = [run(fair, draw=draw) for draw in range(3)]
    assert "3 draws" in notes(results_of(runs))
    grid = results_grid(results_of([*runs, run(fair, name="Fair")]), ["acc"])
    assert [grid.header[2], *(row[2].figures[0].text for row in grid.rows[:2])] == ["draws", "3", "1"]


def test_domains_called_avg_and_worst_stay_apart_from_the_average(tmp_path):
    names = ["Avg", "Worst", "Avg (domain)"]
    jobs = [records(unfair, env=env, environments=names) for env in range(3)]
    frame = domainbed_fair.results(written(tmp_path, *jobs))
    means = frame.query("algorithm == 'ERM' and metric == 'acc' and selection == 'oracle'")
    assert list(means["test_env"]) == ["Avg (domain) (domain)", "Worst (domain)", "Avg (domain)", "Avg"]
    assert means["mean"].iloc[3] == pytest.approx(means["mean"].iloc[:3].mean())
    header = results_grid(results_of(list(map(Run.from_records, jobs))), ["acc"]).header
    assert len(set(header)) == len(header) == 7


def test_a_pack_that_lacks_a_metric_still_opens():
    stored = run(fair).packed()
    del stored["values"]["auroc"]
    unpacked = Run.unpacked(stored)
    assert np.isnan(unpacked.metric("auroc")).all() and not np.isnan(unpacked.metric("auc_fair")).any()


def test_folders_and_packs_agree_and_hold_a_users_metric(tmp_path):
    options = {"sizes": (USUAL, (600, 600, 3), (9, 9, 0)), "own_metrics": ["profit"]}
    jobs = [records(unfair, fair, env=env, name=name, **options) for env in range(3) for name in ("ERM", "B")]
    write_pack(tmp_path / "packed.jsonl.xz", Plan(), runs := list(map(Run.from_records, jobs)))
    packed = domainbed_fair.results(tmp_path / "packed.jsonl.xz").drop(columns="sweep")
    assert packed.equals(domainbed_fair.results(written(tmp_path / "jobs", *jobs)).drop(columns="sweep"))
    assert packed.query("metric == 'profit' and test_env == 'Avg'")["mean"].iloc[0] == 8
    assert "accuracy / profit" in succeed(
        "collect_results", "--input_dir", tmp_path / "packed.jsonl.xz", "--full"
    )
    assert "8.5" in succeed("collect_results", "--input_dir", tmp_path / "jobs", "--metrics", "profit")
    assert not any(
        cell.figures[0].rank for row in results_grid(results_of(runs), ["profit"]).rows for cell in row
    )


def test_a_model_that_was_measured_again_counts_once():
    runs = [run(fair, training="t"), run(fair, training="t", job="again", own_metrics=["profit"])]
    assert [[run.id for run in row] for row in results_of(runs).experiment.rows.values()] == [["again"]]


def test_protocols_never_share_a_table():
    runs = [run(fair), run(fair, trial=1, protocol=3), run(fair, trial=2)]
    del runs[2].header["protocol"]
    names = [experiment.name for experiment in experiments_of(Sweep("s", runs, [], Plan()))]
    assert names == [f"loans [protocol={protocol}]" for protocol in (1, 2, 3)]


@pytest.mark.parametrize(
    ("asked", "row"), [("erm", "ERM"), ("my.ERM", "my.ERM"), ("my.py:ERM", "my.ERM"), ("my:ERM", "my.ERM")]
)
def test_a_plugin_is_found_beside_the_built_in_of_its_name(tmp_path, asked, row):
    written(tmp_path, records(fair), records(fair, name="my.ERM", args={"algorithm": "/code/my.py:ERM"}))
    assert find_row(tmp_path, None, asked)[1] == row


@pytest.mark.usefixtures("no_figures")
def test_the_report_holds_no_row_no_folder_and_no_rate_of_a_few(tmp_path):
    runs = []
    for trial, folder in enumerate(["/home/ann/a b", "/home/ann/c"]):
        weights = {"backbone_weights": f"{folder}/net.pt"}
        options = {
            "hparams": weights,
            "args": {"hparams": json.dumps(weights)},
            "sizes": ((600, 600, 7),) * 3,
        }
        runs.append(records(fair, trial=trial, caveats=[f"{folder}/loans.csv has 3 odd rows"], **options))
    sweep, page = written(tmp_path / "sweep", *runs), tmp_path / "report.html"
    sampled = run(fair, name="FEDORA")
    sampled.packed_samples = {"samples.csv": base64.b64encode(b"name\nZelda\n").decode()}
    write_pack(sweep / "packed.jsonl.xz", Plan(), [sampled], samples=True)
    written(sweep, records(fair, name="Broken"))
    (sweep / "Broken000" / "done").unlink()
    (sweep / "Broken000" / "failed").write_text("cannot read 'Zelda' in /home/ann/loans.csv")

    succeed("collect_results", "--input_dir", sweep, "--html", page)
    text = page.read_text()
    assert not [leak for leak in ("Zelda", "/home", "ann/", str(tmp_path)) if leak in text]
    assert "net.pt" in text and "Broken000" in text and "[paths=" in text
    assert "predicted positive n/a, TPR n/a, FPR n/a, accuracy n/a" in text
    succeed("collect_results", "--input_dir", sweep, "--html", page, "--samples")
    assert "Zelda" in page.read_text()


@pytest.mark.usefixtures("no_figures")
def test_outputs_replace_only_their_own_kind_and_are_checked_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["collect_results", "--input_dir", written(tmp_path / "sweep", records(fair))]
    (tmp_path / "r_figures").mkdir()
    theirs = [tmp_path / name for name in ("loans.csv", "page.html", "r_figures/1-loans-transfer.png")]
    for path in theirs:
        path.write_text("mine")
    assert "is a folder" in refusal(*command, "--csv", ".")
    assert "overwrite" in refusal(*command, "--csv", "loans.csv")
    assert "an input" in refusal(*command, "--csv", "sweep/ERM000/results.jsonl")
    assert "overwrite" in refusal(*command, "--csv", "new.csv", "--html", "page.html")
    assert "transfer.png" in refusal(*command, "--csv", "new.csv", "--html", "r.html")
    assert "both write" in refusal(*command, "--csv", "new.csv", "--html", "new.csv")
    assert all(path.read_text() == "mine" for path in theirs) and not (tmp_path / "new.csv").exists()
    for _ in range(2):
        succeed(*command, "--csv", "new.csv", "--html", "new.html")
