"""The figures of an audit: for each attribute and domain, the groups' rates, the metrics and a verdict."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.auditing.reading import EVERYONE, Decided
from domainbed_fair.correction.notions import People
from domainbed_fair.intervals import Sample, Shares, verdict_of
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.readers.cells import Categories

CSV_COLUMNS = ["attribute", "domain", "metric", "value", "low", "high", "verdict"]
MOST_ROWS_NEEDED = 1e9
UNEVEN_GAPS = 0.05  # between two groups' shares of rows with no decision


class Figure(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


@dataclass
class Finding:
    attribute: str
    domain: str
    rows: int
    figures: dict[str, Figure] = field(default_factory=dict)  # by metric
    groups: dict[str, dict[str, Figure]] = field(default_factory=dict)  # each one's rows and rates
    too_small: list[str] = field(default_factory=list)
    undecided: dict[str, float] = field(default_factory=dict)  # each group's share of rows with no decision

    @property
    def has_uneven_gaps(self) -> bool:
        return max(self.undecided.values(), default=0) - min(self.undecided.values(), default=0) > UNEVEN_GAPS

    def verdict(self, level: float) -> str:
        """Rows with no decision may be those that were turned away, so they can keep it from a pass."""
        verdict = verdict_of(self.figures["dp"].low, self.figures["dp"].high, level)
        return "unclear" if verdict == "pass" and self.has_uneven_gaps else verdict

    def rows_needed(self, level: float) -> int | None:
        """In all, for an unclear verdict: where the interval would clear the level if the ratio stayed."""
        value, low, high = self.figures["dp"]
        if self.verdict(level) != "unclear" or math.isnan(value) or value == level or low >= level:
            return None
        near = low if value > level else high
        # An interval that is cut off at 1 is as wide on that side as on the other.
        reach = abs(near - value) if near < 1 else max(1 - value, (value - low) * value / max(low, 1e-9))
        needed = self.rows * (reach / (value - level)) ** 2
        return int(float(f"{needed * 1.05:.2g}")) if needed < MOST_ROWS_NEEDED else None


def findings_of(decided: Decided) -> list[Finding]:
    """With several domains, each attribute's last finding is of all their rows."""
    everyone = Categories(np.zeros(len(decided.decisions), np.int32), (EVERYONE,))
    cuts = [decided.domains, everyone] if len(decided.domains.names) > 1 else [decided.domains]
    return [
        finding
        for attribute, groups in decided.attributes.items()
        for domains in cuts
        for finding in _findings(decided, attribute, groups, domains)
    ]


def csv_rows(findings: list[Finding], level: float) -> Iterator[list[object]]:
    for finding in findings:
        figures = {"rows": Figure(finding.rows), **finding.figures}
        if needed := finding.rows_needed(level):
            figures["rows_needed"] = Figure(needed)
        for group, rates in finding.groups.items():
            figures |= {f"{name}[{group}]": figure for name, figure in rates.items()}
        for name, figure in figures.items():
            numbers = [None if math.isnan(number) else number for number in figure]
            yield [
                finding.attribute,
                finding.domain,
                name,
                *numbers,
                finding.verdict(level) if name == "dp" else None,
            ]


def _findings(decided: Decided, attribute: str, groups: Categories, domains: Categories) -> list[Finding]:
    """Figures that need no label are of all rows with a group, and the others of those with a label too."""
    has_group = groups.codes >= 0
    sizes = domains.counts(has_group).tolist()
    findings = [Finding(attribute, name, size) for name, size in zip(domains.names, sizes, strict=True)]
    is_complete = decided.y is not None and (decided.y[has_group] >= 0).all()
    if not is_complete:
        _add(findings, decided, np.flatnonzero(has_group), groups, domains, labelled=False)
    if decided.y is not None and (rows := np.flatnonzero(has_group & (decided.y >= 0))).size:
        _add(findings, decided, rows, groups, domains, labelled=True)
    undecided = decided.undecided[attribute]
    if domains is not decided.domains:
        undecided = undecided.sum(0, keepdims=True)
    everyone = undecided.copy()
    np.add.at(everyone, (domains.codes[has_group], groups.codes[has_group]), 1)
    for finding, lacking, counts in zip(findings, undecided, everyone, strict=True):
        large = np.flatnonzero(counts >= LEAST_ROWS)
        finding.undecided = {groups.names[code]: lacking[code] / counts[code] for code in large}
        finding.figures.setdefault("dp", Figure(math.nan))
        finding.figures = {name: finding.figures[name] for name in metrics.METRICS if name in finding.figures}
    return list(itertools.compress(findings, domains.counts() + undecided.sum(1)))


