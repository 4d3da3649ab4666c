"""The whole frontier. Each correction is judged on sources that it was not fitted to."""

import dataclasses

import numpy as np

from domainbed_fair import metrics
from domainbed_fair.correction import forecasting
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.frontier import Correction, Frontier
from domainbed_fair.correction.judging import figures_of, totals_of
from domainbed_fair.correction.notions import RATIOS, People, Rates
from domainbed_fair.correction.pricing import Penalty, Pricing
from domainbed_fair.correction.usefulness import Usefulness
from domainbed_fair.decisions import Rule, threshold_for
from domainbed_fair.lib.job_args import FEW_DOMAINS

STRENGTHS = 0.02 * 2.0 ** np.arange(11)  # of the penalty, in accuracy for a unit of variance
BETWEEN = 4  # corrections from one strength to the next
FOLDS = 4
PRICING_VALUES = 400_000  # rows × classes × cells; more would not move the prices
LEAST_GAIN = 0.5  # of the scorer's expected accuracy over a blind guess's, that a useful correction keeps


def fit_frontier(chances: Chances, people: People, notion: str, rule: Rule) -> Frontier:
    """The chances must come from scorers that did not train on these rows."""
    order = np.argsort(people.domain, kind="stable")
    chances, people = chances[order], people[order]
    pooled = people.shape[0] <= FEW_DOMAINS
    path = _path(chances, people, notion, rule, pooled)

    totals = np.zeros(
        (len(path), *people.shape, people.classes)
    )  # correction × domain × group × label × decision
    folds = np.arange(people.shape[0]) % (people.shape[0] if pooled else FOLDS)
    for fold in np.unique(folds):
        held = folds[people.domain] == fold
        own = path if held.all() else _path(chances[~held], people[~held], notion, rule, pooled)
        totals[:, folds == fold] = totals_of(own, chances[held], people[held], rule)
    figures = figures_of(totals, people)
    if pooled:
        held_levels = np.nan_to_num(np.fmin.reduce(figures[RATIOS[notion]], 1))
        as_one = totals_of(path, chances, people, rule).sum(1, keepdims=True)
        ratios = figures_of(as_one, _as_one(people))[RATIOS[notion]]
    else:
        rates = Rates(notion, people)
        held_levels = np.array([forecasting.level_held(rates, each) for each in totals])
        ratios = figures[RATIOS[notion]]
    usefulness = Usefulness(chances, people, rule)
    count = _useful_count(np.array([usefulness.kept(prices) for prices in path]), held_levels, ratios)
    corrections = [
        Correction(
            path[index].tolist(),
            float(held_levels[index]),
            _threshold(chances, people, path[index], rule),
            forecasting.forecast(figures["acc"][index]),
            forecasting.forecast(figures[RATIOS[notion]][index]),
        )
        for index in range(count)
    ]
    return Frontier(notion, corrections, people.shape[0])


def _path(chances: Chances, people: People, notion: str, rule: Rule, pooled: bool) -> np.ndarray:
    """Prices by correction × class × cell, from none to those of the strongest penalty."""
    share = PRICING_VALUES / (len(chances.cells) * people.classes * len(people.y))
    if share < 1:  # each (domain, group) gives up rows only if it has many, and its others stand in for them
        cell = people.domain * people.groups + people.z
        sizes = np.bincount(cell)
        kept_share = np.minimum(
            np.maximum(share * len(cell) / np.count_nonzero(sizes), 200) / sizes.clip(1), 1
        )[cell]
        kept = np.random.default_rng(0).random(len(cell)) < kept_share
        chances, people = chances[kept], dataclasses.replace(people, weight=people.weight / kept_share)[kept]
    pricing = Pricing(chances, _as_one(people) if pooled else people, notion, rule)
    solved = [np.zeros((people.classes, len(chances.cells)))]
    for strength in STRENGTHS:
        solved.append(pricing.solve(_spread_penalty(pricing, strength), solved[-1]))
    steps = np.arange(BETWEEN)[:, None, None] / BETWEEN
    between = (low + steps * (high - low) for low, high in zip(solved, solved[1:], strict=False))
    return np.concatenate([*between, solved[-1][None]])


def _as_one(people: People) -> People:
    """A few domains are no sample: fitting to their differences carries over worse than pooling them."""
    return dataclasses.replace(people, domain=np.zeros_like(people.domain))


def _spread_penalty(pricing: Pricing, strength: float) -> Penalty:
    """The variance of the groups' log rates within a domain. A noisy rate counts less."""
    rates = pricing.rates
    weights = rates.measured / (rates.log_variances(pricing.soft_rates()) + forecasting.USUAL_SPREAD**2)
    within = weights / np.maximum(weights.sum(1, keepdims=True), 1e-12)
    weights *= strength / max(weights.sum(), 1e-12)

    def penalty(values: np.ndarray) -> tuple[float, np.ndarray]:
        deviations = np.log(values) - (within * np.log(values)).sum(1, keepdims=True)
        return (weights * deviations**2).sum(), 2 * weights * deviations / values

    return penalty


def _useful_count(kept: np.ndarray, held: np.ndarray, ratios: np.ndarray) -> int:
    """The frontier ends where fairness no longer rises as fast as the gain over a blind guess falls."""
    typical = np.nan_to_num(metrics.mean_where_defined(ratios, 1))
    useful = np.logical_and.accumulate(kept >= LEAST_GAIN)
    return 1 + int(np.where(useful, np.maximum.accumulate(held) + typical + kept, -np.inf).argmax())


def _threshold(chances: Chances, people: People, prices: np.ndarray, rule: Rule) -> float | None:
    if rule.top:
        return threshold_for(rule.top, chances.probabilities(prices)[:, 1], people.weight)
    return rule.threshold
