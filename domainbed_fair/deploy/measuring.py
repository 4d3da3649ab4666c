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
from domainbed_fair.readers.flagged import MOST_DOMAINS
from domainbed_fair.readers.new_rows import NewRows

log = logging.getLogger(__name__)

FALSE_ALARMS = 0.01  # of the batches that just meet the level
type Figures = dict[str, float | None]


def measure(
    probabilities: np.ndarray, decisions: np.ndarray, new_rows: NewRows, info: dict[str, Any]
) -> tuple[Figures, dict[str, Figures]]:
    """The figures of all rows, and those of each domain."""
    y = new_rows.labels(info["classes"])
    groups, domains, weights = new_rows.groups(), new_rows.domains(), new_rows.weights()
    has_labels, has_groups = (
        y is not None and (y >= 0).any(),
        groups is not None and (groups.codes >= 0).any(),
    )
    everyone = np.zeros(len(probabilities), np.intp)
    y = y if y is not None and has_labels else everyone
    z = groups.codes if groups and has_groups else everyone
    usable, labelled = (decisions >= 0) & (z >= 0), y >= 0
    y = np.where(labelled, y, 0)
    if not (has_labels or has_groups) or not usable.any():
        return {}, {}
    if not usable.all():
        log.info("The metrics leave out %d rows that lack a group or an image", (~usable).sum())
    if not labelled[usable].all():
        log.info("%d rows lack a label, and count only in metrics that need none", (~labelled[usable]).sum())
    if weights is not None:
        log.info("The metrics are weighted by %r", new_rows.schema.weight)
        usable &= weights > 0
    shown = [
        name
        for name in metrics.METRICS
        if (has_labels or name in metrics.NEED_NO_LABEL)
        and (has_groups or name not in metrics.FAIRNESS_METRICS)
    ]

    def measured(rows: np.ndarray) -> Figures:
        if not len(rows):
            return {}
        own = metrics.Splits(
            y[rows],
            z[rows],
            max(int(z.max()) + 1, 2),
            np.array([len(rows)]),
            None if weights is None else weights[rows],
        )
        found = own.measure(probabilities[rows], decisions[rows])
        return {name: metrics.listed(found[name])[0] for name in shown}

    def figures(rows: np.ndarray, place: str) -> Figures:
        if groups and has_groups:
            sizes = zip(groups.names, groups.counts(rows), strict=True)
            if small := [repr(name) for name, size in sizes if 0 < size < LEAST_ROWS]:
                log.info("Too small to measure%s: the group %s", place, ", ".join(small[:10]))
        # Outcomes are often known for the accepted alone, and their DP is not everybody's.
        of_all = measured(rows)
        of_labelled = of_all if labelled[rows].all() else measured(rows[labelled[rows]])
        return {name: (of_all if name in metrics.NEED_NO_LABEL else of_labelled).get(name) for name in shown}

    pooled, by_domain = figures(np.flatnonzero(usable), ""), {}
    if domains and len(domains.names) <= MOST_DOMAINS:
        for code, name in enumerate(domains.names):
            if len(rows := np.flatnonzero(usable & (domains.codes == code))):
                by_domain[name] = figures(rows, f" in {name!r}")
    notion = info.get("frontier", {}).get("notion")
    if notion != PARITY:
        usable &= labelled & has_labels
    if notion and has_groups and usable.any():
        domain = domains.codes + 1 if domains and by_domain else everyone
        weight = np.ones(len(y)) if weights is None else weights
        people = People(y, z, domain, len(info["classes"]), int(z.max()) + 1, weight, new_rows.units())
        names = ["", *(domains.names if domains else ())]
        _notice_shortfall(
            people[usable],
            decisions[usable],
            [names[code] for code in np.unique(domain[usable])],
            info,
        )
    return pooled, by_domain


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