def _add(
    findings: list[Finding],
    decided: Decided,
    rows: np.ndarray,
    groups: Categories,
    domains: Categories,
    labelled: bool,
) -> None:
    """What a finding has already stays."""
    present, domain = np.unique(domains.codes[rows], return_inverse=True)
    y = decided.y[rows] if decided.y is not None and labelled else np.zeros(len(rows), np.intp)
    weight, unit = (None if values is None else values[rows] for values in (decided.weight, decided.unit))
    z, classes, decisions = groups.codes[rows].astype(np.intp), len(decided.classes), decided.decisions[rows]
    people = People(
        y, z, domain, classes, len(groups.names), np.ones(len(y)) if weight is None else weight, unit
    )
    counts, totals = people.counts.sum(2), people.decided(decisions)
    sample = Sample(totals, people.squares, counts >= LEAST_ROWS)

    values = metrics.from_counts(people.decided(decisions, weighted=False), LEAST_ROWS, 0, totals)
    bounds = sample.bounds()
    if decided.scores is not None:
        splits = metrics.Splits(y, z, people.groups, counts.sum(1), weight)
        values |= splits.from_scores(
            np.c_[-decided.scores[rows], decided.scores[rows]], people.counts, LEAST_ROWS
        )
        bounds |= sample.score_bounds(values)
    names = [
        name
        for name in values
        if (labelled or name in metrics.NEED_NO_LABEL) and (classes == 2 or name != "selection_rate")
    ]
    rates = _group_rates(sample, decided.classes, labelled)

    for place, finding in enumerate(findings[code] for code in present):
        for name in names if counts[place].sum() >= LEAST_ROWS else []:
            figure = Figure(*(float(each[place]) for each in (values[name], *bounds[name])))
            finding.figures.setdefault(name, Figure(math.nan) if math.isnan(figure.value) else figure)
        for code, group in enumerate(groups.names):
            if counts[place, code] >= LEAST_ROWS:
                own = finding.groups.setdefault(group, {"rows": Figure(int(counts[place, code]))})
                for name, figures in rates.items():
                    own.setdefault(name, Figure(*figures[:, place, code].tolist()))
            elif counts[place, code] and group not in (*finding.groups, *finding.too_small):
                finding.too_small.append(group)


def _group_rates(sample: Sample, classes: tuple[str, ...], labelled: bool) -> dict[str, np.ndarray]:
    """Each is (value, low, high) × domain × group."""
    totals, labels, squares = sample.totals, sample.labels, sample.squares
    whole = labels.sum(2), squares.sum(2)
    if len(classes) == 2:
        shares = {"selection_rate": Shares.of(totals[..., 1].sum(2), *whole)}
    else:
        shares = {
            f"rate of {name}": Shares.of(totals[..., k].sum(2), *whole) for k, name in enumerate(classes)
        }
    if labelled and len(classes) == 2:
        shares["label_rate"] = Shares.of(labels[..., 1], *whole)
        for name, label in ("tpr", 1), ("fpr", 0):
            shares[name] = Shares.of(totals[:, :, label, 1], labels[..., label], squares[..., label])
    if labelled:
        shares["acc"] = Shares.of(totals.trace(0, 2, 3), *whole)
    return {name: np.stack([share.values, *share.bounds()]) for name, share in shares.items()}
