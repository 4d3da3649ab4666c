"""The tables of docs/findings.md, and the README's."""

import numpy as np

from domainbed_fair.lib.job_args import FAIRNESS_LEVEL
from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.results import TRUE_LABELS, Results
from sweep_scripts.tables.packs import (
    MANY_DOMAINS,
    ON_IMAGES,
    ON_TABLES,
    Table,
    Tables,
    accuracy_at,
    dp_and_accuracy,
    experiment,
    mean,
)

OURS = "FEDORAPlus"
DEVELOPED_ON = {"Adult", "ACSIncome by sex", "CensusKDD", "ccMNIST", "FairFace"}
# Each fair method, and what it becomes when its fairness is taken out.
WITHOUT_FAIRNESS = {
    **dict.fromkeys(["LAFTR", "FCR", "FTCS", "FEDORA_NoT", "FEDORA"], "ERM"),
    **dict.fromkeys(["Reweighing", "Fairlearn", OURS], "GradientBoosting"),
}
SHOWN = ["ERM", "GradientBoosting", "GroupDRO", "DDG", *WITHOUT_FAIRNESS, TRUE_LABELS]


def titled(name: str) -> str:
    return f"{name} †" if name in DEVELOPED_ON else name


def across(labels: list[str], folders: dict[str, str]) -> Table:
    yield ["DP / accuracy", *map(titled, folders)]
    for label in labels:
        yield [label, *(dp_and_accuracy(experiment(folder), label) for folder in folders.values())]


def headline() -> Table:
    return across(["GradientBoosting", "FEDORA", "Fairlearn", OURS], ON_TABLES)


def lead() -> Table:
    return across(SHOWN, ON_TABLES | ON_IMAGES)


def costs() -> Table:
    tables = [experiment(folder) for folder in ON_TABLES.values()]
    yield ["", "DP on the sources", "DP held out", "Accuracy given up", *map(titled, MANY_DOMAINS)]
    for label, plain in ({"ERM": "ERM", "GradientBoosting": "GradientBoosting"} | WITHOUT_FAIRNESS).items():
        ratios = (np.mean([mean(results, label, name) for results in tables]) for name in ("source_dp", "dp"))
        given_up = np.mean([mean(results, plain, "acc") - mean(results, label, "acc") for results in tables])
        yield [
            label,
            *(f"{ratio:.2f}" for ratio in ratios),
            "" if label == plain else f"{100 * given_up:.1f}",
            *(f"{share_at_level(experiment(folder), label):.0%}" for folder in MANY_DOMAINS.values()),
        ]


def share_at_level(results: Results, label: str) -> float:
    """Of the single models, since a mean over trials would hide some of their misses."""
    return float(np.mean([choice.value("dp") >= FAIRNESS_LEVEL for choice in results.selected(label)]))


def ahead_of_ours() -> Table:
    yield ["Dataset", "Better in both", "By DP", "By accuracy", "Against FEDORAPlus's curve"]
    for name, folder in (ON_TABLES | ON_IMAGES).items():
        for row in list(leads(experiment(folder))) or [["None", "", "", ""]]:
            yield [titled(name), *row]


def leads(results: Results) -> Table:
    comparison = Comparison(results, OURS)
    for label in results.cells:
        dp, accuracy = (comparison.difference(label, metric) for metric in ("dp", "acc"))
        if dp.mean > 0 and accuracy.mean > 0:
            own = accuracy_at(results, OURS, "dp", mean(results, label, "dp"))
            yield [
                label,
                f"{dp.mean:+.3f} ({dp.low:.2f}, {dp.high:.2f})",
                f"{100 * accuracy.mean:+.2f} ({100 * accuracy.low:.1f}, {100 * accuracy.high:.1f})",
                "beyond its end" if np.isnan(own) else f"{100 * (mean(results, label, 'acc') - own):+.2f}",
            ]


TABLES: Tables = {"headline": headline, "lead": lead, "costs": costs, "ahead of FEDORAPlus": ahead_of_ours}
