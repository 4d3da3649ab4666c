"""How corrections fare on rows whose labels and groups are known."""

from typing import Any

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.frontier import Frontier
from domainbed_fair.correction.notions import People, Rates
from domainbed_fair.decisions import Rule
from domainbed_fair.lib.job_args import LEAST_ROWS

RECORDED = ("acc", "dp", "eopp_ratio", "eo_ratio", "eo_diff")
ONE_SIDED_95 = 1.645  # standard errors


def tested(frontier: Frontier, chances: Chances, people: People, rule: Rule) -> dict[str, list[float | None]]:
    """Each correction's figures on one domain. `ratio_high` bounds the notion's ratio from above."""
    totals = totals_of([correction.prices for correction in frontier.corrections], chances, people, rule)
    figures, rates = figures_of(totals, people), Rates(frontier.notion, people)
    found = {name: figures[name] for name in RECORDED}
    found["ratio_high"] = np.array([rates.highest_ratios(each, ONE_SIDED_95) for each in totals])
    return {name: metrics.listed(values[:, 0].round(6)) for name, values in found.items()}


def totals_of(all_prices: Any, chances: Chances, people: People, rule: Rule) -> np.ndarray:
    """By correction × domain × group × label × decision, for rows in the order of their domains."""
    sizes = people.counts.sum((1, 2))
    decisions = (chances.decisions(np.array(prices), rule, people.weight, sizes) for prices in all_prices)
    return np.array([people.decided(each) for each in decisions])


def figures_of(totals: np.ndarray, people: People) -> dict[str, np.ndarray]:
    """Each metric, by correction × domain."""
    counts = np.broadcast_to(people.counts[..., None] * np.eye(people.classes), totals.shape)
    return metrics.from_counts(counts, LEAST_ROWS, totals=totals)
