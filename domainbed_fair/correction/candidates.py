"""The corrections that calibration tries, in an order that the fitting rows alone decide."""

import math

import numpy as np

from domainbed_fair.correction.chances import Chances, score_of
from domainbed_fair.correction.notions import People, Rates
from domainbed_fair.correction.pricing import Penalty, Pricing
from domainbed_fair.decisions import Rule, threshold_for

MOST_VALUES = 80_000  # rows × cells
TRUSTED_ROWS = 100  # with so many in a group, its rows count as much as the scorer's guess of who is in it
STIFFNESS = (1.0, 10.0, 100.0)
REACH = 0.6  # how far the log ratios move, from a line's middle to either end
LINE_POINTS, REFINEMENTS, FINE_SHARE = 65, 6, 0.004
RUNGS = 24  # between two aims of a ladder


class Candidates:
    def __init__(
        self, chances: Chances, people: People, notion: str, rule: Rule, groups_known: bool = True
    ) -> None:
        rows = np.arange(len(people.y))[:: len(people.y) * len(chances.cells) // MOST_VALUES + 1]
        self.chances, self.people, self.rule = chances[rows], people[rows], rule
        self.alone = Rule(rule.threshold)  # what decides a row in the model that is written
        self.of_row, self.spread = _spread(self.chances, self.people, groups_known)
        self.pricing = Pricing(self.chances[self.of_row], self.spread, notion, rule)

    def aimed(self, level: float, sizes: np.ndarray | float = np.inf, deviations: float = 0) -> np.ndarray:
        """The most accurate prices that clear the level by so many standard errors, at these sizes."""
        prices = np.zeros((self.people.classes, len(self.chances.cells)))
        for stiffness in STIFFNESS:
            penalty = _shortfall_penalty(self.pricing.rates, sizes, level, deviations, stiffness)
            prices = self.pricing.solve(penalty, prices)
        return self.at_quota(prices)

    def at_quota(self, prices: np.ndarray) -> np.ndarray:
        """Under a quota, moved for all rows alike so that the model's threshold fills it."""
        if not self.rule.top:
            return prices
        filling = threshold_for(self.rule.top, self.chances.probabilities(prices)[:, 1], self.people.weight)
        thresholds = np.clip([self.rule.threshold or 0.5, filling], 1e-9, 1 - 1e-9)
        wanted, found = score_of(np.log(thresholds)) - score_of(np.log1p(-thresholds))
        return prices + (wanted - found) / 2 * np.array([[-1], [1]])

    def margin(self, prices: np.ndarray, sizes: np.ndarray | float = np.inf, deviations: float = 0) -> float:
        """The worst pair's log ratio under hard decisions, less so many standard errors."""
        rates = self.pricing.rates
        values = rates.of(self.spread.decided(self.chances.decisions(prices, self.alone)[self.of_row]))
        return float(_margins(values, sizes, deviations)[0].min(where=_pairs(rates), initial=0))

    def ladder(self, level: float, sizes: np.ndarray, deviations: float) -> list[np.ndarray]:
        """From the correction that is surest to pass, down to none."""
        aims = [self.aimed(level**power, sizes, deviations) for power in (0.2, 0.6, 1)] + [self.aimed(level)]
        aims.append(0 * aims[0])
        steps = np.arange(1, RUNGS + 1) / RUNGS
        between = (
            high + step * (low - high) for high, low in zip(aims, aims[1:], strict=False) for step in steps
        )
        rungs = [aims[0], *map(self.at_quota, between)]
        return sorted(rungs, key=lambda prices: -self.margin(prices, sizes, deviations))

    def line(self, level: float, sizes: np.ndarray, deviations: float) -> tuple[np.ndarray, np.ndarray]:
        """For two groups: corrections along which the lagging one gains, and how much each rate rises.

        They lie closest together where decisions change fastest.
        """
        pricing, middle = self.pricing, self.aimed(level, sizes, deviations)
        direction, rising = _direction(pricing, middle)

        def end(sign: int) -> float:
            for step in sign * 0.002 * 1.3 ** np.arange(30):
                moved = np.log(pricing.soft_rates(middle + step * direction) / pricing.soft_rates(middle))
                if np.ptp(moved, axis=1).max() >= REACH:
                    break
            return step

        steps = np.union1d(np.linspace(end(-1), end(1), LINE_POINTS), [0])
        least = max(FINE_SHARE * len(self.people.y), 1)
        for _ in range(REFINEMENTS):
            decisions = np.array(
                [self.chances.decisions(middle + step * direction, self.alone) for step in steps]
            )
            coarse = (decisions[1:] != decisions[:-1]).sum(1) > least
            steps = np.union1d(steps, (steps[1:] + steps[:-1])[coarse] / 2)
        steps = np.union1d(steps, (steps[1:] + steps[:-1]) / 2)
        return np.array([self.at_quota(middle + step * direction) for step in steps]), rising


def _spread(chances: Chances, people: People, groups_known: bool) -> tuple[np.ndarray, People]:
    """A row counts in every cell, by a blend of its own cell and the scorer's steadier guess.

    Returns the row that each share is of, and the shares as people.
    """
    cells, shares = len(chances.cells), chances.cells
    z, y = np.divmod(np.arange(cells)[:, None], cells // people.groups)
    if groups_known:
        own = (people.z == z) & ((people.y == y) | (cells == people.groups))
        sizes = own.sum(1, keepdims=True)
        shares = np.isin(z, people.z) * (sizes * own + TRUSTED_ROWS * shares) / (sizes + TRUSTED_ROWS)
    cell, row = np.nonzero(shares > 1e-9)
    weight = (people.weight * shares)[cell, row]
    return row, People(y[cell, 0], z[cell, 0], people.domain[row], people.classes, people.groups, weight)


def _pairs(rates: Rates) -> np.ndarray:
    """By domain × group × other group × rate: whether both have rows."""
    return (
        rates.filled[:, :, None]
        & rates.filled[:, None]
        & ~np.eye(rates.filled.shape[1], dtype=bool)[..., None]
    )


def _margins(
    values: np.ndarray, sizes: np.ndarray | float, deviations: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's log ratio less so many standard errors, and those errors."""
    logs, variances = np.log(values), (1 - values) / (values * np.maximum(sizes, 1))
    errors = np.sqrt(variances[:, :, None] + variances[:, None] + 1e-12)
    return logs[:, :, None] - logs[:, None] - deviations * errors, errors


def _shortfall_penalty(
    rates: Rates, sizes: np.ndarray | float, level: float, deviations: float, stiffness: float
) -> Penalty:
    pairs = _pairs(rates)

    def penalty(values: np.ndarray) -> tuple[float, np.ndarray]:
        margins, errors = _margins(values, sizes, deviations)
        short = pairs * np.maximum(math.log(level) - margins, 0)
        by_log = 2 * (short.sum(1) - short.sum(2))
        by_variance = deviations * ((short / errors).sum(1) + (short / errors).sum(2))
        slopes = by_log / values - by_variance / (values**2 * np.maximum(sizes, 1))
        return stiffness * (short**2).sum(), stiffness * slopes

    return penalty


def _direction(pricing: Pricing, middle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The change of prices that lifts the rates which lag uncorrected, and how much it lifts each."""
    rates, logs = pricing.rates, np.log(pricing.soft_rates())
    typical = (logs * rates.filled).sum(1, keepdims=True) / rates.filled.sum(1, keepdims=True).clip(1)
    rising = (typical - logs + 1e-9 * np.arange(logs.shape[1])[:, None]) * rates.filled  # no two may tie
    rising -= rates.filled * rising.sum(1, keepdims=True) / rates.filled.sum(1, keepdims=True).clip(1)
    pulls = rates.backward(rising / pricing.soft_rates(middle)).sum(0)  # group × label × decision
    direction = pulls[:, : middle.shape[1] // len(pulls)].reshape(middle.shape[1], -1).T
    direction = direction - direction.mean(0)
    return direction / max(np.abs(direction).max(), 1e-300), rising
