"""The tables of docs/findings.md, and the README's."""

from collections.abc import Iterator

import numpy as np

from domainbed_fair.lib.errors import listed
from domainbed_fair.lib.job_args import FAIRNESS_LEVEL
from domainbed_fair.reporting.comparison import Comparison
from domainbed_fair.reporting.results import MAJORITY, TRUE_LABELS, Results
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
SHOWN = ["ERM", "GradientBoosting", "GroupDRO", "DDG", *WITHOUT_FAIRNESS, MAJORITY, TRUE_LABELS]
COMPARED = ["ERM", "GradientBoosting", *WITHOUT_FAIRNESS]


def titled(name: str) -> str:
    return f"{name} †" if name in DEVELOPED_ON else name


def across(labels: list[str], folders: dict[str, str]) -> Table:
    yield ["DP / accuracy", *map(titled, folders)]
    for label in labels:
        yield [label, *(dp_and_accuracy(experiment(folder), label) for folder in folders.values())]


def headline() -> Table:
    """With a row for each dataset, so that it fits a first screen."""
    labels = ["GradientBoosting", "FEDORA", "Fairlearn", OURS, MAJORITY]
    return map(list, zip(*across(labels, ON_TABLES), strict=True))


def lead() -> Table:
    return across(SHOWN, ON_TABLES | ON_IMAGES)


def costs() -> Table:
    tables = [experiment(folder) for folder in ON_TABLES.values()]
    yield ["", "DP on the sources", "DP held out", "Largest fall", "Accuracy given up"]
    for label in COMPARED:
        sources, held_out, accuracy = (
            np.array([mean(results, label, name) for results in tables])
            for name in ("source_dp", "dp", "acc")
        )
        given_up = ""
        if plain := WITHOUT_FAIRNESS.get(label):
            given_up = f"{100 * np.mean([mean(results, plain, 'acc') for results in tables] - accuracy):.1f}"
        ratios = sources.mean(), held_out.mean(), (sources - held_out).max()
        yield [label, *(f"{ratio:.2f}" for ratio in ratios), given_up]


def how_often() -> Table:
    yield ["", *map(titled, MANY_DOMAINS)]
    for label in COMPARED:
        yield [
            label,
            *(f"{share_at_level(experiment(folder), label):.0%}" for folder in MANY_DOMAINS.values()),
        ]


def share_at_level(results: Results, label: str) -> float:
    """Of the single models, since a mean over trials would hide some of their misses."""
    return float(np.mean([choice.value("dp") >= FAIRNESS_LEVEL for choice in results.selected(label)]))


def ahead_of_ours() -> Table:
    yield ["Dataset", "Better in both", "Furthest above its curve", "Fairer than its every level"]
    for name, folder in (ON_TABLES | ON_IMAGES).items():
        results = experiment(folder)
        leads = {label: lead_over_curve(results, label) for label in results.cells if label != OURS}
        above = {label: lead for label, lead in leads.items() if lead > 0}
        best = max(above, key=above.__getitem__, default=None)
        beyond = [label for label, lead in leads.items() if np.isnan(lead)]
        yield [
            titled(name),
            ", ".join(better_in_both(results)) or "None",
            f"{best}, by {100 * above[best]:.2f}" if best else "None",
            listed(beyond, 3) or "None",
        ]


def lead_over_curve(results: Results, label: str) -> float:
    """In accuracy, at the algorithm's own DP. NaN if no level of ours is that fair."""
    return mean(results, label, "acc") - accuracy_at(results, OURS, "dp", mean(results, label, "dp"))


def better_in_both(results: Results) -> Iterator[str]:
    comparison = Comparison(results, OURS)
    for label in results.cells:
        dp, accuracy = (comparison.difference(label, metric).mean for metric in ("dp", "acc"))
        if dp > 0 and accuracy > 0:
            yield f"{label}, by {dp:.3f} / {100 * accuracy:.2f}"


TABLES: Tables = {
    "headline": headline,
    "lead": lead,
    "costs": costs,
    "how often": how_often,
    "ahead of FEDORAPlus": ahead_of_ours,
}
