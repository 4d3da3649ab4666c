"""An audit in words and tables, for the terminal and for a page."""

import collections
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from domainbed_fair.auditing.findings import Figure, Finding
from domainbed_fair.auditing.reading import AuditArgs, Decided
from domainbed_fair.lib.errors import listed
from domainbed_fair.lib.job_args import FEW_DOMAINS, LEAST_ROWS
from domainbed_fair.metrics import METRICS
from domainbed_fair.reporting import pages
from domainbed_fair.reporting.tables import DP_IN_WORDS, Cell, Grid, formatted, level_in_words

SHOWN = ("dp", "acc", "eo_diff")
RATE_TITLES = {
    "selection_rate": "decided positive",
    "label_rate": "labelled positive",
    "tpr": "true-positive rate",
    "fpr": "false-positive rate",
    "acc": "accuracy",
}
LIMITS = [
    "A verdict is about parity of decisions between the named groups. Error rates and other groups "
    "are not judged.",
    "The intervals take the rows as a random sample. Each holds by itself, so among many a few will "
    "be wrong.",
    "The labels are taken as true. If they carry a bias, so do the accuracy and the error rates.",
]


class Presentation:
    def __init__(self, decided: Decided, findings: list[Finding], args: AuditArgs) -> None:
        self.decided, self.level = decided, args.fairness_level
        self.by_attribute: dict[str, list[Finding]] = collections.defaultdict(list)
        for finding in findings:
            self.by_attribute[finding.attribute].append(finding)
        self.account = [f"{len(decided.decisions):,} rows", *decided.account]
        if args.label:
            positive = (
                f", whose positive class is {decided.classes[1]!r}" if len(decided.classes) == 2 else ""
            )
            self.account.append(f"The label is {args.label!r}{positive}")
        self.account += [
            f"{role} {name!r}"
            for role, name in [("Weights are", args.weight), ("Intervals count each", args.unit)]
            if name
        ]

    def grids(self) -> Iterator[Grid]:
        """With many domains, the groups' rates are of all rows together."""
        yield Grid("", notes=[f"{'. '.join(self.account)}."])
        for attribute, findings in self.by_attribute.items():
            yield self._rates(
                attribute, findings if len(findings) <= FEW_DOMAINS + 1 else findings[-1:], brief=True
            )
            yield self._verdicts(attribute, findings)
        yield Grid("", notes=[self.meaning, *self.conclusions()])

    @property
    def meaning(self) -> str:
        return (
            f"{DP_IN_WORDS} A domain passes if its 95% interval lies at or above "
            f"{level_in_words(self.level)}, "
            "and fails if it lies below."
        )

    def conclusions(self) -> Iterator[str]:
        for attribute, (*domains, everyone) in self.by_attribute.items():
            pooled = f"{everyone.verdict(self.level)}, with DP {_with_bounds(everyone.figures['dp'], 'dp')}"
            if domains:
                yield f"{attribute}, by domain: {self._tally(domains)}. All rows together: {pooled}."
            else:
                yield f"{attribute}: {pooled}."
            rates = {
                group: own["selection_rate"].value
                for group, own in everyone.groups.items()
                if "selection_rate" in own
            }
            if len(set(rates.values())) > 1 and everyone.verdict(self.level) != "pass":
                yield f"The group {min(rates, key=rates.__getitem__)!r} is decided positive least often."
            yield from self._unjudged(attribute, [*domains, everyone])

    def _tally(self, findings: Sequence[Finding]) -> str:
        parts = []
        for verdict in "fail", "unclear", "pass":
            if names := [finding.domain for finding in findings if finding.verdict(self.level) == verdict]:
                parts.append(
                    f"{len(names)} {verdict}" + (f" ({listed(names, 5)})" if verdict != "pass" else "")
                )
        return ", ".join(parts)

    def _unjudged(self, attribute: str, findings: Sequence[Finding]) -> Iterator[str]:
        small = collections.defaultdict(list)
        for finding in findings:
            for group in finding.too_small:
                small[group].append(finding.domain)
        for group, domains in small.items():
            yield f"Too small to measure (under {LEAST_ROWS} rows): the group {group!r} in {listed(domains)}."
        if uneven := [finding for finding in findings if finding.has_uneven_gaps]:
            shares = listed([f"{share:.0%} of {group!r}" for group, share in uneven[-1].undecided.items()])
            places = listed([finding.domain for finding in uneven], 5)
            yield (
                f"Decisions are missing unevenly, so there is no pass in {places}. In the last, {shares} "
                "have none."
            )
        if lacking := (self.decided.attributes[attribute].codes < 0).sum():
            yield f"Left out {lacking:,} rows with no group."

    def write_page(self, path: Path, name: str) -> None:
        sections = [
            {
                "title": f"By {attribute}",
                "strip": pages.Strip(
                    self.level,
                    [pages.Span(f.domain, *f.figures["dp"], self._verdict(f)) for f in findings],
                ),
                "rates": self._rates(attribute, findings[-1:]),
                "details": [
                    (
                        "Rates by group in each domain",
                        [self._rates(attribute, findings[:-1])] if findings[1:] else [],
                    ),
                    ("Every metric", [self._verdicts(attribute, findings, list(METRICS))]),
                ],
            }
            for attribute, findings in self.by_attribute.items()
        ]
        pages.write(
            path,
            "audit.html",
            title=f"Fairness audit of {name}",
            account=f"{'. '.join(self.account)}.",
            meaning=self.meaning,
            conclusions=list(self.conclusions()),
            limits=LIMITS if self.decided.y is not None else LIMITS[:2],
            sections=sections,
        )

    def _verdict(self, finding: Finding) -> str:
        needed = finding.rows_needed(self.level)
        return finding.verdict(self.level) + (f": needs about {needed:,} rows" if needed else "")

    def _verdicts(self, attribute: str, findings: Sequence[Finding], wanted: Sequence[str] = SHOWN) -> Grid:
        shown = [name for name in wanted if any(name in finding.figures for finding in findings)]
        grid = Grid(
            f"{attribute}: verdicts", ["Domain", "rows", *(METRICS[name].title for name in shown), "verdict"]
        )
        for finding in findings:
            figures = (_with_bounds(finding.figures.get(name, Figure(math.nan)), name) for name in shown)
            grid.rows.append(
                [*map(Cell.of, [finding.domain, _rows(finding.rows), *figures, self._verdict(finding)])]
            )
        return grid

    def _rates(self, attribute: str, findings: Sequence[Finding], brief: bool = False) -> Grid:
        """In brief, only the rates of decisions have their intervals."""
        names = list(dict.fromkeys(name for f in findings for rates in f.groups.values() for name in rates))[
            1:
        ]
        grid = Grid(f"{attribute}: rates in percent", ["Domain", "Group", "rows"], label_columns=2)
        grid.header += [RATE_TITLES.get(name, name) for name in names]
        for finding in findings:
            for group, rates in finding.groups.items():
                figures = [rates.get(name, Figure(math.nan)) for name in names]
                if brief:
                    figures[1:] = [Figure(figure.value) for figure in figures[1:]]
                texts = [
                    finding.domain,
                    group,
                    _rows(int(rates["rows"].value)),
                    *(_with_bounds(f, "acc") for f in figures),
                ]
                grid.rows.append([*map(Cell.of, texts)])
        return grid


def _with_bounds(figure: Figure, metric: str) -> str:
    value, low, high = (formatted(number, metric) for number in figure)
    return value if math.isnan(figure.low) else f"{value} ({low}, {high})"


def _rows(count: int) -> str:
    return f"{count:,}" if count >= LEAST_ROWS else f"under {LEAST_ROWS}"
