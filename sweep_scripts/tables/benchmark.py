"""The tables of docs/benchmark.md."""

from collections.abc import Iterable
from functools import partial

from domainbed_fair.records.runs import Run
from domainbed_fair.reporting.results import AVERAGE, Results
from domainbed_fair.reporting.tables import formatted, with_error
from sweep_scripts.tables.packs import (
    FEW_DOMAINS,
    MANY_DOMAINS,
    ON_IMAGES,
    ON_TABLES,
    Table,
    Tables,
    dp_and_accuracy,
    experiment,
    experiments,
    mean,
    warnings,
)

SEARCHED = "adult"
OF_THE_PAPERS = [
    *("ccmnist", "ccmnist_curve", "ccmnist_paper_method", "factor_table"),
    *("utk_fairface", "shapes3d", "acs_transfer"),
]


def with_errors(results: Results, label: str, column: int | str = AVERAGE) -> str:
    if label not in results.cells or not results.estimate(label, column, "acc").trials:
        return dp_and_accuracy(results, label, column)
    figures = (with_error(results, label, column, metric) for metric in ("dp", "acc"))
    return " / ".join(figures) + warnings(results, label, column)


def every_algorithm(folders: dict[str, str]) -> Table:
    columns = [experiment(folder) for folder in folders.values()]
    yield ["", *folders]
    for label in columns[0].labels:
        yield [label, *(with_errors(results, label) for results in columns)]


def odds() -> Table:
    """Of the algorithms that seek equalized odds, and of ERM."""
    columns = [experiment(folder) for folder in (ON_TABLES | ON_IMAGES).values()]
    seekers = [label for label in columns[0].cells if columns[0].criterion_of(label) == "eo_diff"]
    yield ["", *ON_TABLES, *ON_IMAGES]
    for label in "ERM", *seekers:
        gaps = (formatted(mean(results, label, "eo_diff"), "eo_diff") for results in columns)
        yield [label, *(gap + warnings(results, label) for gap, results in zip(gaps, columns, strict=True))]


def selection_rules() -> Table:
    rules = {"training_domain": "Training domains", "leave_one_out": "Leave one out", "oracle": "Oracle"}
    yield ["", *rules.values()]
    for label in "ERM", "FEDORA":
        yield [label, *(with_errors(experiment(SEARCHED, rule=rule), label) for rule in rules)]


def digits() -> Table:
    results = experiment("ccmnist")
    yield ["", *map(results.name, results.envs)]
    for label in results.labels:
        yield [label, *(with_errors(results, label, env) for env in results.envs)]


def digit_curve() -> Table:
    results = experiment("ccmnist_curve")
    weights = {runs[0].header["hparams"]["fair_lambda"]: row for row, runs in results.experiment.rows.items()}
    yield ["λ₂", "DP / accuracy"]
    for weight, label in sorted(weights.items()):
        yield [f"{weight:g}", with_errors(results, label)]


def budgets() -> Table:
    def most(counts: Iterable[int]) -> str:
        return f"{max(counts):,}"

    yield ["Script", "Algorithms", "Trials", "Draws", "Steps", "Checkpoints", "Jobs"]
    for folder in [*ON_TABLES.values(), *ON_IMAGES.values(), *OF_THE_PAPERS]:
        runs: list[Run] = experiments(folder)[0].experiment.sweep.runs
        yield [
            f"`{folder}.sh`",
            str(len({run.algorithm for run in runs})),
            most(run.args["trial_seed"] + 1 for run in runs),
            most(run.args["hparams_seed"] + 1 for run in runs),
            most(run.args["steps"] for run in runs),
            most(len(run.values) for run in runs),
            f"{len(runs):,}",
        ]


TABLES: Tables = {
    "few domains": partial(every_algorithm, FEW_DOMAINS),
    "many domains": partial(every_algorithm, MANY_DOMAINS),
    "odds": odds,
    "selection rules": selection_rules,
    "digits": digits,
    "the curve on digits": digit_curve,
    "budgets": budgets,
}
