"""Folds, time order, folders of tables, and the tables and costs of sweeps with many domains."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import ROLES, launch, refusal, succeed, trained, weights, write_table

import domainbed_fair
from domainbed_fair import datasets
from domainbed_fair.lib.job_args import DataArgs, JobArgs, SweepShape
from domainbed_fair.readers import synthetic
from domainbed_fair.sweeps.folds import layout_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_table(synthetic.biased_frame(4800, domains=12), tmp_path_factory.mktemp("sites"))


@pytest.fixture(scope="module")
def sweep(sites, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    arguments = launch(sites, folder, "--algorithms", "ERM", "FEDORA_NoT", "--folds", 3, "--steps", 61)
    arguments.remove("--single_test_envs")
    assert "12 jobs" in succeed(*arguments)
    assert "12 finished, 0 to run" in succeed(*arguments)
    return folder


@pytest.mark.parametrize("seed", range(20))
def test_every_domain_is_tested_exactly_once(seed):
    rng = np.random.default_rng(seed)
    names = tuple(f"d{index}" for index in range(rng.integers(2, 60)))
    folds = int(rng.integers(2, len(names) + 1)) if seed % 2 else None
    layout = layout_of(names, JobArgs(folds=folds), SweepShape(datasets=()))
    assert sorted(itertools.chain(*layout.tested)) == list(range(len(names)))
    assert len(layout.tested) == (folds or (5 if len(names) > 8 else len(names)))
    assert np.ptp([len(fold) for fold in layout.tested]) <= 1


def test_each_rule_gives_each_domain_its_own_figure(sweep):
    found = domainbed_fair.results(sweep).query(
        "metric == 'acc' and algorithm == 'ERM' and test_env != 'Avg'"
    )
    assert found.groupby("selection").size().to_dict() == dict.fromkeys(
        ["leave_one_out", "oracle", "training_domain"], 12
    )
    assert found.groupby("selection")["mean"].nunique().min() > 6


def test_the_table_treats_domains_as_the_sample(sweep, tmp_path):
    text = succeed(
        "collect_results", "--input_dir", sweep, "--fairness_level", 0.4, "--html", tmp_path / "r.html"
    )
    found = domainbed_fair.results(sweep).query("selection == 'training_domain' and test_env != 'Avg'")
    dp = found.query("algorithm == 'ERM' and metric == 'dp'")["mean"]
    low, high = scipy.stats.t.interval(0.95, 11, dp.mean(), dp.sem())
    share = scipy.stats.binomtest(int((dp >= 0.4).sum()), 12).proportion_ci(method="wilson")
    row = " ".join(re.findall(r"^ERM .*", text.partition("difference from")[0], re.MULTILINE))
    assert f"{dp.mean():.2f} ({low:.2f}, {high:.2f})" in row and f"{dp.min():.2f} /" in row
    assert f"{(dp >= 0.4).mean():.0%} ({100 * share.low:.0f}, {100 * share.high:.0f})" in row
    assert "Each held-out domain" in (tmp_path / "r.html").read_text()


def test_an_edited_report_is_kept(sweep, tmp_path):
    arguments = ["collect_results", "--input_dir", sweep, "--html", page := tmp_path / "r.html"]
    succeed(*arguments)
    page.write_text(page.read_text().replace("</body>", "<p>Notes</p></body>"))
    assert "edited" in refusal(*arguments) and "<p>Notes" in page.read_text()


@pytest.mark.parametrize("rule", ["training_domain", "leave_one_out", "oracle"])
def test_a_folds_model_is_exported(sweep, rule, tmp_path):
    model = domainbed_fair.export(sweep, "ERM", tmp_path / "m.safetensors", test_env="s4", selection=rule)
    found = domainbed_fair.results(sweep).set_index(["selection", "algorithm", "test_env", "metric"])["mean"]
    assert model.info["metrics"]["test (s4)"]["acc"] == pytest.approx(found[rule, "ERM", "s4", "acc"])
    assert len(model.info["held_out"]) == 4


def test_a_later_year_changes_no_earlier_model(tmp_path):
    frame = synthetic.biased_frame(2000).assign(site=lambda rows: 2020 + rows["site"].str[1].astype(int))
    later = frame["site"] > 2021
    changed = frame.assign(
        x0=frame["x0"].mask(later, 99), label=frame["label"].mask(later, 1 - frame["label"])
    )
    one_more = pd.concat([frame, frame[frame["site"] == 2023].assign(site=2024)])
    found = [
        weights(
            trained(
                write_table(rows, tmp_path, f"{n}.csv"), "ERM", 5, {"forward": True, "test_envs": ["2022"]}
            ).algorithm
        )
        for n, rows in enumerate([frame, changed, one_more])
    ]
    assert found[0].equal(found[1]) and found[0].equal(found[2])


def test_a_launch_on_years_points_to_forward(tmp_path):
    frame = synthetic.biased_frame(2000).assign(site=lambda rows: 2020 + rows["site"].str[1].astype(int))
    arguments = launch(write_table(frame, tmp_path), tmp_path / "sweep", "--command_launcher", "dummy")
    assert "If these domains are times" in succeed(*arguments)
    assert "If these domains are times" not in succeed(*arguments, "--forward")


def test_a_long_launch_says_what_it_costs_and_what_shrinks_it(sites, tmp_path):
    flags = [
        "sweep",
        "launch",
        "--datasets",
        sites,
        *ROLES,
        "--output_dir",
        tmp_path,
        "--algorithms",
        "FEDORA",
    ]
    text = succeed(*flags, "--command_launcher", "dummy", "--folds", 12, "--workers", 1)
    assert re.search(r"4,680 jobs.*\nVery roughly \d+ hours on 1 CPU core, and [\d,]+ MB", text)
    assert "To shrink it: --single_test_envs, --folds 5, fewer --n_hparams, fewer --n_trials." in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--folds", 13], "more folds than domains"),
        (["--folds", 1], "at least 2"),
        (["--forward", "--folds", 2], "later"),
    ],
)
def test_bad_folds(sites, tmp_path, flags, cause):
    assert cause in refusal(*launch(sites, tmp_path, *flags))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sites").mkdir()
    for name, rows in synthetic.biased_frame(1200).groupby("site"):
        write_table(rows.drop(columns="site"), tmp_path / "sites", f"{name}.csv")
    (tmp_path / "sites" / "README.txt").write_text("Notes, which are no table")
    return tmp_path / "sites"


def samples_of(path, domain):
    args = DataArgs.of(synthetic.TABLE_FLAGS | {"dataset": path, "domain": domain})
    return datasets.dataset_class_for(args)(None, [], {}).samples


def test_a_folder_or_a_glob_is_one_table(folder, tmp_path):
    whole = samples_of(
        write_table(synthetic.biased_frame(1200).sort_values("site", kind="stable"), tmp_path), "site"
    )
    assert samples_of(folder, "file").fingerprint == whole.fingerprint
    assert samples_of(folder / "s*.csv", "file").fingerprint == whole.fingerprint
    rows = pd.read_csv(folder / "s1.csv")
    (folder / "s1.csv").unlink()
    rows.iloc[:, ::-1].rename(columns=str.upper).to_parquet(folder / "s1.parquet")
    assert np.array_equal(samples_of(folder, "file").x, whole.x)
    assert "file" not in [column.name for column in samples_of(folder, "kind0").columns]


def test_a_folder_goes_through_export_and_predict(folder, tmp_path):
    flags = {
        "label": "label",
        "sensitive": "group",
        "domain": "file",
        "n_hparams": 1,
        "n_trials": 1,
        "steps": 5,
    }
    domainbed_fair.sweep(folder / "*.csv", "ERM", output_dir=tmp_path / "out", single_test_envs=True, **flags)
    model = domainbed_fair.export(tmp_path / "out", "ERM", tmp_path / "m.safetensors", all_domains=True)
    assert list(model.evaluate_by_domain(folder)) == ["s0", "s1", "s2", "s3"]
    for _ in range(2):  # the output does not join the tables
        succeed(
            "predict",
            "--model",
            tmp_path / "m.safetensors",
            "--input",
            folder,
            "--output",
            folder / "out.csv",
        )
    assert model.predict(folder)[:300].equals(model.predict(folder / "s0.csv"))


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (
            lambda rows, to: rows.drop(columns="x1").to_csv(to / "t.csv", index=False),
            "s0.csv has 'x1', and t.csv has not",
        ),
        (
            lambda rows, to: rows.assign(x9=1).to_csv(to / "t.csv", index=False),
            "t.csv has 'x9', and s0.csv has not",
        ),
        (lambda rows, to: rows.to_parquet(to / "s0.parquet"), "copies of one table"),
        (lambda rows, to: rows.to_csv(to / "t.csv", index=False, sep=";"), "different separators"),
    ],
)
def test_files_that_differ_are_refused(folder, save, cause):
    save(pd.read_csv(folder / "s0.csv"), folder)
    assert cause in refusal("describe", "--dataset", folder, *ROLES[:4], "--domain", "file")


def test_the_embedded_states():
    by_sex, by_race = (datasets.ACSIncomeSample(None, [], {"group": g}).samples for g in ("sex", "race"))
    assert np.bincount(by_sex.domain).tolist() == [2000] * 39
    assert set(by_sex.groups) == {"Male", "Female"} and set(by_race.groups) == {"White alone", "Other"}
    assert "SEX" not in [column.name for column in by_sex.columns]


def test_the_census_tables(data_dir):
    states = datasets.ACSIncome(data_dir, [], {}).samples
    counts = states.cell_counts()
    rates = counts[:, 1] / counts.sum(1)
    ratios = dict(zip(states.domains, (rates.min(1) / rates.max(1)).round(2), strict=True))
    assert (len(states.y), ratios["UT"], ratios["MD"]) == (977_239, 0.40, 0.77)
    counts = datasets.CensusKDD(data_dir, [], {}).samples.cell_counts()
    assert len(counts) == 17 and counts.sum(1).min() >= 100 and counts[:, 1].min() >= 10


def test_the_bureaus_own_files(tmp_path):
    rows = pd.read_csv(datasets.ACSIncomeSample.files(tmp_path)[0]).query("ST in ['AL', 'AK']")
    (tmp_path / "ACSIncome").mkdir()
    for (code, people), number in zip(rows.groupby("ST"), (2, 1), strict=True):
        people = people.assign(ST=number, PWGTP=7, PINCP=np.where(people.pop("OVER_50K"), 50_001, 50_000))
        outside = [people[:1].assign(**change) for change in ({"AGEP": 16}, {"PINCP": 100}, {"WKHP": None})]
        archive = {"method": "zip", "archive_name": f"psam_p{number:02}.csv"}
        pd.concat([people, *outside]).to_csv(
            tmp_path / f"ACSIncome/csv_p{code.lower()}.zip", index=False, compression=archive
        )
    samples = datasets.dataset_class_for(DataArgs(dataset="ACSIncome", data_dir=tmp_path))(
        tmp_path, [], {}
    ).samples
    assert (
        samples.domains == ("AK", "AL")
        and len(samples.y) == 4000
        and samples.y.sum() == rows["OVER_50K"].sum()
    )
