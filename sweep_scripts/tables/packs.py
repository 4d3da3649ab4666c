"""The published experiments, and the figures that several pages read from them."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from domainbed_fair.model_selection import Criterion
from domainbed_fair.reporting import levels
from domainbed_fair.reporting.marks import CONSTANT, NO_GAIN, OUT_OF_REACH, Marks
from domainbed_fair.reporting.results import AVERAGE, Results, collect
from domainbed_fair.reporting.tables import formatted

Table = Iterator[list[str]]  # the header first
Tables = dict[str, Callable[[], Table]]

ROOT = Path(__file__).parents[2]
FEW_DOMAINS = {"Adult": "adult", "NYSF2014": "nysf2014", "ACSExcerpts": "acs"}
MANY_DOMAINS = {
    "CensusKDD": "census_kdd",
    "ATUS": "atus",
    "ACSIncome by sex": "acs_income_sex",
    "ACSIncome by race": "acs_income_race",
}
ON_TABLES = FEW_DOMAINS | MANY_DOMAINS
ON_IMAGES = {"FairFace": "fairface_frozen"}
SHOWN_MARKS = CONSTANT, NO_GAIN, OUT_OF_REACH  # those that make a fair figure worth less

_marks = functools.cache(Marks)


@functools.cache
def experiments(folder: str, fairness_metric: str | None = None) -> list[Results]:
    """Those of one sweep in results/, under every selection rule."""
    ((_, found),) = collect(ROOT / "results" / folder, Criterion(fairness_metric=fairness_metric))
    return found


def experiment(
    folder: str, fairness_metric: str | None = None, rule: str = "training_domain", **settings: object
) -> Results:
    """`settings` are the arguments or hyperparameters that tell it from the sweep's other experiments."""

    def matches(results: Results) -> bool:
        run = results.experiment.example
        return results.rule == rule and settings.items() <= (run.args | run.header["hparams"]).items()

    (found,) = filter(matches, experiments(folder, fairness_metric))
    return found


def mean(results: Results, label: str, metric: str) -> float:
    return results.estimate(label, AVERAGE, metric).mean


def dp_and_accuracy(results: Results, label: str, column: int | str = AVERAGE) -> str:
    if label not in results.labels or not results.estimate(label, column, "acc").trials:
        return ""
    figures = (formatted(results.estimate(label, column, name).mean, name) for name in ("dp", "acc"))
    return " / ".join(figures) + warnings(results, label, column)


def warnings(results: Results, label: str, column: int | str = AVERAGE) -> str:
    marks = [mark for mark in _marks(results).of(label, column, []) if mark in SHOWN_MARKS]
    return f" {''.join(marks)}" if marks else ""


def accuracy_at(results: Results, label: str, metric: str, ratio: float) -> float:
    """On FEDORAPlus's curve of all levels, where it first reaches the ratio. NaN if it never does."""
    ratios = np.maximum.accumulate(levels.curve(results, label, metric))
    first = np.unique(ratios, return_index=True)[1]
    return float(np.interp(ratio, ratios[first], levels.curve(results, label, "acc")[first], right=np.nan))
