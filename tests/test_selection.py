import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from helpers import succeed

from domainbed_fair import metrics
from domainbed_fair.model_selection import Criterion, select, worth_keeping
from domainbed_fair.records.finding import Sweep
from domainbed_fair.records.runs import IN, METRIC_INDEX, OUT, Run
from domainbed_fair.records.sweep_plan import Plan
from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.experiments import experiments_of
from domainbed_fair.reporting.results import AVERAGE, MAJORITY, TRUE_LABELS, WORST, Results
from domainbed_fair.reporting.tables import results_grid

FAIR, ACCURATE = Criterion("fair"), Criterion("acc")


def make_run(
    checkpoints, test_envs=(0,), draw=0, trial=0, algorithm="A", fairness="dp", hparams=None, **args
):
    """Each checkpoint is (accuracy, DP), or "constant". The majority predictor scores 0.6 on 2,000 rows."""
    counts = np.tile([[500, 100], [100, 300]], (len(checkpoints), 3, 2, 2, 1, 1))
    values = np.full((len(checkpoints), 3, 2, len(METRIC_INDEX)), 0.5)
    for index, checkpoint in enumerate(checkpoints):
        if checkpoint == "constant":
            counts[index], checkpoint = [[0, 600], [0, 400]], (0.7, 1)
        values[index, ..., METRIC_INDEX["acc"]], values[index, ..., METRIC_INDEX["dp"]] = checkpoint
    args = {
        "test_envs": list(test_envs),
        "hparams_seed": draw,
        "trial_seed": trial,
        "dataset": "D",
        "steps": 10,
    } | args
    args["hparams"] = json.dumps(hparams) if hparams else None
    header = {
        "args": args,
        "algorithm": algorithm,
        "fairness": fairness,
        "hparams": {"lr": 1} | (hparams or {}),
    }
    return Run(header, {"step": list(range(len(checkpoints)))}, values, counts)


def chosen(checkpoints, criterion=FAIR, rule="training_domain", **options):
    return select([make_run(checkpoints, **options)], 0, rule, criterion).checkpoint


def results_of(runs):
    return [Results(found, "training_domain", FAIR) for found in experiments_of(Sweep("s", runs, [], Plan()))]


def test_the_fairest_that_keeps_three_quarters_of_the_gain_wins():
    checkpoints = [(0.8, 0.4), (0.76, 0.8), (0.75, 0.85), (0.74, 0.99)]
    assert chosen(checkpoints) == 2
    assert chosen(checkpoints, ACCURATE) == chosen(checkpoints, fairness=None) == 0
    assert chosen(checkpoints, Criterion("fair", "dp"), fairness=None) == 2


def test_ties_go_to_accuracy_and_nulls_and_constants_rank_last():
    assert chosen([(0.78, 0.9), (0.8, 0.9)]) == 1
    assert chosen([(0.8, np.nan), (0.65, 0.3)]) == 1
    assert chosen([(np.nan, 0.9), (0.65, 0.3)], ACCURATE) == 1
    assert chosen(["constant", (0.68, 0.1)]) == chosen(["constant", (0.68, 0.1)], ACCURATE) == 1


def test_a_fairness_level_takes_the_most_accurate_that_meets_it():
    checkpoints = [(0.8, 0.4), (0.79, 0.81), (0.77, 0.95), (0.65, 0.97)]
    assert [chosen(checkpoints, hparams={"fairness_level": level}) for level in (0.8, 0.96, 0.99)] == [
        1,
        3,
        2,
    ]


@pytest.mark.parametrize("untrained", [0.3, 0.605])
def test_a_level_is_not_met_by_a_model_that_has_learned_nothing(untrained):
    assert chosen([(untrained, 0.99), (0.8, 0.78), (0.79, 0.83)], hparams={"fairness_level": 0.85}) == 2


@pytest.mark.parametrize("criterion", [FAIR, ACCURATE])
def test_a_run_that_collapsed_is_shown_as_such_and_not_by_its_random_first_weights(criterion):
    run = make_run([(0.3, 0.99), "constant"])
    run.values[0, ..., METRIC_INDEX["balanced_acc"]], run.values[1, ..., METRIC_INDEX["acc"]] = 0.52, 0.6
    assert select([run], 0, "training_domain", criterion).constant
    assert chosen([(0.8, 0.5), "constant"], criterion) == 0  # a first stage may have trained it


