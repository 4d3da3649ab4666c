"""Finding the prices that trade accuracy against a penalty on the groups' rates.

Decisions are softened by a temperature, so that both have gradients. The accuracy lost is the divergence of
the soft decisions from the uncorrected ones, which needs no labels. Every claim is then made on hard
decisions.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from domainbed_fair.correction.chances import Chances, score_of
from domainbed_fair.correction.notions import People, Rates
from domainbed_fair.decisions import Rule, threshold_for
from domainbed_fair.lib.threads import one_thread

Penalty = Callable[[np.ndarray], tuple[float, np.ndarray]]  # rates → a value, and its slopes

# So many rows lie within one temperature of a tie, for each row that gets the rarest decision. With more, the
# soft rate of a rare decision would come from rows that are nowhere near to getting it.
SOFT_SHARE = 0.1
LEAST_SOFT_ROWS, LEAST_SOFT_SHARE = 30, 0.002
COOLINGS = 6  # at most, for one set of prices
COOL_ENOUGH = 0.6  # a new temperature above this share of the last ends them
QUOTA_STIFFNESS = 5.0
RIDGE = 1e-4  # keeps the price of a cell that no row is sure to be in from growing without end
ITERATIONS = 50


class Pricing:
    """Every domain counts alike. Class 0 is the reference, so that two classes need one row of numbers."""

    def __init__(self, chances: Chances, people: People, notion: str, rule: Rule) -> None:
        order = np.argsort(people.cell, kind="stable")
        chances, self.people = chances[order], people[order]
        people, self.top = self.people, rule.top
        self.rates = Rates(notion, people)
        self.share = people.weight / people.totals.sum((1, 2))[people.domain] / people.shape[0]
        self.margins = chances.scores[1:] - chances.scores[0] - _tie_margins(chances, people, rule)
        _, decided = np.unique(
            np.vstack([np.zeros(len(self.share)), self.margins]).argmax(0), return_counts=True
        )
        wanted = max(SOFT_SHARE * decided.min(), LEAST_SOFT_SHARE * len(self.share), LEAST_SOFT_ROWS)
        self.soft_rows = min(int(wanted), len(self.share) - 1)
        # Each cell's price then has about the same curvature.
        self.scales = 1 / np.sqrt(np.maximum(chances.cells @ self.share, 1e-3))
        self.cells = chances.cells * self.scales[:, None]
        self.sizes = people.counts.ravel()
        self.starts = (self.sizes.cumsum() - self.sizes)[self.sizes > 0]

    @one_thread()  # the products are too thin to gain from more
    def solve(self, penalty: Penalty, start: np.ndarray | None = None) -> np.ndarray:
        """Prices of classes × cells."""
        free = np.zeros((len(self.margins), len(self.cells)))
        if start is not None:
            free = (start[1:] - start[0]) / self.scales
        temperature = np.inf
        for _ in range(COOLINGS):
            if (cooler := self._temperature(free)) > COOL_ENOUGH * temperature:
                break
            temperature = cooler
            arguments = penalty, temperature, _softened(self.margins / temperature)[1]
            options = {"maxiter": ITERATIONS, "ftol": 1e-7, "gtol": 1e-4}
            found = minimize(
                self._objective, free.ravel() / temperature, arguments, "L-BFGS-B", jac=True, options=options
            )
            free = found.x.reshape(free.shape) * temperature
        prices = np.vstack([np.zeros(len(self.cells)), free * self.scales])
        return prices - prices.mean(0)

    def soft_rates(self, prices: np.ndarray | None = None) -> np.ndarray:
        free = (
            np.zeros((len(self.margins), len(self.cells)))
            if prices is None
            else (prices[1:] - prices[0]) / self.scales
        )
        soft, _ = _softened((self.margins + free @ self.cells) / self._temperature(free))
        return self.rates.of(self._decided(soft))

    def _temperature(self, free: np.ndarray) -> float:
        scores = np.vstack([np.zeros(len(self.share)), self.margins + free @ self.cells])
        if len(scores) > 2:
            scores = np.sort(scores, 0)[-2:]
        return max(np.partition(np.abs(scores[1] - scores[0]), self.soft_rows)[self.soft_rows], 1e-3)

    def _decided(self, soft: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.sizes), len(soft)))
        sums[self.sizes > 0] = np.add.reduceat(soft * self.people.weight, self.starts, 1).T
        others = sums.reshape(*self.people.shape, -1)
        return np.concatenate([(self.people.totals - others.sum(3))[..., None], others], 3)

    def _objective(
        self, flat: np.ndarray, penalty: Penalty, temperature: float, plain_normalisers: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The prices and the value are in units of the temperature."""
        free = flat.reshape(len(self.margins), -1)
        shifts = free @ self.cells
        soft, normalisers = _softened(self.margins / temperature + shifts)
        lost = ((soft * shifts).sum(0) - normalisers + plain_normalisers) @ self.share

        value, slopes = penalty(self.rates.of(self._decided(soft)))
        by_cell = self.rates.backward(slopes).reshape(len(self.sizes), -1)
        pulls = np.repeat((by_cell[:, 1:] - by_cell[:, :1]).T, self.sizes, 1) * self.people.weight
        if self.top:
            excess = soft[0] @ self.share / self.top - 1
            value += QUOTA_STIFFNESS * self.top * excess**2
            pulls += 2 * QUOTA_STIFFNESS * excess * self.share
        pulls = pulls / temperature + shifts * self.share
        gradient = (soft * (pulls - (soft * pulls).sum(0))) @ self.cells.T
        ridge = RIDGE * temperature
        return lost + value / temperature + ridge * flat @ flat, gradient.ravel() + 2 * ridge * flat


def _softened(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The softmax beside a class 0 whose logit is 0, and the logarithm of its normaliser."""
    highest = logits.max(0, initial=0)
    powers = np.exp(np.maximum(logits - highest, -50))  # denormal numbers are slow
    total = powers.sum(0) + np.exp(-np.minimum(highest, 50))
    return powers / total, highest + np.log(total)


def _tie_margins(chances: Chances, people: People, rule: Rule) -> np.ndarray | float:
    """By how much class 1 must lead class 0. The rows are in the order of their domains."""
    thresholds = np.array(rule.threshold or 0.5)
    if rule.top and not rule.threshold:
        bounds = people.counts.sum((1, 2)).cumsum()[:-1]
        parts = zip(
            np.split(np.exp(chances.log_classes[1]), bounds), np.split(people.weight, bounds), strict=True
        )
        thresholds = np.array([threshold_for(rule.top, *part) for part in parts])[people.domain].clip(
            1e-9, 1 - 1e-9
        )
    return score_of(np.log(thresholds)) - score_of(np.log1p(-thresholds))
