"""The tables of docs/levels.md."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from domainbed_fair.correction.notions import PARITY, RATIOS
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL
from domainbed_fair.reporting import levels
from domainbed_fair.reporting.results import Results
from sweep_scripts.tables.packs import (
    ON_TABLES,
    Table,
    Tables,
    accuracy_at,
    dp_and_accuracy,
    experiment,
    mean,
)

ODDS = "equalized_odds"
COMPARED = ["Adult", "ACSIncomeSample", "CensusKDD", "NYSF2014", "ACSExcerpts", "ATUS_industry", "ATUS_state"]
MANY_DOMAINS = ["ACSIncome", "ACSIncomeSample", "CensusKDD", "ATUS_industry", "ATUS_state"]
ABLATIONS = ["InSampleScores", "PooledLevel", "OneMember", "OtherPenalty"]
FIXED_DP = {"Adult": 0.8, "ACSIncomeSample": 0.85, "CensusKDD": 0.5}
AT_A_LEVEL = ["Accuracy", "Ratio", "Within reach", "Not clearly below", "That, or it said so"]


def study(name: str) -> Results:
    return experiment(f"levels/{name}")


def rows_of(results: Results, algorithm: str, notion: str = PARITY) -> list[str]:
    return [
        label
        for label, (run, *_) in results.experiment.rows.items()
        if run.algorithm == algorithm and run.header["hparams"].get("fair_notion", PARITY) == notion
    ]


def at_level(results: Results, label: str, level: float, metric: str = "dp") -> list[str]:
    """The cells under AT_A_LEVEL."""
    choices = results.selected(label)
    accuracy, ratio, highest = (
        np.array([levels.at_levels(choice, name, np.array([level]))[0] for choice in choices])
        for name in ("acc", metric, "ratio_high")
    )
    in_reach = np.array([max(choice.run.header["frontier"]["held"]) >= level for choice in choices])
    shares = in_reach, highest >= level, (highest >= level) | ~in_reach
    figures = f"{100 * accuracy.mean():.1f}", f"{np.nanmean(ratio):.2f}"
    return [*figures, *(f"{share.mean():.0%}" for share in shares)]


def against_fairlearn(notion: str) -> Table:
    yield ["Table", "GradientBoosting", "Bound", "Ratio", "Fairlearn", "FEDORAPlus at that ratio"]
    metric, given_up = RATIOS[notion], []
    for name in COMPARED:
        results = study(name)
        (ours,), plain = rows_of(results, "FEDORAPlus", notion), mean(results, "GradientBoosting", "acc")
        for label in sorted(rows_of(results, "Fairlearn", notion), reverse=True):
            ratio, theirs = mean(results, label, metric), mean(results, label, "acc")
            bound = results.experiment.rows[label][0].header["hparams"]["parity_bound"]
            if np.isnan(own := accuracy_at(results, ours, metric, ratio)):
                shown = f"ends at {levels.curve(results, ours, metric).max():.3f}"
            else:
                shown = f"{100 * own:.2f}"
                given_up.append([plain - theirs, plain - own])
            yield [name, f"{100 * plain:.2f}", f"{bound:g}", f"{ratio:.3f}", f"{100 * theirs:.2f}", shown]
    yield ["Mean points given up", "", "", "", *(f"{100 * points:.2f}" for points in np.mean(given_up, 0))]


def the_level(notion: str) -> Table:
    yield ["Table", "Level", *AT_A_LEVEL]
    for name in MANY_DOMAINS:
        for label in rows_of(study(name), "FEDORAPlus", notion):
            for level in 0.8, 0.9:
                yield [name, f"{level:g}", *at_level(study(name), label, level, RATIOS[notion])]


def dial(name: str, shown: list[float]) -> Table:
    yield ["Level", "Accuracy", "DP", "Within reach"]
    for level in shown:
        yield [f"{level:g}", *at_level(study(name), "FEDORAPlus", level)[:3]]


def covered(results: Results, metric: str, forecast: str) -> Iterator[bool]:
    for choice in results.selected("FEDORAPlus"):
        low, _, high = choice.run.header["outlook"][forecast]
        if not np.isnan(value := choice.value(metric)):
            yield low <= value <= high


def forecasts() -> Table:
    yield ["Table", "Accuracy", "DP"]
    for title, names in [*((name, [name]) for name in MANY_DOMAINS), ("All", MANY_DOMAINS)]:
        accuracies = [hit for name in names for hit in covered(study(name), "acc", "accuracy")]
        ratios = [hit for name in names for hit in covered(study(name), "dp", "ratio")]
        yield [title, f"{np.mean(accuracies):.0%}", f"{np.mean(ratios):.0%}"]


def adaptation() -> Table:
    yield [
        "Table",
        "With no target rows",
        "With them",
        "Guaranteed",
        "Not clearly below",
        "Of the guaranteed",
    ]
    for title, folder in ON_TABLES.items():
        results = experiment(f"adaptation/{folder}")
        choices = results.selected("FEDORAPlus")
        sure = np.array([c.run.header["outlook"]["calibration"].startswith("Calibrated") for c in choices])
        held = np.array([levels.at_levels(choice, "ratio_high")[0] >= FAIRNESS_LEVEL for choice in choices])
        yield [
            title,
            dp_and_accuracy(experiment(folder), "FEDORAPlus"),
            dp_and_accuracy(results, "FEDORAPlus"),
            *(f"{hits.sum()} of {len(hits)}" if len(hits) else "" for hits in (sure, held, held[sure])),
        ]


def on_digits() -> Table:
    yield ["ccMNIST", "R", "G", "B"]
    for task, title in ("domain_generalization", ""), ("domain_adaptation", ", with unlabeled target rows"):
        results = experiment("levels/ccMNIST", task=task)
        for label in results.cells:
            yield [label + title, *(dp_and_accuracy(results, label, env) for env in results.envs)]


def ingredients() -> Table:
    yield ["Table", "Variant", *AT_A_LEVEL, "Accuracy at a fixed DP"]
    for name, ratio in FIXED_DP.items():
        for label in "FEDORAPlus", *ABLATIONS:
            fixed = accuracy_at(study(name), label, "dp", ratio)
            yield [name, label, *at_level(study(name), label, FAIRNESS_LEVEL), f"{100 * fixed:.2f}"]


TABLES: Tables = {
    "against Fairlearn": partial(against_fairlearn, PARITY),
    "the level": partial(the_level, PARITY),
    "the dial on Adult": partial(dial, "Adult", [0, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]),
    "forecasts": forecasts,
    "against Fairlearn in odds": partial(against_fairlearn, ODDS),
    "the level in odds": partial(the_level, ODDS),
    "adaptation": adaptation,
    "levels on digits": on_digits,
    "the dial on faces": partial(dial, "FairFace", [0, 0.5, 0.6, 0.8]),
    "ingredients": ingredients,
}