def test_balanced_accuracy_stands_in_when_nothing_beats_the_majority():
    run = make_run([(0.61, 0.9), (0.58, 0.5)])
    run.values[1, ..., METRIC_INDEX["balanced_acc"]] = 0.7
    selected = select([run], 0, "training_domain", FAIR)
    assert (selected.checkpoint, selected.by_balanced_accuracy) == (1, True)
    assert "~" in results_grid(results_of([run])[0], ["acc"]).rows[0][2].marks


def test_the_oracle_sees_the_last_checkpoint_only():
    assert chosen([(0.9, 0.9), (0.7, 0.1)], rule="oracle") == 1


def test_leave_one_out_needs_every_pair_and_reads_the_held_out_source():
    single, pairs = make_run([(0.9, 1), (0.7, 1)]), [make_run([(0.7, 1)] * 2, (0, other)) for other in (1, 2)]
    pairs[0].values[1, 1, IN, METRIC_INDEX["acc"]] = 0.8
    pairs[0].values[0, 1, OUT] = pairs[0].values[0, 2] = 1
    assert select([single, *pairs], 0, "leave_one_out", ACCURATE).checkpoint == 1
    assert select([single, pairs[0]], 0, "leave_one_out", ACCURATE) is None


def test_algorithms_without_paired_runs_are_one_note_and_no_rows():
    paired = [make_run([(0.7, 1)], envs) for envs in [(0,), (0, 1), (0, 2)]]
    runs = [*paired, *(make_run([(0.7, 1)], algorithm=name) for name in "BC")]
    grid = results_grid(Results(results_of(runs)[0].experiment, "leave_one_out", FAIR), ["acc"])
    assert len(grid.rows) == 3 and sum(note.startswith("- B, C have no result") for note in grid.notes) == 1


@pytest.mark.parametrize("rule", ["training_domain", "leave_one_out"])
@pytest.mark.parametrize("seed", range(10))
def test_neither_the_target_nor_the_order_of_runs_changes_a_choice(seed, rule):
    rng = np.random.default_rng(seed)
    runs = [make_run([(0, 0)] * 4, envs, draw) for envs in [(0,), (0, 1), (0, 2)] for draw in range(3)]
    for run in runs:
        run.values[:] = rng.uniform(0.5, 1, run.values.shape).round(1)
    before = select(runs, 0, rule, FAIR)
    for run in runs:
        run.values[:, 0], run.counts[:, 0] = (
            rng.random(run.values[:, 0].shape),
            rng.integers(9000, size=run.counts[:, 0].shape),
        )
    after = select([runs[index] for index in rng.permutation(len(runs))], 0, rule, FAIR)
    assert after.run is before.run and after.checkpoint == before.checkpoint


@pytest.mark.parametrize("seed", range(60))
def test_the_steps_worth_keeping_hold_every_choice_and_never_come_back(seed):
    rng = np.random.default_rng(seed)
    options = {
        "fairness": ["dp", "dp", None][seed % 3],
        "hparams": {"fairness_level": 0.8} if seed % 4 else None,
    }

    def checkpoints():
        accuracies = rng.uniform(0.55, rng.choice([0.61, 0.65, 0.9]), 8).round(2)
        figures = zip(accuracies, rng.choice([np.nan, *np.linspace(0.1, 0.9, 9)], 8), strict=True)
        return ["constant" if rng.random() < 0.15 else figure for figure in figures]

    runs = [make_run(checkpoints(), draw=draw, **options) for draw in range(6)]
    for run in runs:
        run.values[..., METRIC_INDEX["balanced_acc"]] = rng.uniform(0.45, 0.7, (8, 1, 1))
    for pair in itertools.combinations_with_replacement(runs, 2):
        for criterion in FAIR, ACCURATE:
            choice = select(pair, 0, "training_domain", criterion)
            assert choice.step in worth_keeping(choice.run)
    run, kept = runs[0], set()
    for step in range(8):
        so_far = worth_keeping(Run(run.header, run.series, run.values[: step + 1], run.counts[: step + 1]))
        assert set(so_far) <= kept | {step}
        kept = set(so_far)


