"""How an exported model's decisions fare on new rows, as far as those have labels and groups."""

import itertools
import logging
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.correction.notions import PARITY, People, Rates
from domainbed_fair.lib.errors import listed
from domainbed_fair.lib.job_args import LEAST_ROWS
from domainbed_fair.readers.cells import Categories
from domainbed_fair.readers.flagged import MOST_DOMAINS
from domainbed_fair.readers.new_rows import NewRows

log = logging.getLogger(__name__)

FALSE_ALARMS = 0.01  # of the batches that just meet the level
type Figures = dict[str, float | None]


def measure(
    probabilities: np.ndarray, decisions: np.ndarray, new_rows: NewRows, info: dict[str, Any]
) -> tuple[Figures, dict[str, Figures]]:
    """The figures of all rows, and those of each domain."""
    outcomes = _Outcomes(probabilities, decisions, new_rows, info["classes"])
    domains, usable = new_rows.domains(), outcomes.usable_rows()
    if usable is None:
        return {}, {}
    if domains and len(domains.names) > MOST_DOMAINS:
        domains = None

    pooled, by_domain = outcomes.figures(np.flatnonzero(usable), ""), {}
    if domains:
        for code, name in enumerate(domains.names):
            if len(rows := np.flatnonzero(usable & (domains.codes == code))):
                by_domain[name] = outcomes.figures(rows, f" in {name!r}")

    notion = info.get("frontier", {}).get("notion")
    if notion != PARITY:
        usable &= outcomes.labelled & outcomes.has_labels
    if notion and outcomes.groups and usable.any():
        people = outcomes.people(domains)
        names = ["", *(domains.names if domains else ())]  # a row may have no domain
        present = [names[code] for code in np.unique(people.domain[usable])]
        _notice_shortfall(people[usable], decisions[usable], present, info)
    return pooled, by_domain


class _Outcomes:
    """Decisions, beside the labels and groups of their rows. Some rows, or all, may lack either."""

    def __init__(
        self, probabilities: np.ndarray, decisions: np.ndarray, new_rows: NewRows, classes: Sequence[str]
    ) -> None:
        self.probabilities, self.decisions = probabilities, decisions
        self.new_rows, self.n_classes = new_rows, len(classes)
        y, groups, self.weights = new_rows.labels(classes), new_rows.groups(), new_rows.weights()
        self.has_labels = y is not None and bool((y >= 0).any())
        self.groups = groups if groups and (groups.codes >= 0).any() else None
        all_alike = np.zeros(len(decisions), np.intp)
        y = y if y is not None and self.has_labels else all_alike
        self.labelled, self.y = y >= 0, np.maximum(y, 0)
        self.z = self.groups.codes if self.groups else all_alike
        self.n_groups = int(self.z.max(initial=0)) + 1

    def usable_rows(self) -> np.ndarray | None:
        """A mask, or None if nothing can be measured. It says what it leaves out."""
        usable = (self.decisions >= 0) & (self.z >= 0)
        if not (self.has_labels or self.groups) or not usable.any():
            return None
        if not usable.all():
            log.info("The metrics leave out %d rows that lack a group or an image", (~usable).sum())
        if unlabelled := (usable & ~self.labelled).sum():
            log.info("%d rows lack a label, and count only in metrics that need none", unlabelled)
        if self.weights is not None:
            log.info("The metrics are weighted by %r", self.new_rows.schema.weight)
            usable &= self.weights > 0
        return usable

    def figures(self, rows: np.ndarray, place: str) -> Figures:
        if self.groups:
            sizes = zip(self.groups.names, self.groups.counts(rows), strict=True)
            if small := [repr(name) for name, size in sizes if 0 < size < LEAST_ROWS]:
                log.info("Too small to measure%s: the group %s", place, ", ".join(small[:10]))
        # Outcomes are often known for the accepted alone, and their DP is not everybody's.
        of_all, labelled = self._measured(rows), self.labelled[rows]
        of_labelled = of_all if labelled.all() else self._measured(rows[labelled])
        return {
            name: (of_all if name in metrics.NEED_NO_LABEL else of_labelled).get(name)
            for name in metrics.METRICS
            if (self.has_labels or name in metrics.NEED_NO_LABEL)
            and (self.groups or name not in metrics.FAIRNESS_METRICS)
        }

    def people(self, domains: Categories | None) -> People:
        domain = domains.codes + 1 if domains else np.zeros(len(self.y), np.intp)
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        return People(self.y, self.z, domain, self.n_classes, self.n_groups, weights, self.new_rows.units())

    def _measured(self, rows: np.ndarray) -> Figures:
        if not len(rows):
            return {}
        weights = None if self.weights is None else self.weights[rows]
        own = metrics.Splits(
            self.y[rows], self.z[rows], max(self.n_groups, 2), np.array([len(rows)]), weights
        )
        found = own.measure(self.probabilities[rows], self.decisions[rows])
        return {name: metrics.listed(found[name])[0] for name in metrics.METRICS}


def _notice_shortfall(
    people: People, decisions: np.ndarray, domains: Sequence[str], info: dict[str, Any]
) -> None:
    deviations = statistics.NormalDist().inv_cdf(1 - FALSE_ALARMS / len(domains))
    highest = Rates(info["frontier"]["notion"], people).highest_ratios(people.decided(decisions), deviations)
    outlook = info["outlook"]
    if short := list(itertools.compress(domains, highest < outlook["level"])):
        log.warning(
            "The %s of these decisions is clearly under the model's level of %g%s. "
            "`domainbed-fair calibrate` fits the model to one domain's rows.",
            metrics.METRICS[outlook["metric"]].title,
            outlook["level"],
            f" in {listed(list(map(repr, short)))}" if any(short) else "",
        )