def test_only_the_front_above_the_bar_is_worth_keeping():
    checkpoints = [(0.5, 1), (0.8, 0.4), (0.77, 0.3), (0.76, 0.8), (0.74, 0.99)]
    assert worth_keeping(make_run(checkpoints)) == [1, 3]
    assert worth_keeping(make_run(checkpoints, fairness=None)) == [1]


def test_averages_errors_and_references():
    figures = {(0, 0): (0.7, 0.5), (0, 1): (0.8, 0.7), (1, 0): (0.9, np.nan), (1, 1): (0.9, 0.9)}
    (results,) = results_of(
        [make_run([figure], [env], trial=trial) for (env, trial), figure in figures.items()]
    )
    assert results.estimate("A", 0, "acc") == pytest.approx((0.75, 0.05, 2))
    assert results.estimate("A", AVERAGE, "acc") == pytest.approx((0.825, 0.025, 2))
    assert results.estimate("A", WORST, "acc").mean == 0.75
    assert [results.estimate("A", column, "dp").mean for column in (1, AVERAGE, WORST)] == [0.9, 0.75, 0.6]
    assert [cell.marks for cell in results_grid(results, ["dp"]).rows[0][2:]] == ["", "?<", "?<", "?"]
    assert [results.estimate(label, 0, "acc").mean for label in (MAJORITY, TRUE_LABELS)] == [0.6, 1]


def test_runs_that_differ_are_never_pooled():
    runs = [
        make_run([(0.7, 1)], **options) for options in [{}, {"steps": 20}, {"task": "domain_adaptation"}, {}]
    ]
    runs[3].header["fingerprint"] = "other data"
    assert len({found.experiment.name for found in results_of(runs)}) == 4
    runs = [make_run([(0.7, 1)], **options) for options in [{}, {"hparams": {"lr": 2}}, {"seed": 1}, {}]]
    runs[3].header["algorithm_version"] = "edited"
    assert [len(row) for row in results_of(runs)[0].experiment.rows.values()] == [1] * 4


def test_intervals_cover_the_truth_when_trials_share_their_test_rows():
    """The models are equally good, and only the draw of test rows sets them apart, in every trial alike."""
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(200):
        runs = []
        for algorithm in "ERM", "A":
            counts = rng.multinomial(400, np.tile([5, 1, 1, 3], 2) / 20).reshape(2, 2, 2)
            runs += [make_run([(0.8, 1)], trial=trial, algorithm=algorithm) for trial in range(3)]
            for run in runs[-3:]:
                run.counts[0, 0, IN], run.values[0, 0, IN, 0] = counts, metrics.from_counts(counts)["acc"]
        verdicts.append(Comparison(results_of(runs)[0], "ERM").difference("A", "acc").verdict)
    assert 0.9 <= verdicts.count("no clear difference") / 200 < 0.995


def test_comparisons_say_when_they_cannot_tell():
    runs = [
        make_run([figure], trial=trial, algorithm=name)
        for trial in (0, 1)
        for name, figure in [("ERM", (0.8, 0.3)), ("A", (0.7, 0.9))]
    ]
    comparison = Comparison(results_of(runs)[0], "ERM")
    assert [comparison.difference("A", metric).verdict for metric in ("dp", "acc")] == ["better", "worse"]
    assert (
        Comparison(results_of(runs[:2])[0], "ERM").difference("A", "dp").verdict == "too few trials to tell"
    )
    for run in runs:
        run.counts[..., 1, :, :] //= 100
    assert "too few rows" in Comparison(results_of(runs)[0], "ERM").difference("A", "dp").verdict


def test_domainbeds_own_records_give_its_means(data_dir, tmp_path):
    folder = shutil.copytree(data_dir / "domainbed_sweep", tmp_path / "sweep")
    before = sorted(folder.rglob("*"))
    succeed("collect_results", "--input_dir", folder, "--csv", tmp_path / "out.csv")
    means = {}
    for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines()):
        means.setdefault(row["selection"], []).append(round(100 * float(row["mean"]), 1))
    assert means == {
        "training_domain": [98.0, 64.2, 74.1, 77.1, 78.3],
        "leave_one_out": [96.9, 64.4, 70.5, 76.7, 77.1],
        "oracle": [96.9, 65.9, 71.6, 76.9, 77.8],
    }
    assert sorted(folder.rglob("*")) == before
